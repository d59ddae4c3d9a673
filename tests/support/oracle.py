"""The arithmetic in plain torch. It shares no code with ckptconv."""

import torch

E4M3 = torch.float8_e4m3fn
FP8_TYPES = (E4M3, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
ALL = 10**9
BLOCKS = {
    "fp8-block": (128, 128),
    "fp8-block-ue8m0": (128, 128),
    "fp8-channel": (1, ALL),
    "fp8-tensor": (ALL, ALL),
    "mxfp8": (1, 32),
    "w8a8": (1, ALL),
    "ascend-w8a8-dynamic": (1, ALL),
    "ascend-w8a16": (1, ALL),
    "ascend-mxfp8": (1, 32),
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def scale_values(scale):
    is_exponent = scale.dtype in (torch.uint8, torch.float8_e8m0fnu)
    return (2.0 ** (scale.view(torch.uint8).double() - 127)).float() if is_exponent else scale.float()


def per_element(scale, shape, block):
    rows, cols = torch.arange(shape[-2]) // block[0], torch.arange(shape[-1]) // block[1]
    grid = scale_values(scale).reshape(*shape[:-2], rows[-1] + 1, cols[-1] + 1)
    return grid[..., rows, :][..., cols]


def dequantize(codes, scale, block=(128, 128), dtype=torch.bfloat16):
    return (codes.float() * per_element(scale, codes.shape, block)).to(dtype)


def encode(weight, scale, block, dtype=E4M3):
    quotient = weight.float() / per_element(scale, weight.shape, block)
    if dtype == torch.int8:
        return quotient.round().clamp(-128, 127).to(dtype)
    return quotient.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


def peaks(weight, block):
    return torch.stack(
        [
            torch.stack([tile.amax() for tile in band.split(block[1], 1)])
            for band in weight.float().abs().split(block[0])
        ]
    )


def scales(weight, name, block=None, model_dtype=torch.bfloat16):
    """The smallest storable scale that is at least peak / largest code; 1 for a block of zeros."""
    found = peaks(weight, block or BLOCKS[name])
    exact = (found / (127.5 if "w8a" in name else 448)).clamp_min(2.0**-126)
    if "ue8m0" in name or "mxfp8" in name:
        stored = (2 ** exact.double().log2().ceil()).float()
    else:
        near = exact.to(torch.float32 if name == "fp8-block" else model_dtype)
        stored = torch.where(near.float() < exact, near.nextafter(torch.full_like(near, torch.inf)), near).float()
    return torch.where(found == 0, 1, stored)


def unpack_nibbles(packed):
    data = packed.view(torch.uint8).long()
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def pack_nibbles(nibbles):
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).to(torch.uint8).contiguous()


def encode_nibbles(weight, scale, group, *, is_integer):
    """The nearest codes' own four bits. Ties go to the even code."""
    quotient = weight.float() / scale.float().repeat_interleave(group, -1)
    if is_integer:
        return quotient.round().clamp(-8, 7).long() & 15
    ties = (E2M1[:7] + E2M1[1:8]) / 2
    down, up = (torch.bucketize(quotient.abs(), ties, right=right) for right in (False, True))
    return torch.where(down % 2 == 0, down, up) + 8 * quotient.signbit()


def assert_same_bits(actual, expected, name=""):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.itemsize]
    wrong = (actual.cpu().contiguous().view(bits) != expected.cpu().contiguous().view(bits)).nonzero()
    if len(wrong):
        at = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{name}: {len(wrong)} differ; at {at}, {actual[at].item()!r} is not {expected[at].item()!r}"
        )


def assert_same_tensors(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert_same_bits(actual[name], tensor, name)


def search_costs(weight, scales, *, is_integer, emphasis):
    """What the search weighs for each group under `scales`, `[rows, groups]`, in float64."""
    group = weight.shape[-1] // scales.shape[-1]
    nibbles = encode_nibbles(weight, scales, group, is_integer=is_integer)
    codes = ((nibbles ^ 8) - 8 if is_integer else E2M1[nibbles]).double().unflatten(-1, (-1, group))
    exact = weight.double().unflatten(-1, (-1, group))
    errors = exact - codes * scales.double()[..., None]
    along = (errors * exact).sum(-1).square() / exact.square().sum(-1).clamp_min(1e-300)
    return errors.square().sum(-1) + emphasis * along
