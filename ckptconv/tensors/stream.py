"""Dequantizing at load time, inside an engine's own weight iterator."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from ckptconv.checkpoint.damage import bad_scale
from ckptconv.checkpoint.pairing import LayerBuilder, is_ordinary_scale, part_of
from ckptconv.errors import Code, Fault, raise_if_any, refusal
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.layer import Layer, Part
from ckptconv.model.config import ModelConfig, word
from ckptconv.schemes import CODES, F32, Element
from ckptconv.storage.files import Folder
from ckptconv.tensors.dequantizing import decode_layer
from ckptconv.tensors.placement import DeviceName
from ckptconv.tensors.torch_types import describe, float_element

Pair = tuple[str, torch.Tensor]


def dequantize_stream(
    pairs: Iterable[Pair] | Mapping[str, torch.Tensor],
    block: tuple[int, int] | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
    device: DeviceName = None,
    config: Mapping[str, Any] | None = None,
    expert_grid: str | None = None,
) -> Iterator[Pair]:
    """Wrap an iterator of `(name, tensor)`: each FP8 weight comes out as `dtype`, once its scale has arrived too.

    Weight and scale may come in either order. Scales, activation scales included, are used up; everything else passes
    through. `block` is the config's `weight_block_size`, by default 128x128. With `device`, the 8-bit codes move there
    and are expanded there. At the end, raises `CkptconvError` naming whatever stayed unpaired.

    `config`, the contents of config.json, gives the block too, and tells of transposed experts and chunked qkv.
    """
    if not isinstance(config, Mapping | None):
        hint = "pass the contents of config.json, or a config object's `.to_dict()`"
        raise refusal(Code.BAD_OPTION, "config", f"`config` is a {type(config).__name__}, not a mapping", hint)
    model = ModelConfig(dict(config or {}))
    method = word(model.quantization.get("quant_method"))
    if method and not Fp8.is_used_by(model, Folder("", {})):
        message = f"the config has `quant_method` {method}, and only `fp8` is dequantized from a stream"
        raise refusal(Code.UNSUPPORTED, "config", message, "use `iter_tensors`, which reads every format")
    settings = model.quantization | {"quant_method": method or "fp8"}
    if block:
        settings["weight_block_size"] = block
    if expert_grid == "per-half" and config is None:
        message = "per-half grids need the model's config, which tells which axis holds the halves"
        raise refusal(Code.BAD_OPTION, "expert_grid", message, "pass `config=`, the contents of config.json")
    dialect = Fp8(ModelConfig(model.raw | {"quantization_config": settings}), Folder("", {}))
    items = pairs.items() if isinstance(pairs, Mapping) else pairs
    return _stream(items, LayerBuilder(dialect, expert_grid, {}), float_element(dtype), device)


def _stream(pairs: Iterable[Pair], builder: LayerBuilder, target: Element, device: DeviceName) -> Iterator[Pair]:
    waiting: dict[str, list[tuple[Part, str, torch.Tensor]]] = {}
    is_quantized: dict[str, bool] = {}
    decoded: set[str] = set()
    faults: list[Fault] = []
    for name, tensor in pairs:
        place = part_of(describe(name, tensor), Fp8.suffixes)
        if place is None:
            if name.endswith(("weight_zero_point", "weight_offset", "weight_scale_2", "weight_packed", "qweight")):
                raise refusal(Code.UNSUPPORTED, name, f"{name} is not from an FP8 checkpoint", "use `iter_tensors`")
            yield name, tensor
            continue
        module, part = place
        if part == "weight":
            is_quantized[module] = describe(name, tensor).dtype in (*CODES, "U8") and tensor.ndim > 1
        if part == "weight" and not is_quantized[module]:
            yield name, tensor
        elif module in decoded and part != "input_scale":
            raise refusal(Code.RIVAL_SCALES, name, f"{name} came after {module} was complete", "remove the stale one")
        elif module not in decoded:
            members = waiting.setdefault(module, [])
            members.append((part, name, tensor))
            parts = {part: tensor for part, _, tensor in members}
            if "weight" in parts and "scale" in parts:
                layer, _ = builder.build(module, [(part, describe(name, t)) for part, name, t in waiting.pop(module)])
                assert layer
                decoded.add(module)
                _check_scales(layer, parts["weight"], parts["scale"], device)
                yield layer.weight.name, decode_layer(layer, parts["weight"], parts["scale"], None, target, device)
            else:  # some loaders reuse their buffer for the next tensor
                members[-1] = part, name, tensor.clone()
    for module, members in waiting.items():
        for part, name, tensor in members:
            if not is_quantized.get(module) and (part == "input_scale" or is_ordinary_scale(describe(name, tensor))):
                yield name, tensor
            elif part != "input_scale":
                code, lack = (
                    (Code.MISSING_SCALE, "scale") if part == "weight" else (Code.ORPHAN_SCALE, "quantized weight")
                )
                faults.append(
                    Fault(code, name, f"{name} stayed unpaired: no {lack} came for it", "pass every shard's tensors")
                )
    raise_if_any(faults)


def _check_scales(layer: Layer, codes: torch.Tensor, scale: torch.Tensor, device: DeviceName) -> None:
    """Under a scale that is not positive, the codes must be zeros."""
    if scale.itemsize > 1 and (unsound := scale <= 0).any():
        name = layer.parts["scale"].name
        if decode_layer(layer, codes, unsound.float(), None, F32, device).any():
            raise bad_scale(name, float(scale.min()))
