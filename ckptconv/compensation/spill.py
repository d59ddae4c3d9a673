"""Activations on disk, so that memory does not grow with the text."""

from __future__ import annotations

import io
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch

from ckptconv.storage.files import io_failure
from ckptconv.storage.staging import sync

_LENGTH_BYTES = 4


@contextmanager
def _failing_as(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise io_failure(action, path, error) from error


def with_tensors(value: Any, change: Callable[[torch.Tensor], Any]) -> Any:
    """A nest of tuples, lists and dicts, with each tensor changed."""
    if isinstance(value, dict):
        return {key: with_tensors(it, change) for key, it in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)(with_tensors(it, change) for it in value)
    return change(value) if isinstance(value, torch.Tensor) else value


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data


class Spill(NamedTuple):
    """A folder of named values. Several machines may share it."""

    folder: Path
    device: torch.device

    def within(self, name: str) -> Spill:
        return self._replace(folder=self.folder / name)

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def save(self, name: str, value: Any) -> None:
        """Tensors, in any nest of tuples, lists and dicts.

        torch is given only their shapes, since whatever it saves or loads stays in memory until a garbage collection.
        """
        with self._writing(name) as file:
            shapes = io.BytesIO()
            torch.save(with_tensors(value, lambda tensor: torch.empty_like(tensor, device="meta")), shapes)
            file.write(shapes.tell().to_bytes(_LENGTH_BYTES) + shapes.getvalue())
            with_tensors(value, lambda tensor: file.write(_bytes_of(tensor.contiguous().cpu())))

    def load(self, name: str) -> Any:
        with _failing_as("read", self.folder / name), open(self.folder / name, "rb") as file:

            def filled(shape: torch.Tensor) -> torch.Tensor:
                tensor = torch.empty(shape.shape, dtype=shape.dtype)
                if file.readinto(_bytes_of(tensor)) != tensor.nbytes:
                    raise OSError("it is cut short")
                return tensor.to(self.device)

            shapes = io.BytesIO(file.read(int.from_bytes(file.read(_LENGTH_BYTES))))
            return with_tensors(torch.load(shapes, weights_only=True), filled)

    def add_rows(self, name: str, rows: torch.Tensor, *, anew: bool) -> None:
        """To a table of float32 rows, of which any can be read alone."""
        with self._writing(name, os.O_TRUNC if anew else os.O_APPEND) as file:
            file.write(_bytes_of(rows.float().contiguous().cpu()))

    def rows(self, name: str, numbers: torch.Tensor, width: int) -> torch.Tensor:
        out = torch.empty(len(numbers), width)
        table, starts = out.numpy(), numbers.cpu().long() * width * out.itemsize
        breaks = [0, *((numbers.diff() != 1).nonzero()[:, 0] + 1).tolist(), len(numbers)]
        with _failing_as("read", self.folder / name), open(self.folder / name, "rb", buffering=0) as file:
            for first, last, start in zip(breaks, breaks[1:], starts[breaks[:-1]].tolist(), strict=False):
                if os.preadv(file.fileno(), [table[first:last].data], start) != table[first:last].nbytes:
                    raise OSError("it is cut short")
        return out.to(self.device)

    @contextmanager
    def _writing(self, name: str, flags: int = 0) -> Iterator[BinaryIO]:
        """With no flags, over what the file held: reusing its cached pages is several times faster than new ones."""
        with _failing_as("write", self.folder / name):
            self.folder.mkdir(parents=True, exist_ok=True)
            with open(os.open(self.folder / name, os.O_WRONLY | os.O_CREAT | flags, 0o666), "wb") as file:
                yield file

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
