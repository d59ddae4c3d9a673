"""Giving linears one scale between them."""

from __future__ import annotations

from ckptconv.conversion.plan import Job, LayerJob
from ckptconv.model.groups import fused_name


def share_scales(jobs: list[Job], fused_names: set[str]) -> list[Job]:
    """The jobs, with one scale throughout each of those fused matrices, unless its codes are only copied."""
    groups: dict[str, dict[int, LayerJob]] = {}
    for at, job in enumerate(jobs if fused_names else ()):
        if isinstance(job, LayerJob) and job.mode == "encode" and (name := fused_name(job.target.name)) in fused_names:
            groups.setdefault(name, {})[at] = job
    shared = list(jobs)
    for members in groups.values():
        pieces = tuple(piece for job in members.values() for piece in job.pieces)
        priors = tuple(job.prior.whole() for job in members.values() if job.prior)
        for at, job in members.items():
            shared[at] = job._replace(shares_scale_with=pieces, shared_priors=priors)
    return shared
