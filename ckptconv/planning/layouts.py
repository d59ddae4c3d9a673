"""The layers to write: the source's own, or its experts split or stacked."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import Code, refusal
from ckptconv.formats.layer import NO_PARTS, Layer, Piece
from ckptconv.model.groups import expert_of
from ckptconv.model.projections import DOWN, GATE_UP, ExpertPart

_STACKS: dict[str, tuple[ExpertPart, ...]] = {GATE_UP: ("gate", "up"), DOWN: ("down",)}


class Arranged(NamedTuple):
    layer: Layer  # with no parts or scheme yet
    pieces: tuple[Piece, ...]
    float_name: str  # of its weight, if it is written unquantized


def as_it_is(source: Checkpoint, layer: Layer) -> Arranged:
    name, transposed = source.dialect.float_form(layer)
    return Arranged(Layer(layer.name, NO_PARTS, layer.shape, None, transposed, layer.chunks), (layer.whole(),), name)


def split(source: Checkpoint, layer: Layer) -> list[Arranged]:
    if f"{layer.name}_bias" in source.tensors:
        message = f"{layer.name} has stacked biases, which no engine loads beside split experts"
        raise refusal(Code.BAD_LAYOUT, layer.name, message, "leave --experts out")
    if layer.name.endswith(GATE_UP) and layer.shape[1] % 2:
        message = f"{layer.name} has {layer.shape[1]} rows for each expert, which are not two halves"
        raise refusal(Code.BAD_LAYOUT, layer.name, message, "check the checkpoint with `ckptconv verify`")
    return [Arranged(Layer(p.name, NO_PARTS, (p.rows, layer.cols)), (p,), f"{p.name}.weight") for p in layer.linears()]


def stacked(source: Checkpoint, parent: str, members: list[Layer]) -> Iterator[Arranged]:
    """One layer's per-expert linears as its two stacks."""
    found = {(expert.number, expert.part): layer for layer in members if (expert := expert_of(layer.name))}
    count = source.config.expert_count or len(members) // 3
    for leaf, parts in _STACKS.items():
        layers = [found.get((number, part)) for number in range(count) for part in parts]
        whole = [layer for layer in layers if layer and f"{layer.name}.bias" not in source.tensors]
        if len(members) != 3 * count or len(whole) < len(layers) or len({layer.shape for layer in whole}) != 1:
            message = (
                f"{parent} cannot be stacked: that takes a gate, up and "
                "down of one size, with no bias, for every expert"
            )
            raise refusal(Code.BAD_LAYOUT, parent, message, "leave --experts out")
        rows, cols = whole[0].shape
        name, transposed = f"{parent}.{leaf}", source.config.family.transposed_experts
        layer = Layer(name, NO_PARTS, (count, len(parts) * rows, cols), None, transposed)
        yield Arranged(layer, tuple(member.whole() for member in whole), name)
