"""Which layers are quantized, and how the config says so."""

import build
import pytest
import torch
from build import FP8, L, P, base, random, read, read_json, refused, tiles, write
from oracle import assert_same_bits

from ckptconv import convert

PROTECTED = [
    "model.embed_tokens",
    "lm_head",
    f"{L}.mlp.gate",
    f"{L}.mlp.shared_expert_gate",
    f"{L}.self_attn.indexer.weights_proj",
    f"{L}.attn.compressor.wkv",
    "model.layers.1.eh_proj",
    "model.layers.1.shared_head.head",
    "visual.blocks.0.mlp.down_proj",
    "multi_modal_projector.fc1",
    "model.position_table",
]


def formats(source, out, to, **options):
    return {layer.name: layer.format for layer in convert(source, out, to, dry_run=True, **options).layers}


@pytest.fixture
def dense(source):
    return write(source, *build.model())


def test_only_known_linears_are_quantized_and_the_rest_are_listed_in_full(source, out):
    result = convert(write(source, {f"{name}.weight": random(8, 32) for name in (*PROTECTED, P)}), out, "fp8-block")
    settings = read_json(out)["quantization_config"]
    assert [name for name, tensor in read(out).items() if tensor.itemsize == 1] == [f"{P}.weight"]
    assert settings["modules_to_not_convert"] == settings["ignored_layers"] == sorted(PROTECTED[1:])
    assert "model.position_table" in result.notes[0]


def test_a_wildcard_does_not_reach_protected_layers_but_their_name_does(source, out):
    write(source, {f"{name}.weight": random(8, 32) for name in (*PROTECTED, P)})
    rules = ["*=w8a8", "lm_head=w8a8", "visual.*=w8a8", "*.position_table=w8a8"]
    assert {name for name, found in formats(source, out, "bf16", rules=rules).items() if found == "w8a8"} == {
        P,
        "lm_head",
        PROTECTED[8],
        PROTECTED[10],
    }
    refused(source, out, "it is an embedding", rules=["*.embed_tokens=w8a8"])
    refused(source, out, "spell out `gate`", rules=["*.mlp.g*=w8a8"])


def test_conv1d_is_never_quantized(source, out):
    write(source, {"h.0.mlp.c_fc.weight": random(32, 64), "wpe.weight": random(8, 32)}, {"model_type": "gpt2"})
    refused(source, out, "nothing would be quantized", "Conv1D", to="w8a8")
    refused(source, out, "Conv1D", to="w8a8", rules=["*.c_fc=w8a8"])


def test_an_excluded_fp8_layer_has_its_scale_applied(source, out):
    other = {name.replace("layers.0", "layers.1"): tensor for name, tensor in base().items()}
    convert(write(source, base() | other, quantization=FP8), out, "w8a8", keep=[P])
    assert_same_bits(read(out)[f"{P}.weight"], tiles())
    assert read_json(out)["quantization_config"]["ignore"] == ["lm_head", P]


def test_what_the_source_left_unquantized_stays_so_with_its_whole_group(source, out):
    release = build.as_fp8({f"{L}.self_attn.{leaf}_proj.weight": random(256, 256) for leaf in "qk"})
    write(source, base() | release | {f"{L}.self_attn.v_proj.weight": random(256, 256)}, quantization=FP8)
    assert formats(source, out, "w8a8") == {P: "w8a8"} | {f"{L}.self_attn.{leaf}_proj": "bf16" for leaf in "qkv"}


def test_the_last_matching_rule_wins_and_keep_beats_rules(dense, out):
    found = formats(dense, out, "w8a8", rules=["*.mlp.*=fp8-channel", "*.down_proj=mxfp8"], keep=["*.1.mlp.*", "*norm"])
    assert [
        found[name] for name in (P, f"{L}.mlp.up_proj", "model.layers.1.mlp.down_proj", f"{L}.self_attn.o_proj")
    ] == ["mxfp8", "fp8-channel", "bf16", "w8a8"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"keep": ["down_proj"]}, ["matches no layer", "did you mean '*.down_proj'"]),
        ({"keep": ["*.down_proj.weight"]}, ["without `.weight`"]),
        ({"keep": ["*.v_proj"]}, ["splits", "--keep '*.q_proj'", "--keep '*.k_proj'"]),
        ({"rules": ["*.up_proj=mxfp8"]}, ["--rule '*.gate_proj=mxfp8'"]),
        ({"rules": ["*.o_proj"]}, ["GLOB=FORMAT"]),
        ({"keep": ["*"]}, ["nothing would be quantized"]),
        ({"to": "fp8-block", "rules": ["*.o_proj=w8a8"]}, ["--dialect compressed-tensors"]),
        ({"dialect": "fp8"}, ["cannot hold w8a8"]),
        ({"rules": ["*.o_proj=ascend-w8a16"]}, ["cannot hold w8a8 with ascend-w8a16", "one dialect"]),
    ],
)
def test_bad_rules_are_refused_with_the_fix(dense, out, options, words):
    refused(dense, out, *words, **{"to": "w8a8"} | options)


def test_experts_are_kept_all_or_none_and_listed_for_every_engine(source, out):
    write(source, *build.model(experts=2, size=128))
    refused(source, out, "model.layers.*.mlp.experts.*", to="fp8-block", keep=["*.experts.0.*"])
    convert(source, out, "fp8-block", keep=[f"{L}.mlp.experts.*"])
    skipped = read_json(out)["quantization_config"]["ignored_layers"]
    assert {f"{L}.mlp.experts", f"{L}.mlp.experts.1.up_proj", r"re:model\.layers\.0\.mlp$"} < set(skipped)
    assert f"{L}.mlp" not in skipped


def test_a_tied_head_is_not_invented_but_is_skipped(source, out):
    tensors, config = build.model()
    del tensors["lm_head.weight"]
    convert(write(source, tensors, config | {"tie_word_embeddings": True}), out, "w8a8")
    assert "lm_head.weight" not in read(out)
    assert read(out)["model.embed_tokens.weight"].dtype == torch.bfloat16
    assert read_json(out)["quantization_config"]["ignore"] == ["lm_head"]


RECIPE = (
    'to = "fp8-block"\ndialect = "compressed-tensors"\nblock = "64x64"\nkeep '
    '= ["*.1.*"]\n\n[rules]\n"*.down_proj" = "w8a8"\n'
)


@pytest.mark.parametrize(
    "saved",
    [
        RECIPE,
        "\ufeff" + RECIPE,
        RECIPE.replace("\n", "\r\n"),
        RECIPE.replace("to =", "To\t=").replace("fp8-block", " FP8_Block"),
        "version = 1\n" + RECIPE,
    ],
)
def test_a_recipe_as_people_save_it(dense, out, tmp_path, saved):
    (tmp_path / "recipe.toml").write_bytes(saved.encode())
    convert(dense, out, recipe=tmp_path / "recipe.toml")
    found = read(out)
    assert (found[f"{P}.weight"].dtype, found[f"{L}.mlp.up_proj.weight_scale"].shape) == (torch.int8, (6, 4))
    assert found["model.layers.1.mlp.down_proj.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("saved", "word"),
    [
        ("to = fp8", "line 1"),
        ('too = "w8a8"', "did you mean to?"),
        ("version = 2", "upgrade"),
        ("keep = [1]", "wrong type"),
        ('[rules]\na.b = "w8a8"', "with the quotes"),
    ],
)
def test_a_bad_recipe(dense, out, tmp_path, saved, word):
    (tmp_path / "recipe.toml").write_text(saved)
    refused(dense, out, "recipe.toml", word, to=None, recipe=tmp_path / "recipe.toml")
