"""Remembering the small reads of remote files, such as headers and configs, so that none is fetched again."""

from __future__ import annotations

import threading
from bisect import bisect_right, insort
from collections import deque
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ckptconv.storage.files import Buffer, File, Handle

_MOST_BYTES = 32 << 20
_ENTRY_BYTES = 256


class _Sample(NamedTuple):
    start: int
    data: bytes


def _start(sample: _Sample) -> int:
    return sample.start


class _Samples:
    """Files are equal only if they are of one version, so these may serve the whole process. The oldest go first."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.forget()

    def forget(self) -> None:
        with self._lock:
            self._by_file: dict[File, list[_Sample]] = {}
            self._by_age: deque[tuple[File, _Sample]] = deque()
            self._size = 0

    def read_into(self, file: File, handle: Handle, offset: int, buffer: Buffer, *, keep: bool = True) -> None:
        """Fill the buffer, and fetch only what is not remembered."""
        if not handle.read_ahead:
            return handle.read_into(offset, buffer)
        rest = memoryview(buffer).cast("B")
        while rest:
            known, count = self._known(file, offset, len(rest))
            if known:
                rest[:count] = known
            else:
                handle.read_into(offset, rest[:count])
                if keep and count <= _MOST_BYTES // 2:
                    self._add(file, _Sample(offset, bytes(rest[:count])))
            offset, rest = offset + count, rest[count:]

    def _known(self, file: File, offset: int, size: int) -> tuple[memoryview | None, int]:
        """The remembered bytes that start there, and their count; or else how many are not remembered."""
        with self._lock:
            own = self._by_file.get(file, [])
            at = bisect_right(own, offset, key=_start)
            if at and (known := memoryview(own[at - 1].data)[offset - own[at - 1].start :][:size]):
                return known, len(known)
            return None, min(size, own[at].start - offset) if at < len(own) else size

    def _add(self, file: File, sample: _Sample) -> None:
        with self._lock:
            insort(self._by_file.setdefault(file, []), sample, key=_start)
            self._by_age.append((file, sample))
            self._size += len(sample.data) + _ENTRY_BYTES
            while self._size > _MOST_BYTES:
                file, sample = self._by_age.popleft()
                self._size -= len(sample.data) + _ENTRY_BYTES
                self._by_file[file].remove(sample)
                if not self._by_file[file]:
                    del self._by_file[file]


samples = _Samples()
