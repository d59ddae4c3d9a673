"""What a released ckptconv stored opens whole. The files under `released/` must never be changed."""

from pathlib import Path

import oracle
import pytest
import torch
from build import read, read_json
from oracle import assert_same_bits, assert_same_tensors
from safetensors.torch import load_file

from ckptconv import convert, inspect, verify

RECORD = "ckptconv/smoothing.safetensors"


@pytest.fixture(params=sorted((Path(__file__).parent / "released").iterdir()), ids=lambda folder: folder.name)
def released(request):
    return request.param


def test_a_recipe_means_what_it_did(released, out):
    result = convert(released / "source", out, recipe=released / "recipe.toml")
    formats = {layer.name.rpartition(".")[2]: layer.format for layer in result.layers}
    assert result.dialect == "compressed-tensors"
    assert formats == {
        **dict.fromkeys(("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), "fp8-block"),
        **dict.fromkeys(("o_proj", "embed_tokens", "lm_head"), "bf16"),
        "down_proj": "w8a8",
    }


def test_a_calibration_gives_the_same_checkpoint(released, out):
    calibration, stored = released / "calibration.safetensors", released / "w8a8-static"
    convert(released / "source", out, "w8a8-static", calibration=calibration, max_static_error=1)
    assert_same_tensors(read(out), read(stored))
    assert_same_tensors(load_file(out / RECORD), load_file(stored / RECORD))
    assert read_json(out) == read_json(stored)


def test_a_smoothed_checkpoint_is_read_and_verified(released, out):
    stored = released / "w8a8-static"
    assert verify(stored, against=released / "source", strict=True).findings == []
    assert [(total.format, total.layers) for total in inspect(stored).formats] == [("w8a8-static", 7), ("bf16", 2)]
    convert(stored, out, "fp32")
    tensors = read(stored)
    for name, weight in read(out).items():
        if tensors[name].dtype == torch.int8:
            assert_same_bits(
                weight,
                oracle.dequantize(tensors[name], tensors[f"{name}_scale"], (1, weight.shape[1]), dtype=torch.float32),
            )


def test_its_smoothing_record_serves_like(released, out):
    convert(released / "source", out, like=released / "w8a8-static")
    assert_same_tensors(read(out), read(released / "w8a8-static"))
