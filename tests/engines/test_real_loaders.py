"""A sample of `make audit`: the engines' own loaders judge what we write, and what `verify` says of it."""

import json
import shutil
from collections import Counter
from contextlib import ExitStack

import build
import foreign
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
FOUR_BIT = [
    ("a100", {"to": "int4", "block": "1x32", "signed_scales": True}),
    ("h100", {"to": "int4"}),
    ("h100", {"to": "mxfp4"}),
    ("h100", {"to": "w4afp8", "input_scale": 2}),
    ("h100", {"to": "nvfp4a16"}),
    ("h100", {"to": "nvfp4a16", "dialect": "modelopt"}),
    ("b200", {"to": "nvfp4", "input_scale": 1}),
    ("b200", {"to": "nvfp4", "input_scale": 1, "dialect": "modelopt"}),
]
FOUR_BIT_FOR_NPUS = [("910b", {"to": "ascend-w4a8"}), ("950", {"to": "ascend-mxfp4"}), ("910b", {"to": "ascend-w4a8"})]
FITTED = [
    ("a100", {"to": "int4", "block": "1x32", "signed_scales": True}),
    ("h100", {"to": "nvfp4a16", "rotate": True}),
    ("h100", {"to": "fp8-channel"}),
]
FITTED_FOR_NPUS = [("910b", {"to": "ascend-w4a8", "rotate": True})]
CANNOT_BE_POSED = ("sglang", "b200", "DeepseekV3ForCausalLM")  # it queries a real driver through NVML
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


@pytest.mark.parametrize("engine", EACH_ENGINE[:3])
def test_every_rank_gets_the_stored_weights_in_each_four_bit_format(engine, work, tmp_path):
    """The source is an FP8 release, whose other linears keep 8 bits wherever the engine takes that."""
    with ExitStack() as stack:
        judges = {card: stack.enter_context(Judge(engine, card)) for card in audit.CARDS[engine]}
        for name in ("LlamaForCausalLM", "DeepseekV3ForCausalLM"):
            convert(tiny_models.cached(name, "four heads", work), release := tmp_path / name, "fp8-block")
            for number, (card, options) in enumerate(FOUR_BIT_FOR_NPUS if engine == "vllm-ascend" else FOUR_BIT):
                has_no_experts_for_it = options["to"] == "w4afp8" and name == "LlamaForCausalLM"
                if has_no_experts_for_it or (engine, card, name) == CANNOT_BE_POSED:
                    continue
                out, floats = tmp_path / f"{name}-{number}", tmp_path / f"{name}-{number}-bf16"
                convert(release, out, engine=engine, gpu=card, tp=2, **options)
                convert(out, floats, "bf16", engine=engine)
                answers = judges[card].check_every_rank(out, floats, 2, ep=number % 3 == 2 and "Deep" in name)
                assert [answer["outcome"] for answer in answers] == ["loads"] * 2, (name, options, answers)


@pytest.mark.parametrize("engine", EACH_ENGINE[:3])
def test_every_rank_gets_the_weights_that_were_fitted_on_a_text(engine, work, tmp_path):
    with ExitStack() as stack:
        judges = {card: stack.enter_context(Judge(engine, card)) for card in audit.CARDS[engine]}
        for name in ("LlamaForCausalLM", "DeepseekV3ForCausalLM"):
            source = shutil.copytree(tiny_models.cached(name, "four heads", work), tmp_path / name)
            # Norms near zero would leave the KL at rounding noise, and whether a fit wins would depend on the CPU.
            build.rewrite(source, lambda it: [it[key].add_(1) for key in it if key.endswith("norm.weight")])
            text = build.with_tokenizer(source, 128)
            text.write_text(text.read_text() * 8)  # so that a fit carries over to the tokens that are held back
            for number, (card, options) in enumerate(FITTED_FOR_NPUS if engine == "vllm-ascend" else FITTED):
                out, floats = tmp_path / f"{name}-{number}", tmp_path / f"{name}-{number}-bf16"
                assert convert(source, out, text=text, engine=engine, gpu=card, tp=2, **options).rounding.fitted
                convert(out, floats, "bf16", engine=engine)
                answers = judges[card].check_every_rank(out, floats, 2)
                assert [answer["outcome"] for answer in answers] == ["loads"] * 2, (name, options, answers)


@pytest.mark.parametrize("engine", EACH_ENGINE[:1])  # SGLang repacks zero points with its compiled library
def test_every_rank_gets_the_weights_of_a_repacked_awq_release(engine, work, tmp_path):
    with Judge(engine, "h100") as judge:
        for name in ("LlamaForCausalLM", "DeepseekV3ForCausalLM"):
            model, (awq, out, floats) = (
                tiny_models.cached(name, "four heads", work),
                (tmp_path / f"{name}-{it}" for it in range(3)),
            )
            foreign.release(awq, "awq", build.read(model), build.read_json(model), size=128)
            build.rewrite(awq, lambda it: it.update({key: it[key].bfloat16() for key in it if key.endswith("scales")}))
            convert(awq, out, "int4", engine=engine, gpu="h100", tp=2)
            convert(awq, floats, "bf16", engine=engine)
            answers = judge.check_every_rank(out, floats, 2)
            assert [answer["outcome"] for answer in answers] == ["loads"] * 2, (name, answers)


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
