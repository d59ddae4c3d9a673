"""ModelSlim checkpoints, read and written."""

import json

import build
import pytest
import torch
from build import FP8, L, P, base, random, read, read_json, refused, write
from oracle import assert_same_bits
from safetensors.torch import save_file

from ckptconv import calibrate, convert, inspect, iter_tensors, verify

DESCRIPTION = "quant_model_description.json"


def write_modelslim(folder, kind, parts, config=None, floats=None, **description):
    tensors = {f"{P}.{suffix}": tensor for suffix, tensor in parts.items()}
    write(folder, tensors | (floats or {}), config)
    (folder / "model.safetensors").rename(folder / "quant_model_weights.safetensors")
    (folder / DESCRIPTION).write_text(
        json.dumps(dict.fromkeys(tensors, kind) | dict.fromkeys(floats or (), "FLOAT") | description)
    )
    return folder


def dynamic(**replaced):
    return {
        "weight": torch.full((4, 8), 2, dtype=torch.int8),
        "weight_scale": torch.full((4, 1), 0.25),
        "weight_offset": torch.zeros(4, 1),
    } | replaced


@pytest.mark.parametrize(
    "deq_scale", [torch.full((4,), 0.125), torch.full((4,), 0x3E000000), torch.full((4,), 0x3E000000 | 1 << 46)]
)
def test_a_static_layers_scale_comes_from_deq_scale(source, out, deq_scale):
    static = {
        "input_scale": torch.tensor([0.5]),
        "input_offset": torch.zeros(1),
        "quant_bias": torch.zeros(4, dtype=torch.int32),
        "deq_scale": deq_scale,
    }
    convert(write_modelslim(source, "W8A8", {"weight": dynamic()["weight"]} | static), out, "bf16")
    assert {name: tensor.unique().tolist() for name, tensor in read(out).items()} == {f"{P}.weight": [0.5]}
    assert not (out / DESCRIPTION).exists()


def test_offsets_are_subtracted(source):
    write_modelslim(source, "W8A16", dynamic(weight_offset=torch.full((4, 1), -2.0)))
    assert dict(iter_tensors(source))[f"{P}.weight"].unique().tolist() == [1]
    assert [finding.code for finding in verify(source).findings] == ["asymmetric-w8a16"]


def test_f16_scales_are_a_warning(source):
    result = verify(
        write_modelslim(source, "W8A8_DYNAMIC", dynamic(weight_scale=torch.ones(4, 1).half()), {"dtype": "float16"})
    )
    assert (result.ok, [finding.code for finding in result.findings]) == (True, ["f16-scale"])


def test_an_offline_rotation_is_kept_and_announced(source, out, tmp_path):
    marker = {"quarot": {"rotation_map": {"global_rotation": "optional/quarot.safetensors"}}}
    (write_modelslim(source, "W8A8_DYNAMIC", dynamic(), optional=marker) / "optional").mkdir()
    save_file({"global_rotation": torch.eye(8)}, source / "optional" / "quarot.safetensors")
    assert "rotated" in convert(source, out, "bf16").notes[0]
    assert inspect(source).rotation == inspect(out).rotation == "offline"
    convert(source, tmp_path / "ascend", "ascend-w8a16")
    assert read_json(tmp_path / "ascend", DESCRIPTION)["optional"] == marker
    original = write(tmp_path / "original", {f"{P}.weight": torch.full((4, 8), 0.5).bfloat16()})
    assert [finding.code for finding in verify(out, against=original).findings] == ["not-comparable"]


@pytest.mark.parametrize(
    ("kind", "floats", "description", "word"),
    [
        ("W8A8_DYNAMIC", {f"{L}.input_layernorm.bias": torch.ones(8)}, {}, "input_layernorm.bias"),
        ("W8A8_DYNAMIC", {f"{L}.self_attn.heads_rotation": torch.eye(2)}, {}, "heads_rotation"),
        ("W8A8_DYNAMIC", {f"{P}.div.mul_scale": torch.ones(8)}, {}, "mul_scale"),
        ("W8A8_DYNAMIC", {"rot.weight": torch.eye(8)}, {"is_rot_used": True}, "rot.weight"),
        ("W8A8_DYNAMIC", {}, {"metadata": {"quarot": {}}}, "metadata.quarot"),
        ("W4A4_FLATQUANT_DYNAMIC", {}, {}, "FLATQUANT"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(source, out, kind, floats, description, word):
    refused(write_modelslim(source, kind, dynamic(), {"rms_norm_eps": 1e-6}, floats, **description), out, word)


def test_the_defaults_satisfy_the_loader(source, out):
    floats = {"model.embed_tokens.weight": random(16, 256), "mtp.fc.weight": random(8, 8), f"{P}.bias": random(256)}
    mla = build.as_fp8(
        {f"{L}.self_attn.kv_b_proj.weight": random(128, 128), f"{L}.mlp.experts.0.up_proj.weight": random(128, 128)}
    )
    config = {"model_type": "deepseek_v3", "tie_word_embeddings": True}
    convert(write(source, base() | mla | floats, config, quantization=FP8), out, "ascend-w8a16")
    tensors, description = read(out), read_json(out, DESCRIPTION)

    assert {path.name for path in out.iterdir()} == {
        "config.json",
        DESCRIPTION,
        "quant_model_weights.safetensors",
        "quant_model_weights.safetensors.index.json",
    }
    assert "quantization_config" not in read_json(out)
    assert set(description) - set(tensors) == {"version", "model_quant_type", "metadata", "group_size", "optional"}
    assert [
        description[f"{name}.weight"]
        for name in (P, f"{L}.self_attn.kv_b_proj", f"{L}.mlp.experts.0.up_proj", "mtp.fc")
    ] == ["W8A16", "FLOAT", "W8A8_DYNAMIC", "FLOAT"]
    assert_same_bits(tensors["lm_head.weight"], floats["model.embed_tokens.weight"])
    assert_same_bits(tensors[f"{P}.bias"], floats[f"{P}.bias"].float())
    assert verify(out, against=source, engine="vllm-ascend").findings == []
    refused(
        source,
        out.with_name("b"),
        "requires kv_b_proj unquantized",
        to="ascend-w8a16",
        rules=["*.kv_b_proj=ascend-w8a16"],
    )
    refused(
        source, out.with_name("b"), "experts must be dynamic", to="ascend-w8a16", rules=["*.experts.*=ascend-w8a16"]
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("target", ["ascend-w8a8", "ascend-w8a8-mix"])
def test_the_stored_integers_compute_the_float_layer(source, out, tmp_path, small_bands, dtype, target):
    tensors, config = build.model(bias=True, layers=1, dtype=dtype)
    name = f"{L}.self_attn.q_proj"
    tensors[f"{name}.weight"][3] = 0  # its bias must survive all the same
    calibrate(write(source, tensors, config), tmp_path / "calibration", build.with_tokenizer(source))
    convert(source, out, target, calibration=tmp_path / "calibration", smooth=False)
    stored = {key.removeprefix(f"{name}."): tensor for key, tensor in read(out).items()}

    assert stored["deq_scale"].dtype == (torch.float32 if dtype == torch.bfloat16 else torch.int64)
    assert ("weight_scale" in stored) == target.endswith("mix")
    assert (
        stored["input_scale"] == stored["input_scale"].to(dtype).float() == stored[f"{L}.self_attn.v_proj.input_scale"]
    )
    deq_scale = stored["deq_scale"] if dtype == torch.bfloat16 else stored["deq_scale"].int().view(torch.float32)
    codes = torch.randint(-128, 128, (50, 256), generator=torch.Generator().manual_seed(0)).double()
    found = (codes @ stored["weight"].double().T + stored["quant_bias"]) * deq_scale
    wanted = (codes - stored["input_offset"]) * stored["input_scale"] @ tensors[f"{name}.weight"].double().T + tensors[
        f"{name}.bias"
    ]
    assert (found - wanted).norm() / wanted.norm() < 0.012
    assert found[0, 3].item() == pytest.approx(wanted[0, 3].item(), rel=1e-3)
    assert verify(out, against=source, engine="vllm-ascend").findings == []
