"""`eval --layers`, against transformers run once for each group."""

import json
import shutil

import build
import numpy as np
import pytest
import torch
from build import L, cli, read
from random_models import MLA, MOE, save_random

from benchmarks.sizes import spearman, swept
from ckptconv import CkptconvError, calibrate, convert, evaluate

FOUR_LAYERS = {"num_hidden_layers": 4, "intermediate_size": 128}


def ranked(out, source, text):
    return {group.name: group.kl for group in evaluate(out, source, text, layers=True).layers}


@pytest.mark.parametrize("kind", ["llama", "phi3"])
def test_each_groups_cost_is_that_of_a_sweep(source, out, kind):
    text = build.with_tokenizer(save_random(source, kind, FOUR_LAYERS), 1024)
    convert(source, out, "int4")
    found, true = ranked(out, source, text), swept(source, out, text, 1024)
    assert list(found.values()) == sorted(found.values(), reverse=True)
    assert found.keys() == true.keys()
    assert np.median([abs(np.log(found[name] / true[name])) for name in true]) < 0.25
    assert sum(found.values()) == pytest.approx(sum(true.values()), rel=0.25)
    assert spearman(list(found.values()), [true[name] for name in found]) > 0.9


def test_routed_experts_are_one_group_and_damage_ranks_first(source, out):
    text = build.with_tokenizer(save_random(source, "deepseek_v3", MLA | MOE | {"num_hidden_layers": 3}))
    convert(source, out, "w8a8")
    before, experts = ranked(out, source, text), "model.layers.2.mlp.experts"
    assert {experts, "model.layers.2.mlp.shared_experts.gate_up_proj", f"{L}.self_attn.kv_b_proj"} < before.keys()
    build.rewrite(out, lambda it: [it[f"{experts}.{n}.down_proj.weight_scale"].mul_(1.4) for n in range(4)])
    after = ranked(out, source, text)
    assert next(iter(after)) == experts and after.pop(experts) > 100 * before.pop(experts)
    assert after == pytest.approx(before)


def test_experts_with_no_gate_are_run_and_ranked(tiny, source, out):
    shutil.copytree(tiny("NemotronHForCausalLM"), source)
    build.rewrite(source, lambda it: [it[key].add_(1) for key in it if "norm" in key])
    convert(source, out, "int4", engine="vllm")
    found = ranked(out, source, build.with_tokenizer(source, 64))
    assert any(name.endswith(".experts") and kl for name, kl in found.items())


@pytest.mark.parametrize(
    "options", [{"to": "ascend-w8a8"}, {"to": "w8a8"}, {"to": "fp8-channel", "rotate": True}], ids=str
)
def test_our_own_smoothing_and_rotation_are_no_cost(source, out, tmp_path, options):
    text = build.with_tokenizer(save_random(source, "qwen2", FOUR_LAYERS), 1024)
    if "rotate" in options:
        convert(source, out, text=text, **options)
    else:
        calibrate(source, calibration := tmp_path / "calibration.safetensors", text)
        convert(source, out, calibration=calibration, **options)
    result = evaluate(out, source, text, layers=True)
    assert sum(group.kl for group in result.layers) == pytest.approx(result.kl, rel=0.6)


def test_smoothing_that_left_no_record_is_refused(source, out, tmp_path):
    text = build.with_tokenizer(save_random(source, "llama", {}))
    smoothed = build.write(tmp_path / "smoothed", read(source), build.read_json(source))
    factors = {"post_attention_layernorm": 0.5, "mlp.gate_proj": 2, "mlp.up_proj": 2}
    build.rewrite(smoothed, lambda it: [it[f"{L}.{name}.weight"].mul_(factor) for name, factor in factors.items()])
    convert(smoothed, out, "w8a8")
    with pytest.raises(CkptconvError, match="cannot be ranked one by one"):
        evaluate(out, source, text, layers=True)


def test_the_ranking_is_printed_and_drawn(source, out, tmp_path):
    text = build.with_tokenizer(save_random(source, "llama", {}))
    convert(source, out, "fp8-channel", keep="*.o_proj")
    command = "eval", out, "--against", source, "--text", text
    groups = json.loads(cli(*command, "--layers", "--json").stdout)["layers"]
    assert len(groups) == 6 and {group["format"] for group in groups} == {"fp8-channel"}
    assert sum(it["bytes"] for it in groups) == sum(
        tensor.nbytes for name, tensor in read(out).items() if tensor.dtype == torch.float8_e4m3fn or "_scale" in name
    )
    assert groups[0]["name"] in cli(*command, "--html", page := tmp_path / "page.html").stdout
    assert "data:image/png" in page.read_text() and groups[-1]["name"] in page.read_text()
    cli(*command, "--html", source / "config.json", code=2)
