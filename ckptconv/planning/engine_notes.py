"""What engines will make of an output: the rules that `verify` runs, run over its draft."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.engines.catalog import usual_engines
from ckptconv.engines.deployment import Deployment, stands_for_its_kind
from ckptconv.engines.misplaced import have_one_scale
from ckptconv.engines.verdicts import check_formats
from ckptconv.formats.layer import FrozenParts, Layer
from ckptconv.planning.draft import Draft
from ckptconv.planning.plan import LayerJob, ScalesFrom


def engine_notes(source: Checkpoint, draft: Draft) -> Iterator[str]:
    if source.config.exists:  # without which nothing loads it, as another note says
        deployment = deployment_of(source, draft)
        for engine in usual_engines(draft.dialect):
            for fault in check_formats(deployment, engine):
                yield f"{fault.message}. For {engine.title}, {fault.hint}."


def deployment_of(source: Checkpoint, draft: Draft) -> Deployment:
    """The output, as `Deployment.of` will find it once it is written."""
    stored = {layer.weight.name: layer for layer in source.layers.values() if layer.scheme is None}
    layers, jobs = [], {}
    for job in draft.jobs:
        if isinstance(job, LayerJob):
            if stands_for_its_kind(job.target.name):
                layers.append(job.target)
                jobs[job.target.name] = job
        elif (layer := stored.get(job.target.name)) and stands_for_its_kind(layer.name):
            layers.append(layer._replace(parts=FrozenParts({"weight": job.target})))

    def will_have_one_scale(members: Iterable[Layer]) -> bool:
        return _will_have_one_scale([jobs[layer.name] for layer in members if layer.scheme])

    location = source.folder.location
    return Deployment(
        location, source.config, draft.dialect, draft.dtype, source.tensors, tuple(layers), will_have_one_scale
    )


def _will_have_one_scale(jobs: list[LayerJob]) -> bool:
    policies = [job.scales for job in jobs if job.scales]
    if all(policy.origin is ScalesFrom.SOURCE for policy in policies):
        return have_one_scale(piece.layer for job in jobs for piece in job.pieces)
    return all(policy.shared_by for policy in policies)
