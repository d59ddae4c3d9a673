"""Checkpoints that llm-compressor, auto-round and msmodelslim wrote."""

import hashlib
import re

import pytest
import torch
from build import layout_of, read, read_json, refused
from oracle import assert_same_tensors

from ckptconv import calibrate, convert, evaluate, inspect, iter_tensors, verify

COMPRESSED = "fp8-block fp8-block-moe fp8-channel fp8-tensor-static int8-dynamic int8-static mxfp8 mxfp4 nvfp4 w4a16"
MODELSLIM = (
    "w8a8 w8a8-dynamic w8a8-mix w8a16 w8a8-mxfp8 w8a8-fp16 w8a8-mix-kvc8 w8a8-moe w4a8-moe v0-w8a8 v0-w8a16-asym"
)
ROUNDED = [
    "hf-fp8-block",
    *(f"ct-{name}" for name in COMPRESSED.split()),
    *(f"modelslim-{name}" for name in MODELSLIM.split()),
]
DESCRIPTION = "quant_model_description.json"


def source_of(folder):
    return folder.with_name(re.search(r"Source: (?:\.\./)?([\w-]+)", (folder / "ORIGIN.txt").read_text())[1])


def error(folder, source):
    found, wanted = (dict(iter_tensors(path, torch.float32)) for path in (folder, source))
    return sum((found[name] - tensor).square().sum() for name, tensor in wanted.items())


@pytest.mark.parametrize("name", [*ROUNDED, "modelslim-quarot-moe", "modelslim-source-fp16"])
def test_bf16_matches_the_expected_hashes(fixtures, out, name):
    convert(fixtures / name, out, "bf16")
    found = {
        key: (list(t.shape), hashlib.sha256(t.view(torch.uint8).numpy()).hexdigest()) for key, t in read(out).items()
    }
    assert found == {
        key: (entry["shape"], entry["sha256"])
        for key, entry in read_json(fixtures / name, "expected.json")["tensors"].items()
    }
    assert verify(fixtures / name).ok


@pytest.mark.parametrize("name", ROUNDED)
def test_each_is_within_its_bound_and_converts_onward(fixtures, out, name):
    assert verify(fixtures / name, against=source_of(fixtures / name)).ok
    for target in ("fp8-channel" if name.endswith("moe") else "fp8-block", "ascend-w8a8-dynamic"):
        convert(fixtures / name, out, target, overwrite=True)
        assert verify(out, against=fixtures / name).findings == []


def test_norm_biases_are_sound_but_not_convertible(fixtures, out):
    assert verify(fixtures / "modelslim-v0-mix-normbias").ok
    refused(fixtures / "modelslim-v0-mix-normbias", out, "input_layernorm.bias")


@pytest.mark.parametrize(
    "name", [*ROUNDED[:11], "modelslim-w8a8-dynamic", "modelslim-w8a8-mxfp8", "modelslim-w4a8-moe"]
)
def test_to_bf16_and_back_like_the_original(fixtures, tmp_path, out, name):
    convert(fixtures / name, tmp_path / "bf16", "bf16")
    convert(tmp_path / "bf16", out, like=fixtures / name)
    ours, theirs = read(out), read(fixtures / name)
    for key in [key for key in theirs if key.endswith("scale_bias")]:  # sums, which depend on their order
        torch.testing.assert_close(ours.pop(key), theirs.pop(key), rtol=0, atol=1e-4)
    assert_same_tensors(ours, theirs)
    assert read_json(out) == read_json(fixtures / name)


@pytest.mark.parametrize(
    ("name", "target"),
    [
        ("w8a8-dynamic", "ascend-w8a8-dynamic"),
        ("w8a16", "ascend-w8a16"),
        ("w8a8-mxfp8", "ascend-mxfp8"),
        ("w8a8", "ascend-w8a8"),
        ("w8a8-mix", "ascend-w8a8-mix"),
        ("w8a8-fp16", "ascend-w8a8"),
        ("w8a8-moe", "ascend-w8a8"),
        ("w4a8-moe", "ascend-w4a8"),
    ],
)
def test_our_layout_is_msmodelslims_with_no_more_error(fixtures, tmp_path, out, name, target):
    theirs = fixtures / f"modelslim-{name}"
    source, description = source_of(theirs), read_json(theirs, DESCRIPTION)
    options = {
        "keep": [
            key.removesuffix(".weight")
            for key, kind in description.items()
            if kind == "FLOAT" and key.endswith("_proj.weight")
        ]
    }
    if target in ("ascend-w8a8", "ascend-w8a8-mix"):
        calibrate(source, tmp_path / "calibration", theirs / "ORIGIN.txt", max_tokens=256)
        options |= {"calibration": tmp_path / "calibration", "smooth": False, "max_static_error": 1}
    convert(source, out, target, **options)
    assert layout_of(out) == layout_of(theirs)
    assert read_json(out, DESCRIPTION) == description
    assert error(out, source) <= error(theirs, source)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("w4a16", {"to": "int4", "block": "1x128"}),
        ("nvfp4", {"to": "nvfp4", "input_scale": 1}),
        ("mxfp4", {"to": "mxfp4"}),
    ],
)
def test_our_four_bit_layout_is_llm_compressors_with_less_error(fixtures, out, name, options):
    theirs = fixtures / f"ct-{name}"
    convert(source_of(theirs), out, **options)
    assert layout_of(out) == layout_of(theirs)
    ours, wanted = (read_json(it)["quantization_config"]["config_groups"]["group_0"] for it in (out, theirs))
    assert ours["format"] == wanted["format"] and ours["weights"].items() <= wanted["weights"].items()
    assert (ours["input_activations"] or {}).items() <= (wanted["input_activations"] or {}).items()
    assert error(out, source_of(theirs)) < error(theirs, source_of(theirs))


@pytest.mark.parametrize("name", [*MODELSLIM.split(), "quarot-moe"])
def test_eval_is_sensible_on_msmodelslims_files(fixtures, name):
    theirs = fixtures / f"modelslim-{name}"
    result = evaluate(theirs, source_of(theirs), theirs / "ORIGIN.txt", max_tokens=128)
    assert 0 < result.kl < 0.005
    assert min(path.top1 for path in result.paths) > 0.7


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *{
            "Qwen3-32B-FP8": 262_144,
            "Qwen3-30B-A3B-FP8": 98_304,
            "Llama-3.1-70B-Instruct-FP8": 327_680,
            "MiniMax-M2.7": 253_952,
        }.items(),
        *{
            "DeepSeek-V3": 70_272,
            "DeepSeek-V3.2": 78_324,
            "GLM-5.2-FP8": 92_628,
            "gpt-oss-20b": 24_576,
            "DeepSeek-V4-Flash": 3_850,
        }.items(),
    ],
)
def test_kv_caches_of_real_releases(fixtures, name, expected):
    assert inspect(fixtures / "configs" / f"{name}.json").kv_cache.bytes_per_token == expected
