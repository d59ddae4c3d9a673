"""Cutting a shard's jobs into tasks, the unit of scheduling and of resuming."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckptconv.checkpoint.bands import Segment, runs_along_rows, segments_of, spans
from ckptconv.checkpoint.workers import batches
from ckptconv.formats.layer import Matrix
from ckptconv.planning.plan import Job, LayerJob, TensorJob
from ckptconv.schemes import WHOLE
from ckptconv.storage.headers import Tensor

TASK_BYTES = 32 << 20  # written; with what it reads, a task moves about 64 MB
_STEP_COST = 64 << 10  # a step takes as long as writing this much, however small it is


class Step(NamedTuple):
    job: Job
    matrix: int  # which of the target's
    span: range  # its rows as `oriented` gives them, or a plain tensor's bytes
    nbytes: int


def oriented(job: LayerJob, index: int) -> tuple[Matrix, list[Segment]]:
    """A target matrix and its sources. If both are stored transposed, both are flipped, and no data is."""
    target, start = job.target.matrix(index), index * job.target.matrix_rows
    pieces = job.pieces
    if len(pieces) > 1:  # skip to the matrix's own: a stack's pieces are all of one height
        skipped = start // pieces[0].rows
        pieces, start = pieces[skipped:], start - skipped * pieces[0].rows
    segments = segments_of(pieces, start, start + target.rows)
    source = segments[0].matrix
    both_transposed = target.weight.transposed and source.weight.transposed
    is_whole = len(segments) == 1 and source.rows == target.rows and not segments[0].transforms
    if both_transposed and is_whole and runs_along_rows(source) and runs_along_rows(target):
        return target.flipped(), [Segment(source.flipped(), 0, source.cols)]
    return target, segments


def steps_of(job: Job) -> Iterator[Step]:
    if isinstance(job, TensorJob):
        for span in spans(range(job.target.nbytes), TASK_BYTES) if job.target.nbytes else [range(0)]:
            yield Step(job, 0, span, len(span))
        return
    layer = job.target
    for index in range(layer.stack * layer.chunks):
        rows, cols, side = layer.matrix_rows, layer.cols, layer.scheme.unit.rows if layer.scheme else WHOLE
        if layer.transposed:
            target, _ = oriented(job, index)
            rows, cols, side = target.rows, target.cols, target.block.rows
        side, row_bytes = side if side < WHOLE else 1, cols * layer.element.bits // 8
        for span in spans(range(rows), max(TASK_BYTES // row_bytes // side, 1) * side):
            yield Step(job, index, span, len(span) * row_bytes)


def sources_of(jobs: Iterable[Job]) -> Iterator[Tensor]:
    """The stored tensors that these are made from, some more than once. A reference's weights are seldom read."""
    for job in jobs:
        if isinstance(job, TensorJob):
            yield from filter(None, (job.source, job.factors))
            continue
        for piece in job.pieces:
            yield from piece.layer.parts.values()
            yield from (transform.factors for transform in piece.transforms)
            for update in piece.layer.updates:
                yield from (update.left.tensor, update.right.tensor)
        if job.bias:
            yield from sources_of([job.bias])
        if job.scales and job.scales.reference:
            yield from (tensor for part, tensor in job.scales.reference.parts.items() if part != "weight")


def tasks_of(jobs: Iterable[Job]) -> Iterator[list[Step]]:
    """The same tasks on every run, whatever the threads or the device."""
    return batches((step for job in jobs for step in steps_of(job)), lambda s: s.nbytes + _STEP_COST, TASK_BYTES)
