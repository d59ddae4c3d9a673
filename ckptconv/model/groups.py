"""The linears that engines fuse, and how experts are named."""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from ckptconv.model.projections import DOWN, GATE_UP, PROJECTIONS, ExpertPart, projection_of

_FUSED_INTO = {leaf: projection.fused_into for leaf, projection in PROJECTIONS.items() if projection.fused_into}
_PLACES = {leaf: place for place, leaf in enumerate(_FUSED_INTO)}
_EXPERT = re.compile(r"((?:.*\.)?experts)\.(?:(\d{1,9})\.)?(\w+)")
_DECODER_LAYER = re.compile(r"((?:.*?\.)?(?:layers|h|blocks|layer|block))\.(\d{1,9})\.")


class Expert(NamedTuple):
    parent: str  # "model.layers.3.mlp.experts"
    number: int | None  # None for a tensor that stacks them all
    leaf: str

    @property
    def part(self) -> ExpertPart | None:
        """gate, up or down, however the family spells it."""
        return projection_of(self.leaf).part


@functools.lru_cache(maxsize=1 << 17)  # a plan asks about each of its modules many times
def expert_of(module: str) -> Expert | None:
    """Where a routed expert's module belongs; None for any other module."""
    match = _EXPERT.fullmatch(module) if "experts." in module else None
    return Expert(match[1], int(match[2]) if match[2] else None, match[3]) if match else None


def same_expert(module: str) -> object:
    """Equal for the two spellings of one expert's linear."""
    expert = expert_of(module)
    return (expert.parent, expert.number, expert.part) if expert and expert.part else module


def expert_leaves(parent: str, *, numbered: bool | None = None) -> dict[ExpertPart | None, str]:
    """The names of one expert's linears: by default, as they usually are under this parent."""
    is_numbered = parent.endswith(("block_sparse_moe.experts", "ffn.experts")) if numbered is None else numbered
    leaves = ("w1", "w3", "w2") if is_numbered else ("gate_proj", "up_proj", DOWN)
    return {PROJECTIONS[leaf].part: leaf for leaf in leaves}


def fused_name(module: str) -> str:
    """The one matrix that an engine loads this linear into. Its members share an input, and any per-tensor scale."""
    parent, dot, leaf = module.rpartition(".")
    return f"{parent}{dot}{_FUSED_INTO.get(leaf, leaf)}"


def place_in_fused(module: str) -> int:
    """Sorts the members of a fused matrix."""
    return _PLACES.get(module.rpartition(".")[2], 0)


def scheme_group(module: str) -> str:
    """Names the linears that must all have one scheme: a fused matrix, or all of a layer's routed experts."""
    expert = expert_of(module)
    return expert.parent if expert else fused_name(module)


def input_group(module: str) -> str:
    """Names the linears that share a static input scale: a fused matrix, across all experts."""
    expert = expert_of(module)
    if expert is None:
        return fused_name(module)
    return f"{expert.parent}.{DOWN if expert.part == 'down' else GATE_UP}"


class DecoderLayer(NamedTuple):
    stack: str  # "model.layers"
    number: int


def decoder_layer(name: str) -> DecoderLayer | None:
    match = _DECODER_LAYER.match(name)
    return DecoderLayer(match[1], int(match[2])) if match else None
