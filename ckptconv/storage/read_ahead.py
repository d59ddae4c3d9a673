"""Reading in long runs, each fetched once and ahead of need, where a read is slow to start, as on the hub."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from contextvars import ContextVar
from functools import cached_property

import numpy as np

from ckptconv.storage.computed import Computed
from ckptconv.storage.files import Buffer, File
from ckptconv.storage.headers import Tensor
from ckptconv.storage.intervals import Intervals
from ckptconv.storage.runs import Bytes, Memory, Run, RunStore
from ckptconv.storage.samples import samples
from ckptconv.storage.stopping import check_not_stopping, in_background, stopped_by, wait_for

_SMALL_TENSOR = 512 << 10
_RUNS_AHEAD = 4
_UNREAD_RUNS, _SPENT_RUNS = 3, 1  # for each thread
_SHARED_RUNS = 12  # at least, however few threads share them: one connection is often far slower than the link
_ASSUMED_REREADS = 32 << 20

_shared: ContextVar[ReadAhead | None] = ContextVar("read_ahead", default=None)
_is_first_of_two: ContextVar[bool] = ContextVar("is_first_of_two", default=False)


def shared_read_ahead() -> ReadAhead | None:
    return _shared.get()


@contextmanager
def _setting[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def sharing(ahead: ReadAhead | None) -> AbstractContextManager[None]:
    """Within it, each of this thread's readers uses that one, even those that computed tensors make for themselves."""
    return _setting(_shared, ahead)


def to_be_read_again() -> AbstractContextManager[None]:
    """What this thread reads within it is kept for a second pass."""
    return _setting(_is_first_of_two, True)


class ReadAhead:
    """For the threads of one pass over some files.

    `wanted` are the tensors that the pass will read, and None stands for all. A run covers any that are neighbours.
    They are looked at only if a file is remote.
    """

    def __init__(self, threads: int = 1, wanted: Iterable[Tensor] | None = None) -> None:
        self._threads, self._wanted_tensors = threads, wanted
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._runs: dict[File, list[Run]] = defaultdict(list)  # in order, and never overlapping
        self._store, self._memory = RunStore(), Memory()
        self._requests = 0
        self._most_unread = max(_UNREAD_RUNS * threads, _SHARED_RUNS) if threads > 1 else _UNREAD_RUNS
        if wanted is None:  # nor is it known how often they are read
            self._store.assume_rereads(_ASSUMED_REREADS)

    @cached_property
    def _wanted(self) -> dict[File | None, Intervals] | None:
        if self._wanted_tensors is None:
            return None
        wanted: dict[File | None, Intervals] = defaultdict(Intervals)
        for tensor in self._wanted_tensors:
            wanted[tensor.file].add(tensor.offset, tensor.offset + tensor.nbytes)
        is_opaque = any(isinstance(file, Computed) for file in wanted)  # which does not say what it is made from
        return None if is_opaque else wanted

    def read(self, tensor: Tensor, offset: int, out: Buffer, longest: int, columns: tuple[int, int] = (1, 1)) -> None:
        """Runs have at most `longest` bytes. Of a strip, only the first of each so many bytes in `columns` are used."""
        rest, origin = np.frombuffer(memoryview(out).cast("B"), np.uint8), offset

        def used_before(position: int) -> int:
            rows, within = divmod(position - origin, columns[1])
            return rows * columns[0] + min(within, columns[0])

        while len(rest):
            check_not_stopping()
            with self._lock:
                run = self._reach(tensor, offset, longest)
                arrival, data = run.arrival, run.data
                span = range(offset, min(offset + len(rest), run.span.stop))
                start, part = offset - run.span.start, rest[: len(span)]
                if not arrival:
                    if run.slot:
                        self._store.scratch.read_into(run.slot, start, part)
                    if not _is_first_of_two.get():
                        self._store.note_read(run, span, used_before(span.stop) - used_before(offset))
                    self._keep(run, longest)
            if arrival:
                wait_for(arrival)
                arrival.result()
                continue
            if data is not None:
                part[:] = data[start : start + len(span)]
            offset, rest = span.stop, rest[len(span) :]

    def _reach(self, tensor: Tensor, offset: int, longest: int) -> Run:
        """The run that holds that byte, with it and the next few on their way."""
        file = tensor.file
        assert file
        stretch = self._stretch(file, offset)
        if offset not in stretch:
            size = max(tensor.nbytes, _SMALL_TENSOR)  # the neighbours of a small one, scales mostly, are small too
            stretch = range(tensor.offset, min(tensor.offset + size, file.size))
        run = self._run_at(file, offset, stretch, longest)
        if not run.was_reached or run.is_absent:
            self._send_for(file, run, longest)
            run.was_reached = True
            self._send_ahead(file, run, stretch, longest)
        return run

    def _send_ahead(self, file: File, run: Run, stretch: range, longest: int) -> None:
        """For the next few runs. Threads that share one file need more, so one is added while memory allows."""
        most = self._most_unread
        for depth in range(most):
            is_extra = depth >= min(_RUNS_AHEAD, most - 1)
            held = self._requests + (self._store.unread_bytes // longest + 1 if is_extra else 0)
            start = run.span.stop
            stretch = stretch if start in stretch else self._stretch(file, start)
            if not stretch or held >= most:
                return
            run = self._run_at(file, max(start, stretch.start), stretch, longest)
            if not run.was_reached and run.is_absent:
                self._send_for(file, run, longest)
                if is_extra:
                    return

    def _stretch(self, file: File, offset: int) -> range:
        """The unbroken wanted bytes that hold that one, or else the next such."""
        if self._wanted is None:
            return range(file.size if offset < file.size else 0)
        return self._wanted[file].at_or_after(offset)

    def _run_at(self, file: File, offset: int, stretch: range, longest: int) -> Run:
        runs = self._runs[file]
        at = bisect_right(runs, offset, key=lambda run: run.span.start)
        if at and offset in runs[at - 1].span:
            return runs[at - 1]
        # Equal parts of the stretch, so that it does not matter which thread comes first, and none is a short remnant.
        size = -(-len(stretch) // -(-len(stretch) // longest))
        first = offset - (offset - stretch.start) % size
        start = max(first, runs[at - 1].span.stop if at else 0)
        stop = min(first + size, stretch.stop, runs[at].span.start if at < len(runs) else file.size)
        runs.insert(at, Run(range(start, stop)))
        return runs[at]

    def _send_for(self, file: File, run: Run, longest: int) -> None:
        """Unless it is here, or on its way."""

        def fetch() -> None:
            fetched: Bytes | None = None
            try:
                data = self._memory.take(len(run.span), longest)
                with stopped_by(self._closed), closing(file.open()) as handle:
                    samples.read_into(file, handle, run.span.start, data, keep=False)
                    handle.confirm()
                fetched = data
            finally:
                with self._lock:
                    run.arrival = None
                    self._requests -= 1
                    if not self._closed.is_set():
                        run.data = fetched
                        self._keep(run, longest)

        if run.is_absent:
            self._requests += 1
            run.arrival = in_background(fetch)

    def _keep(self, run: Run, longest: int) -> None:
        self._store.touch(run)
        self._store.shrink(self._most_unread * longest, _SPENT_RUNS * self._threads * longest)

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            self._store.close()
