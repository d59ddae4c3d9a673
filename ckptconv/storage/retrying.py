"""Riding out an outage of a server."""

from __future__ import annotations

import logging
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError

from ckptconv.storage.stopping import pause, unless_stopped

FIRST_WAIT_SECONDS = 1.0
OUTAGE_SECONDS = 600.0
_LONGEST_BACKOFF = 16  # first waits
_SECONDS_BETWEEN_WARNINGS = 30.0

_log = logging.getLogger(__name__)


class _Warnings:
    """All threads meet the same outage, so one line now and then speaks for them."""

    def __init__(self) -> None:
        self._lock, self._due = threading.Lock(), 0.0

    def add(self, cause: str, wait: float) -> None:
        with self._lock:
            if (now := time.monotonic()) < self._due:
                return
            self._due = now + _SECONDS_BETWEEN_WARNINGS * FIRST_WAIT_SECONDS
        _log.warning("%s; trying again in %.0f s", cause, wait)


_warnings = _Warnings()


def patiently[T](
    request: Callable[[], T],
    may_pass: Callable[[Exception], bool],
    *,
    cause: Callable[[Exception], str] = lambda error: f"a request failed with {type(error).__name__}",
    asked_wait: Callable[[Exception], float] = lambda _: 0.0,
) -> T:
    """Its result. An error is raised at once unless it may pass, and else once the outage has lasted too long.

    `cause` words an error for the warning that says why the run waits, so it must leave out secrets. `asked_wait` gives
    the seconds that the server asked for.

    Ctrl-C ends a wait of the main thread. Another thread joins in by working within `stopping.stopped_by(event)`, as
    those of `Workers` do: once the event is set, this raises `CancelledError`. Each try runs on a daemon thread, so
    that one which hangs is left behind, and may still reach the server afterwards.
    """
    backoff, deadline = 1, None
    while True:
        try:
            return unless_stopped(request)
        except Exception as error:
            deadline = deadline or time.monotonic() + OUTAGE_SECONDS
            left = deadline - time.monotonic()
            if isinstance(error, CancelledError) or left <= 0 or not may_pass(error):
                raise
            # The spread keeps threads and machines from all coming back at one moment.
            wait = min(asked_wait(error) + FIRST_WAIT_SECONDS * backoff * random.uniform(0.75, 1), left)
            _warnings.add(cause(error), wait)
        pause(wait)
        backoff = min(2 * backoff, _LONGEST_BACKOFF)
