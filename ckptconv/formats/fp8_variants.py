"""FP8 releases whose scales are not simply beside their weights."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator

from ckptconv import limits
from ckptconv.formats.dialect import unsupported
from ckptconv.formats.presenting import Members, Presented, picked_rows, read_rows, replacing
from ckptconv.model.config import ModelConfig
from ckptconv.schemes import Block
from ckptconv.storage.headers import Tensor

_SHARD_OF_TABLE = re.compile(r"(.*)\.shard_\d+\.weight")
_COMFY_FORMATS = ("float8_e4m3fn", "float8_e5m2")
_COMFY_KEYS = {"format", "full_precision_matrix_mult"}


def with_shared_scales(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A table that is cut into shards may have one scale for them all. Each shard gets it."""
    shards = [match for name in tensors if ".shard_" in name and (match := _SHARD_OF_TABLE.fullmatch(name))]
    shown = dict(tensors) if shards else tensors
    for shard in shards:
        for ending in ("_scale", "_scale_2"):
            shared = tensors.get(f"{shard[1]}.weight{ending}")
            if shared and shared.numel == 1 and shard[0] + ending not in tensors:
                shown.pop(shared.name, None)
                shown[shard[0] + ending] = shared._replace(name=shard[0] + ending)
    return shown


def without_comfy_markers(tensors: dict[str, Tensor]) -> Presented:
    """ComfyUI declares its formats in tensors, which would be false of a conversion."""
    shown = {
        name: it for name, it in tensors.items() if not (it.numel <= 2 and name.rpartition(".")[2] == "scaled_fp8")
    }
    return replacing(shown, (".comfy_quant",), _check_marker)


def _check_marker(members: Members) -> list[Tensor]:
    marker = members[".comfy_quant"]
    try:
        declared = json.loads(read_rows(marker, range(1), min(marker.numel, limits.NAME_LENGTH)).tobytes())
    except (ValueError, RecursionError):
        declared = None
    if not (isinstance(declared, dict) and declared.get("format") in _COMFY_FORMATS and declared.keys() <= _COMFY_KEYS):
        raise unsupported(members.module, f"in ComfyUI's {declared!r:.100}")
    return []


def scales_blocked_by_head(
    tensors: dict[str, Tensor], config: ModelConfig, block: Block
) -> Iterator[tuple[Tensor, Block]]:
    """Each head's K and V were quantized as one matrix, and then stored apart with that grid cut in two.

    These are their scales on a finer grid, which fits each matrix by itself.
    """
    key, value = config.head_dim, config.number("v_head_dim")
    if not (key and value and config.family.blocks_by_head):
        return
    side, of_key = math.gcd(key, value, block.rows), -(-key // block.rows)
    of_value = -(-(key + value) // block.rows) - of_key
    for name in [name.removesuffix("k_proj.weight") for name in tensors if name.endswith(".k_proj.weight")]:
        rows = tensors[f"{name}k_proj.weight"].shape[0]
        first, second = (tensors.get(f"{name}{leaf}_proj.weight_scale_inv") for leaf in "kv")
        heads = rows // key
        if not (first and second) or first.dtype != second.dtype or first.shape[:1] == block.grid(rows, 1)[:1]:
            continue
        if (first.shape, second.shape) != tuple((heads * it, *first.shape[-1:]) for it in (of_key, of_value)):
            continue
        for stored, own in ((first, range(0, key, side)), (second, range(key, key + value, side))):
            numbers = [(head, row // block.rows) for head in range(heads) for row in own]
            places = (
                (0, head * of_key + at) if at < of_key else (1, head * of_value + at - of_key) for head, at in numbers
            )
            yield picked_rows(stored.name, (first, second), places), Block(side, block.cols)
