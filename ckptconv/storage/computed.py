"""Tensors that no file holds as they are: their rows are made from stored tensors as they are read."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptconv.storage.files import Buffer, Handle
from ckptconv.storage.headers import Tensor

# From some rows' numbers to their bits. It must be a frozen dataclass, because a plan's fingerprint covers it.
MakeRows = Callable[[range], NDArray[Any]]


class Computed(NamedTuple):
    """A `File` that holds one such tensor."""

    label: str
    size: int
    make: MakeRows
    row_bytes: int
    stored_bytes: int  # of what it stands for
    step: int = 1  # rows are made in multiples of this
    ahead: int = 1  # and at least this many at once, where reading for a few costs as much as for many

    def open(self) -> Handle:
        return _ComputedHandle(self)

    def checked(self, chunks: Iterable[bytearray]) -> Iterable[bytearray]:
        return chunks


class _ComputedHandle:
    read_ahead = 0

    def __init__(self, file: Computed) -> None:
        self._file = file
        self.close()

    def read_into(self, offset: int, buffer: Buffer) -> None:
        rest = memoryview(buffer).cast("B")
        while rest:
            if not 0 <= offset - self._start < len(self._made):
                self._make(offset, len(rest))
            found = self._made[offset - self._start :][: len(rest)]
            rest[: len(found)] = found
            offset, rest = offset + len(found), rest[len(found) :]
        if offset == self._start + len(self._made):
            self.close()

    def _make(self, offset: int, count: int) -> None:
        _, size, make, row_bytes, _, step, ahead = self._file
        first = offset // row_bytes // step * step
        last = -(-max(-(-(offset + count) // row_bytes), first + ahead) // step) * step
        self.close()
        made = np.ascontiguousarray(make(range(first, min(last, size // row_bytes))))
        self._start, self._made = first * row_bytes, made.reshape(-1).view(np.uint8).data
        assert len(self._made) > offset - self._start

    def confirm(self) -> None:
        """`make` confirms whatever it reads."""

    def close(self) -> None:
        self._start, self._made = 0, memoryview(b"")


def computed(planned: Tensor, source: Tensor, make: MakeRows, *, step: int = 1, ahead: int = 1) -> Tensor:
    """`planned`, in place of `source`. A row runs along its last side."""
    assert source.file
    row_bytes = planned.itemsize * (planned.shape or (1,))[-1]
    file = Computed(source.file.label, planned.nbytes, make, row_bytes, stored_bytes(source), step, ahead)
    return planned._replace(file=file, offset=0)


def stored_bytes(tensor: Tensor) -> int:
    return tensor.file.stored_bytes if isinstance(tensor.file, Computed) else tensor.nbytes


@dataclass(frozen=True)
class _Text:
    text: str

    def __call__(self, _: range) -> NDArray[Any]:
        return np.frombuffer(self.text.encode(), np.uint8)


def text_file(label: str, content: bytes) -> Computed:
    return Computed(label, len(content), _Text(content.decode()), len(content), len(content))
