"""The linears that engines fuse, and how experts are named."""

from __future__ import annotations

import re
from typing import NamedTuple

_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "wqkv": ("wq", "wk", "wv"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_wqa_wkv": ("wq_a", "wkv"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
}
_FUSED_NAME = {member: fused for fused, members in _FUSED.items() for member in members}
_EXPERT = re.compile(r"((?:.*\.)?experts)\.(?:(\d{1,9})\.)?(\w+)")
_PROJECTIONS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "w1": "gate", "w3": "up", "w2": "down"}
_DECODER_LAYER = re.compile(r"((?:.*?\.)?(?:layers|h|blocks|layer|block))\.(\d{1,9})\.")

GATE_UP, DOWN = "gate_up_proj", "down_proj"


class Expert(NamedTuple):
    parent: str  # "model.layers.3.mlp.experts"
    number: int | None  # None for a tensor that stacks them all
    leaf: str

    @property
    def projection(self) -> str | None:
        """gate, up or down, however the family spells it."""
        return _PROJECTIONS.get(self.leaf)


def expert_of(module: str) -> Expert | None:
    """Where a routed expert's module belongs; None for any other module."""
    match = _EXPERT.fullmatch(module) if "experts." in module else None
    return Expert(match[1], int(match[2]) if match[2] else None, match[3]) if match else None


def expert_leaves(parent: str) -> dict[str, str]:
    """The names of one expert's linears under this parent."""
    numbered = parent.endswith(("block_sparse_moe.experts", "ffn.experts"))
    return {projection: leaf for leaf, projection in _PROJECTIONS.items() if leaf.startswith("w") == numbered}


def fused_name(module: str) -> str:
    """The one matrix that an engine loads this linear into. Its members share an input, and any per-tensor scale."""
    parent, dot, leaf = module.rpartition(".")
    return f"{parent}{dot}{_FUSED_NAME.get(leaf, leaf)}"


def is_fused_before_another(module: str) -> bool:
    leaf = module.rpartition(".")[2]
    return leaf in _FUSED_NAME and _FUSED[_FUSED_NAME[leaf]][-1] != leaf


def scheme_group(module: str) -> str:
    """Names the linears that must all have one scheme: a fused matrix, or all of a layer's routed experts."""
    expert = expert_of(module)
    return expert.parent if expert else fused_name(module)


def input_group(module: str) -> str:
    """Names the linears that share a static input scale: a fused matrix, across all experts."""
    expert = expert_of(module)
    if expert is None:
        return fused_name(module)
    return f"{expert.parent}.{DOWN if expert.projection == 'down' else GATE_UP}"


def decoder_layer(name: str) -> tuple[str, int] | None:
    """`model.layers.3.mlp.up_proj` is in ("model.layers", 3)."""
    match = _DECODER_LAYER.match(name)
    return (match[1], int(match[2])) if match else None
