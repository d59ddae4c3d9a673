"""Saves and families that a check for the usual model would pass, or would fail, wrongly."""

import shutil

import build
import pytest
import torch
from build import L, random, rewrite, write

from ckptconv import verify


def errors(folder, **options):
    return [found for found in verify(folder, **options).findings if found.severity == "error"]


def test_a_save_whose_shards_were_never_gathered_fails(source):
    tensors, config = build.model(layers=1)
    write(source, {name: t.flatten()[:0] if t.ndim == 2 else t for name, t in tensors.items()}, config)
    assert any("_proj" in found.message for found in errors(source))


@pytest.mark.parametrize("lost", ["embed_tokens", "language_model.norm"])
def test_a_model_of_several_parts_needs_its_ends(tiny, source, lost):
    shutil.copytree(tiny("Qwen3_5ForConditionalGeneration"), source)
    assert errors(source) == []
    rewrite(source, lambda tensors: tensors.pop(f"model.language_model.{lost.rpartition('.')[2]}.weight"))
    assert any(lost.rpartition(".")[2] in found.message for found in errors(source))


def test_draft_layers_may_have_fewer_experts(source):
    counts = {"layers.0": 3, "mtp.0": 1}
    names = [f"{at}.ffn.experts.{e}.w{p}.weight" for at, count in counts.items() for e in range(count) for p in "123"]
    text = {"num_hidden_layers": 1, "num_nextn_predict_layers": 1, "n_routed_experts": 3, "dspark_n_routed_experts": 1}
    assert errors(write(source, {name: random(128, 128) for name in names}, {"text_config": text})) == []


def test_each_rank_may_take_a_whole_chunk_of_a_chunked_qkv(source):
    name = f"{L}.self_attn.qkv_proj.weight"
    config = {"attention_projection_layout": "fused_qkv", "num_attention_heads": 4, "num_key_value_heads": 2}
    tensors = {name: build.ones(1408, 256), f"{name}_scale_inv": torch.ones(12, 2)}
    assert errors(write(source, tensors, config | {"head_dim": 192}, quantization=build.FP8), tp=2) == []


@pytest.mark.parametrize("damage", [lambda tensors, name: tensors[name].zero_(), dict.pop], ids=["zeroed", "lost"])
def test_w4a8_needs_its_scale_bias(fixtures, source, damage):
    shutil.copytree(fixtures / "modelslim-w4a8-moe", source, copy_function=shutil.copyfile)
    assert errors(source, engine="vllm-ascend") == []
    rewrite(source, lambda tensors: damage(tensors, min(name for name in tensors if name.endswith("scale_bias"))))
    assert any("scale_bias" in found.message for found in errors(source, engine="vllm-ascend"))


def test_experts_may_come_in_several_sizes(source):
    tensors, config = build.model(experts=2, layers=1)
    assert errors(write(source, tensors, config | {"intermediate_size": 64, "moe_intermediate_size": [384, 128]})) == []
