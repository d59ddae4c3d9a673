"""Moving rectangles of a stored matrix between a file and memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from ckptconv.storage.files import Buffer, File, Handle
from ckptconv.storage.headers import Tensor
from ckptconv.storage.read_ahead import ReadAhead, shared_read_ahead
from ckptconv.storage.samples import samples

_OPEN_FILES = 16
_STRIP_BYTES = 512 << 10
_STRIP_ROWS = 32  # transposed, so many fill a cache line
_CHEAP_GAP = 32 << 10  # reading through this many unwanted bytes costs less than another system call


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
            data = array.data.cast("B")
            for start in range(0, len(data), row_bytes):
                yield offset, data[start : start + row_bytes]
                offset += self.pitch


def _has_cheap_gaps(window: Window, row_bytes: int) -> bool:
    return 0 < window.pitch - row_bytes <= _CHEAP_GAP and window.pitch <= 4 * _CHEAP_GAP


class Reader:
    """One thread's open files.

    Where a read is slow to start, as on the hub, it reads ahead with the other threads of its pass. With no pass, it
    does so to each tensor's end if `sequential`, and else fetches just what is asked for.
    """

    def __init__(self, *, sequential: bool = True) -> None:
        self._handles: dict[File, Handle] = {}
        self._sequential = sequential
        self._own_ahead: ReadAhead | None = None

    def _handle(self, file: File) -> Handle:
        handle = self._handles.get(file)
        if handle is None:
            if len(self._handles) >= _OPEN_FILES:
                self.confirm()
                self._close_files()
            handle = self._handles[file] = file.open()
        return handle

    def _read(self, tensor: Tensor, start: int, out: Buffer, columns: tuple[int, int] = (1, 1)) -> None:
        file, offset = tensor.file, tensor.offset + start
        assert file is not None
        handle = self._handle(file)
        if not handle.read_ahead:
            handle.read_into(offset, out)
        elif ahead := shared_read_ahead() or self._lone_read_ahead():
            ahead.read(tensor, offset, out, handle.read_ahead, columns)
        else:
            samples.read_into(file, handle, offset, out)

    def _lone_read_ahead(self) -> ReadAhead | None:
        if self._sequential and not self._own_ahead:
            self._own_ahead = ReadAhead(wanted=())
        return self._own_ahead

    def read(self, window: Window, top: int, left: int, out: NDArray[Any]) -> None:
        if _has_cheap_gaps(window, out.shape[1] * out.itemsize):
            for first, strip in self.strips(window, top, left, out.shape, out.dtype):
                out[first : first + len(strip)] = strip[:, : out.shape[1]]
        else:
            for start, run in window.runs(top, left, out):
                self._read(window.tensor, start, run)

    def strips(
        self, window: Window, top: int, left: int, shape: tuple[int, ...], dtype: np.dtype[Any]
    ) -> Iterator[tuple[int, NDArray[Any]]]:
        """A rectangle, a few rows at a time, each with the number of its first. Rows may run on past its right edge."""
        row_bytes = shape[1] * dtype.itemsize
        pitch = window.pitch if _has_cheap_gaps(window, row_bytes) else row_bytes
        height = max(_STRIP_BYTES // pitch // _STRIP_ROWS, 1) * _STRIP_ROWS
        buffer = np.empty((min(height, shape[0]), pitch // dtype.itemsize), dtype)
        for first in range(0, shape[0], height):
            strip = buffer[: shape[0] - first]
            if pitch == row_bytes:
                self.read(window, top + first, left, strip)
            else:
                start = window.start + (top + first) * pitch + left * dtype.itemsize
                with_gaps = strip.reshape(-1)[: strip.size - strip.shape[1] + shape[1]]
                self._read(window.tensor, start, with_gaps, (row_bytes, pitch))
            yield first, strip

    def read_flat(self, tensor: Tensor, start: int, out: NDArray[Any]) -> None:
        """Fill `out` from `start` bytes into the tensor."""
        if out.size:
            self._read(tensor, start, out)

    def bits(self, tensor: Tensor, first: int = 0, count: int | None = None) -> NDArray[Any]:
        """A run of a tensor's elements, as signed integers in new memory."""
        out = np.empty(tensor.numel - first if count is None else count, f"i{tensor.itemsize}")
        self.read_flat(tensor, first * tensor.itemsize, out)
        return out

    def have_same_data(self, first: Tensor, second: Tensor) -> bool:
        if (first.dtype, first.shape) != (second.dtype, second.shape):
            return False
        for start in range(0, first.nbytes, _STRIP_BYTES):
            ours, theirs = (bytearray(min(_STRIP_BYTES, first.nbytes - start)) for _ in range(2))
            self._read(first, start, ours)
            self._read(second, start, theirs)
            if ours != theirs:
                return False
        return True

    def confirm(self) -> None:
        """Raise if any file that it has read has changed. Call it before what was read is used for good."""
        for handle in self._handles.values():
            handle.confirm()

    def _close_files(self) -> None:
        while self._handles:
            self._handles.popitem()[1].close()

    def close(self) -> None:
        self._close_files()
        if self._own_ahead:
            self._own_ahead.close()
            self._own_ahead = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.confirm()
        finally:
            self.close()
