"""Keeping fetched runs of bytes until they have been read, in bounded memory."""

from __future__ import annotations

import itertools
import mmap
import weakref
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ckptconv.storage.intervals import Intervals
from ckptconv.storage.scratch import Scratch, Slot, slot_size

Bytes = NDArray[np.uint8]
_READS_FOR_A_REREAD = 16  # with fewer, it is weights that are being read twice, and not just a few scales
_MOST_SPENT_ON_DISK = 4 << 30
_SPARE_BUFFERS = 4


class Memory:
    """Straight from the system, because each thread's own heap would hold on to what it frees.

    The system clears new pages, which costs as much as filling them, so a few buffers are kept for the next runs.
    """

    def __init__(self) -> None:
        self._spare: deque[mmap.mmap] = deque(maxlen=_SPARE_BUFFERS)

    def take(self, size: int, usual: int) -> Bytes:
        if not usual // 2 < size <= usual:
            return np.frombuffer(_mapped(size), np.uint8)
        try:
            memory = self._spare.pop()
        except IndexError:
            memory = _mapped(usual)
        if len(memory) < size:  # it was made for a file with shorter runs
            memory = _mapped(usual)
        data = np.frombuffer(memory, np.uint8, size)
        weakref.finalize(data, self._spare.append, memory)  # so not while any thread still holds a view of it
        return data


def _mapped(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # fewer page faults, where the system has huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class Run:
    """Some of a file's bytes: on their way, in memory, on disk, or let go."""

    def __init__(self, span: range) -> None:
        self.span = span
        self.arrival: Future[None] | None = None
        self.data: Bytes | None = None
        self.slot: Slot | None = None
        self.was_reached = False
        self._read = Intervals()
        self._strips: set[range] = set()
        self._read_in_strips = 0

    @property
    def is_absent(self) -> bool:
        return self.data is None and not self.slot and not self.arrival

    @property
    def is_spent(self) -> bool:
        return self._read.size + self._read_in_strips >= len(self.span)

    def note_read(self, span: range, used: int) -> int:
        """How many of the `used` bytes are new. A strip, which is a few columns of each row, uses only some."""
        if used == len(span):
            return self._read.add(span.start, span.stop)
        if span in self._strips:
            return 0
        self._strips.add(span)
        self._read_in_strips += used
        return used

    def let_go(self) -> None:
        self.data = self.slot = None
        if self.is_spent:
            self._strips.clear()


class _Queue:
    """Runs, the least recently used first."""

    def __init__(self) -> None:
        self._runs: dict[Run, None] = {}
        self.size = 0

    def add(self, run: Run) -> None:
        self._runs[run] = None
        self.size += len(run.span)

    def discard(self, run: Run) -> None:
        if run in self._runs:
            del self._runs[run]
            self.size -= len(run.span)

    def __iter__(self) -> Iterator[Run]:
        return iter(self._runs)

    @property
    def oldest(self) -> Run:
        return next(iter(self._runs))


class RunStore:
    """For one thread at a time.

    A run with unread bytes moves to disk when memory is full. One that has been read through is spent, and is let go,
    unless the work has shown that it reads things twice.
    """

    def __init__(self) -> None:
        self.scratch = Scratch()
        self._unread, self._spent, self._unread_on_disk, self._spent_on_disk = self._queues = [
            _Queue() for _ in range(4)
        ]
        self._bytes_read = self._bytes_reread = 0

    @property
    def unread_bytes(self) -> int:
        """Of the runs in memory."""
        return self._unread.size

    def assume_rereads(self, count: int) -> None:
        """Keep spent runs at first, as if so many bytes had been read twice."""
        self._bytes_reread += count

    def note_read(self, run: Run, span: range, used: int) -> None:
        self._bytes_read += used
        self._bytes_reread += used - run.note_read(span, used)

    def touch(self, run: Run) -> None:
        """File it under what it now is, as the most recently used."""
        for queue in self._queues:
            queue.discard(run)
        if run.data is not None:
            (self._spent if run.is_spent else self._unread).add(run)
        elif run.slot:
            (self._spent_on_disk if run.is_spent else self._unread_on_disk).add(run)

    def shrink(self, unread_bytes: int, spent_bytes: int) -> None:
        """To so much memory."""
        rereads = self._bytes_reread * _READS_FOR_A_REREAD > self._bytes_read
        while self._spent.size > spent_bytes:
            (self._move_to_disk if rereads else self._let_go)(self._spent.oldest)
        while self._spent_on_disk.size > (_MOST_SPENT_ON_DISK if rereads else spent_bytes):
            self._let_go(self._spent_on_disk.oldest)
        while self._unread.size > unread_bytes:
            self._move_to_disk(self._unread.oldest)

    def _move_to_disk(self, run: Run) -> None:
        if not (slot := self.scratch.put(run.data)):
            others = itertools.chain(self._spent_on_disk, () if run.is_spent else self._unread_on_disk)
            if other := next((it for it in others if it.slot and it.slot.size == slot_size(len(run.span))), None):
                self._let_go(other)
                slot = self.scratch.put(run.data)
        run.data, run.slot = None, slot
        self.touch(run)

    def _let_go(self, run: Run) -> None:
        if run.slot:
            self.scratch.free(run.slot)
        run.let_go()
        self.touch(run)

    def close(self) -> None:
        for queue in self._queues:
            while queue.size:
                self._let_go(queue.oldest)
        self.scratch.close()
