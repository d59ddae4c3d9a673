"""What a conversion did, or would do."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from ckptconv.conversion.execution import Done
from ckptconv.conversion.plan import LayerJob, Outcome, Plan


@dataclass(frozen=True)
class FormatSummary:
    """The layers of one format. Errors are relative RMS errors against the source, over a sample of rows."""

    format: str
    layers: int
    error: float | None = None  # None where nothing was rounded to it
    worst_layer: str | None = None
    worst_error: float | None = None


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
    squares: dict[str, dict[str, tuple[float, float]]] = {}
    for task in done:
        for name, (error, size) in task.errors.items():
            layers = squares.setdefault(format_of[name], {})
            before = layers.get(name, (0.0, 0.0))
            layers[name] = before[0] + error, before[1] + size
    summaries = []
    for name, count in Counter(outcome.format for outcome in plan.outcomes).most_common():
        if layers := squares.get(name, {}):
            worst = max(layers, key=lambda layer: _relative(*layers[layer]))
            overall = _relative(*map(math.fsum, zip(*layers.values(), strict=True)))
            summaries.append(FormatSummary(name, count, overall, worst, _relative(*layers[worst])))
        else:
            summaries.append(FormatSummary(name, count))
    return summaries


def _relative(error: float, size: float) -> float:
    # The last digits follow the order of the sums, which differs between devices.
    return round(math.sqrt(error / size), 8) if size else 0.0
