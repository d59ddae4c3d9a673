"""The 4-bit tensors and configs of probes, in plain torch."""

import re

import oracle
import torch

FOUR_BIT = {"int4": 128, "nvfp4": 16, "nvfp4a16": 16, "mxfp4": 32, "w4afp8": 128, "ascend-w4a8": 0, "ascend-mxfp4": 32}


def packed_parts(name, weight, dialect, format):
    module, (rows, cols) = name.removesuffix(".weight"), weight.shape
    group, is_integer = FOUR_BIT[format] or cols, "fp4" not in format
    scales = weight.float().view(rows, -1, group).abs().amax(-1) / (8 if is_integer else 6)
    if format.startswith("nvfp4"):
        overall = torch.tensor(2.0 ** (12 - bool(re.search(r"experts\.\d*[13579]\.", name))))
        stored = (scales * overall).to(oracle.E4M3)
        scales = stored.float() / overall
    elif is_integer:
        stored = scales = scales.bfloat16()
    else:
        stored = ((scales / 1.2).log2().ceil() + 127).to(torch.uint8)
        scales = oracle.scale_values(stored)
    codes = oracle.encode_nibbles(weight, scales, group, is_integer=is_integer)
    if format == "ascend-w4a8":
        slices = 16 if re.search(r"(down_proj|o_proj|out_proj|dense|w2|fc2|wo|4h_to_h)$", module) else 1
        bias = 8 * (((codes ^ 8) - 8) * scales.float()).view(rows, slices, -1).sum(-1)
        parts = {"weight": oracle.pack_nibbles(codes.T).T.contiguous().view(torch.int8), "weight_scale": scales.float()}
        parts |= {"weight_offset": torch.zeros(rows, 1), "scale_bias": bias}
    elif format == "w4afp8":
        parts = {"weight": oracle.pack_nibbles(codes).view(torch.int8), "weight_scale_inv": stored}
    elif format == "int4":
        parts = {"weight_packed": oracle.pack_nibbles(codes ^ 8).view(torch.int32), "weight_scale": stored}
        parts["weight_shape"] = torch.tensor([rows, cols])
    elif dialect == "compressed-tensors":
        parts = {"weight_packed": oracle.pack_nibbles(codes), "weight_scale": stored}
        parts |= {"weight_global_scale": overall[None]} if group == 16 else {}
        parts |= {"input_global_scale": torch.ones(1)} if format == "nvfp4" else {}
    else:
        parts = {"weight": oracle.pack_nibbles(codes), "weight_scale": stored}
        parts |= {"weight_scale_2": 1 / overall} if group == 16 else {}
        parts |= {"input_scale": torch.ones(())} if format == "nvfp4" else {}
    return {f"{module}.{suffix}": tensor for suffix, tensor in parts.items()}


def packed_settings(dialect, format, targets, skipped):
    if dialect == "modelopt":
        algorithm, producer = "NVFP4" if format == "nvfp4" else "W4A16_NVFP4", {"name": dialect, "version": "0.49.0"}
        return {
            "quant_method": dialect,
            "quant_algo": algorithm,
            "group_size": 16,
            "ignore": ["lm_head", "proj_out"] * (len(targets) == 1),
            "producer": producer,
        }
    name, weights = {
        128: ("pack-quantized", {"type": "int", "strategy": "group"}),
        32: ("mxfp4-pack-quantized", {"type": "float", "strategy": "group", "scale_dtype": "torch.uint8"}),
        16: (
            "nvfp4-pack-quantized",
            {"type": "float", "strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"},
        ),
    }[FOUR_BIT[format]]
    weights |= {"num_bits": 4, "symmetric": True, "group_size": FOUR_BIT[format], "dynamic": False}
    inputs = weights | {"dynamic": "local"} if format == "nvfp4" else None
    group = {"targets": targets, "format": name, "weights": weights, "input_activations": inputs}
    tied = ["re:.*(lm_head|proj_out)$"] if skipped and len(targets) == 1 else []
    settings = {"quant_method": dialect, "format": name, "quantization_status": "compressed", "ignore": skipped + tied}
    return settings | {"config_groups": {"group_0": group}}
