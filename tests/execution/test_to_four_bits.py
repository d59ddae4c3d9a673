"""Conversions to 4 bits: what is stored, what comes through exactly, and what a light fine-tune keeps."""

import build
import four_bit
import oracle
import pytest
import torch
from build import L, P, read, refused, write
from oracle import assert_same_bits, assert_same_tensors

from ckptconv import convert, iter_tensors, quantize, verify

TARGETS = {
    "int4": {"to": "int4", "block": "1x32"},
    "signed": {"to": "int4", "block": "1x64", "signed_scales": True},
    "nvfp4": {"to": "nvfp4", "input_scale": 0.25},
    "modelopt": {"to": "nvfp4a16", "dialect": "modelopt"},
    "mxfp4": {"to": "mxfp4", "engine": "vllm"},
    "w4afp8": {"to": "w4afp8"},
    "ascend-w4a8": {"to": "ascend-w4a8"},
    "ascend-mxfp4": {"to": "ascend-mxfp4"},
}
EXPERT = f"{L}.mlp.experts.1"


@pytest.fixture
def moe(source):
    return write(source, *build.model(experts=2, layers=1, size=256))


def weights(folder):
    return dict(iter_tensors(folder, torch.float32))


def errors_of(folder, **options):
    return [found.message for found in verify(folder, **options).findings if found.severity == "error"]


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize("start", ["bf16", "fp8-block", "mxfp4"])
def test_any_source_converts_and_verifies_whatever_the_bands_and_threads(moe, tmp_path, out, name, start, request):
    convert(moe, first := tmp_path / "first", start, engine="vllm")
    convert(first, out, **TARGETS[name])
    assert errors_of(out, against=first) == []
    wanted, found = (weights(folder)[f"{EXPERT}.down_proj.weight"] for folder in (first, out))
    assert (found - wanted).norm() < 0.14 * wanted.norm()
    request.getfixturevalue("small_bands")
    convert(first, tmp_path / "banded", **TARGETS[name], threads=3)
    assert build.files(tmp_path / "banded") == build.files(out)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["signed", "nvfp4", "ascend-w4a8"])
def test_a_gpu_writes_the_same_bytes_also_from_codes_and_with_a_reference(source, tmp_path, name):
    write(source, {f"{P}.weight": build.random(64, 256)})
    convert(source, release := tmp_path / "release", **TARGETS[name])
    for number, (start, options) in enumerate(
        [(source, TARGETS[name]), (release, TARGETS[name]), (source, {"like": release})]
    ):
        for device in ("cpu", "cuda"):
            convert(start, tmp_path / f"{device}{number}", **options, device=device)
        assert build.files(tmp_path / f"cpu{number}") == build.files(tmp_path / f"cuda{number}")


@pytest.mark.parametrize("name", ["int4", "signed", "nvfp4", "mxfp4", "w4afp8", "ascend-w4a8", "ascend-mxfp4"])
def test_quantize_gives_what_convert_writes(moe, out, name):
    options, module = TARGETS[name], f"{EXPERT}.down_proj"
    convert(moe, out, **options)
    same = {key: options[key] for key in ("block", "signed_scales") if key in options}
    stored = read(out)
    suffixes = ("weight_packed", "weight", "weight_scale", "weight_scale_inv", "weight_global_scale")
    written = [stored[f"{module}.{suffix}"] for suffix in suffixes if f"{module}.{suffix}" in stored]
    for ours, theirs in zip(quantize(read(moe)[f"{module}.weight"], options["to"], **same), written, strict=True):
        assert_same_bits(ours, theirs)


def test_scale_bias_is_eight_times_each_slices_sum(moe, out, small_bands):
    convert(moe, out, "ascend-w4a8")
    stored, values = read(out), weights(out)
    for leaf, slices in (("down_proj", 16), ("up_proj", 1)):
        sums = values[f"{EXPERT}.{leaf}.weight"].double().view(256, slices, -1).sum(-1)
        assert_same_bits(stored[f"{EXPERT}.{leaf}.scale_bias"], (8 * sums).float())


def test_the_two_nvfp4_dialects_hold_the_same_codes_and_reciprocal_scales(moe, tmp_path):
    for dialect in ("compressed-tensors", "modelopt"):
        convert(moe, tmp_path / dialect, "nvfp4", dialect=dialect, input_scale=0.25)
    ours, theirs, module = read(tmp_path / "compressed-tensors"), read(tmp_path / "modelopt"), f"{EXPERT}.up_proj"
    assert_same_bits(ours[f"{module}.weight_packed"], theirs[f"{module}.weight"])
    assert_same_bits(ours[f"{module}.weight_scale"], theirs[f"{module}.weight_scale"])
    assert ours[f"{module}.weight_global_scale"] * theirs[f"{module}.weight_scale_2"] == 1
    assert (ours[f"{module}.input_global_scale"], theirs[f"{module}.input_scale"]) == (4, 0.25)
    convert(tmp_path / "modelopt", tmp_path / "back", "nvfp4")
    assert_same_tensors(read(tmp_path / "back"), ours)


def test_a_fused_group_has_one_global_scale_and_each_expert_its_own(source, out):
    tensors, config = build.model(experts=2, layers=1)
    for name in (f"{L}.self_attn.k_proj.weight", f"{EXPERT}.up_proj.weight"):
        tensors[name] *= 64
    convert(write(source, tensors, config), out, "nvfp4a16", rules={"*.self_attn.*": "nvfp4a16"})
    found = {
        name.removesuffix("_proj.weight_global_scale"): it.item() for name, it in read(out).items() if "global" in name
    }
    q, k, v, o = (found[f"{L}.self_attn.{leaf}"] for leaf in "qkvo")
    assert q == k == v < o / 16
    assert found[f"{EXPERT}.gate"] == found[f"{EXPERT}.up"] < found[f"{L}.mlp.experts.0.up"] / 16


@pytest.mark.parametrize("of", ["weight", "input"])
def test_unequal_global_scales_fail_verify_and_a_conversion_gives_them_one(moe, tmp_path, out, of):
    convert(moe, broken := tmp_path / "broken", "nvfp4", input_scale=1)
    build.rewrite(broken, lambda tensors: tensors[f"{EXPERT}.up_proj.{of}_global_scale"].mul_(2))
    assert ["different global scales" in message for message in errors_of(broken)] == [True]
    convert(broken, out, "nvfp4")
    assert read(out)[f"{EXPERT}.up_proj.input_global_scale"] == 1  # the wider range
    assert errors_of(out) == []
    assert_same_tensors(weights(out), weights(broken))


def test_a_reference_with_a_damaged_global_scale_is_named(moe, tmp_path, out):
    convert(moe, release := tmp_path / "release", "nvfp4a16")
    build.rewrite(release, lambda tensors: tensors[f"{EXPERT}.up_proj.weight_global_scale"].zero_())
    refused(moe, out, "up_proj.weight_global_scale holds a zero", to=None, like=release)


def test_a_matrix_that_its_groups_global_scale_would_wipe_out_is_refused(source, out):
    tensors = {f"{L}.mlp.gate_proj.weight": build.random(64, 64) * 1e6, f"{L}.mlp.up_proj.weight": build.random(64, 64)}
    refused(write(source, tensors), out, "up_proj would be wiped out", "--to int4", to="nvfp4a16")


@pytest.mark.parametrize("name", TARGETS)
def test_a_release_to_bf16_and_back_changes_no_bit(moe, tmp_path, out, name):
    convert(moe, release := tmp_path / "release", **TARGETS[name])
    convert(release, tmp_path / "bf16", "bf16")
    convert(tmp_path / "bf16", out, like=release)
    assert_same_tensors(read(out), read(release))
    assert errors_of(out, against=tmp_path / "bf16") == []


@pytest.mark.parametrize("name", four_bit.NAMES)
def test_random_codes_in_each_layout_come_back_with_like(tmp_path, out, name):
    four_bit.build(release := tmp_path / "release", name)
    convert(release, tmp_path / "bf16", "bf16")
    convert(tmp_path / "bf16", out, like=release)
    stored = read(out)
    assert_same_tensors({key: stored[key] for key in read(release)}, read(release))


def trained_in_int4(tensors):
    """As Kimi's experts are: in groups of 32, whose peaks are on the code 7."""
    for name in (name for name in tensors if ".experts." in name):
        scale = (oracle.peaks(tensors[name], (1, 32)) / 7).bfloat16()
        codes = (oracle.encode_nibbles(tensors[name], scale, 32, is_integer=True) ^ 8) - 8
        tensors[name] = oracle.dequantize(codes, scale, (1, 32))
    return tensors


@pytest.mark.parametrize("rules", [{}, {"*": "int4"}])
def test_floats_that_were_trained_for_int4_keep_their_groups_and_values(source, out, rules):
    tensors, config = build.model(experts=1, layers=1, hidden=512, size=512)
    convert(write(source, trained_in_int4(tensors), config), out, "int4", rules=rules)
    for name, found in iter_tensors(out):
        assert found.equal(tensors[name]) != bool(
            rules and name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight", "o_proj.weight"))
        )


def test_a_grid_of_large_groups_is_kept_although_smaller_ones_would_split_further(source, tmp_path, out):
    convert(write(source, *build.model(layers=1)), tmp_path / "release", "int4", block="1x128")
    convert(tmp_path / "release", tmp_path / "floats", "bf16")
    convert(tmp_path / "floats", out, "int4")
    assert_same_tensors(dict(iter_tensors(out)), read(tmp_path / "floats"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (TARGETS["mxfp4"], {"to": "nvfp4a16"}),
        (TARGETS["mxfp4"], {"to": "ascend-mxfp4"}),
        ({"to": "int4", "block": "1x128"}, {"to": "int4", "block": "1x32"}),
        ({"to": "int4", "block": "1x128"}, {"to": "w4afp8"}),
        ({"to": "int4", "block": "1x32", "signed_scales": True}, {"to": "int4"}),
        ({"to": "w4afp8"}, {"to": "int4"}),
        ({"to": "ascend-w4a8"}, {"to": "int4"}),
        ({"to": "ascend-w4a8"}, {"to": "ascend-w4a8"}),
    ],
)
def test_codes_that_lie_on_the_targets_grid_keep_their_values(moe, tmp_path, out, small_bands, first, second):
    convert(moe, release := tmp_path / "release", **first)
    convert(release, out, **second)
    before, after = (
        {name: it for name, it in weights(folder).items() if "experts" in name} for folder in (release, out)
    )
    assert_same_tensors(after, before)
    assert errors_of(out, against=release) == []


def test_negative_scales_do_not_reach_a_format_with_quantized_inputs(moe, tmp_path, out):
    convert(moe, tmp_path / "signed", "int4", block="1x128", signed_scales=True)
    convert(tmp_path / "signed", out, "w4afp8")
    assert (read(out)[f"{EXPERT}.up_proj.weight_scale_inv"] > 0).all()


def kept_share(before, tuned, after):
    update = tuned - before
    return float(((after - before) * update).sum() / update.square().sum())


@pytest.mark.parametrize("with_reference", [True, False])
@pytest.mark.parametrize("size", [0.005, 0.03])
@pytest.mark.parametrize("name", ["int4", "signed", "nvfp4", "mxfp4", "ascend-w4a8"])
def test_a_light_fine_tune_survives(source, tmp_path, out, name, size, with_reference):
    write(source, {f"{P}.weight": build.random(1024, 1024)})
    convert(source, release := tmp_path / "release", **TARGETS[name])
    before = weights(release)[f"{P}.weight"]
    tuned = (
        before + size * before.std() * torch.randn(before.shape, generator=torch.Generator().manual_seed(1))
    ).bfloat16()
    write(source, {f"{P}.weight": tuned})
    result = convert(source, out, **({"like": release} if with_reference else TARGETS[name]))
    assert 0.85 < kept_share(before, tuned.float(), weights(out)[f"{P}.weight"]) < 1.1
    assert result.formats[0].tuned_layers == 1
    assert errors_of(out, against=source) == []


@pytest.mark.parametrize("name", ["int4", "nvfp4", "mxfp4", "ascend-w4a8"])
@pytest.mark.parametrize("start", ["bf16", "fp8-block", "w8a8", "mxfp4", "nvfp4a16", "int4", "signed"])
def test_untuned_weights_are_never_rounded_by_chance(source, tmp_path, out, name, start):
    write(source, {f"{P}.weight": build.random(256, 1024)})
    convert(
        source,
        tmp_path / "release",
        **{"to": start} | ({"to": "int4", "block": "1x32", "signed_scales": True} if start == "signed" else {}),
    )
    convert(tmp_path / "release", tmp_path / "floats", "bf16")
    assert convert(tmp_path / "floats", out, **TARGETS[name]).formats[0].tuned_layers == 0


def test_groups_and_matrices_that_outgrow_their_reference_get_new_scales(source, tmp_path, out):
    weight = build.random(64, 256)
    for name in ("signed", "nvfp4"):
        convert(write(source, {f"{P}.weight": weight}), release := tmp_path / name, **TARGETS[name])
        tuned = weights(release)[f"{P}.weight"].bfloat16()
        tuned[5, :64] *= 40
        tuned[6, :64] /= 10
        convert(write(source, {f"{P}.weight": tuned}), out, like=release, overwrite=True)
        found = weights(out)[f"{P}.weight"]
        assert_same_bits(found[7:].bfloat16(), tuned[7:])
        assert ((found - tuned)[5:7, :64].norm(dim=1) < 0.15 * tuned[5:7, :64].float().norm(dim=1)).all()


def _times(suffix, factor, where=...):
    def plant(tensors):
        name = f"{EXPERT}.down_proj.{suffix}"
        changed = oracle.scale_values(tensors[name])
        changed[where] *= factor
        tensors[name] = (
            (changed.log2() + 127).byte() if tensors[name].dtype == torch.uint8 else changed.to(tensors[name].dtype)
        )

    return plant


def _swap_nibbles(tensors):
    packed = tensors[f"{EXPERT}.down_proj.weight_packed"].view(torch.uint8)
    packed[7] = packed[7] >> 4 | packed[7] << 4


@pytest.mark.parametrize(
    ("name", "plant"),
    [
        *((name, _times("weight_scale", factor, (3, 2))) for name in ("int4", "nvfp4", "mxfp4") for factor in (0.5, 2)),
        *((name, _swap_nibbles) for name in ("int4", "nvfp4", "mxfp4")),
        ("int4", _times("weight_scale", 0.97)),
        ("signed", _times("weight_scale", -1, (3, 2))),
        ("nvfp4", _times("weight_global_scale", 1.04)),
        ("modelopt", _times("weight_scale_2", 1.04)),
        ("ascend-w4a8", _times("weight_scale", 0.8, 200)),
    ],
)
def test_verify_against_catches_a_planted_fault_although_the_search_clips(moe, out, name, plant):
    convert(moe, out, **TARGETS[name])
    build.rewrite(out, plant)
    assert "value-mismatch" in [found.code for found in verify(out, against=moe).findings]
