"""The 4-bit kernels against torch, on both devices."""

import oracle
import pytest
import torch
from build import random
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import E2M1, E4M3, FLOAT_TYPES, assert_same_bits

from ckptconv import CkptconvError, dequantize, quantize

GROUPS = {"int4": 128, "nvfp4": 16, "mxfp4": 32, "w4afp8": 128, "ascend-w4a8": None, "ascend-mxfp4": 32}


def nibbles_of(packed, name):
    """Each code's own four bits."""
    if name == "ascend-w4a8":
        return oracle.unpack_nibbles(packed.mT.contiguous()).mT
    return oracle.unpack_nibbles(packed) ^ (8 if name == "int4" else 0)


def multipliers(scale, *overall):
    return oracle.scale_values(scale) / overall[0][..., None] if overall else oracle.scale_values(scale)


def check(device, weight, name, **options):
    """The codes are the nearest under the stored scales, decode as torch has it, and are the CPU's."""
    packed, *scales = found = [tensor.cpu() for tensor in quantize(weight, name, device=device, **options)]
    for ours, cpus in zip(found, quantize(weight, name, **options), strict=True):
        assert_same_bits(ours, cpus)
    effective, is_integer = multipliers(*scales), "fp4" not in name
    group = weight.shape[-1] // effective.shape[-1]
    nibbles = oracle.encode_nibbles(weight, effective, group, is_integer=is_integer)
    assert torch.equal(nibbles_of(packed, name), nibbles)
    assert effective.isfinite().all() and (effective != 0).all()
    values = ((nibbles ^ 8) - 8 if is_integer else E2M1[nibbles]) * effective.repeat_interleave(group, -1)
    overall = {"global_scale": scales[1]} if len(scales) > 1 else {}
    assert_same_bits(dequantize(packed, scales[0], format=name, device=device, **overall), values.bfloat16())
    return effective


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("name", GROUPS)
def test_each_format_matches_torch_with_zero_tiny_and_lopsided_groups(device, name, dtype):
    weight = random(70, 256, dtype=dtype)
    weight[3] = 0
    weight[4] = weight[4].abs()
    weight[5] = -weight[5].abs()
    weight[6, 7] = 3
    weight[30] *= 1e-3
    weight[31] *= 1e-36 if dtype != torch.float16 else 1e-5
    assert (check(device, weight, name) > 0).all()


@settings(max_examples=6)
@given(rows=st.integers(1, 40), groups=st.integers(1, 5), group=st.sampled_from([32, 64, 128]), signed=st.booleans())
def test_int4_in_any_shape_and_group(device, rows, groups, group, signed):
    check(device, random(rows, groups * group), "int4", block=(1, group), signed_scales=signed)


@pytest.mark.parametrize("cols", [1, 23, 1000])
def test_whole_rows_of_any_length(device, cols):
    check(device, random(134, cols), "ascend-w4a8")


@pytest.mark.parametrize("name", ["int4", "nvfp4", "ascend-w4a8"])
def test_each_matrix_of_a_stack_is_quantized_alone(name):
    weight = random(3, 6, 128) * torch.tensor([1, 50, 0.01]).view(3, 1, 1).bfloat16()
    check("cpu", weight, name)
    for stacked, *alone in zip(quantize(weight, name), *(quantize(matrix, name) for matrix in weight), strict=True):
        assert_same_bits(stacked, torch.stack(alone))


def trials_of(name, weight, overall):
    """The scales that the docs say are tried."""
    peaks = oracle.peaks(weight, (1, GROUPS[name] or oracle.ALL))
    if name == "nvfp4":
        nearest = (peaks * overall / 6).to(E4M3).view(torch.uint8)
        return [(nearest + offset).clamp(max=126).view(E4M3).float() / overall for offset in range(6)]
    if name == "mxfp4":
        return [(peaks / divisor).log2().ceil().exp2() for divisor in (6, 11.9)]
    divisors = torch.arange(6.75, 8.6, 0.25) if name == "int4" else torch.arange(7, 10.1, 0.5)
    return [(peaks / divisor).bfloat16().float() for divisor in divisors]


@pytest.mark.parametrize(("name", "emphasis"), [("int4", 16), ("nvfp4", 3), ("mxfp4", 1), ("ascend-w4a8", 100)])
def test_the_search_keeps_the_trial_that_costs_least(name, emphasis):
    weight = random(64, 512)
    _, *scales = quantize(weight, name)
    weighing = {"is_integer": "fp4" not in name, "emphasis": emphasis}
    costs = [oracle.search_costs(weight, trial, **weighing) for trial in trials_of(name, weight, scales[-1])]
    found, least = oracle.search_costs(weight, multipliers(*scales), **weighing), torch.stack(costs).amin(0)
    # It works on 11 bits of each weight, so one near a tie may count on the other side.
    assert (found < 1.1 * least).float().mean() > 0.98 and found.sum() < 1.01 * least.sum()
    assert found.sum() < 0.99 * min(cost.sum() for cost in costs)


def test_signed_scales_send_the_peak_to_minus_eight_and_lower_the_error():
    weight = random(64, 512)
    packed, scale = quantize(weight, "int4", block=(1, 32), signed_scales=True)
    groups = weight.float().view(64, 16, 32)
    assert torch.equal(scale < 0, groups.amax(-1) > -groups.amin(-1))
    plain = dequantize(*quantize(weight, "int4", block=(1, 32)), format="int4")
    assert (dequantize(packed, scale, format="int4") - weight).norm() < 0.96 * (plain - weight).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("divisor", [7, 7.5])
def test_int4_that_was_decoded_comes_back_exactly_even_beside_outliers(device, dtype, divisor):
    """A lone outlier's rounding can favour the neighbour of its group's true scale."""
    weight = random(96, 512, dtype=dtype)
    weight[::2, ::32] *= 12
    scale = (oracle.peaks(weight, (1, 32)) / divisor).to(dtype)
    codes = (oracle.encode_nibbles(weight, scale, 32, is_integer=True) ^ 8) - 8
    decoded = oracle.dequantize(codes, scale, (1, 32), dtype)
    again = quantize(decoded, "int4", block=(1, 32), device=device)
    assert_same_bits(dequantize(*again, format="int4", dtype=dtype), decoded)


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_every_mxfp4_group_within_17_binades_comes_through_exactly(device, name):
    generator = torch.Generator().manual_seed(0)
    largest = torch.arange(8).repeat_interleave(16).expand(18, 128)  # each half of a group has its own
    codes = E2M1[(torch.rand(18, 128, generator=generator) * (largest + 1)).long()]
    weight = (codes * random(18, 128).sign() * 2.0 ** -torch.arange(18)[:, None]).bfloat16()
    packed, scale, *overall = quantize(weight, name, device=device)
    assert_same_bits(dequantize(packed, scale, format=name, global_scale=next(iter(overall), None)), weight)


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", ["int4", "nvfp4", "ascend-w4a8"])
def test_a_non_finite_weight_is_refused(device, name, bad):
    weight = random(6, 128)
    weight[5, 127] = bad
    with pytest.raises(CkptconvError, match="NaN or infinity"):
        quantize(weight, name, device=device)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: quantize(random(4, 48), "int4"), "48 columns are not a multiple of 32"),
        (lambda: quantize(random(3, 32), "ascend-w4a8"), "odd number of rows"),
        (lambda: quantize(random(4, 64), "int4", block=(1, 16)), "1x128, 1x64, 1x32"),
        (lambda: quantize(random(4, 64), "mxfp4", signed_scales=True), "no signed scales"),
        (lambda: dequantize(*quantize(random(4, 64), "nvfp4")[:2], format="nvfp4"), "needs its `global_scale`"),
        (lambda: dequantize(*quantize(random(4, 64), "int4"), format="mxfp4"), "not those of that format"),
        (lambda: dequantize(*quantize(random(4, 128), "w4afp8"), format="int4"), "not those of that format"),
        (lambda: dequantize(*quantize(random(4, 64), "int4"), (1, 32), format="int4"), "scale is 4x1"),
        (lambda: dequantize(*quantize(random(4, 64), "int4")), "name their format"),
    ],
)
def test_what_cannot_be_packed_or_unpacked_is_refused(call, words):
    with pytest.raises(CkptconvError, match=words):
        call()
