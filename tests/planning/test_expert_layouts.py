"""Per-expert, stacked and transposed experts, and one rank's fused tensors."""

import build
import four_bit
import oracle
import pytest
import torch
from build import FP8, L, random, read, refused, write
from oracle import assert_same_bits, assert_same_tensors

from ckptconv import CkptconvError, convert, fused_experts, verify

E = f"{L}.mlp.experts"
GATE_UP, DOWN = f"{E}.gate_up_proj", f"{E}.down_proj"


def split(size, hidden=256, count=2):
    shapes = {"gate": (size, hidden), "up": (size, hidden), "down": (hidden, size)}
    return {
        f"{E}.{n}.{leaf}_proj.weight": random(*shape, seed=9 * n + len(leaf) + ord(leaf[0]))
        for n in range(count)
        for leaf, shape in shapes.items()
    }


def stack(tensors, suffix="", *, transposed=False):
    def stacked(*leaves):
        count = sum(name.endswith("down_proj.weight") for name in tensors)
        matrices = torch.stack(
            [torch.cat([tensors[f"{E}.{n}.{leaf}_proj.weight{suffix}"] for leaf in leaves]) for n in range(count)]
        )
        return matrices.transpose(1, 2) if transposed else matrices

    return {GATE_UP + suffix: stacked("gate", "up"), DOWN + suffix: stacked("down")}


def stack_release(release, **options):
    return stack(release, **options) | stack(release, "_scale_inv", **options)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("size", [128, 192, 224, 256])
def test_every_layout_converts_to_every_other(tmp_path, out, small_bands, size, transposed):
    floats, config = split(size), {"model_type": "qwen3_vl_moe" if transposed else "qwen3_moe"}
    release = build.as_fp8(floats)
    exact = build.as_float(release)
    sources = {
        "float": (floats, stack(floats, transposed=transposed), None, floats),
        "fp8": (release, stack_release(release, transposed=transposed), FP8, exact),
    }
    for *layouts, quantization, values in sources.values():
        for tensors in layouts:
            source = write(tmp_path / "source", tensors, config, quantization=quantization)
            expected = {
                ("bf16", "split"): values,
                ("bf16", "stacked"): stack(values, transposed=transposed),
                ("fp8-block", "split"): release,
                ("fp8-block", "stacked"): stack_release(release, transposed=transposed),
            }
            for (to, experts), wanted in expected.items():
                convert(source, out, to, experts=experts, expert_grid="per-half", overwrite=True)
                assert_same_tensors(read(out), wanted)
                assert verify(out, against=source, expert_grid="per-half").ok


@pytest.mark.parametrize("size", [192, 224])
def test_a_continuous_grid_runs_through_both_halves(source, out, size):
    weight = random(2, 2 * size, 256)
    scale = torch.stack([oracle.scales(matrix, "fp8-block") for matrix in weight])
    codes = oracle.encode(weight, scale, (128, 128))
    write(source, {GATE_UP: codes, f"{GATE_UP}_scale_inv": scale}, quantization=FP8)
    if size == 224:
        refused(source, out, "--expert-grid per-half")
    convert(source, out, "bf16", expert_grid="continuous", experts="split")
    assert_same_bits(read(out)[f"{E}.1.up_proj.weight"], oracle.dequantize(codes, scale)[1, size:])
    convert(source, out, "fp8-block", expert_grid="continuous", experts="split", overwrite=True)
    assert verify(out, against=source, expert_grid="continuous").ok


def test_our_own_stacks_say_which_grid_they_have(source, tmp_path):
    convert(write(source, split(224)), tmp_path / "stacked", "fp8-block", experts="stacked")
    convert(tmp_path / "stacked", tmp_path / "bf16", "bf16", experts="split")
    assert_same_tensors(read(tmp_path / "bf16"), build.as_float(build.as_fp8(split(224))))


def test_transposed_experts_get_a_scale_for_each_output(source, out):
    weight = random(2, 128, 256)
    convert(
        write(source, {DOWN: weight}, {"model_type": "qwen3_vl_moe", "hidden_size": 256, "moe_intermediate_size": 128}),
        out,
        "w8a8",
    )
    scale = oracle.scales(weight[1].T, "w8a8")
    assert_same_bits(read(out)[f"{E}.1.down_proj.weight_scale"].float(), scale)
    assert_same_bits(read(out)[f"{E}.1.down_proj.weight"], oracle.encode(weight[1].T, scale, (1, 999), torch.int8))
    refused(source, out.with_name("other"), "no form for quantized, stacked experts", to="w8a8", experts="stacked")


def test_like_restacks_a_fine_tune_that_was_saved_per_expert(source, tmp_path, out):
    release = build.as_fp8(split(192))
    reference = stack_release(release, transposed=True)
    convert(write(tmp_path / "tuned", build.as_float(release)), out, like=write(source, reference, quantization=FP8))
    assert_same_tensors(read(out), reference)


def test_stacks_that_cannot_be_converted_are_reported(source, out):
    write(source, split(128) | {f"{L}.moe.input_linear.weight": random(2, 8, 8)})
    assert "input_linear" in convert(source, out, "w8a8", dry_run=True).notes[0]
    refused(write(source, dict(list(split(128).items())[:-1])), out, "cannot be stacked", experts="stacked")
    refused(
        write(source, stack(split(128)) | {f"{GATE_UP}_bias": random(2, 256)}), out, "stacked biases", experts="split"
    )


def test_deepseek_v4_goes_to_bf16_fp8_and_ascend(source, out):
    name, values = four_bit.build(source, "deepseek-v4")
    attention = {
        "layers.0.attn.wo_b.weight": build.ones(256, 256),
        "layers.0.attn.wo_b.scale": build.TILES.to(torch.float8_e8m0fnu),
    }
    kept = {
        "embed.weight": random(8, 256),
        "head.weight": random(8, 256),
        "layers.0.hc_attn_scale": torch.ones(3),
        "layers.0.attn.compressor.wkv.weight": random(8, 256),
    }
    write(
        source,
        read(source) | attention | kept,
        {"model_type": "deepseek_v4", "expert_dtype": "fp4"},
        quantization=FP8 | {"scale_fmt": "ue8m0"},
    )
    assert verify(source).ok
    convert(source, out, "bf16")
    assert_same_tensors(read(out), kept | {name: values.bfloat16(), "layers.0.attn.wo_b.weight": build.tiles()})
    convert(source, out, "ascend-w8a8-dynamic", overwrite=True)
    assert_same_bits(read(out)[name], oracle.encode(values, oracle.scales(values, "w8a8"), (1, 999), torch.int8))
    convert(source, out, "fp8-block-ue8m0", overwrite=True)
    assert f"{four_bit.V4}.scale" in read(out)
    assert build.read_json(out)["expert_dtype"] == "fp8"


@pytest.mark.parametrize("layout", ["split", "stacked", "transposed"])
@pytest.mark.parametrize(("size", "tp", "ep"), [(256, 1, 1), (256, 2, 1), (192, 2, 2), (192, 1, 4), (256, 4, 2)])
def test_fused_experts_are_each_ranks_slices(source, layout, size, tp, ep):
    release = build.as_fp8(split(size, hidden=320, count=4))
    write(
        source,
        release if layout == "split" else stack_release(release, transposed=layout == "transposed"),
        quantization=FP8,
    )
    ways = max(tp // ep, 1)
    for rank in range(ways * ep):
        own = range(4)[rank // ways * (4 // ep) :][: 4 // ep]

        def expected(suffix, axis, *leaves, own=own, rank=rank):
            parts = [
                [release[f"{E}.{n}.{leaf}_proj.weight{suffix}"].chunk(ways, axis)[rank % ways] for leaf in leaves]
                for n in own
            ]
            return torch.stack([torch.cat(halves) for halves in parts])

        found = fused_experts(source, 0, tp=tp, rank=rank, ep=ep)
        assert_same_bits(found.w13, expected("", 0, "gate", "up"))
        assert_same_bits(found.w13_scale, expected("_scale_inv", 0, "gate", "up"))
        assert_same_bits(found.w2, expected("", 1, "down"))
        assert_same_bits(found.w2_scale, expected("_scale_inv", 1, "down"))


@pytest.mark.parametrize(
    ("options", "words"),
    [({"tp": 2}, "cuts their 128x128 blocks"), ({"rank": 1}, "no rank 1"), ({"layer": 3}, "layer 3")],
)
def test_fused_experts_refuses(source, options, words):
    with pytest.raises(CkptconvError, match=words):
        fused_experts(write(source, build.as_fp8(split(384)), quantization=FP8), **{"layer": 0} | options)


def test_like_writes_a_scale_that_a_whole_stack_shares(source, tmp_path, out):
    reference = {GATE_UP: build.ones(2, 32, 32), DOWN: build.ones(2, 32, 16)}
    reference |= {f"{name}_scale_inv": torch.tensor(0.5) for name in reference}
    convert(write(source, reference, quantization={"quant_method": "fp8"}), tmp_path / "tuned", "bf16")
    convert(tmp_path / "tuned", out, like=source)
    assert_same_tensors(read(out), reference)


def test_a_stack_under_an_unknown_name_is_left_whole(source, out):
    stacks = {f"{E}.fc1.weight": random(2, 64, 96), f"{E}.fc2.weight": random(2, 48, 64)}
    write(source, stacks | {f"{build.P}.weight": random(64, 64)}, {"hidden_size": 64})
    for target in ("w8a8", "ascend-w8a8-dynamic"):
        build.refused(source, out.with_name("refused"), "would stay unquantized", "--keep", to=target)
        convert(source, out, target, keep=["*.experts.fc1", "*.experts.fc2"], overwrite=True)
        assert_same_tensors({name: read(out)[name] for name in stacks}, stacks)


def test_one_output_has_one_expert_grid(source, out):
    continuous = {GATE_UP: build.ones(2, 448, 128), f"{GATE_UP}_scale_inv": torch.arange(1.0, 9).view(2, 4, 1)}
    write(
        source,
        continuous | {GATE_UP.replace(".0.", ".1."): random(2, 448, 128)},
        quantization=FP8 | {"expert_grid": "continuous"},
    )
    convert(source, out, "fp8-block", experts="stacked", rules=["model.layers.1.*=fp8-block"])
    assert verify(out, against=source).ok
