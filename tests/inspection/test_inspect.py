"""`inspect`."""

import json
import os
import shutil
import subprocess

import build
import pytest
import torch
from build import FP8, L, P, base, cli, write

from benchmarks import checkpoints
from ckptconv import inspect

QWEN = {
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
V3 = {
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "num_attention_heads": 128,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
}
V32 = V3 | {"index_head_dim": 128}
GLM = V32 | {"num_hidden_layers": 78, "index_topk_freq": 4, "index_skip_topk_offset": 3}


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (QWEN, {}, 262_144),
        (QWEN, {"kv_dtype": "fp8"}, 131_072),
        (QWEN | {"num_key_value_heads": 8.0, "head_dim": "128"}, {}, 262_144),
        (QWEN, {"tp": 8}, 32_768),
        (QWEN, {"tp": 16}, 32_768),
        ({"text_config": QWEN | {"num_hidden_layers": 48, "num_key_value_heads": 4}}, {"tp": 8}, 24_576),
        (
            {"num_hidden_layers": 80, "hidden_size": 8192, "num_attention_heads": 64, "num_key_value_heads": 8},
            {},
            327_680,
        ),
        ({"n_layer": 12, "n_embd": 768, "n_head": 12}, {}, 36_864),
        (V3, {"tp": 8}, 70_272),
        (V3, {"kv_dtype": "fp8"}, 35_136),
        (V32, {}, 78_324),
        (V32, {"kv_dtype": "fp8"}, 48_068),
        (V32, {"kv_dtype": "fp8", "engine": "tokenspeed"}, 43_188),
        (GLM, {"engine": "sglang"}, 92_628),
        (GLM, {"engine": "tokenspeed"}, 100_152),
        (GLM, {"kv_dtype": "fp8"}, 53_940),
        (GLM, {"kv_dtype": "fp8", "engine": "tokenspeed"}, 55_224),
        (GLM | {"index_topk_pattern": "F" * 21 + "S" * 57, "index_topk_freq": 1}, {}, 92_628),
        (V32 | {"index_head_dim": 64}, {}, None),
        (V32 | {"index_head_dim": 0}, {}, None),
        (QWEN | {"sliding_window": 4096}, {}, None),
        (QWEN | {"sliding_window": 4096, "use_sliding_window": False}, {}, 262_144),
        (QWEN | {"layer_types": ["full_attention", "linear_attention"]}, {}, None),
        ({}, {}, None),
    ],
)
def test_kv_cache_from_a_lone_config(tmp_path, config, options, expected):
    (tmp_path / "model.json").write_text(json.dumps(config))
    cache = inspect(tmp_path / "model.json", memory="80GB", **options).kv_cache
    assert (cache.bytes_per_token, cache.tokens) == (expected, expected and 80 * 10**9 // expected)
    assert bool(cache.not_modelled) == (expected is None)


def test_the_json_keys_that_scripts_rely_on(source):
    found = json.loads(
        cli(
            "inspect", write(source, base() | {"lm_head.weight": build.random(4, 8)}, QWEN, quantization=FP8), "--json"
        ).stdout
    )
    layers = {layer["name"]: (layer["format"], layer["shape"], layer["scale_shape"]) for layer in found["layers"]}
    assert layers == {P: ("fp8-block", [256, 256], [2, 2]), "lm_head": ("bf16", [4, 8], None)}
    assert found["kv_cache"]["bytes_per_token"] == 262_144


def test_tensors_and_the_configs_claim_are_both_shown(source):
    shown = cli("inspect", write(source, base())).stdout
    assert "fp8-block: 1 layer" in shown
    assert "claims no quantization" in shown
    assert "has no scale" in cli("inspect", write(source, base(weight_scale_inv=None), quantization=FP8)).stdout


def test_unquantized_linears_are_shown_fused(source):
    shown = cli("inspect", write(source, *build.model()), "--tp", 2).stdout
    assert [line.split()[1:] for line in shown.splitlines() if "qkv_proj" in line or "gate_up" in line] == [
        ["bf16", "384x256"],
        ["bf16", "256x256"],
    ]


def test_scale_statistics(source):
    weight = build.ones(256, 256)
    weight.view(torch.uint8)[:64], weight.view(torch.uint8)[64:80] = 0x80, 0xFE
    other = {
        name.replace("down", "up"): tensor
        for name, tensor in base(weight_scale_inv=torch.tensor([[1, torch.nan], [0, 1]])).items()
    }
    write(source, base(weight=weight, weight_scale_inv=torch.tensor([[1, 1], [2, 64.0]])) | other, quantization=FP8)
    (layer,) = inspect(source, scales=True, match="*.down_proj").layers
    stats = layer.scales
    assert (stats.min, stats.max, stats.outliers, stats.zeros, stats.saturated, stats.codes_sampled) == (
        1,
        64,
        1,
        1 / 4,
        1 / 16,
        65536,
    )
    assert (stats.median, stats.histogram_start) == (pytest.approx(1, rel=0.04), 0)
    assert {at: count for at, count in enumerate(stats.histogram) if count} == {0: 2, 4: 1, 24: 1}
    assert "2 INVALID" in cli("inspect", source, "--scales").stdout
    assert "NaN" not in cli("inspect", source, "--scales", "--json").stdout
    cli("inspect", source, "--match", "down_proj", code=2)


def test_ninety_thousand_tensors_fit_a_screen(source):
    lines = cli("inspect", checkpoints.full_deepseek_headers(source)).stdout.splitlines()
    assert len(lines) < 30
    assert "671 billion parameters" in lines[1]
    assert any(line.startswith("model.layers.{3-60}.mlp.experts.{0-255}.down_proj ") for line in lines)


def test_the_page_shows_its_pictures_and_names_as_text(source, tmp_path):
    hostile = f"{L}.<img src=x onerror=document.title=1>$\\frac$"
    tensors, config = build.model(experts=2)
    write(
        source,
        build.as_fp8(tensors) | {name.replace(P, hostile): tensor for name, tensor in base().items()},
        config,
        quantization=FP8,
    )
    cli("inspect", source, "--html", source / "config.json", code=2)
    cli("inspect", source, "--html", page := tmp_path / "page.html")
    assert page.stat().st_size < 300_000
    if not (browser := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run "
        "--disable-background-networking --disable-component-update --disable-sync"
    )
    command = [
        browser,
        *flags.split(),
        *["--no-sandbox"] * (os.geteuid() == 0),
        f"--user-data-dir={tmp_path / 'profile'}",
        "--dump-dom",
        page.as_uri(),
    ]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert dom.count("<img") == dom.count('src="data:image/png') == 2
    assert "&lt;img src=x" in dom
