"""`convert --size` and `--save-recipe`."""

import json
import re

import build
import pytest
import torch
from build import FP8, L, cli, files, read, refused, write
from oracle import assert_same_tensors
from random_models import save_random

from ckptconv import convert, evaluate, iter_tensors, verify

ROUTERS = {"modules_to_not_convert": ["lm_head", *(f"model.layers.{number}.mlp.gate" for number in range(4))]}


def size_of(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def between(source, tmp_path, share=0.5, coarse="int4", fine="fp8-channel", **options):
    low, high = (convert(source, tmp_path / to, to, dry_run=True, **options).bytes_written for to in (coarse, fine))
    return round(low + share * (high - low))


def formats(result):
    return {layer.name: layer.format for layer in result.layers}


@pytest.mark.parametrize("experts", [0, 4])
@pytest.mark.parametrize("share", [0.3, 0.6, 0.9])
def test_the_files_fill_the_size_and_never_pass_it(source, out, tmp_path, experts, share):
    write(source, *build.model(experts=experts, layers=4, size=256))
    size = between(source, tmp_path, share)
    result = convert(source, out, "int4", size=size, max_shard_size="1MB")
    largest_step = 3 * 256 * 256 * max(experts, 1) // 2
    assert size - largest_step < size_of(out) <= size
    assert {"int4", "fp8-channel"} <= set(formats(result).values())
    assert verify(out, against=source, engine="vllm").ok


def test_an_fp8_release_keeps_its_codes_wherever_it_keeps_8_bits(source, out, tmp_path):
    tensors, config = build.model(experts=4, layers=4, size=256)
    release = build.as_fp8(tensors)
    write(source, release, config, quantization=FP8 | ROUTERS)
    chosen = formats(convert(source, out, "int4", size=between(source, tmp_path, 0.6, fine="fp8-block"), gpu="h100"))
    by_layer = [chosen[f"model.layers.{number}.mlp.experts.3.up_proj"] for number in range(4)]
    assert by_layer == ["fp8-block", "int4", "int4", "fp8-block"]
    kept = [f"{name}.weight" for name, format in chosen.items() if format == "fp8-block"]
    assert_same_tensors({name: read(out)[name] for name in kept}, {name: release[name] for name in kept})


@pytest.mark.parametrize(
    ("serving", "coarse", "fine"),
    [({"gpu": "910b"}, "ascend-w4a8", "ascend-w8a8-dynamic"), ({"engine": "sglang"}, "nvfp4a16", "fp8-channel")],
)
def test_the_formats_are_those_that_the_engine_loads(source, out, tmp_path, serving, coarse, fine):
    write(source, *build.model(layers=4))
    result = convert(source, out, size=between(source, tmp_path, 0.5, coarse, fine), **serving)
    assert set(formats(result).values()) == {coarse, fine, "bf16"}
    assert verify(out, against=source, **serving).ok


def test_the_users_rules_stand(source, out, tmp_path):
    write(source, *build.model(layers=4))
    rules = {"keep": f"{L}.mlp.down_proj", "rules": {"*.[qkv]_proj": "int4"}}
    chosen = formats(convert(source, out, "int4", size="1GB", **rules))
    assert [chosen[f"{L}.{name}_proj"] for name in ("mlp.down", "self_attn.q", "mlp.up")] == [
        *("bf16", "int4", "fp8-channel")
    ]


@pytest.mark.parametrize("target", ["int4", "nvfp4", "mxfp4", "ascend-w4a8"])
def test_a_text_finds_the_group_that_matters(source, out, tmp_path, target):
    """Only one MLP, in the middle, adds anything to the residual stream."""
    save_random(source, "llama", {"num_hidden_layers": 5, "hidden_size": 128, "intermediate_size": 128})
    idle = [f"model.layers.{n}.{leaf}_proj.weight" for n in range(5) for leaf in ("mlp.down", "self_attn.o")]
    build.rewrite(source, lambda it: [it[name].mul_(1e-3) for name in idle if ".2.mlp" not in name])
    text = build.with_tokenizer(source, 1024)
    low = convert(source, tmp_path / "low", target, text=text)
    assert low.rounding
    size = size_of(tmp_path / "low") + 50_000
    chosen = formats(convert(source, out, target, size=size, text=text))
    assert target not in (chosen["model.layers.2.mlp.down_proj"], chosen["model.layers.2.mlp.up_proj"])
    assert size_of(out) <= size
    assert evaluate(out, source, text).kl < evaluate(tmp_path / "low", source, text).kl / 2


def test_a_saved_recipe_gives_the_same_files(source, out, tmp_path):
    write(source, *build.model(experts=4, layers=4, size=256))
    recipe, size = tmp_path / "new" / "mix.toml", between(source, tmp_path)
    options = "--size", size, "--keep", f"{L}.self_attn.o_proj", "--gpu", "a100-40gb", "--tp", 2, "--signed-scales"
    cli("convert", source, out, *options, "--dry-run", "--save-recipe", recipe)
    assert not out.exists()
    cli("convert", source, tmp_path / "again", "--recipe", recipe)
    cli("convert", source, out, *options, "--save-recipe", recipe)
    assert files(out) == files(tmp_path / "again")


def test_a_recipe_may_hold_the_size(source, out, tmp_path):
    write(source, *build.model(layers=4))
    (recipe := tmp_path / "size.toml").write_text(f'size = "{between(source, tmp_path) / 1e6} MB"')
    assert {"nvfp4a16", "fp8-channel"} < set(formats(convert(source, out, recipe=recipe)).values())


def test_what_cannot_be_done_is_refused(source, out, tmp_path):
    write(source, *build.model(experts=4, size=256))
    least = re.search(r"--size (\S+) or more", refused(source, out, "too little", to=None, size="1MB").faults[0].hint)
    refused(source, out, "no 4-bit format", to="w8a8", size="1GB")
    refused(source, out, "cannot mix nvfp4a16", to="nvfp4a16", dialect="modelopt", size="1GB")
    refused(source, out, "--like", to=None, like=source, size="1GB")
    refused(source, out, "inside the source", to="int4", save_recipe=source / "mix.toml")
    refused(source, out, "inside the output", to="int4", save_recipe=out / "config.json")
    refused(source, out, "nothing to choose", to="w4afp8", size="1GB")
    (mine := tmp_path / "mine.toml").write_text('to = "w8a8"')
    refused(source, out, "was not written by", to="int4", save_recipe=mine)
    assert convert(source, out, size=least[1]).formats[0].format == "int4"


def test_a_four_bit_source_is_not_rounded_again_to_save_a_little(source, out, tmp_path):
    convert(write(tmp_path / "float", *build.model()), source, "nvfp4a16")
    refused(source, out, "too little", to=None, size=size_of(source) - 20_000)


def test_json_gives_each_layers_error(source, out):
    tensors, config = build.model(experts=2)
    layers = json.loads(cli("convert", write(source, tensors, config), out, "--to", "w8a8", "--json").stdout)["layers"]
    decoded = dict(iter_tensors(out, torch.float32))
    for layer in layers:
        exact, found = tensors[f"{layer['name']}.weight"].float(), decoded[f"{layer['name']}.weight"]
        error = float((found - exact).norm() / exact.norm())
        assert layer["error"] == (pytest.approx(error, rel=0.4) if error else None)
