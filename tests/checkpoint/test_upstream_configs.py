"""Settings and layouts of transformers, compressed-tensors and the hub cache that change what a folder means."""

import build
import pytest
import torch
from build import FP8, P, base, edit_json, random, read, read_json, refused, write
from oracle import assert_same_tensors
from safetensors.torch import save_file

from ckptconv import convert, inspect, verify

W = f"{P}.weight"


@pytest.fixture
def compressed(source, tmp_path):
    def with_settings(**settings):
        convert(write(source, *build.model(experts=2, layers=1)), folder := tmp_path / "compressed", "w8a8")
        edit_json(folder, "config.json", lambda config: config["quantization_config"].update(settings))
        return folder

    return with_settings


def test_pruned_experts_are_refused_but_are_no_damage(compressed, out):
    folder = compressed(moe_sparsity_config={"method": "prune", "num_experts": [2]})
    edit_json(folder, "config.json", lambda config: config.update(num_experts=8))
    refused(folder, out, "moe_sparsity_config")
    assert [finding.code for finding in verify(folder).findings] == ["not-convertible"]


def transforms(*locations):
    return {"config_groups": {"R1": {"type": "hadamard", "apply": [{"location": place} for place in locations]}}}


def test_transforms_that_are_folded_into_the_weights_convert(compressed, out):
    folder = compressed(transform_config=transforms("weight_input", "weight_output"))
    convert(folder, out, "bf16")
    assert verify(out, against=folder).findings == []


def test_a_transform_at_run_time_is_refused(compressed, out):
    refused(compressed(transform_config=transforms("weight_input", "input")), out, "transform at run time")


def test_a_preset_is_refused_by_name(compressed, out):
    refused(compressed(config_groups={"W8A8": ["Linear"]}), out, "W8A8 as a preset")


def test_a_full_name_beats_an_earlier_regex(source):
    groups = {
        "first": {"targets": ["re:.*proj"], "weights": {"type": "float", "strategy": "tensor"}},
        "second": {"targets": [P], "weights": {"type": "float", "strategy": "channel"}},
    }
    tensors = {W: build.ones(4, 8), f"{W}_scale": torch.ones(4, 1)}
    write(source, tensors, quantization={"quant_method": "compressed-tensors", "config_groups": groups})
    assert inspect(source).layers[0].format == "fp8-channel"


def test_an_fp8_embedding_has_one_scale_beside_blocks(source):
    embedding = {"model.embed_tokens.weight": build.ones(96, 256), "model.embed_tokens.weight_scale": torch.tensor(2.0)}
    assert verify(write(source, base() | embedding, quantization=FP8), engine="transformers").findings == []


def test_the_weights_that_the_config_names_are_the_ones_converted(source, out):
    write(source, {W: random(8, 8)}, {"transformers_weights": "chosen.safetensors"})
    save_file(chosen := {W: random(8, 8, seed=1)}, source / "chosen.safetensors")
    convert(source, out, "bf16")
    assert_same_tensors(read(out), chosen)
    assert "transformers_weights" not in read_json(out)


def test_a_single_file_beside_an_index_of_others_is_reported(source):
    write(source, base(), quantization=FP8, shards=2)
    save_file(base(), source / "model.safetensors")
    assert [finding.code for finding in verify(source).findings] == ["rival-weights"]


def test_files_in_the_hub_caches_shared_store_are_copied(tmp_path, out):
    snapshot = write(tmp_path / "cache/models--org--name/snapshots/abc", base(), quantization=FP8)
    (blob := tmp_path / "cache/blobs/5e" / ("5e" * 32)).parent.mkdir(parents=True)
    blob.write_text("{}")
    (snapshot / "tokenizer.json").symlink_to(blob)
    convert(snapshot, out, "bf16")
    assert (out / "tokenizer.json").read_text() == "{}"


def test_settings_are_compared_with_the_sources(source, out):
    tensors, settings = build.model()
    convert(
        write(source, tensors, settings | {"pad_token_id": 1, "sliding_window": 4096, "limit": float("nan")}),
        out,
        "w8a8",
    )
    edit_json(out, "config.json", lambda config: config.update(transformers_version="9", use_cache=False, added=1))
    assert verify(out, against=source).findings == []
    edit_json(
        out,
        "config.json",
        lambda config: config.update(rms_norm_eps=0.1, num_hidden_layers=1, pad_token_id=0, sliding_window=None),
    )
    assert {(finding.code, finding.tensor) for finding in verify(out, against=source).findings} == {
        ("config-differs", "rms_norm_eps"),
        ("config-differs", "num_hidden_layers"),
        ("config-tuned", "pad_token_id"),
        ("config-differs", "sliding_window"),
        ("extra-layer", "model.layers.1"),
    }
