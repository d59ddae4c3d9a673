"""INT4 and INT8 releases in the layouts of AWQ, GPTQ and compressed-tensors, packed here from their specifications."""

import json

import build
import torch

AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(fields, bits, order=None):
    """Packed along the last side."""
    grouped = fields.long().unflatten(-1, (-1, 32 // bits))
    return ((grouped[..., order] if order else grouped) << torch.arange(0, 32, bits)).sum(-1).int()


def quantized(weight, bits, size, *, symmetric, reordered, seed):
    """Unsigned codes, zero points, scales and each column's group."""
    cols = weight.shape[1]
    groups = torch.arange(cols) // (size if size > 0 else cols)
    groups = groups[torch.randperm(cols, generator=torch.Generator().manual_seed(seed))] if reordered else groups
    members = [weight.float()[:, groups == at] for at in range(int(groups.max()) + 1)]
    low, high = (torch.stack([end(it, 1) for it in members], 1) for end in (torch.amin, torch.amax))
    if symmetric:
        low, high = -(peak := torch.maximum(high, -low)), peak
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(0, 2**bits - 1)
    codes = ((weight.float() / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    return codes, zeros, scales, groups


def release(folder, layout, tensors, config, *, bits=4, size=32, symmetric=False, reordered=False):
    """Write it, and return the float32 weights that it stands for."""
    stored, values = dict(tensors), {name: it.float() for name, it in tensors.items()}
    for seed, name in enumerate(name for name in tensors if name.endswith("_proj.weight") or "_proj_with" in name):
        options = {"symmetric": symmetric, "reordered": reordered, "seed": seed}
        codes, zeros, scales, groups = quantized(stored.pop(name), bits, size, **options)
        values[name] = (codes - zeros[:, groups]) * scales.float()[:, groups]
        if layout == "awq":
            parts = {
                "qweight": words(codes.T, 4, AWQ_ORDER),
                "qzeros": words(zeros.T, 4, AWQ_ORDER),
                "scales": scales.T,
            }
        elif layout == "compressed-tensors":
            parts = {
                "weight_packed": words(codes, bits),
                "weight_scale": scales,
                "weight_shape": torch.tensor(codes.shape),
            }
            parts |= {} if symmetric else {"weight_zero_point": words(zeros.T, bits).T}
        else:
            ones = words(torch.ones(32 // bits), bits) * (layout == "gptq")
            parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - ones, "scales": scales.T}
            parts |= {"g_idx": groups.int()}
        stored |= {name.removesuffix("weight") + part: it for part, it in parts.items()}
    settings = {"quant_method": layout.removesuffix("_v2"), "bits": bits, "group_size": size}
    if layout == "compressed-tensors":
        weights = {"num_bits": bits, "type": "int", "symmetric": symmetric, "group_size": size}
        floats = [name.removesuffix(".weight") for name in stored if name.endswith(("gate.weight", "lm_head.weight"))]
        settings |= {"config_groups": {"all": {"targets": ["Linear"], "weights": weights}}, "ignore": floats}
    elif layout != "awq":
        settings |= {"sym": symmetric, "desc_act": reordered, "checkpoint_format": layout}
    build.write(folder, stored, config, quantization=settings)
    return values


def as_bytes(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)
