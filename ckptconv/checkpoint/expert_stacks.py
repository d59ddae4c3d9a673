"""Routed experts that a family stacks under names of its own, such as Granite's `input_linear`.

They are known by their sizes, and become layers with the usual names, so that no other code needs to know.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ckptconv.model.config import ModelConfig
from ckptconv.model.groups import expert_leaves, expert_of
from ckptconv.model.projections import DOWN, GATE_UP, projection_of
from ckptconv.schemes import ELEMENTS
from ckptconv.storage.headers import Tensor

_LEAVES = expert_leaves("experts", numbered=False)


class OwnStack(NamedTuple):
    layer: str  # "model.layers.0.block_sparse_moe.experts.gate_up_proj"
    transposed: bool


def own_stacks(tensors: dict[str, Tensor], config: ModelConfig) -> dict[str, OwnStack]:
    """By the name of the weight. Where the sizes allow two readings or none, the stacks are left out."""
    count, hidden = config.expert_count, config.hidden_size
    blocks: dict[str, list[Tensor]] = {}
    for name, tensor in tensors.items() if count and hidden else ():
        is_stack = len(tensor.shape) == 3 and tensor.shape[0] == count and hidden in tensor.shape[1:]
        if is_stack and tensor.dtype in ELEMENTS and "scale" not in name.rpartition(".")[2]:
            blocks.setdefault(_module(tensor).rpartition(".")[0], []).append(tensor)
    found: dict[str, OwnStack] = {}
    for block, stacks in blocks.items():
        parent = block if block.endswith("experts") else f"{block}.experts"
        if any(_is_usual(stack) or _has_bias(stack, tensors) for stack in stacks):
            continue
        readings = list(_readings(stacks, hidden or 0))
        if len(readings) > 1:  # square, and so as its family has them
            readings = [each for each in readings if each.transposed == config.family.transposed_experts]
        if len(readings) == 1:
            leaves, transposed = readings[0]
            found |= {name: OwnStack(f"{parent}.{leaf}", transposed) for name, leaf in leaves.items()}
    return found


def _module(tensor: Tensor) -> str:
    return tensor.name.removesuffix(".weight")


def _is_usual(stack: Tensor) -> bool:
    expert = expert_of(_module(stack))
    return bool(expert and expert.leaf in (GATE_UP, *_LEAVES.values()))


def _has_bias(stack: Tensor, tensors: dict[str, Tensor]) -> bool:
    return f"{_module(stack)}.bias" in tensors or f"{_module(stack)}_bias" in tensors


class _Reading(NamedTuple):
    leaves: dict[str, str]  # by the name of the weight
    transposed: bool


def _readings(stacks: list[Tensor], hidden: int) -> Iterator[_Reading]:
    """A stack twice the size of the other holds gate and up. Stacks of one size must say which they are."""
    parts = {projection_of(_module(stack)).part: stack for stack in stacks}
    for transposed in (False, True):
        shapes = {stack.name: stack.shape[:0:-1] if transposed else stack.shape[1:] for stack in stacks}
        for wide, narrow in itertools.permutations(shapes) if len(stacks) == 2 else ():
            if shapes[narrow][0] == hidden and shapes[wide] == (2 * shapes[narrow][1], hidden):
                yield _Reading({wide: GATE_UP, narrow: DOWN}, transposed)
        if len(parts) == len(stacks) and parts.keys() in (_LEAVES.keys(), {"up", "down"}):
            down = shapes[parts["down"].name]
            if down[0] == hidden and all(shapes[parts[part].name] == down[::-1] for part in parts.keys() - {"down"}):
                yield _Reading({stack.name: _LEAVES[part] for part, stack in parts.items()}, transposed)
