"""What a conversion did, or would do."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass, replace

from ckptconv.execution.encoding import ErrorSums
from ckptconv.execution.run import Done
from ckptconv.kernels.rounding import added
from ckptconv.planning.plan import EngineOutcome, LayerJob, Outcome, Plan


@dataclass(frozen=True)
class FormatSummary:
    """The layers of one format. Errors are relative RMS errors against the source, over a sample of rows."""

    format: str
    layers: int
    error: float | None = None  # None where nothing was rounded to it, or weights were moved on purpose
    worst_layer: str | None = None
    worst_error: float | None = None
    tuned_layers: int = 0  # those that hold an update under a step in size, and were rounded so as to keep it
    update_kept: float | None = None  # the share of that update which survives, if a sample is enough to tell


@dataclass(frozen=True)
class Rounding:
    """What `--text` gained."""

    tokens: int  # that it was fitted on
    held_back: int  # more tokens, which the two KL divergences are measured on
    kl: float  # of the source's next-token distribution from the output's
    plain_kl: float  # the same, before any linear was fitted
    fitted: int  # linears
    fallbacks: dict[str, list[str]]  # the other linears, by why they were rounded plainly
    experts: int  # routed ones that were to be fitted
    experts_with_few_tokens: int  # of those; they also took others of their layer's tokens
    experts_with_no_tokens: int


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
    bytes_free: int | None  # on the output's disk, before the run; None if that is not known
    bytes_resumed: int  # already written by an earlier run
    seconds: float
    formats: list[FormatSummary]
    layers: list[Outcome]
    engines: list[EngineOutcome]
    notes: list[str]
    rounding: Rounding | None = None  # if it was fitted on a text


def summarize_formats(plan: Plan, done: list[Done]) -> list[FormatSummary]:
    jobs = (job for shard in plan.shards for job in shard.jobs if isinstance(job, LayerJob))
    format_of = {job.target.name: job.format for job in jobs} if done else {}
    sums: dict[str, dict[str, ErrorSums]] = {}
    for task in done:
        for name, more in task.errors.items():
            layers = sums.setdefault(format_of[name], {})
            layers[name] = added(layers[name], more) if name in layers else more
    counts = Counter(outcome.format for outcome in plan.outcomes).most_common()
    found = [
        _summary(name, count, sums[name]) if name in sums else FormatSummary(name, count) for name, count in counts
    ]
    return [replace(it, error=None, worst_layer=None, worst_error=None) for it in found] if plan.text else found


def with_errors(plan: Plan, done: list[Done]) -> list[Outcome]:
    """Experts that were stacked on the way all have the error of their stack."""
    if plan.text or not done:
        return list(plan.outcomes)
    jobs = (job for shard in plan.shards for job in shard.jobs if isinstance(job, LayerJob))
    origins, sums = {job.target.name: job.pieces for job in jobs}, dict[str, ErrorSums]()
    for task in done:
        for target, more in task.errors.items():
            for name in {piece.layer.name for piece in origins[target]}:
                sums[name] = added(sums[name], more) if name in sums else more
    return [replace(it, error=sums[it.name].relative_error) if it.name in sums else it for it in plan.outcomes]


def _summary(name: str, count: int, layers: dict[str, ErrorSums]) -> FormatSummary:
    worst = max(layers, key=lambda layer: layers[layer].relative_error)
    total = functools.reduce(added, layers.values())
    tuned = len([sums for sums in layers.values() if sums.whole])
    kept = total.survival.share and round(total.survival.share, 3)
    return FormatSummary(name, count, total.relative_error, worst, layers[worst].relative_error, tuned, kept)
