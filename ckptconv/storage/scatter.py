"""Writing pieces of a file at their final offsets, in few system calls, with the disk kept busy."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Self

from ckptconv.storage.files import Buffer, write_at

_RUN_BYTES = 1 << 20  # smaller writes are gathered: the page cache takes them at a third of the speed
_OPEN_RUNS = 8  # tensors are laid out by dtype, so a task advances through a few regions at once


class ScatterWriter:
    """For one thread. Everything is written by the time that its `with` block ends without an error."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY)
        self._runs: dict[int, bytearray] = {}  # by the offset at which each ends
        self._dirty = range(0)

    def write(self, offset: int, buffer: Buffer) -> None:
        data = memoryview(buffer).cast("B")
        if len(data) >= _RUN_BYTES // 4:
            self._put(offset, data)
            return
        run = self._runs.pop(offset, None) or bytearray()
        run += data
        if offset + len(data) in self._runs:  # a scale that several matrices share is written by each
            self._flush(offset + len(data))
        self._runs[offset + len(data)] = run
        if len(run) >= _RUN_BYTES:
            self._flush(offset + len(data))
        elif len(self._runs) > _OPEN_RUNS:
            self._flush(next(iter(self._runs)))

    def _flush(self, end: int) -> None:
        run = self._runs.pop(end)
        self._put(end - len(run), run)

    def _put(self, offset: int, data: Buffer) -> None:
        write_at(self._descriptor, offset, data)
        if offset == self._dirty.stop:
            self._dirty = range(self._dirty.start, offset + len(data))
        elif len(data) >= _RUN_BYTES // 4:
            self._start_write_back()
            self._dirty = range(offset, offset + len(data))

    def _start_write_back(self) -> None:
        """The disk then works from the first task on, which makes the final flush nearly free."""
        if self._dirty and hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self._descriptor, self._dirty.start, len(self._dirty), os.POSIX_FADV_DONTNEED)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            if kind is None:
                for end in list(self._runs):
                    self._flush(end)
                self._start_write_back()
        finally:
            os.close(self._descriptor)
