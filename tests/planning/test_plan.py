"""A plan is a value: it cannot be changed, and the same request gives the same one."""

import dataclasses
import pickle

import build
import pytest
from build import FP8, write

from ckptconv.checkpoint.opening import open_checkpoint
from ckptconv.planning.plan import LayerJob, ScalesFrom
from ckptconv.planning.planner import Request, make_plan
from ckptconv.planning.recipe import Recipe


@pytest.fixture
def checkpoints(tmp_path):
    tensors, config = build.model(experts=2, layers=1)
    build.with_tokenizer(write(tmp_path / "float", tensors, config))
    write(tmp_path / "fp8", build.as_fp8(tensors), config, quantization=FP8)
    return open_checkpoint(tmp_path / "float"), open_checkpoint(tmp_path / "fp8")


@pytest.mark.parametrize("to", ["fp16", "fp8-tensor", "ascend-w8a8-dynamic", None])
def test_a_plan_is_frozen_throughout(checkpoints, to):
    floats, release = checkpoints
    request = Request(Recipe(to), like=None if to else release)
    plan = make_plan(floats, request)
    # A list, dict or ordinary dataclass anywhere in it would have no hash.
    assert hash(plan) == hash(make_plan(floats, request))
    assert pickle.loads(pickle.dumps(plan)) == plan
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.outcomes[0].format = "bf16"


def test_a_layers_parts_cannot_be_changed(checkpoints):
    (shard,) = make_plan(checkpoints[0], Request(Recipe("w8a8"))).shards
    parts = next(job for job in shard.jobs if isinstance(job, LayerJob)).target.parts
    with pytest.raises(TypeError):
        parts["scale"] = parts["weight"]
    with pytest.raises(TypeError):
        parts.pop("scale")


def test_each_job_has_its_scale_policy(checkpoints):
    floats, release = checkpoints

    def origins(source, request):
        jobs = [job for job in make_plan(source, request).shards[0].jobs if isinstance(job, LayerJob)]
        return {job.scales and job.scales.origin for job in jobs}

    assert origins(floats, Request(Recipe("fp8-block"))) == {ScalesFrom.PEAKS}
    assert origins(release, Request(Recipe("fp8-block"))) == {ScalesFrom.SOURCE}
    assert origins(floats, Request(like=release)) == {ScalesFrom.REFERENCE}
    assert origins(release, Request(Recipe("bf16"))) == {None}
