"""A pool of threads, each with its own kernels, buffers and open files."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Self

from ckptconv.checkpoint.bands import BandReader
from ckptconv.errors import Code, refusal
from ckptconv.kernels import devices
from ckptconv.storage.headers import Tensor
from ckptconv.storage.read_ahead import ReadAhead, sharing
from ckptconv.storage.stopping import stopped_by

# A second thread computes while the first waits for the disk; more than eight fill no disk any faster.
_FEWEST_THREADS, _MOST_THREADS = 2, 8
_WAITING_THREADS = 4
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def core_count() -> int:
    """A container may see all of a machine's cores, and be allowed the time of only a few."""
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # with no quota, the file says "max"
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        return min(visible, -(-quota // period))
    return visible


def thread_count(requested: int | None, *, mostly_waits: bool = False, mostly_computes: bool = False) -> int:
    """Threads beyond the cores get in each other's way, unless they spend their time waiting for reads."""
    if requested is not None and requested < 1:
        raise refusal(Code.BAD_OPTION, requested, f"cannot run on {requested} threads", "ask for 1 or more")
    count = max(core_count(), _WAITING_THREADS if mostly_waits else _FEWEST_THREADS)
    return requested or (count if mostly_computes else min(count, _MOST_THREADS))


class Workers:
    def __init__(
        self,
        device: str = "cpu",
        threads: int | None = None,
        *,
        sequential: bool = True,
        reader: type[BandReader] = BandReader,
        wanted: Iterable[Tensor] | None = None,
    ) -> None:
        """`wanted` are the tensors that will be read, if that is known, so that no others are fetched with them."""
        self.count = thread_count(threads, mostly_waits=not sequential)
        self.stopping = threading.Event()
        self._device, self._sequential, self._reader_type = device, sequential, reader
        self._ahead = ReadAhead(self.count, wanted) if sequential else None
        self._pool = ThreadPoolExecutor(self.count, "ckptconv")
        self._local = threading.local()
        self._readers: list[BandReader] = []

    def _call[Item, Result](self, work: Callable[[BandReader, Item], Result], item: Item) -> Result:
        if not hasattr(self._local, "reader"):
            self._local.reader = self._reader_type(devices.for_this_thread(self._device), sequential=self._sequential)
            self._readers.append(self._local.reader)
        try:
            with stopped_by(self.stopping), sharing(self._ahead):
                return work(self._local.reader, item)
        finally:  # a changed file also explains any other error
            self._local.reader.files.confirm()

    def submit[Item, Result](self, work: Callable[[BandReader, Item], Result], item: Item) -> Future[Result]:
        return self._pool.submit(self._call, work, item)

    def map[Item, Result](
        self, work: Callable[[BandReader, Item], Result], items: Iterable[Item], ahead: int = 4
    ) -> Iterator[Result]:
        """Results in order, with at most `ahead` items a thread started early."""
        started: deque[Future[Result]] = deque()
        for item in items:
            started.append(self.submit(work, item))
            if len(started) > ahead * self.count:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stopping.set()
        self._pool.shutdown(cancel_futures=True)
        if self._ahead:
            self._ahead.close()
        while self._readers:  # dropping them frees their buffers now, and not at some later collection
            self._readers.pop().close()


def batches[Item](items: Iterable[Item], size: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    """Runs of items of at most `limit` in all, unless one alone is larger."""
    batch: list[Item] = []
    total = 0
    for item in items:
        own = size(item)
        if batch and total + own > limit:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += own
    if batch:
        yield batch
