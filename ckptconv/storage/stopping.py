"""Letting threads that wait for a server give up as soon as their run is stopping."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

_GLANCE_SECONDS = 0.05
_events: ContextVar[tuple[threading.Event, ...]] = ContextVar("stopping", default=())


@contextmanager
def stopped_by(event: threading.Event) -> Iterator[None]:
    """Within it, this thread's waits raise `CancelledError` once the event is set. The main thread has Ctrl-C."""
    token = _events.set((*_events.get(), event))
    try:
        yield
    finally:
        _events.reset(token)


def check_not_stopping() -> None:
    if any(event.is_set() for event in _events.get()):
        raise CancelledError


def pause(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check_not_stopping()
        time.sleep(min(left, _GLANCE_SECONDS))


def in_background[T](call: Callable[[], T]) -> Future[T]:
    """On a thread that stops with this one, and that nothing joins, since a hung socket cannot be interrupted."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(run,), name="ckptconv-request", daemon=True).start()
    return future


def wait_for(future: Future[Any]) -> None:
    while not future.done():
        check_not_stopping()
        wait([future], _GLANCE_SECONDS)


def unless_stopped[T](call: Callable[[], T]) -> T:
    """Its result. If the run stops first, the call is left behind, and any waits of its own end."""
    check_not_stopping()
    abandoned = threading.Event()
    try:
        with stopped_by(abandoned):
            future = in_background(call)
        wait_for(future)
        return future.result()
    finally:
        abandoned.set()
