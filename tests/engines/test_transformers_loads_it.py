"""transformers and compressed-tensors load what we write."""

import copy

import build
import pytest
import torch
import transformers
from build import read, write
from compressed_tensors.entrypoints.convert import CompressedTensorsDequantizer, convert_checkpoint
from oracle import assert_same_tensors

from ckptconv import calibrate, convert, iter_tensors, verify

TOKENS = torch.arange(64).view(2, 32)
DEQUANTIZED = transformers.CompressedTensorsConfig(dequantize=True)
CASES = {
    "fp8-block": {"to": "fp8-block"},
    "ue8m0": {"to": "fp8-block-ue8m0"},
    "block": {"to": "fp8-block", "dialect": "compressed-tensors"},
    "channel": {"to": "fp8-channel"},
    "tensor": {"to": "fp8-tensor"},
    "mxfp8": {"to": "mxfp8"},
    "w8a8": {"to": "w8a8"},
    "mixed": {"to": "w8a8", "rules": {"*.self_attn.*": "fp8-channel"}, "keep": ["*.o_proj"]},
}
FOUR_BIT = {
    "int4": {"to": "int4"},
    "signed": {"to": "int4", "block": "1x32", "signed_scales": True},
    "nvfp4a16": {"to": "nvfp4a16"},
    "mxfp4": {"to": "mxfp4"},
    "nvfp4 and int4": {"to": "nvfp4", "input_scale": 0.01, "rules": {"*.self_attn.*": "int4"}},
}


def assert_runs_like(folder, source, tolerance, **loading):
    found, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **loading)
    assert not any(report.values())
    with torch.no_grad():
        logits, wanted = (
            found(TOKENS).logits.float(),
            transformers.AutoModelForCausalLM.from_pretrained(source)(TOKENS).logits.float(),
        )
    assert (logits - wanted).norm() / wanted.norm() < tolerance


@pytest.mark.parametrize("case", CASES)
def test_transformers_runs_it(source, out, case):
    convert(write(source, *build.model(bias=True)), out, **CASES[case])
    assert_runs_like(out, source, 0.12)


@pytest.mark.parametrize("case", FOUR_BIT)
def test_transformers_runs_four_bits_with_the_weights_that_we_decode(source, out, case):
    convert(write(source, *build.model(bias=True)), out, **FOUR_BIT[case])
    assert_runs_like(out, source, 0.45)
    model = transformers.AutoModelForCausalLM.from_pretrained(out)
    model(TOKENS)  # which decompresses it
    for name, ours in iter_tensors(out):
        torch.testing.assert_close(model.get_parameter(name).data, ours, rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"to": "fp8-block"},
        {"to": "w8a8", "rules": ["*.experts.*=fp8-channel"]},
        {"to": "bf16", "experts": "stacked", "engine": "transformers"},
    ],
    ids=str,
)
def test_transformers_runs_a_moe(source, out, options):
    convert(write(source, *build.model(experts=2, size=128)), out, **options)
    # It runs nobody's compressed-tensors experts without this.
    loading = {"quantization_config": DEQUANTIZED} if "rules" in options else {}
    assert_runs_like(out, source, 0.12, **loading)


def test_shared_experts_are_not_taken_for_the_routed_ones(tiny, out):
    convert(tiny("HYV3ForCausalLM"), out, "w8a8", rules=["*.experts.*=fp8-channel"])
    assert_runs_like(out, tiny("HYV3ForCausalLM"), 0.12, quantization_config=DEQUANTIZED)


@pytest.mark.parametrize("name", ["w8a8-static", "fp8-static"])
def test_transformers_runs_smoothed_static_layers(source, out, tmp_path, name):
    calibrate(write(source, *build.model(bias=True)), tmp_path / "calibration", build.with_tokenizer(source))
    convert(source, out, name, calibration=tmp_path / "calibration", max_static_error=1)
    assert_runs_like(out, source, 0.15)


@pytest.mark.parametrize("case", list(CASES)[2:])
def test_compressed_tensors_decompresses_to_the_same_values(source, out, tmp_path, case):
    tensors, config = build.model(hidden=192, size=320)
    convert(write(source, tensors, config | {"architectures": None}), out, **CASES[case])
    convert_checkpoint(
        out, tmp_path / "theirs", converter=CompressedTensorsDequantizer(out, ignore=["re:.*(norm|embed_tokens)"])
    )
    assert_same_tensors(read(tmp_path / "theirs"), dict(iter_tensors(out)))


@pytest.mark.parametrize(
    ("kind", "saved", "loaded"), [("bert", "ForPreTraining", ""), ("t5", "ForSeq2SeqLM", "ForSeq2SeqLM")]
)
def test_models_that_are_not_llama_shaped(source, out, kind, saved, loaded):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=96, hidden_size=96, num_hidden_layers=1)
    getattr(transformers, f"AutoModel{saved}").from_config(config).save_pretrained(source)
    convert(source, out, "w8a8")
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if kind == "t5" else {})
    with torch.no_grad():
        found, wanted = (
            getattr(transformers, f"AutoModel{loaded}").from_pretrained(path)(**inputs) for path in (out, source)
        )
    key = "logits" if kind == "t5" else "pooler_output"
    assert 0 < (found[key] - wanted[key]).norm() / wanted[key].norm() < 0.1


TEXT = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = TEXT | {"image_size": 28, "patch_size": 14}
PIXELS = {"pixel_values": build.random(1, 3, 28, 28, dtype=torch.float32) * 50}
WITH_AN_IMAGE = PIXELS | {"input_ids": torch.tensor([[5, 90, 90, 90, 90, 6, 7]])}
RENAMING = {
    "llava": (
        "ImageTextToText",
        {"text_config": TEXT, "vision_config": VISION, "image_token_index": 90},
        WITH_AN_IMAGE,
    ),
    "vit": ("ImageClassification", VISION, PIXELS),
    "albert": ("MaskedLM", TEXT, {"input_ids": TOKENS}),
}


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("llava", {}),
        ("vit", {}),
        ("albert", {"keep": ["*.embedding_hidden_mapping_in", "*.ffn", "*.ffn_output"]}),
        ("llava", {"keep": ["*.o_proj"], "rules": ["language_model.*.down_proj=fp8-channel"]}),
    ],
    ids=str,
)
def test_float_layers_stay_float_under_the_names_that_transformers_gives_them(source, out, kind, options):
    task, settings, inputs = RENAMING[kind]
    auto = getattr(transformers, f"AutoModelFor{task}")
    torch.manual_seed(0)
    original = auto.from_config(transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings))).eval()
    original.save_pretrained(source)
    convert(source, out, "w8a8", **options)
    found, report = auto.from_pretrained(out, output_loading_info=True)
    assert not any(report.values())
    with torch.no_grad():
        logits, wanted = found(**inputs).logits, original(**inputs).logits
    assert 0 < (logits - wanted).norm() / wanted.norm() < 0.1


def test_a_model_that_transformers_would_misread_is_refused_until_the_dialect_is_named(source, out):
    tensors, config = build.model(layers=1)
    build.refused(
        write(source, tensors, config | {"model_type": "swin", "architectures": ["SwinModel"]}),
        out,
        "renames this model's linears",
        to="w8a8",
    )
    assert (
        "renames this model's linears"
        in convert(source, out, "w8a8", dialect="compressed-tensors").engines[-1].remarks[0]
    )


def test_mxfp8_needs_a_bf16_model(source, out):
    result = convert(write(source, *build.model(layers=1, dtype=torch.float32)), out, "mxfp8")
    assert "only in a BF16 model" in result.engines[-1].remarks[0]
    assert not verify(out, engine="transformers").ok
