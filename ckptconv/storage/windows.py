"""Moving rectangles of a stored matrix between a file and memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ckptconv.storage.files import File, Handle
from ckptconv.storage.headers import Tensor

_OPEN_FILES = 16


class Window(NamedTuple):
    """A matrix inside a tensor. If `transposed`, each stored row holds one of its columns."""

    tensor: Tensor
    start: int  # bytes from the tensor's first
    pitch: int  # bytes from one stored row to the next
    transposed: bool = False

    def runs(self, top: int, left: int, array: NDArray[Any]) -> Iterator[tuple[int, Any]]:
        """The contiguous pieces of `array` placed at (top, left) as stored, with their offsets in the tensor."""
        offset = self.start + top * self.pitch + left * array.itemsize
        row_bytes = array.shape[1] * array.itemsize
        if row_bytes == self.pitch or len(array) == 1:
            yield offset, array
        else:
            data = memoryview(array).cast("B")  # type: ignore[arg-type]
            for start in range(0, len(data), row_bytes):
                yield offset, data[start : start + row_bytes]
                offset += self.pitch


class Reader:
    """One thread's open files."""

    def __init__(self, *, sequential: bool = True) -> None:
        self._sequential = sequential
        self._handles: dict[File, Handle] = {}

    def _handle(self, tensor: Tensor) -> Handle:
        assert tensor.file is not None
        handle = self._handles.get(tensor.file)
        if handle is None:
            if len(self._handles) >= _OPEN_FILES:
                self.close()
            handle = self._handles[tensor.file] = tensor.file.open(sequential=self._sequential)
        return handle

    def read(self, window: Window, top: int, left: int, out: NDArray[Any]) -> None:
        handle, base = self._handle(window.tensor), window.tensor.offset
        for offset, run in window.runs(top, left, out):
            handle.read_into(base + offset, run)

    def read_flat(self, tensor: Tensor, start: int, out: NDArray[Any]) -> None:
        """Fill `out` from `start` bytes into the tensor."""
        if out.size:
            self._handle(tensor).read_into(tensor.offset + start, out)

    def bits(self, tensor: Tensor, first: int = 0, count: int | None = None) -> NDArray[Any]:
        """A run of a tensor's elements, as signed integers in new memory."""
        out = np.empty(tensor.numel - first if count is None else count, f"i{tensor.itemsize}")
        self.read_flat(tensor, first * tensor.itemsize, out)
        return out

    def close(self) -> None:
        while self._handles:
            self._handles.popitem()[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
