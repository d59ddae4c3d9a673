"""A nameless temporary file, for fetched bytes that are still needed and do not fit in memory."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import ExitStack
from typing import NamedTuple

from ckptconv.storage.files import Buffer, io_failure, write_at

MOST_BYTES = 32 << 30
_ON_DISK = "/var/tmp"  # /tmp is often held in memory


class Slot(NamedTuple):
    offset: int
    size: int


def slot_size(nbytes: int) -> int:
    return 1 << (nbytes - 1).bit_length()


class Scratch:
    """For one thread at a time. The file is made on first use, and takes at most half of the free space."""

    def __init__(self) -> None:
        self._stack, self._descriptor = ExitStack(), -1
        self._end = self._room = 0
        self._free: dict[int, list[Slot]] = {}  # by size

    def _create(self) -> None:
        folder = _ON_DISK if "TMPDIR" not in os.environ and os.access(_ON_DISK, os.W_OK) else tempfile.gettempdir()
        self._room = min(MOST_BYTES, shutil.disk_usage(folder).free // 2)
        self._descriptor = self._stack.enter_context(tempfile.TemporaryFile(dir=folder, buffering=0)).fileno()  # noqa: SIM115

    def put(self, data: Buffer) -> Slot | None:
        """None if there is no room."""
        size = slot_size(len(data))
        try:
            if self._descriptor < 0:
                self._create()
            if not self._free.get(size):
                if self._end + size > self._room:
                    return None
                self.free(Slot(self._end, size))
                self._end += size
            write_at(self._descriptor, self._free[size][-1].offset, data)
        except OSError:  # the bytes can be fetched again
            return None
        return self._free[size].pop()

    def read_into(self, slot: Slot, start: int, out: Buffer) -> None:
        try:
            if os.preadv(self._descriptor, [out], slot.offset + start) < len(out):
                raise OSError("it is cut short")
        except OSError as error:
            raise io_failure("read", "a temporary file", error) from error

    def free(self, slot: Slot) -> None:
        self._free.setdefault(slot.size, []).append(slot)

    def close(self) -> None:
        self._stack.close()
