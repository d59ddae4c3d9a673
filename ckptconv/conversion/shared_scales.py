"""Which linears get one scale between them."""

from __future__ import annotations

from ckptconv.conversion.plan import Job, LayerJob
from ckptconv.formats.layer import Piece
from ckptconv.model.groups import fused_name
from ckptconv.schemes import PER_TENSOR


def share_scales(jobs: list[Job], misplaced: set[str]) -> list[Job]:
    """One scale for each fused matrix that is scaled per tensor, or is among the `misplaced`.

    vLLM would requantize the first kind to its largest scale. The second reads the same however its blocks are cut.
    """
    groups: dict[str, dict[int, LayerJob]] = {}
    for at, job in enumerate(jobs):
        if isinstance(job, LayerJob) and job.mode == "encode" and job.target.scheme:
            group = fused_name(job.target.name)
            if job.target.scheme.block == PER_TENSOR or group in misplaced:
                groups.setdefault(group, {})[at] = job
    shared = list(jobs)
    for members in groups.values():
        pieces: tuple[Piece, ...] = tuple(piece for job in members.values() for piece in job.pieces)
        for at, job in members.items():
            shared[at] = job._replace(shares_scale_with=pieces)
    return shared
