"""What a conversion did, or would do."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from ckptconv.conversion.execution import Done
from ckptconv.conversion.plan import LayerJob, Outcome, Plan
from ckptconv.kernels.interface import HostArray
from ckptconv.kernels.rounding import Survival


@dataclass(frozen=True)
class FormatSummary:
    """The layers of one format. Errors are relative RMS errors against the source, over a sample of rows."""

    format: str
    layers: int
    error: float | None = None  # None where nothing was rounded to it
    worst_layer: str | None = None
    worst_error: float | None = None
    tuned_layers: int = 0  # those that hold an update under a step in size, and were rounded so as to keep it
    update_kept: float | None = None  # the share of that update which survives, if a sample is enough to tell


@dataclass(frozen=True)
class Conversion:
    source: str
    output: str
    dry_run: bool
    dialect: str | None  # None for a float checkpoint
    device: str
    tensors: int
    shards: int
    bytes_read: int
    bytes_written: int  # and so the disk space needed
    bytes_free: int  # on the output's disk, before the run
    bytes_resumed: int  # already written by an earlier run
    seconds: float
    formats: list[FormatSummary]
    layers: list[Outcome]
    notes: list[str]


def summarize_formats(plan: Plan, done: list[Done]) -> list[FormatSummary]:
    jobs = (job for shard in plan.shards for job in shard.jobs if isinstance(job, LayerJob))
    format_of = {job.target.name: job.format for job in jobs} if done else {}
    sums: dict[str, dict[str, HostArray]] = {}
    for task in done:
        for name, more in task.errors.items():
            layers = sums.setdefault(format_of[name], {})
            layers[name] = np.add(layers.get(name, 0.0), more)
    counts = Counter(outcome.format for outcome in plan.outcomes).most_common()
    return [_summary(name, count, sums[name]) if name in sums else FormatSummary(name, count) for name, count in counts]


def _summary(name: str, count: int, sums: dict[str, HostArray]) -> FormatSummary:
    errors = {layer: _relative(*own[:2].tolist()) for layer, own in sums.items()}
    worst = max(errors, key=errors.__getitem__)
    error, size, *rest = np.sum(list(sums.values()), 0).tolist()
    survival, tuned = Survival(*rest), sum(bool(Survival(*own[2:]).whole) for own in sums.values())
    kept = survival.share and round(survival.share, 3)
    return FormatSummary(name, count, _relative(error, size), worst, errors[worst], tuned, kept)


def _relative(error: float, size: float) -> float:
    # The last digits follow the order of the sums, which differs between devices.
    return round(math.sqrt(error / size), 8) if size else 0.0
