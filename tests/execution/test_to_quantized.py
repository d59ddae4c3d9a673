"""Writing quantized checkpoints, from floats and from each other."""

import os
from unittest import mock

import build
import oracle
import pytest
import torch
from build import FP8, L, P, base, random, read, read_json, refused, write
from hypothesis import given
from hypothesis import strategies as st
from oracle import assert_same_bits, assert_same_tensors

import ckptconv
from ckptconv import convert
from ckptconv.checkpoint import workers

W = f"{P}.weight"


def scale_of(tensors, module=P):
    return tensors.get(f"{module}.weight_scale_inv", tensors.get(f"{module}.weight_scale"))


def assert_quantized(tensors, weight, name, block=None, model_dtype=torch.bfloat16):
    expected = oracle.scales(weight, name, block, model_dtype)
    assert_same_bits(oracle.scale_values(scale_of(tensors)).reshape(expected.shape), expected)
    assert_same_bits(tensors[W], oracle.encode(weight, expected, block or oracle.BLOCKS[name], tensors[W].dtype))


@pytest.mark.parametrize("name", oracle.BLOCKS)
@pytest.mark.parametrize("origin", ["bf16", "fp16", "fp8"])
@pytest.mark.parametrize("shape", [(300, 416), (3, 20_000)])
def test_every_format_matches_the_oracle_across_bands(source, out, small_bands, name, origin, shape):
    dtype = torch.float16 if origin == "fp16" else torch.bfloat16
    tensors = {W: random(*shape, dtype=dtype)}
    if origin == "fp8":  # in another block, so that every target rounds afresh
        scale = oracle.scales(tensors[W], "fp8-block", (64, 96))
        tensors = {W: oracle.encode(tensors[W], scale, (64, 96)), f"{W}_scale_inv": scale}
    write(source, tensors, quantization=FP8 | {"weight_block_size": [64, 96]} if origin == "fp8" else None)
    convert(source, out, name)
    exact = oracle.dequantize(*tensors.values(), (64, 96), torch.float32) if origin == "fp8" else tensors[W]
    assert_quantized(read(out), exact, name, model_dtype=dtype)
    assert ckptconv.verify(out, against=source).ok


def requantizable(block, shape=(300, 416)):
    """Every finite code, under scales from the denormal to the large."""
    codes = torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    codes[codes & 0x7F == 0x7F] = 0x80
    codes[7], codes[8] = 0, codes[8] & 0x83
    grid = -(-shape[0] // block[0]), -(-shape[1] // block[1])
    scale = random(*grid, dtype=torch.float32).abs() + 0.01
    scale[1] *= 2.0**-115
    return {W: codes.view(oracle.E4M3), f"{W}_scale_inv": scale}, FP8 | {"weight_block_size": list(block)}


@pytest.mark.parametrize(
    ("name", "block"),
    [
        *((name, (128, 128)) for name in oracle.BLOCKS if name != "fp8-block"),
        ("fp8-block", (100, 32)),
        ("w8a8", (9, 50)),
    ],
)
def test_codes_that_are_never_widened_match_the_oracle(source, out, small_bands, device, name, block):
    tensors, settings = requantizable(block)
    convert(write(source, tensors, quantization=settings), out, name, device=device)
    assert_quantized(read(out), oracle.dequantize(*tensors.values(), block, torch.float32), name)


@pytest.mark.parametrize("name", ["w8a8", "fp8-tensor"])
@pytest.mark.parametrize(
    ("code", "scale", "words"), [(0xFF, 1.0, "NaN"), (0, float("inf"), "NaN"), (0x7E, 1e37, "overflow")]
)
def test_damaged_codes_and_scales_are_found_without_widening(source, out, name, code, scale, words):
    tensors, settings = requantizable((128, 128))
    tensors[W].view(torch.uint8)[256:, 384:], tensors[f"{W}_scale_inv"][2, 3] = 0, scale
    tensors[W].view(torch.uint8)[299, 415] = code
    refused(write(source, tensors, quantization=settings), out, words, to=name)


def test_a_zeroed_stretch_of_one_byte_scales_is_refused(source, tmp_path, out):
    convert(write(source, {W: random(2048, 2048)}), damaged := tmp_path / "mxfp8", "mxfp8")
    build.rewrite(damaged, lambda tensors: scale_of(tensors).view(torch.uint8)[512:1024].zero_())
    refused(damaged, out, "wipes out weights", to="w8a8")


def test_float_and_fp8_experts_stack_together(source, out):
    tensors, _ = build.model(experts=2, layers=1)
    first = {name: it for name, it in tensors.items() if ".experts.0." in name}
    write(
        source,
        build.as_fp8({name: it for name, it in tensors.items() if ".experts.1." in name}) | first,
        quantization=FP8,
    )
    convert(source, out, "fp8-block", experts="stacked", rules={"*.experts.*": "fp8-block"})
    stored, wanted = read(source), f"{L}.mlp.experts.1.down_proj.weight"
    assert_same_bits(read(out)[f"{L}.mlp.experts.down_proj"][1], stored[wanted])


@pytest.mark.parametrize(("to", "quota", "count"), [("int4", "max", 64), ("w8a8", "max", 8), ("int4", "1150000", 12)])
def test_a_search_takes_every_core_that_it_may(source, out, tmp_path, monkeypatch, to, quota, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(workers, "_CPU_QUOTA", tmp_path / "cpu.max")
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    with mock.patch.object(workers, "ThreadPoolExecutor", wraps=workers.ThreadPoolExecutor) as pool:
        convert(write(source, *build.model(layers=1)), out, to)
    assert pool.call_args.args[0] == count


@given(
    shape=st.tuples(st.integers(1, 300), st.integers(1, 300)), block=st.tuples(st.integers(8, 140), st.integers(8, 140))
)
def test_any_shape_and_block(source, out, small_bands, shape, block):
    convert(write(source, {W: (weight := random(*shape))}), out, "fp8-block", block=block, overwrite=True)
    assert_quantized(read(out), weight, "fp8-block", block)
    assert read_json(out)["quantization_config"]["weight_block_size"] == list(block)


@pytest.mark.parametrize("name", oracle.BLOCKS)
def test_zeros_come_back_as_zeros_under_positive_scales(source, out, name):
    weight = torch.zeros(256, 256, dtype=torch.bfloat16)
    weight[0, 0] = 1
    convert(write(source, {W: weight}), out, name)
    assert (oracle.scale_values(scale_of(read(out))) > 0).all()
    assert torch.equal(dict(ckptconv.iter_tensors(out))[W] != 0, weight != 0)


def test_a_change_of_dialect_is_lossless(source, tmp_path):
    release = build.as_fp8(build.model()[0])
    result = convert(
        write(source, release, quantization=FP8), tmp_path / "a", "fp8-block", dialect="compressed-tensors"
    )
    convert(tmp_path / "a", tmp_path / "b", "fp8-block")
    assert_same_tensors(read(tmp_path / "a"), {name.removesuffix("_inv"): tensor for name, tensor in release.items()})
    assert_same_tensors(read(tmp_path / "b"), release)
    assert result.formats[0].error is None
    for there, back in (("w8a8", "ascend-w8a8-dynamic"), ("mxfp8", "ascend-mxfp8"), ("w8a8", "ascend-w8a16")):
        for step, (origin, name) in enumerate(((source, there), (tmp_path / "0", back), (tmp_path / "1", there))):
            convert(origin, tmp_path / str(step), name, overwrite=True)
        assert_same_tensors(*(dict(ckptconv.iter_tensors(tmp_path / step, torch.float32)) for step in "02"))


def test_a_fused_group_shares_one_per_tensor_scale(source, out):
    tensors, config = build.model(experts=2)
    convert(write(source, tensors, config), out, "fp8-tensor", max_shard_size="100KB")
    found = read(out)
    for group in (
        [f"{L}.self_attn.{leaf}_proj" for leaf in "qkv"],
        [f"{L}.mlp.experts.1.{leaf}_proj" for leaf in ("gate", "up")],
    ):
        expected = oracle.scales(torch.cat([tensors[f"{module}.weight"] for module in group]), "fp8-tensor")
        assert [scale_of(found, module).item() for module in group] == [expected.item()] * len(group)


def test_the_summary_has_each_formats_error_and_its_worst_layer(source, out):
    tensors, config = build.model()
    tensors[W][:, 0] = 2
    result = convert(write(source, tensors, config), out, "w8a8", rules={"*.o_proj": "fp8-channel"})
    found = {summary.format: summary for summary in result.formats}
    restored = dict(ckptconv.iter_tensors(out, torch.float32))
    assert (found["w8a8"].layers, found["w8a8"].worst_layer, found["bf16"].error) == (12, P, None)
    assert found["w8a8"].worst_error == pytest.approx(
        float((restored[W] - tensors[W]).norm() / tensors[W].float().norm()), rel=0.05
    )
    assert found["fp8-channel"].error == pytest.approx(0.026, rel=0.05)


def test_ragged_blocks_are_noted_only_where_transformers_misreads_them(source, out):
    write(source, {W: random(576, 256)}, {"architectures": ["UnseenForCausalLM"]})
    assert "wrong for ragged blocks" in convert(source, out, "fp8-block", dry_run=True).engines[-1].remarks[0]
    assert convert(source, out, "fp8-block", dialect="compressed-tensors").engines[-1].loads is not False


MIMO = {
    "attention_projection_layout": "fused_qkv",
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 192,
    "v_head_dim": 128,
}


def test_chunked_qkv_restarts_its_grid(source, tmp_path):
    name, scale = f"{L}.self_attn.qkv_proj", torch.arange(1.0, 13)[:, None].repeat(1, 2)
    write(source, {f"{name}.weight": build.ones(1408, 256), f"{name}.weight_scale_inv": scale}, MIMO, quantization=FP8)
    convert(source, tmp_path / "bf16", "bf16")
    assert read(tmp_path / "bf16")[f"{name}.weight"][[0, 703, 704, 1407], 0].tolist() == [1, 6, 7, 12]
    convert(tmp_path / "bf16", tmp_path / "fp8", "fp8-block")
    assert_same_bits(scale_of(read(tmp_path / "fp8"), name), scale / 448)
    assert ckptconv.verify(tmp_path / "fp8", against=source).ok
    refused(source, tmp_path / "ct", "restarts in each chunk", to="fp8-block", dialect="compressed-tensors")


class TestLike:
    @pytest.mark.parametrize("name", ["fp8-block", "fp8-block-ue8m0", "fp8-channel", "fp8-tensor", "mxfp8", "w8a8"])
    def test_to_bf16_and_back_is_bit_for_bit(self, source, tmp_path, small_bands, name):
        tensors, config = build.model(experts=2, size=96, layers=1)
        write(source, tensors, config | {"architectures": None})  # no engine loads experts that end inside a block
        convert(source, tmp_path / "release", name, keep=["*.o_proj"])
        convert(tmp_path / "release", tmp_path / "tuned", "bf16")
        convert(tmp_path / "tuned", tmp_path / "again", like=tmp_path / "release")
        assert_same_tensors(read(tmp_path / "again"), read(tmp_path / "release"))
        assert read_json(tmp_path / "again") == read_json(tmp_path / "release")

    @pytest.mark.parametrize("dtype", oracle.FP8_TYPES)
    def test_names_dtypes_and_static_scales_are_the_references(self, source, tmp_path, dtype):
        scale = torch.tensor([[2.0**-12, 2.0**-11], [2.0**-10, 2.0**-13]]).to(torch.float8_e8m0fnu)
        codes = oracle.encode(random(256, 256) / 8, scale, (128, 128), dtype)
        release = {
            W: codes,
            f"{P}.scale": scale,
            f"{P}.input_scale": torch.tensor(0.3),
            f"{L}.self_attn.k_scale": torch.tensor(2.0),
        }
        convert(write(source, release, {"text_config": {"quantization_config": FP8}}), tmp_path / "tuned", "bf16")
        convert(tmp_path / "tuned", tmp_path / "again", like=source)
        assert_same_tensors(read(tmp_path / "again"), release)
        assert read_json(tmp_path / "again")["text_config"]["quantization_config"] == FP8

    def test_only_a_block_that_outgrew_its_scale_or_would_vanish_is_rescaled(self, source, tmp_path, out):
        weight = torch.zeros(256, 256)
        weight[0, 0], weight[0, 128], weight[128, 0], weight[128, 128] = 464 * 0.5, 466, 1e-5, 0.5
        convert(write(tmp_path / "tuned", {W: weight}), out, like=write(source, base(), quantization=FP8))
        expected = torch.tensor([[0.5, 466], [1e-5, 4]]) / torch.tensor([[1, 448], [448, 1]])
        assert_same_bits(scale_of(read(out)), expected)
        assert_same_bits(read(out)[W], oracle.encode(weight, expected, (128, 128)))

    @pytest.mark.parametrize("name", ["fp8-block", "fp8-tensor", "w8a8"])
    def test_a_block_keeps_a_coarse_scale_only_if_it_was_always_that_small(self, source, tmp_path, small_bands, name):
        convert(write(source, {W: random(256, 256)}), release := tmp_path / "release", name)
        convert(release, tmp_path / "tuned", "fp32")
        build.rewrite(tmp_path / "tuned", lambda tensors: tensors[W].mul_(2.0**-14 if "fp8" in name else 2.0**-5))
        assert convert(tmp_path / "tuned", tmp_path / "shrunk", like=release).formats[0].error < 0.03

        codes = read(release)[W]
        small = (codes.float().sign() * (2.0**-8 if "fp8" in name else 2)).to(codes.dtype)
        build.rewrite(release, lambda tensors: tensors.update({W: small}))
        convert(release, tmp_path / "tuned", "bf16", overwrite=True)
        convert(tmp_path / "tuned", tmp_path / "again", like=release)
        assert_same_tensors(read(tmp_path / "again"), read(release))

    @pytest.mark.parametrize("shrinkage", [3, 6, 10])
    def test_every_scale_that_is_kept_passes_verify(self, source, tmp_path, out, shrinkage):
        convert(write(source, {W: random(256, 256)}), tmp_path / "release", "w8a8")
        convert(write(source, {W: random(256, 256) / shrinkage}), out, like=tmp_path / "release")
        assert ckptconv.verify(out, against=source).findings == []

    def test_another_model_is_refused(self, source, tmp_path, out):
        write(source, base(), quantization=FP8)
        refused(write(tmp_path / "a", {W: random(256, 128)}), out, "256x256 in the reference", to=None, like=source)
        refused(
            write(tmp_path / "a", {W: random(256, 256), f"{L}.mlp.up_proj.weight": random(8, 8)}),
            out,
            "up_proj is not in",
            to=None,
            like=source,
        )
        refused(source, out, "not quantized", to=None, like=tmp_path / "a")


@pytest.mark.parametrize("between", ["w8a8", "fp8-tensor", "mxfp8"])
def test_chunked_qkv_is_chunked_whatever_it_came_from(source, tmp_path, out, between):
    convert(write(source, {f"{L}.self_attn.qkv_proj.weight": random(448, 256)}, MIMO), tmp_path / "between", between)
    convert(tmp_path / "between", out, "fp8-block")
    assert ckptconv.verify(out, against=tmp_path / "between").findings == []


def test_a_stale_input_scale_is_not_passed_on(source, tmp_path, out):
    write(source, {W: random(256, 256), f"{P}.input_scale": torch.tensor(9.0)})
    convert(source, out, "fp8-block")
    assert f"{P}.input_scale" not in read(out)
    convert(
        source,
        out,
        like=write(tmp_path / "static", base(input_scale=torch.tensor(2.0)), quantization=FP8),
        overwrite=True,
    )
    assert read(out)[f"{P}.input_scale"] == 2


def test_like_narrows_no_f32_tensor_and_drops_scales_that_are_too_coarse(source, tmp_path, out):
    wide = {
        f"{L}.mlp.gate.e_score_correction_bias": 7 + torch.arange(8) / 1000,
        f"{L}.mlp.gate.weight": random(8, 256, dtype=torch.float32),
    }
    convert(
        write(source, {W: random(256, 256) * 30} | {name: t.bfloat16() for name, t in wide.items()}),
        tmp_path / "reference",
        "w8a8",
    )
    result = convert(write(source, {W: random(256, 256)} | wide), out, like=tmp_path / "reference")
    assert_same_tensors({name: read(out)[name] for name in wide}, wide)
    assert result.formats[0].error < 0.02


def test_an_fp8_input_scale_is_not_carried_over_to_int8(source, out):
    groups = {
        kind: {
            "targets": [name],
            "weights": {"type": kind, "strategy": "tensor"},
            "input_activations": {"dynamic": False},
        }
        for kind, name in (("float", P), ("int", f"{L}.self_attn.o_proj"))
    }
    tensors = {W: build.ones(4, 4), f"{L}.self_attn.o_proj.weight": torch.ones(4, 4, dtype=torch.int8)}
    tensors |= {
        name.replace(".weight", f".{kind}_scale"): torch.ones(1) for name in tensors for kind in ("weight", "input")
    }
    write(source, tensors, quantization={"quant_method": "compressed-tensors", "config_groups": groups})
    assert {layer.name: layer.format for layer in convert(source, out, "w8a8-static").layers}[P] == "w8a8"
