"""The kernels against torch, bit for bit, on both devices."""

import os
import subprocess
import sys

import oracle
import pytest
import torch
from build import random
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import E4M3, FLOAT_TYPES, FP8_TYPES, assert_same_bits

from ckptconv import CkptconvError, dequantize, quantize
from ckptconv.kernels import devices
from ckptconv.kernels.interface import Grid
from ckptconv.schemes import ELEMENTS, F32, PER_ROW
from ckptconv.tensors.torch_types import DTYPES

CODE_TYPES = (*FP8_TYPES, torch.int8)
GPU_FORMATS = ("fp8-block", "fp8-block-ue8m0", "fp8-channel", "fp8-tensor", "mxfp8", "w8a8")


def finite_codes(dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    return codes[codes.view(dtype).float().isfinite()].view(dtype)


@pytest.mark.parametrize("target", FLOAT_TYPES)
@pytest.mark.parametrize("dtype", CODE_TYPES)
def test_every_finite_code_matches_torch_in_partial_blocks(device, dtype, target):
    codes = finite_codes(dtype).view(torch.uint8).repeat(130, 1).view(dtype)
    scale = torch.tensor([[0.3, 0.007], [1.1, 0.00041]])
    assert_same_bits(
        dequantize(codes, scale, dtype=target, device=device), oracle.dequantize(codes, scale, dtype=target)
    )


@pytest.mark.parametrize("target", FLOAT_TYPES)
def test_products_round_once_through_ties_subnormals_and_denormals(device, target):
    sizes = torch.exp2(torch.arange(-149, 7).float())
    scale = torch.cat([sizes, sizes * 1.00390625, sizes * 1.00048828125, -sizes * 1.7, torch.zeros(1)])[:, None]
    codes = finite_codes(E4M3).view(torch.uint8).repeat(len(scale), 1).view(E4M3)
    assert_same_bits(
        dequantize(codes, scale, dtype=target, device=device), oracle.dequantize(codes, scale, (1, 999), target)
    )


def test_every_exponent_byte_is_a_power_of_two(device):
    scale, codes = torch.arange(255, dtype=torch.uint8)[:, None], torch.ones(255, 32).to(E4M3)
    assert_same_bits(
        dequantize(codes, scale, (1, 32), dtype=torch.float32, device=device),
        oracle.dequantize(codes, scale, (1, 32), torch.float32),
    )


def test_zero_points_are_subtracted_before_scaling(device):
    codes = torch.arange(-128, 127, dtype=torch.int8).repeat(3, 1)
    scale, zero = torch.tensor([[0.3], [0.01], [7.0]]), torch.tensor([[2], [-128], [0]], dtype=torch.int8)
    assert_same_bits(
        dequantize(codes, scale, zero_point=zero, device=device), ((codes.float() - zero) * scale).bfloat16()
    )


@pytest.mark.parametrize("dtype", FP8_TYPES)
def test_every_non_finite_code_is_refused(device, dtype):
    for code in set(range(256)) - set(finite_codes(dtype).view(torch.uint8).tolist()):
        codes = torch.zeros(3, 70, dtype=torch.uint8)
        codes[2, 69] = code
        for scale in (1e-3, 0.0):
            with pytest.raises(CkptconvError, match="codes holds NaN"):
                dequantize(codes.view(dtype), torch.tensor(scale), device=device)


@pytest.mark.parametrize("bits", [0x7F800000, 0x7FC00000, 0x7FFFFFFF, -1])
def test_a_non_finite_scale_is_refused_even_over_zeros(device, bits):
    with pytest.raises(CkptconvError, match="scale holds NaN"):
        dequantize(torch.zeros(2, 8).to(E4M3), torch.tensor(bits, dtype=torch.int32).view(torch.float32), device=device)


@pytest.mark.parametrize(("target", "edge"), [(torch.float16, 65520.0), (torch.bfloat16, 2.0**128 - 2.0**119)])
def test_overflow_starts_exactly_where_torch_gives_infinity(device, target, edge):
    codes, scale = torch.ones(2, 8).to(E4M3), torch.tensor(edge)
    below = scale.nextafter(torch.tensor(0.0))
    assert dequantize(codes, below, dtype=target, device=device)[0, 0].item() == torch.finfo(target).max
    with pytest.raises(CkptconvError, match="overflow"):
        dequantize(codes, scale, dtype=target, device=device)


def encode_with(device, values, scale, dtype):
    kernels = devices.for_this_thread(devices.resolve(device))
    element = ELEMENTS[DTYPES[dtype]]
    out = kernels.buffer("out", values.shape, element)
    grid = Grid(kernels.upload(scale.numpy()), PER_ROW)
    kernels.encode(kernels.upload(values.view(torch.int32).numpy()), F32, grid, out, element)
    return torch.from_numpy(kernels.download(out).copy()).view(dtype)


@pytest.mark.parametrize("dtype", CODE_TYPES)
def test_encoding_matches_torch_at_every_tie_and_saturates(device, dtype):
    exact = finite_codes(dtype).float().unique()
    ties = (exact[1:] + exact[:-1]) / 2
    far = torch.tensor([-0.0, 1e-30, -1e-30, 464, 465, -465, 127.5, -128.5, 1e5, -1e5, 2e7, -2e7])
    points = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1]), far])
    scale = torch.cat(
        [torch.tensor([1, 2.0**-126, 1e-37, 1e-20, 1e30]), torch.rand(60, generator=torch.Generator().manual_seed(0))]
    )[:, None]
    values = points * scale
    assert_same_bits(encode_with(device, values, scale, dtype), oracle.encode(values, scale, (1, 9999), dtype))


def check_quantize(device, weight, name, block=None):
    codes, scale = quantize(weight, name, block=block, device=device)
    expected = oracle.scales(weight, name, block, weight.dtype)
    assert_same_bits(oracle.scale_values(scale.cpu()), expected)
    assert_same_bits(codes, oracle.encode(weight, expected, block or oracle.BLOCKS[name], codes.dtype))
    return codes.cpu(), scale.cpu()


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("name", GPU_FORMATS)
def test_each_format_matches_torch_with_zero_tiny_and_ragged_blocks(device, name, dtype):
    weight = random(140, 300, dtype=dtype)
    weight[:128, :128] = 0
    weight[3] = 0
    weight[130] *= 1e-3
    weight[131] *= 1e-36 if dtype != torch.float16 else 1e-5
    check_quantize(device, weight, name)


@pytest.mark.parametrize("shape", [(1, 1), (700, 3), (2, 9008), (3, 300_000), (1100, 2100)])
@pytest.mark.parametrize("name", ["fp8-block", "w8a8", "fp8-tensor"])
def test_narrow_wide_and_large_matrices(device, name, shape):
    if (
        device == "cuda"
        and not torch.cuda.is_available()
        and shape[0] * shape[1] > 100_000
        and (name, shape[0]) != ("w8a8", 3)
    ):
        shape = (shape[0] // 4 + 1, min(shape[1] // 4, 4000))  # the interpreter is slow
    check_quantize(device, random(*shape), name)


@settings(max_examples=12)
@given(
    shape=st.tuples(st.integers(1, 200), st.integers(1, 400)),
    block=st.tuples(*[st.sampled_from([1, 3, 16, 32, 64, 96, 128, 192, 256])] * 2),
)
def test_any_shape_and_block_match_torch_both_ways(device, shape, block):
    codes, scale = check_quantize(device, random(*shape), "fp8-block", block)
    assert_same_bits(dequantize(codes, scale, block, device=device), oracle.dequantize(codes, scale, block))


def test_each_matrix_of_a_stack_has_its_own_grid(device):
    for rows in (128, 130):
        weight = random(3, rows, 140)
        codes, scale = quantize(weight, device=device)
        assert_same_bits(scale, torch.stack([oracle.scales(matrix, "fp8-block") for matrix in weight]))
        assert_same_bits(dequantize(codes, scale, device=device), oracle.dequantize(codes.cpu(), scale.cpu()))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
@pytest.mark.parametrize("name", ["fp8-block", "fp8-tensor"])
def test_a_non_finite_weight_is_refused(device, name, bad, dtype):
    weight = random(140, 300, dtype=dtype)
    weight[139, 299] = bad
    with pytest.raises(CkptconvError, match="NaN or infinity"):
        quantize(weight, name, device=device)


def test_a_scale_that_does_not_fit_is_refused():
    with pytest.raises(
        CkptconvError,
        match=r"scale is 4x4, but a 256x256 weight in 128x128 blocks needs 2x2\nhint: these scales fit 64x64",
    ):
        dequantize(torch.zeros(256, 256).to(E4M3), torch.ones(4, 4))


def test_a_cpu_that_cannot_convert_float16_gives_the_same_bits(tmp_path):
    variables = os.environ | {"NUMBA_CPU_NAME": "generic", "XDG_CACHE_HOME": str(tmp_path)}
    chosen = "cpu and not convert and (every_finite_code or round_once or overflow_starts or (each_format and dtype1))"
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen],
        env=variables,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout
