"""Activations on disk, so that memory does not grow with the text."""

from __future__ import annotations

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ckptconv.storage.files import io_failure
from ckptconv.storage.staging import sync


@contextmanager
def _failing_as(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise io_failure(action, path, error) from error


class Spill(NamedTuple):
    """A folder of named values. Several machines may share it."""

    folder: Path
    device: torch.device

    def within(self, name: str) -> Spill:
        return self._replace(folder=self.folder / name)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def save(self, name: str, value: Any) -> None:
        """Tensors, in any nest of tuples, lists and dicts."""
        stream = io.BytesIO()
        torch.save(value, stream, _use_new_zipfile_serialization=False)  # the newer form is slowed by its checksums
        self._write(name, stream.getbuffer())

    def load(self, name: str) -> Any:
        with _failing_as("read", self.folder / name):
            return torch.load(self.folder / name, self.device, weights_only=True)

    def add_rows(self, name: str, rows: torch.Tensor, *, anew: bool) -> None:
        """To a table of float32 rows, of which any can be read alone."""
        self._write(name, rows.float().contiguous().cpu().numpy().data, os.O_TRUNC if anew else os.O_APPEND)

    def rows(self, name: str, numbers: torch.Tensor, width: int) -> torch.Tensor:
        out = torch.empty(len(numbers), width)
        table, starts = out.numpy(), numbers.cpu() * width * out.itemsize
        breaks = [0, *((numbers.diff() != 1).nonzero()[:, 0] + 1).tolist(), len(numbers)]
        with _failing_as("read", self.folder / name), open(self.folder / name, "rb", buffering=0) as file:
            for first, last, start in zip(breaks, breaks[1:], starts[breaks[:-1]].tolist(), strict=False):
                if os.preadv(file.fileno(), [table[first:last].data], start) != table[first:last].nbytes:
                    raise OSError("it is cut short")
        return out.to(self.device)

    def _write(self, name: str, data: memoryview, flags: int = 0) -> None:
        """With no flags, over what the file held: reusing its cached pages is several times faster than new ones."""
        with _failing_as("write", self.folder / name):
            self.folder.mkdir(parents=True, exist_ok=True)
            with open(os.open(self.folder / name, os.O_WRONLY | os.O_CREAT | flags, 0o666), "wb") as file:
                file.write(data)

    def flush(self) -> None:
        """So that it survives a power failure."""
        with _failing_as("write", self.folder):
            for path in (*self.folder.iterdir(), self.folder, self.folder.parent):
                sync(path)

    def clear(self) -> None:
        if self.folder.exists():
            shutil.rmtree(self.folder)


class Kept:
    """Values that one block keeps for a while. The next block writes over the same files."""

    def __init__(self, spill: Spill) -> None:
        self._spill, self._files = spill, dict[str, str]()

    def has(self, name: str) -> bool:
        return name in self._files

    def save(self, name: str, value: Any) -> None:
        self._spill.save(self._files.setdefault(name, str(len(self._files))), value)

    def load(self, name: str) -> Any:
        return self._spill.load(self._files[name])
