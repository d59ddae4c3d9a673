"""FP8 and other quantized checkpoints to floats."""

import json
import os

import build
import four_bit
import oracle
import pytest
import torch
from build import FP8, TILES, L, P, base, files, ones, random, read, read_json, tiles, write
from oracle import E4M3, assert_same_bits, assert_same_tensors
from safetensors import safe_open

from ckptconv import convert

W = f"{P}.weight"
EXPONENTS = torch.tensor([[126, 127], [128, 129]], dtype=torch.uint8)


def compressed(**weights):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


def converted(source, out, to="bf16", **options):
    convert(source, out, to, overwrite=True, **options)
    return read(out)


@pytest.mark.parametrize(
    ("suffix", "quantization"),
    [
        ("weight_scale_inv", FP8),
        ("weight_scale_inv", None),
        ("weight_scale_inv", {"quant_method": " FP8", "weight_block_size": [128.0, "128"]}),
        ("scale", FP8),
        ("weight_scale", FP8),
        ("weight_scale", compressed(type="float", strategy="block", block_structure=[128, 128])),
    ],
)
@pytest.mark.parametrize(
    "scale", [TILES, TILES.bfloat16(), TILES.half(), EXPONENTS, EXPONENTS.view(torch.float8_e8m0fnu)]
)
def test_any_scale_name_and_dtype_gives_the_same_tiles(source, out, suffix, quantization, scale):
    write(source, {W: ones(256, 256), f"{P}.{suffix}": scale}, quantization=quantization)
    assert_same_tensors(converted(source, out), {W: tiles()})
    assert list(read_json(out, "model.safetensors.index.json")["weight_map"]) == [W]


@pytest.mark.parametrize("order", [1, -1])
def test_a_scale_in_another_shard_is_found(source, out, order):
    write(source, base(), quantization=FP8, shards=[[name] for name in base()][::order])
    assert_same_tensors(converted(source, out), {W: tiles()})


def test_edges_of_partial_blocks_come_from_the_config(source, out):
    write(source, base(weight=ones(192, 200)), quantization=FP8)
    assert_same_bits(converted(source, out)[W], tiles(192, 200))


def test_exponents_stored_as_bytes_are_not_plain_numbers(source, out):
    write(
        source,
        base(weight=ones(2, 64), weight_scale_inv=torch.full((2, 2), 126, dtype=torch.uint8)),
        quantization={"quant_method": "mxfp8"},
    )
    assert converted(source, out)[W].unique().tolist() == [0.5]


@pytest.mark.parametrize("name", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("dtype", oracle.FP8_TYPES)
@pytest.mark.parametrize("block", [(128, 128), (64, 96), (1, 32)])
def test_every_element_type_matches_torch_across_bands(source, out, small_bands, name, dtype, block):
    scale = oracle.peaks(weight := random(300, 420), block) / 100
    codes = oracle.encode(weight, scale, block, dtype)
    write(source, base(weight=codes, weight_scale_inv=scale), quantization=FP8 | {"weight_block_size": block})
    target = dict(zip(["bf16", "fp16", "fp32"], oracle.FLOAT_TYPES, strict=True))[name]
    assert_same_bits(converted(source, out, name)[W], oracle.dequantize(codes, scale, block, target))


@pytest.mark.parametrize("shape", [(), (1,), (1, 1)])
def test_per_tensor_scales_apply_and_activation_scales_are_dropped(source, out, shape):
    extras = {f"{P}.input_scale": torch.tensor(0.1), f"{L}.self_attn.k_scale": torch.tensor(1.0)}
    write(
        source,
        base(weight_scale_inv=torch.full(shape, 3.0)) | extras,
        quantization={"quant_method": "fp8", "activation_scheme": "static"},
    )
    assert_same_tensors(converted(source, out), {W: torch.full((256, 256), 3.0).bfloat16()})


def test_modelopt_fp8_is_read_and_its_sidecar_left_behind(source, out):
    write(source, {W: ones(4, 8), f"{P}.weight_scale": torch.tensor(0.5), f"{P}.input_scale": torch.tensor(2.0)})
    (source / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    assert_same_tensors(converted(source, out), {W: torch.full((4, 8), 0.5).bfloat16()})
    assert not (out / "hf_quant_config.json").exists()


def test_an_int8_zero_point_is_subtracted(source, out):
    tensors = {
        W: torch.full((2, 4), 10, dtype=torch.int8),
        f"{P}.weight_scale": torch.full((2, 1), 0.5),
        f"{P}.weight_zero_point": torch.full((2, 1), 2, dtype=torch.int8),
    }
    write(source, tensors, quantization=compressed(type="int", strategy="channel", symmetric=False))
    assert converted(source, out)[W].unique().tolist() == [4]
    assert converted(source, out, "w8a8")[W].unique().tolist() == [127]  # rounded afresh, not copied


@pytest.mark.parametrize("name", four_bit.NAMES)
def test_four_bit_formats_match_the_oracle(source, out, small_bands, name):
    target, values = four_bit.build(source, name)
    assert_same_tensors(converted(source, out), {target: values.bfloat16()})
    assert "quantization_config" not in json.dumps(read_json(out))


@pytest.mark.parametrize("to", ["bf16", "fp16", "fp8-block", "w8a8", "ascend-w8a8-dynamic"])
def test_other_tensors_keep_their_bytes(source, out, to):
    kept = {
        f"{L}.mlp.gate.e_score_correction_bias": 7 + torch.arange(8) / 1000,
        f"{L}.mlp.gate.tid2eid": torch.arange(6),
        f"{L}.empty": torch.zeros(0, 3),
        f"{L}.mask": torch.tensor([-torch.inf]),
    }
    floats = {
        f"{L}.mlp.gate.weight": random(8, 256),
        f"{L}.norm.scale": random(256),
        f"{L}.clip_max": torch.tensor(torch.inf).bfloat16(),
        "model.layers.1.eh_proj.weight": random(256, 512),
        "mtp.fc.weight": random(256, 512),
    }
    write(
        source,
        base() | kept | floats,
        {"num_hidden_layers": 1, "num_nextn_predict_layers": 1},
        quantization=FP8,
        shards=3,
    )
    found = {name: tensor for name, tensor in converted(source, out, to).items() if not name.startswith(P)}
    assert_same_tensors(
        found, kept | {name: tensor.half() if to == "fp16" else tensor for name, tensor in floats.items()}
    )


def test_a_float_model_follows_its_tensors_where_the_config_is_wrong(source, out):
    write(source, {W: (weight := random(200, 100, dtype=torch.float32))}, {"torch_dtype": "bfloat16"})
    assert_same_bits(converted(source, out)[W], weight.bfloat16())


def test_no_old_quantization_stays_in_the_config(source, out):
    config = {
        "torch_dtype": "bfloat16",
        "text_config": {"dtype": "bfloat16", "quantization_config": FP8, "x": 1},
        "name": "é",
    }
    converted(write(source, base(), config), out, "fp16")
    assert read_json(out) == {"torch_dtype": "float16", "text_config": {"dtype": "float16", "x": 1}, "name": "é"}


def test_shards_index_and_side_files(source, out):
    tensors, config = build.model()
    release = build.as_fp8(tensors)
    write(source, release, config, quantization=FP8, shards=3)
    side = ["tokenizer.json", "tokenizer.model", "chat_template.jinja", "modeling_x.py", "1_Pooling/config.json"]
    stale = [
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "consolidated.safetensors",
        "quantization_config.json",
        "original/a.pth",
        ".git/HEAD",
    ]
    for name in side + stale:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    before, result = files(source), convert(source, out, "bf16", max_shard_size="0.5MB")

    assert files(source) == before
    assert_same_tensors(read(out), build.as_float(release))
    index, shards = read_json(out, "model.safetensors.index.json"), sorted(out.glob("*.safetensors"))
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    assert len(shards) == result.shards > 3
    for shard in shards:
        with safe_open(shard, "pt") as file:
            assert file.metadata() == {"format": "pt"}
            assert set(file.keys()) == {name for name, home in index["weight_map"].items() if home == shard.name}
        assert shard.stat().st_size < 503_000
    assert set(files(out)) == {*side, *(shard.name for shard in shards), "config.json", "model.safetensors.index.json"}
    assert all((out / name).read_text() == name for name in side)
    assert "Not copied" in result.notes[0]


def test_a_hub_cache_of_links_converts_but_a_stray_link_is_not_followed(tmp_path, out):
    blobs, snapshot = write(tmp_path / "blobs", base(), quantization=FP8), tmp_path / "snapshots" / "abc"
    (blobs / "tokenizer.json").write_text("{}")
    (tmp_path / "secret").write_text("key")
    snapshot.mkdir(parents=True)
    for number, blob in enumerate(list(blobs.iterdir())):
        os.symlink(os.path.relpath(blob.rename(blobs / str(number)), snapshot), snapshot / blob.name)
    os.symlink(tmp_path / "secret", snapshot / "README.md")
    assert_same_bits(converted(snapshot, out)[W], tiles())
    assert not (out / "tokenizer.json").is_symlink()
    assert not (out / "README.md").exists()


def test_one_file_of_a_model_converts(source, out):
    write(
        source,
        base(weight=ones(128, 128)) | {"other.weight": random(4)},
        quantization=FP8 | {"weight_block_size": [64, 64]},
        shards=[list(base()), ["other.weight"]],
    )
    expected = {W: tiles()[::2, ::2]}
    assert_same_tensors(converted(source / "model-00001-of-00002.safetensors", out), expected)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_a_config_saved_by_an_editor_reads_the_same(source, out, encode):
    write(source, base(weight=ones(128, 128)))
    (source / "config.json").write_bytes(
        encode(json.dumps({"quantization_config": FP8 | {"weight_block_size": [64, 64]}}, indent="\t"))
    )
    assert_same_bits(converted(source, out)[W], tiles()[::2, ::2])


def test_the_bytes_do_not_depend_on_the_threads(source, tmp_path, small_bands):
    write(source, *build.model(experts=2))
    for target in ("fp16", "fp8-tensor", "ascend-mxfp8"):
        results = [
            convert(source, tmp_path / str(n), target, threads=n, overwrite=True, max_shard_size="1MB") for n in (1, 7)
        ]
        assert files(tmp_path / "1") == files(tmp_path / "7")
        assert results[0].formats == results[1].formats


def test_buffers_do_not_grow_with_the_tensors(source, out):
    import tracemalloc

    peaks = []
    for shape in ((256, 256), (1024, 1024), (8192, 2048), (2, 8 << 20)):
        write(
            source,
            {W: torch.zeros(shape, dtype=E4M3), f"{W}_scale_inv": torch.ones(-(-shape[0] // 128), shape[1] // 128)},
            quantization=FP8,
        )
        tracemalloc.start()
        convert(source, out, "bf16", threads=1, overwrite=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 500_000
    assert peaks[3] < 10_000_000  # of 34 MB written


def test_learned_scales_are_not_taken_for_a_kv_caches(source, out):
    learned = {
        f"{L}.mlp.output_scale": random(1),
        f"{L}.self_attn.q_scale": random(1),
        "model.layers.1.self_attn.k_scale": random(32),
    }
    assert_same_tensors(converted(write(source, base() | learned, quantization=FP8), out), {W: tiles()} | learned)


def test_one_f32_matrix_does_not_make_an_f32_model(source, out):
    wide = {f"{L}.self_attn.indexer.weights_proj.weight": torch.ones(2, 2), f"{L}.A_log": 7 + torch.arange(4) / 1000}
    assert_same_tensors(
        converted(write(source, base() | wide, {"dtype": "bfloat16"}, quantization=FP8), out), {W: tiles()} | wide
    )
