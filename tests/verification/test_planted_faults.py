"""`verify` passes everything that we write, and catches every planted fault."""

import json
import os
import random
import shutil
from xml.etree import ElementTree

import build
import pytest
import torch
from build import FP8, base, cli, edit_json, rewrite, write

from ckptconv import CkptconvError, calibrate, convert, verify
from ckptconv.formats.catalog import FLOAT_FORMATS, FORMATS

DESCRIPTION = "quant_model_description.json"
INDEX = "model.safetensors.index.json"


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """The folder of a sound conversion, and of its source."""
    root = tmp_path_factory.mktemp("sound")
    for kind, options in {
        "dense": {"bias": True, "layers": 3},
        "moe": {"experts": 3, "size": 128, "layers": 3},
    }.items():
        tensors, config = build.model(**options)
        write(root / kind, tensors | {"mtp.fc.weight": build.random(8, 16)}, config)
        calibrate(root / kind, root / f"{kind}.calibration", build.with_tokenizer(root / kind), max_tokens=128)

    def get(name, kind="dense"):
        if not (root / f"{kind}-{name}").exists():
            calibration = root / f"{kind}.calibration" if name in FORMATS and FORMATS[name].dynamic else None
            convert(
                root / kind,
                root / f"{kind}-{name}",
                name,
                calibration=calibration,
                max_static_error=1,
                max_shard_size="1MB",
            )
        return root / f"{kind}-{name}", root / kind

    return get


@pytest.mark.parametrize("kind", ["dense", "moe"])
@pytest.mark.parametrize("name", [*FLOAT_FORMATS, *(name for name in FORMATS if name not in ("mxfp4", "w4afp8"))])
def test_nothing_is_found_in_what_we_write(sound, tmp_path, name, kind):
    checkpoint, source = sound(name, kind)
    assert verify(checkpoint, against=source).findings == []
    for onward in ("bf16", "w8a8"):
        convert(checkpoint, tmp_path / onward, onward)
        assert verify(tmp_path / onward, against=checkpoint).findings == []


def tensors(change):
    return lambda folder, name: rewrite(folder, lambda found: change(found, name))


def put(suffix, value, at=-1):
    def change(found, name):
        tensor = found[f"{name}.{suffix}"]
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(-1)[at] = value

    return tensors(change)


def replace(suffix, change):
    return tensors(lambda found, name: found.update({f"{name}.{suffix}": change(found.get(f"{name}.{suffix}"))}))


def drop(*words):
    """Remove every tensor whose name holds a word; {} stands for the chosen linear, and {layer} for its layer."""

    def change(found, name):
        for key in [key for key in found if any(word.format(name, layer=name[:14]) in key for word in words)]:
            del found[key]

    return tensors(change)


def settings(change):
    return lambda folder, name: edit_json(
        folder, "config.json", lambda config: change(config["quantization_config"], name)
    )


def document(file, change):
    return lambda folder, name: edit_json(folder, file, lambda found: change(found, name))


def shard(change):
    return lambda folder, _: change(sorted(folder.glob("*.safetensors"))[1])


def unquantize(found, name):
    found[f"{name}.weight"] = found[f"{name}.weight"].bfloat16()
    for key in [key for key in found if key.startswith(f"{name}.weight_")]:
        del found[key]


def swap_layers(found, name):
    other = name.replace(name[:14], f"model.layers.{(int(name[13]) + 1) % 3}")
    for suffix in [key.removeprefix(name) for key in found if key.startswith(name)]:
        found[name + suffix], found[other + suffix] = found[other + suffix], found[name + suffix]


def lose_row(found, name):
    found[f"{name}.weight"][5], found[f"{name}.weight_scale"][5] = 0, 1


def lose_tensor(found, name):
    found[f"{name}.weight"].view(torch.uint8).fill_(0x80)  # minus zero
    found[f"{name}.weight_scale"].fill_(1e4)


def zero_row(weight):
    weight.view(torch.uint8)[77] = 0
    return weight


def asymmetric(found, _):
    found["config_groups"]["group_0"]["weights"]["symmetric"] = False


INV, V, MIX = "weight_scale_inv", "self_attn.v_proj", "ascend-w8a8-mix"
# kind of fault: (format, the code that it must give, how to plant it, and optionally in which linear and model)
SEEN_ALONE = {
    "scale missing": ("fp8-block", "missing-scale", drop("{}.weight_scale")),
    "weight missing": ("w8a8", "orphan-scale", tensors(lambda found, name: found.pop(f"{name}.weight"))),
    "scale applied twice": ("fp8-block", "orphan-scale", replace("weight", lambda weight: weight.bfloat16())),
    "rival scales": ("fp8-block", "rival-scales", replace("weight_scale", lambda _: torch.ones(2, 2))),
    "grid does not fit": ("fp8-block", "scale-shape", replace(INV, lambda scale: scale.repeat(2, 1))),
    "row scales cut short": ("ascend-w8a8-dynamic", "scale-shape", replace("weight_scale", lambda scale: scale[1:])),
    "NaN code": ("fp8-channel", "non-finite", put("weight", 0x7F)),
    "NaN scale": ("fp8-block", "non-finite", put(INV, torch.nan)),
    "NaN exponent": ("mxfp8", "non-finite", put("weight_scale", 255)),
    "infinite float": ("bf16", "non-finite", put("weight", torch.inf)),
    "zero scale": ("w8a8", "bad-scale", put("weight_scale", 0)),
    "negative scale": ("fp8-tensor", "bad-scale", put("weight_scale", -1)),
    "huge scale": ("fp8-block", "bad-scale", put(INV, 1e37)),
    "zero input scale": ("fp8-static", "bad-scale", put("input_scale", 0)),
    "false ue8m0": ("fp8-block-ue8m0", "not-power-of-two", put(INV, 0.3)),
    "no input scale": ("w8a8-static", "missing-part", drop("{}.input_scale")),
    "no zero point": ("w8a8", "missing-zero-point", settings(asymmetric)),
    "config over floats": (
        "bf16",
        "config-mismatch",
        document("config.json", lambda config, _: config.update(quantization_config=FP8)),
    ),
    "no config over FP8": (
        "fp8-block",
        "config-mismatch",
        document("config.json", lambda config, _: config.pop("quantization_config")),
    ),
    "wrong block size": (
        "fp8-block",
        "scale-shape",
        settings(lambda found, _: found.update(weight_block_size=[64, 64])),
    ),
    "no activation scheme": ("fp8-block", "config-mismatch", settings(lambda found, _: found.pop("activation_scheme"))),
    "int8 called float": (
        "w8a8",
        "config-mismatch",
        settings(lambda found, _: found["config_groups"]["group_0"]["weights"].update(type="float")),
    ),
    "unlisted float layer": ("fp8-block", "skip-list", tensors(unquantize)),
    "listed quantized layer": ("w8a8", "skip-list", settings(lambda found, name: found["ignore"].append(name))),
    "unlisted head": ("w8a8", "skip-list", settings(lambda found, _: found["ignore"].remove("lm_head"))),
    "mixed fused group": ("fp8-block", "mixed-group", tensors(unquantize), V),
    "mixed experts": ("w8a8", "mixed-group", tensors(unquantize), "mlp.experts.1.down_proj", "moe"),
    "layer missing": ("fp8-block", "missing-layer", drop("{layer}.")),
    "linear missing": ("mxfp8", "missing-tensor", drop("{}.")),
    "norm missing": ("bf16", "missing-tensor", drop("{layer}.input_layernorm")),
    "bias missing": ("w8a8", "missing-tensor", drop("{}.bias"), V),
    "head missing": ("fp8-block", "missing-tensor", drop("lm_head")),
    "final norm missing": ("fp8-block", "missing-tensor", drop("model.norm")),
    "expert missing": ("fp8-block", "missing-expert", drop("{layer}.mlp.experts.2."), V, "moe"),
    "expert's linear missing": ("w8a8", "missing-expert", drop("{}."), "mlp.experts.0.up_proj", "moe"),
    "router missing": ("w8a8", "missing-tensor", drop("{layer}.mlp.gate."), V, "moe"),
    "another model's config": (
        "fp8-block",
        "shape-mismatch",
        document("config.json", lambda config, _: config.update(num_key_value_heads=4)),
    ),
    "truncated shard": ("fp8-block", "truncated", shard(lambda path: os.truncate(path, path.stat().st_size - 1))),
    "empty shard": ("w8a8", "truncated", shard(lambda path: path.write_bytes(b""))),
    "LFS pointer": (
        "bf16",
        "lfs-pointer",
        shard(lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n")),
    ),
    "absent shard": (MIX, "missing-shard", shard(lambda path: path.unlink())),
    "trailing bytes": ("fp8-block", "bad-header", shard(lambda path: os.truncate(path, path.stat().st_size + 3))),
    "ghost in the index": (
        "fp8-block",
        "index-mismatch",
        document(INDEX, lambda index, name: index["weight_map"].update(ghost=index["weight_map"][f"{name}.weight"])),
    ),
    "broken config": ("fp8-block", "bad-json", lambda folder, _: (folder / "config.json").write_text("{")),
    "description gap": (
        "ascend-w8a8-dynamic",
        "description-mismatch",
        document(DESCRIPTION, lambda found, _: found.pop("lm_head.weight")),
    ),
    "int8 described as float": (
        "ascend-w8a16",
        "description-mismatch",
        document(DESCRIPTION, lambda found, name: found.update({f"{name}.weight": "FLOAT"})),
    ),
    "stale config on Ascend": (
        MIX,
        "config-mismatch",
        document("config.json", lambda config, _: config.update(quantization_config=FP8)),
    ),
    "stale index on Ascend": (
        MIX,
        "config-mismatch",
        lambda folder, _: (folder / INDEX).write_text('{"weight_map": {}}'),
    ),
    "MX without a group size": (
        "ascend-mxfp8",
        "config-mismatch",
        document(DESCRIPTION, lambda found, _: found.update(group_size=0)),
    ),
    "no quant_bias": ("ascend-w8a8", "missing-part", drop("{}.quant_bias")),
    "wrong deq_scale": (MIX, "deq-scale", replace("deq_scale", lambda scale: scale * 1.02)),
    "wrong quant_bias": ("ascend-w8a8", "quant-bias", replace("quant_bias", lambda bias: bias + 300)),
    "deq_scale of another dtype": (
        MIX,
        "deq-scale-dtype",
        replace("deq_scale", lambda scale: scale.view(torch.int32).long()),
    ),
    "ignored offset": ("ascend-w8a8-dynamic", "ignored-offset", put("weight_offset", 3)),
    "unequal input scales": ("ascend-w8a8", "unequal-input-scales", replace("input_scale", lambda scale: scale * 2), V),
}
SEEN_AGAINST = {
    "zeroed int8 row": ("w8a8", "value-mismatch", replace("weight", zero_row)),
    "zeroed FP8 row": ("fp8-block", "value-mismatch", replace("weight", zero_row)),
    "zeroed smoothed row": (MIX, "value-mismatch", replace("weight", zero_row)),
    "row lost under a scale of 1": ("w8a8", "value-mismatch", tensors(lose_row)),
    "tensor lost under a huge scale": ("fp8-tensor", "value-mismatch", tensors(lose_tensor)),
    "one wrong block": (
        "fp8-block",
        "value-mismatch",
        replace(INV, lambda scale: scale * torch.where(scale == scale.max(), 1.04, 1)),
    ),
    "one wrong exponent": ("ascend-mxfp8", "value-mismatch", put("weight_scale", 123)),
    "one wrong code": ("fp8-channel", "value-mismatch", put("weight", 0xFE, 1234)),
    "swapped layers": ("fp8-block", "value-mismatch", tensors(swap_layers)),
    "swapped experts": ("mxfp8", "value-mismatch", tensors(swap_layers), "mlp.experts.1.up_proj", "moe"),
    "one float changed": ("bf16", "value-mismatch", put("weight", 0.5)),
    "norm changed": ("w8a8", "value-mismatch", put("weight", 0.5), "input_layernorm"),
    "MTP dropped": ("fp8-block", "missing-tensor", drop("mtp.")),
    "smoothing record lost": (MIX, "value-mismatch", lambda folder, _: shutil.rmtree(folder / "ckptconv")),
    "unmarked rotation": (
        "w8a8",
        "not-comparable",
        tensors(lambda found, _: [found[key].fill_(1) for key in found if "norm" in key]),
    ),
}


@pytest.mark.parametrize("fault", SEEN_ALONE | SEEN_AGAINST)
def test_a_planted_fault_is_caught(sound, out, fault):
    name, code, plant, *place = (SEEN_ALONE | SEEN_AGAINST)[fault]
    chance = random.Random(fault)
    checkpoint, source = sound(name, *place[1:])
    number, leaf = chance.randrange(3), place[0] if place else chance.choice(["mlp.down_proj", "self_attn.o_proj"])
    linear = f"model.layers.{number}.{leaf}"
    plant(shutil.copytree(checkpoint, out), linear)
    for against in [source] if fault in SEEN_AGAINST else [None, source]:
        result = verify(out, against=against)
        assert not result.ok
        assert code in [finding.code for finding in result.findings if finding.severity == "error"]
        assert all(finding.hint for finding in result.findings)


def test_a_check_without_the_source_says_what_it_cannot_see(sound, out):
    checkpoint, source = sound("w8a8")
    replace("weight", zero_row)(shutil.copytree(checkpoint, out), build.P)
    assert "cannot be seen without --against" in cli("verify", out).stdout
    assert verify(out, against=source, headers_only=True).ok
    assert f"{build.P}[77, " in cli("verify", out, "--against", source, code=1).stdout


def test_official_releases_pass_with_their_loose_skip_lists(source):
    floats, config = build.model(experts=2, size=128)
    del floats["lm_head.weight"]
    for skipped in ([], ["gate", "e_score_correction_bias", "lm_head"], [f"{build.L}.mlp.gate"]):
        write(
            source,
            build.as_fp8(floats),
            config | {"tie_word_embeddings": True},
            quantization=FP8 | {"modules_to_not_convert": skipped},
        )
        assert verify(source).findings == []


def test_what_loads_correctly_is_at_most_a_warning(sound, out):
    replace("weight_scale", lambda scale: scale * 1.5)(shutil.copytree(sound("fp8-tensor")[0], out), f"{build.L}.{V}")
    result = verify(out)
    assert (result.ok, [finding.code for finding in result.findings]) == (True, ["unequal-scales"])


def test_only_a_check_that_cannot_run_raises(source):
    with pytest.raises(CkptconvError, match="does not exist"):
        verify(source)
    cli("verify", write(source, base(), quantization={"quant_method": "exl2"}), code=2)
    cli("verify", write(source, base(), quantization=FP8), "--engine", "vlm", code=2)


HOSTILE = "[bold red]<b>&x\x1b[2J\n::error::%0A"


def test_names_stay_text_in_every_report(source, tmp_path):
    write(source, base() | {f"{HOSTILE}.weight": build.ones(2, 2)}, quantization=FP8)
    shown = cli(
        "verify", source, "--junit", tmp_path / "report.xml", code=1, environment={"GITHUB_ACTIONS": "true"}
    ).stdout
    annotation, stop, *report, resume = shown.splitlines()
    assert annotation.startswith(
        "::error title=ckptconv missing-scale::[bold red]<b>&x\\x1b[2J\\n::error::%250A.weight"
    )
    assert resume == f"::{stop.removeprefix('::stop-commands::')}::"
    assert "[bold red]<b>&x\\x1b[2J\\n" in report[0]
    suite = ElementTree.parse(tmp_path / "report.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "1")
    assert "<b>&x" in suite.find("testcase/failure").get("message")
    found = json.loads(cli("verify", source, "--json", code=1, environment={"GITHUB_ACTIONS": "true"}).stdout)
    assert (found["ok"], found["findings"][0]["tensor"]) == (False, f"{HOSTILE}.weight")
    assert {"code", "severity", "tensor", "message", "hint"} <= found["findings"][0].keys()
