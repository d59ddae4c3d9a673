"""Journalling finished tasks in the background, so that no worker waits for a flush."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any, Self

from ckptconv.storage.staging import Staging

SECONDS_BETWEEN_FLUSHES = 2.0


class Journal:
    def __init__(self, staging: Staging) -> None:
        self._staging = staging
        self._waiting: deque[tuple[str, Any]] = deque()
        self._closing = threading.Event()
        self._failure: OSError | None = None
        self._thread = threading.Thread(target=self._keep_flushing, name="ckptconv-journal", daemon=True)

    def add(self, written: str, entry: Any) -> None:
        if self._failure:
            raise self._failure
        self._waiting.append((written, entry))

    def _keep_flushing(self) -> None:
        try:
            is_last = False
            while not is_last:
                is_last = self._closing.wait(SECONDS_BETWEEN_FLUSHES)
                if batch := [self._waiting.popleft() for _ in range(len(self._waiting))]:
                    self._staging.record([entry for _, entry in batch], {name for name, _ in batch})
        except OSError as error:  # after a failed flush the kernel may drop the pages, so journal nothing more
            self._failure = error

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._closing.set()
        self._thread.join()
        if self._failure and kind is None:
            raise self._failure
