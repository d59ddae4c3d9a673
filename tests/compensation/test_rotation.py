"""`--rotate`, judged by transformers running the source and the rotated model."""

import build
import pytest
import torch
import transformers
from build import files, read, read_json, refused, rewrite, write
from oracle import assert_same_tensors
from random_models import MLA, MOE, save_random

from ckptconv import convert, inspect, verify
from ckptconv.checkpoint.opening import open_checkpoint
from ckptconv.checkpoint.rotation import rotated
from ckptconv.planning.jobs import tensor_job
from ckptconv.tensors.loading import load

TOKENS = torch.arange(90).view(2, 45)
ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    "phi3": {},
    "qwen2_moe": {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
    "granitemoe": {"num_local_experts": 4, "residual_multiplier": 0.25},
    "deepseek_v3": MLA | MOE | {"q_lora_rank": 64},
}


def logits(folder):
    with torch.no_grad():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(TOKENS).logits


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_the_output_is_the_same_model_with_other_weights(source, out, tmp_path, kind):
    text = build.with_tokenizer(save_random(source, kind, ARCHITECTURES[kind]))
    convert(source, out, "ascend-w8a16", text=text, rotate=True)
    convert(out, decoded := tmp_path / "decoded", "fp32", engine="transformers")
    wanted = logits(source)
    assert ((logits(decoded) - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median() < 0.03
    assert (read(decoded)["model.norm.weight"] == 1).all() and not read_json(out)["tie_word_embeddings"]
    assert inspect(out).rotation == inspect(decoded).rotation == "offline"
    assert [it for it in verify(out, against=source).findings if it.check == "against"] == []
    assert verify(decoded, against=out).ok
    rewrite(out, lambda found: found["model.embed_tokens.weight"][3].neg_())
    assert not verify(out, against=source).ok


def test_the_bytes_do_not_depend_on_how_tensors_are_read(source, request):
    tensors, config = build.model(layers=1)
    view = rotated(open_checkpoint(write(source, build.as_fp8(tensors), config, quantization=build.FP8)))
    jobs = [tensor_job(tensor, tensor.dtype, {}) for tensor in view.tensors.values()]
    whole = dict(load(jobs, "cpu"))
    request.getfixturevalue("small_bands")
    assert_same_tensors(dict(load(jobs, "cpu")), whole)


def test_it_gains_where_a_few_channels_are_large(source, out, tmp_path):
    tensors, config = build.model()
    for name in (name for name in tensors if name.endswith(("up_proj.weight", "v_proj.weight"))):
        tensors[name][:, ::50] *= 15
    tensors["model.embed_tokens.weight"] *= 4
    options = {"to": "ascend-w4a8", "text": build.with_tokenizer(write(source, tensors, config), 2048), "smooth": False}
    (recipe := tmp_path / "recipe.toml").write_text("rotate = true")
    result = convert(source, out, recipe=recipe, **options)
    assert result.rounding.kl < 0.8 * convert(source, tmp_path / "unrotated", **options).rounding.kl
    assert any("adapters" in note for note in result.notes)
    convert(source, out, "int4", overwrite=True)
    assert "ckptconv/rotation.json" not in files(out)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("gemma", {"head_dim": 16}, "predict otherwise"),  # its norms multiply by 1 + weight
        ("stablelm", {}, "predict otherwise"),  # they take off the mean
        ("cohere", {}, "post_attention_layernorm"),
    ],
)
def test_a_model_that_it_would_change_is_refused(source, out, kind, settings, cause):
    text = build.with_tokenizer(save_random(source, kind, settings))
    refused(source, out, "cannot be rotated", cause, to="ascend-w8a16", text=text, rotate=True)


def test_it_needs_a_text_and_no_draft_layers(source, out):
    tensors, config = build.model()
    text = build.with_tokenizer(write(source, tensors | {"mtp.fc.weight": build.random(8, 16)}, config))
    refused(source, out, "needs --text", to="w8a8", rotate=True)
    refused(source, out, "MTP", to="w8a8", rotate=True, text=text)
