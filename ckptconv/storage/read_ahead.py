"""Reading in long runs, where each read is slow to start, as on the hub."""

from __future__ import annotations

from typing import NamedTuple

from ckptconv.storage.files import Buffer, File, Handle
from ckptconv.storage.headers import Tensor

_SMALL_TENSOR = 512 << 10
_MOST_RUNS = 8


class _Run(NamedTuple):
    file: File
    start: int
    data: bytearray


class ReadAhead:
    """For one thread. It keeps the unread ends of a few runs, the least recently used first."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []

    def read(self, handle: Handle, tensor: Tensor, offset: int, out: Buffer) -> None:
        rest = memoryview(out).cast("B")
        while rest:
            run = self._take(tensor.file, offset) or self._fetch(handle, tensor, offset)
            found = memoryview(run.data)[offset - run.start :][: len(rest)]
            rest[: len(found)] = found
            offset, rest = offset + len(found), rest[len(found) :]
            if offset < run.start + len(run.data):
                self._runs.append(run)

    def _take(self, file: File | None, offset: int) -> _Run | None:
        for at, run in enumerate(self._runs):
            if run.file == file and 0 <= offset - run.start < len(run.data):
                return self._runs.pop(at)
        return None

    def _fetch(self, handle: Handle, tensor: Tensor, offset: int) -> _Run:
        assert tensor.file
        size = min(tensor.offset + tensor.nbytes - offset, handle.read_ahead)
        if tensor.nbytes < _SMALL_TENSOR:  # its neighbours, scales mostly, are then small too
            size = min(max(size, _SMALL_TENSOR), tensor.file.size - offset)
        room = handle.read_ahead + 4 * _SMALL_TENSOR - size
        while len(self._runs) > _MOST_RUNS or sum(len(run.data) for run in self._runs) > room:
            del self._runs[0]
        run = _Run(tensor.file, offset, bytearray(size))
        handle.read_into(offset, run.data)
        return run
