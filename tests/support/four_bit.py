"""A one-layer checkpoint in each 4-bit format, with the weights that it means."""

import json

import oracle
import torch
from build import FP8, L, P, write
from oracle import E2M1, E4M3, per_element, unpack_nibbles

ROWS, COLS = 70, 192
V4 = "layers.0.ffn.experts.0.w1"
STACK = f"{L}.mlp.experts.gate_up_proj"


def _bytes(*shape, low=0, high=256):
    return torch.randint(
        low, high, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(len(shape) + high)
    )


def _compressed(kind, group):
    weights = {"num_bits": 4, "type": kind, "strategy": "group", "group_size": group, "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }


def build(folder, name):
    packed, exponents = _bytes(ROWS, COLS // 2), _bytes(ROWS, COLS // 32, low=118, high=126)
    fine, overall = _bytes(ROWS, COLS // 16, low=1, high=127).view(E4M3), torch.tensor([2911.3])
    e2m1, shape = E2M1[unpack_nibbles(packed)], (ROWS, COLS)
    target, mx = f"{P}.weight", e2m1 * per_element(exponents, shape, (1, 32))
    if name == "compressed-mxfp4":
        write(
            folder,
            {f"{P}.weight_packed": packed, f"{P}.weight_scale": exponents},
            quantization=_compressed("float", 32),
        )
        values = mx
    elif name == "deepseek-v4":
        tensors = {f"{V4}.weight": packed.view(torch.int8), f"{V4}.scale": exponents.view(torch.float8_e8m0fnu)}
        write(folder, tensors, {"model_type": "deepseek_v4", "expert_dtype": "fp4"}, quantization=FP8)
        target, values = f"{V4}.weight", mx
    elif name == "gpt-oss":
        tensors = {f"{STACK}_blocks": packed.view(5, 14, 6, 16), f"{STACK}_scales": exponents.view(5, 14, 6)}
        write(folder, tensors, {"model_type": "gpt_oss"}, quantization={"quant_method": "mxfp4"})
        target, values = STACK, mx.view(5, 14, COLS).transpose(1, 2)
    elif name == "compressed-nvfp4":
        tensors = {f"{P}.weight_packed": packed, f"{P}.weight_scale": fine, f"{P}.weight_global_scale": overall}
        write(folder, tensors, quantization=_compressed("float", 16))
        values = e2m1 * per_element(fine.float() / overall, shape, (1, 16))
    elif name == "modelopt-nvfp4":
        write(folder, {f"{P}.weight": packed, f"{P}.weight_scale": fine, f"{P}.weight_scale_2": 1 / overall[0]})
        (folder / "hf_quant_config.json").write_text(
            json.dumps({"quantization": {"quant_algo": "NVFP4", "group_size": 16}})
        )
        values = e2m1 * per_element(fine.float() * (1 / overall), shape, (1, 16))
    elif name == "kimi-int4":
        scale = (exponents / 9000).bfloat16()
        tensors = {
            f"{P}.weight_packed": packed.view(torch.int32),
            f"{P}.weight_scale": scale,
            f"{P}.weight_shape": torch.tensor(shape),
        }
        write(folder, tensors, {"text_config": {"quantization_config": _compressed("int", 32)}})
        values = oracle.dequantize(unpack_nibbles(packed) - 8, scale, (1, 32), torch.float32)
    else:
        scale = _bytes(2 * ROWS, 1, low=1) / 9000
        tensors = {f"{P}.weight": packed.view(torch.int8), f"{P}.weight_scale": scale, f"{P}.weight_offset": 0 * scale}
        write(folder, tensors)
        (folder / "quant_model_description.json").write_text(json.dumps(dict.fromkeys(tensors, "W4A8_DYNAMIC")))
        values = ((unpack_nibbles(packed.T.contiguous()).T ^ 8) - 8) * scale
    return target, values


NAMES = (
    "compressed-mxfp4",
    "deepseek-v4",
    "gpt-oss",
    "compressed-nvfp4",
    "modelopt-nvfp4",
    "kimi-int4",
    "modelslim-w4a8",
)
