"""What `convert` and `verify` say of an FP8 KV cache in each engine, by `CACHE_RULES` and the recorded fates."""

import build
import pytest
import torch
from build import edit_json, read, refused

from ckptconv import convert, verify
from ckptconv.formats.cache_forms import FP8_SCHEME


def release(folder, architecture, **config):
    """Two layers and a draft layer, of which only the first two have scales."""
    tensors, settings = build.model(layers=3)
    settings |= {"architectures": [architecture], "num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    convert(build.write(folder / "floats", tensors, settings | config), out := folder / "release", "fp8-channel")
    names = (f"model.layers.{layer}.self_attn.{side}_scale" for layer in range(2) for side in "kv")
    build.rewrite(out, lambda it: it.update({name: torch.tensor([0.25]) for name in names}))
    edit_json(out, "config.json", lambda it: it["quantization_config"].update(kv_cache_scheme=FP8_SCHEME))
    return out


def scales_in(folder):
    return [float(tensor) for name, tensor in read(folder).items() if name.endswith((".k_scale", ".v_scale"))]


def said(folder, **serving):
    return " ".join(it.message for it in verify(folder, **serving).findings if "KV" in it.message)


@pytest.mark.parametrize(
    ("architecture", "serving", "words"),
    [
        ("Olmo2ForCausalLM", {"engine": "sglang"}, "fails on KV-cache scales"),
        ("Qwen2ForCausalLM", {"engine": "sglang"}, "passes over KV-cache scales"),
        ("LlamaForCausalLM", {"engine": "vllm", "gpu": "a100"}, "few attention backends"),
        ("UnseenForCausalLM", {"engine": "vllm"}, "never tried on KV-cache scales"),
    ],
)
def test_verify_tells_the_doubt_and_convert_does_not_carry_into_it(tmp_path, out, architecture, serving, words):
    source = release(tmp_path, architecture)
    assert words in said(source, **serving)
    assert words in " ".join(convert(source, out, "w8a8", **serving).notes)
    assert scales_in(out) == [] and said(out, **serving) == ""


def test_they_are_carried_where_they_load_and_a_draft_layer_needs_none(tmp_path, out):
    source = release(tmp_path, "LlamaForCausalLM")
    notes = " ".join(convert(source, out, "w8a8", engine="vllm", gpu="h100").notes)
    assert "Draft (MTP) layers have none" in notes and "vLLM keeps an FP8 cache by default." in notes
    assert scales_in(out) == [0.25] * 4 and said(out, engine="vllm", gpu="h100") == ""
    assert "only with `--kv-cache-dtype fp8`" in " ".join(
        convert(source, tmp_path / "fp8", "fp8-block", engine="vllm").notes
    )


def test_a_server_that_would_fail_counts_though_it_is_not_named(tmp_path, out):
    source = release(tmp_path, "Olmo2ForCausalLM")
    convert(source, out, "w8a8")
    assert scales_in(out) == []
    refused(source, tmp_path / "asked", "fails on KV-cache scales", to="w8a8", engine="sglang", kv_dtype="fp8")


def test_a_latents_cache_is_not_turned_on_for_a_gpu_without_fp8(tmp_path, out):
    source = release(tmp_path, "LlamaForCausalLM", kv_lora_rank=64)
    options = {"to": "nvfp4a16", "dialect": "modelopt", "engine": "vllm"}
    refused(source, out, "needs a GPU with FP8", gpu="a100", kv_dtype="fp8", **options)
    convert(source, out, gpu="h100", **options)
    assert scales_in(out) == [1] * 4
