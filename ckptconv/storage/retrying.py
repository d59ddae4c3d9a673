"""Riding out an outage of a server."""

from __future__ import annotations

import time
from collections.abc import Callable

FIRST_WAIT_SECONDS = 1.0
OUTAGE_SECONDS = 600.0


def patiently[T](request: Callable[[], T], may_pass: Callable[[Exception], bool]) -> T:
    """Its result. An error is raised at once unless it may pass, and else once the outage has lasted too long."""
    wait, deadline = FIRST_WAIT_SECONDS, time.monotonic() + OUTAGE_SECONDS
    while True:
        try:
            return request()
        except Exception as error:
            if not may_pass(error) or time.monotonic() > deadline:
                raise
        time.sleep(wait)
        wait = min(2 * wait, 16 * FIRST_WAIT_SECONDS)
