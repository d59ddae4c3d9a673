"""An output shard that is being filled."""

from __future__ import annotations

import threading
from pathlib import Path

from ckptconv.kernels.interface import HostArray
from ckptconv.storage.headers import Tensor
from ckptconv.storage.scatter import ScatterWriter
from ckptconv.storage.windows import Window


class Interrupted(Exception):
    """The run is ending, so this task is left undone."""


class ShardFile(ScatterWriter):
    """Writes by tensor, for one task."""

    def __init__(self, path: Path, offsets: dict[str, int], stopping: threading.Event) -> None:
        super().__init__(path)
        self._offsets, self._stopping = offsets, stopping

    def write_tensor(self, tensor: Tensor, start: int, data: HostArray) -> None:
        if self._stopping.is_set():
            raise Interrupted
        self.write(self._offsets[tensor.name] + start, data)

    def write_window(self, window: Window, top: int, left: int, data: HostArray) -> None:
        for start, run in window.runs(top, left, data):
            self.write_tensor(window.tensor, start, run)
