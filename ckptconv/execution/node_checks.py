"""What a node of a cluster must reach before it is given work."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from ckptconv.errors import CkptconvError
from ckptconv.execution.run import Work
from ckptconv.planning.plan import Job, TensorJob
from ckptconv.storage.files import File, LocalFile, read_range
from ckptconv.storage.headers import Tensor

_SHARE_PATHS = "mount the source and the output's folder at the same paths on every node"


class Unfit(NamedTuple):
    cause: str  # it follows the node's name
    hint: str


class Needs(NamedTuple):
    sources: list[File]
    shard: Path | None = None  # one of those to write, if the nodes share the output
    marker: Path | None = None  # it tells a shared folder from one of the same name that an earlier run left

    def unmet(self) -> Unfit | None:
        for file in self.sources:
            try:
                read_range(file, 0, 1)
            except CkptconvError as error:
                if isinstance(file, LocalFile):
                    return Unfit(f"cannot see {file.label}", _SHARE_PATHS)
                return Unfit(f"cannot see {file.label} ({error.faults[0].message})", error.faults[0].hint)
        if self.marker and not os.path.exists(self.marker):
            return Unfit(f"cannot see {self.shard}", _SHARE_PATHS)
        if self.shard and not os.access(self.shard, os.W_OK):
            return Unfit(f"cannot write {self.shard}", _SHARE_PATHS)
        return None


@contextmanager
def needs_of(works: list[Work], *, shares_output: bool) -> Iterator[Needs]:
    tensors = (tensor for work in works for job in work.shard.jobs for tensor in _inputs(job))
    files = dict.fromkeys(tensor.file for tensor in tensors if tensor and tensor.file)
    remote = [file for file in files if not isinstance(file, LocalFile)]
    sources: list[File] = [*(file for file in files if isinstance(file, LocalFile)), *remote[:1]]
    if not (shares_output and works):
        yield Needs(sources)
        return
    # Beside the staged checkpoint and not in it, so that one which a kill leaves is never published.
    shard = works[0].path
    marker = shard.parents[len(Path(works[0].shard.name).parts)] / f".run-{uuid.uuid4().hex}"
    marker.touch()
    try:
        yield Needs(sources, shard, marker)
    finally:
        marker.unlink(missing_ok=True)


def _inputs(job: Job) -> list[Tensor | None]:
    return [job.source, job.factors] if isinstance(job, TensorJob) else [piece.layer.weight for piece in job.pieces]
