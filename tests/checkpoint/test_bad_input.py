"""Bad input is refused by name, with the source untouched and nothing left behind."""

import json
import os
import shutil
from collections import namedtuple

import pytest
import torch
from build import FP8, L, P, base, edit_json, files, ones, random, read, refused, write
from safetensors.torch import save_file

from ckptconv import convert, limits

W, SCALE = f"{P}.weight", f"{P}.weight_scale_inv"
INDEX, FIRST, SECOND = (
    "model.safetensors.index.json",
    "model-00001-of-00002.safetensors",
    "model-00002-of-00002.safetensors",
)


def with_value(tensor, value):
    tensor.view(torch.uint8 if tensor.itemsize == 1 else tensor.dtype).view(-1)[-1] = value
    return tensor


@pytest.mark.parametrize("to", ["bf16", "fp8-block", "w8a8", "fp8-tensor"])
@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (base(weight_scale_inv=None), [W, "no scale"]),
        (base(weight=None), [SCALE, "no weight"]),
        (base(weight=random(256, 256)), [SCALE, "not quantized"]),
        (base(weight_scale=torch.ones(2, 2)), [SCALE, "rivals"]),
        (base(weight_scale_inv=torch.ones(3, 2)), [SCALE, "3x2", "2x2"]),
        (base(weight_scale_inv=torch.ones(4, 4)), ["fit 64x64 blocks"]),
        (base(weight_scale_inv=torch.ones(2, 2, dtype=torch.int32)), [SCALE, "I32"]),
        (base(weight=torch.ones(256, 256, dtype=torch.int8)), [W, "not supported"]),
        (base(weight=with_value(ones(256, 256), 0x7F)), [W, "NaN"]),
        (base(weight_scale_inv=with_value(torch.ones(2, 2), torch.nan)), [SCALE, "NaN"]),
        (base(weight_scale_inv=with_value(torch.ones(2, 2), torch.inf)), [SCALE, "infinity"]),
        (base(weight_scale_inv=torch.full((2, 2), 255, dtype=torch.uint8)), [SCALE, "NaN"]),
        (base() | {"model.norm.weight": with_value(random(9), torch.inf)}, ["model.norm.weight", "infinity"]),
        ({W: with_value(random(256, 256), torch.inf)}, [W, "infinity"]),
    ],
)
def test_a_damaged_layer(source, out, tensors, words, to):
    refused(write(source, tensors, quantization=FP8), out, *words, to=to)


@pytest.mark.parametrize(
    "tensors", [base(weight_scale_inv=torch.full((2, 2), 7e4)), {W: random(200, 200) * 1e7}, {W: random(4) * 1e9}]
)
def test_overflow_to_fp16(source, out, tensors):
    refused(write(source, tensors), out, W, "overflow float16", "bf16", to="fp16")


def test_a_false_claim_of_powers_of_two_is_not_passed_on(source, out):
    write(source, base(weight_scale_inv=torch.full((2, 2), 0.3)), quantization=FP8 | {"scale_fmt": "ue8m0"})
    refused(source, out, W, "powers of two", to="fp8-block-ue8m0")


def test_every_structural_fault_is_reported_at_once(source, out):
    tensors = {f"{L}.a.weight": ones(4, 4), f"{L}.b.weight_scale_inv": torch.ones(1)} | base(
        weight_scale_inv=torch.ones(9, 9)
    )
    error = refused(write(source, tensors, quantization=FP8), out)
    assert sorted(fault.code for fault in error.faults) == ["missing-scale", "orphan-scale", "scale-shape"]


def test_every_bad_shard_is_listed(source, out):
    write(source, {f"{n}.weight": random(64) for n in range(5)}, shards=5)
    shards = sorted(source.glob("*.safetensors"))
    os.truncate(shards[0], shards[0].stat().st_size - 1)
    shards[1].write_bytes(b"")
    shards[2].write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 5\n")
    shards[3].unlink()
    error = refused(source, out, "1 byte is missing", "git lfs pull", *(shard.name for shard in shards[:4]))
    assert len(error.faults) == 4


def test_a_bad_shard_is_not_also_blamed_on_its_tensors(source, out):
    (write(source, base(), quantization=FP8, shards=2) / SECOND).unlink()
    assert [fault.code for fault in refused(source, out).faults] == ["missing-shard"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda index: index["weight_map"].update(ghost=FIRST), ["ghost", "no shard holds it"]),
        (lambda index: index["weight_map"].update({W: SECOND, SCALE: FIRST}), [W, f"it is in {FIRST}"]),
        (lambda index: index["weight_map"].pop(SCALE), [SECOND, SCALE]),
        (lambda index: index["weight_map"].update({W: f"../source/{FIRST}"}), ["outside its folder"]),
        (lambda index: index["weight_map"].update({W: "/model.safetensors"}), ["outside its folder"]),
        (lambda index: index.update(weight_map=[]), ["no weight_map"]),
    ],
)
def test_an_index_that_disagrees(source, out, change, words):
    edit_json(write(source, base(), quantization=FP8, shards=2), INDEX, change)
    refused(source, out, *words)


def test_an_unindexed_mtp_shard_is_not_dropped(source, out):
    save_file({"mtp.fc.weight": random(4, 4)}, write(source, base(), quantization=FP8, shards=2) / "mtp.safetensors")
    refused(source, out, "mtp.safetensors", "mtp.fc.weight")


def test_one_name_in_two_files(source, out):
    shutil.copy(write(source, base(), quantization=FP8) / "model.safetensors", source / "model (1).safetensors")
    refused(source, out, "is in both")


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (json.dumps({"quantization_config": {"quant_method": "exl2"}}), ["exl2", "ckptconv formats"]),
        (json.dumps({"quantization_config": FP8 | {"weight_block_size": [0, 128]}}), ["weight_block_size"]),
        (json.dumps({"quantization_config": "fp8"}), ["not an object"]),
        (
            json.dumps({"quantization_config": {"quant_method": "compressed-tensors", "transform_config": {"a": 1}}}),
            ["transform_config"],
        ),
        ('{"a": 1,}', ["config.json", "line 1"]),
        ("[]", ["config.json"]),
        ('{"a":' + "[" * 100 + "]" * 100 + "}", ["deeper than 64"]),
        ("[" * 100_000, ["deeper than 64"]),
    ],
    ids=range(8),
)
def test_a_bad_config(source, out, config, words):
    (write(source, base()) / "config.json").write_text(config)
    refused(source, out, *words)


def test_limits_are_refused_before_parsing(source, out, monkeypatch):
    write(source, {str(number): random(1) for number in range(30)})
    monkeypatch.setattr(limits, "TENSORS", 20)
    refused(write(source.with_name("two"), read(source), shards=2), out, "over 20 tensors")
    monkeypatch.setattr(limits, "TENSORS", 5)
    refused(source, out, "more values than 5 tensors need")
    os.truncate(source / "config.json", limits.CONFIG_BYTES + 1)
    with pytest.raises(Exception, match="over the limit"):
        convert(source, out, "bf16")


def test_pickles_and_wrong_paths(source, out):
    source.mkdir()
    refused(source, out, "no .safetensors file")
    refused(source / "absent", out, "does not exist")
    (source / "pytorch_model.bin").write_bytes(b"\x80\x02")
    refused(source, out, "pickle", "save_pretrained")
    refused(source / "pytorch_model.bin", out, "pickle")


def test_too_little_disk_is_found_before_starting(source, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    refused(write(source, base()), out, "needs 13", "1 KB free")
    assert "would be refused" in convert(source, out, "bf16", dry_run=True).notes[0]


def test_an_output_is_replaced_only_when_asked_and_only_by_a_whole_one(source, out):
    out.mkdir()
    convert(write(source, base()), out, "bf16")
    before = files(out)
    refused(source, out, "not empty", "--overwrite")
    refused(write(source, base(weight=with_value(ones(256, 256), 0x7F))), out, "NaN", overwrite=True)
    assert files(out) == before
    convert(write(source, base()), out, "fp32", overwrite=True)
    assert read(out)[W].dtype == torch.float32


def test_an_output_that_overlaps_an_input_is_always_refused(tmp_path):
    source = write(tmp_path / "models" / "source", base())
    os.symlink(source, tmp_path / "link")
    for output in (source, source / "out", source.parent, tmp_path / "link", source / ".." / "source"):
        refused(source, output, "source", overwrite=True)
    (tmp_path / "links").mkdir()
    for file in source.iterdir():
        os.symlink(file, tmp_path / "links" / file.name)
    refused(tmp_path / "links", source, "contains the input", overwrite=True)
    refused(write(tmp_path / "tuned", {W: random(256, 256)}), source, "source", to=None, like=source, overwrite=True)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"to": "fp8-blok"}, ["did you mean fp8-block?"]),
        ({"to": None}, ["--to FORMAT"]),
        ({"like": "x"}, ["--like"]),
        ({"threads": 0}, ["0 threads"]),
        ({"device": "tpu"}, ["unknown device"]),
        ({"max_shard_size": "big"}, ["5GB"]),
        ({"to": "fp8-block", "block": "0x128"}, ["128x128"]),
        ({"to": "w8a8", "block": "64"}, ["--block"]),
        ({"dialect": "fp8"}, ["no dialect"]),
        ({"expert_grid": "half"}, ["per-half"]),
    ],
)
def test_bad_options(source, out, options, words):
    refused(write(source, base()), out, *words, **options)


@pytest.mark.parametrize(
    "extra",
    [
        {f"{P}.weight_scale_2": torch.ones(1)},
        {f"{P}.weight_zero_point": torch.ones(2, 2)},
        {f"{L}.mlp.experts.w1": torch.ones(2, 8, 8, dtype=torch.int8), f"{L}.mlp.experts.w1_scale": torch.ones(2)},
    ],
)
def test_quantization_that_is_not_understood_is_not_passed_on(source, out, extra):
    refused(write(source, base() | extra, quantization=FP8), out, next(iter(extra)))


def test_a_name_that_cannot_be_an_output_or_a_source(source, out):
    refused(write(source, base()), out.with_name("x" * 300), "too long")
    refused(source / "config.json", out, "give the folder")
