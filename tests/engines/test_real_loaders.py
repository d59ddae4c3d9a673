"""A sample of `make audit`: the engines' own loaders judge what we write, and what `verify` says of it."""

import json
from collections import Counter

import build
import pytest
import torch
from loaders import audit, derive, tiny_models
from loaders.judge import Judge

from ckptconv import convert
from ckptconv.engines.architectures import DATA

pytestmark = pytest.mark.engines

SAMPLE = [
    "DeepseekV3ForCausalLM",
    "FalconH1ForCausalLM",
    "Gemma3ForConditionalGeneration",
    "GraniteMoeForCausalLM",
    "LlamaForCausalLM",
    "MixtralForCausalLM",
    "Qwen3VLMoeForConditionalGeneration",
]
EACH_ENGINE = [pytest.param(engine, marks=pytest.mark.xdist_group(engine)) for engine in audit.CARDS]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("engines")


@pytest.mark.parametrize("engine", EACH_ENGINE)
def test_verify_agrees_with_the_engine(engine, work):
    trials = list(audit.audit(engine, work, SAMPLE))
    assert [trial for trial in trials if trial[1] in audit.FAULTS] == []
    counts = Counter(result for _, result, _ in trials)
    assert counts["both pass"] > 50 and counts["both fail"] > 5


@pytest.mark.parametrize("engine", EACH_ENGINE)
def test_the_data_is_what_the_engine_does(engine, work):
    shipped = {json.loads(line)["architecture"]: line for line in (DATA / f"{engine}.jsonl").read_text().splitlines()}
    names = ["GraniteMoeForCausalLM", "LlamaForCausalLM"]
    assert derive.lines_for(engine, work, names) == {name: shipped[name] for name in names}


def _swap(tensors, first, second):
    tensors[first], tensors[second] = tensors[second], tensors[first]


UP, GATE = (f"{build.L}.mlp.experts.3.{leaf}_proj.weight" for leaf in ("up", "gate"))
PLANTED = {
    "a lost scale": lambda tensors: tensors.pop(f"{UP}_scale_inv"),
    "gate and up swapped": lambda tensors: _swap(tensors, GATE, UP),
    "one block's scale doubled": lambda tensors: tensors[f"{UP}_scale_inv"][-1, -1].mul_(2),
    "a norm changed": lambda tensors: tensors["model.norm.weight"].mul_(2),
    "codes as floats": lambda tensors: tensors.update({UP: tensors[UP].to(torch.bfloat16) / 4}),
}


@pytest.mark.parametrize("engine", EACH_ENGINE)
def test_the_judge_sees_planted_faults(engine, work, tmp_path):
    source = tiny_models.cached("Qwen3MoeForCausalLM", "aligned", work)
    tp = 1 if engine == "transformers" else 2
    with Judge(engine, derive.CARDS[engine]) as judge:
        convert(source, tmp_path / "sound", "fp8-block")
        assert judge.check(tmp_path / "sound", source, tp)["outcome"] == "loads"
        for name, plant in PLANTED.items():
            convert(source, tmp_path / name, "fp8-block")
            build.rewrite(tmp_path / name, plant)
            assert judge.check(tmp_path / name, source, tp)["outcome"] in ("misreads", "refuses"), name
