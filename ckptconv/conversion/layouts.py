"""The layers to write: the source's own, or its experts split or stacked."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import refusal
from ckptconv.formats.layer import Layer, Piece
from ckptconv.model.groups import DOWN, GATE_UP, expert_of


class Arranged(NamedTuple):
    layer: Layer  # with no parts or scheme yet
    pieces: tuple[Piece, ...]
    float_name: str  # of its weight, if it is written unquantized


def float_name(layer: Layer) -> str:
    return layer.weight.name.removesuffix("_packed").removesuffix("_blocks")


def as_it_is(layer: Layer) -> Arranged:
    # gpt-oss packs [out, in], but stores floats [in, out].
    transposed = layer.transposed or layer.weight.name.endswith("_blocks")
    return Arranged(
        Layer(layer.name, {}, layer.shape, None, transposed, layer.chunks), (layer.whole(),), float_name(layer)
    )


def split(source: Checkpoint, layer: Layer) -> list[Arranged]:
    if f"{layer.name}_bias" in source.tensors:
        message = f"{layer.name} has stacked biases, which no engine loads beside split experts"
        raise refusal("bad-layout", layer.name, message, "leave --experts out")
    if layer.name.endswith(GATE_UP) and layer.shape[1] % 2:
        message = f"{layer.name} has {layer.shape[1]} rows for each expert, which are not two halves"
        raise refusal("bad-layout", layer.name, message, "check the checkpoint with `ckptconv verify`")
    return [Arranged(Layer(p.name, {}, (p.rows, layer.cols)), (p,), f"{p.name}.weight") for p in layer.linears()]


def stacked(source: Checkpoint, parent: str, members: list[Layer]) -> Iterator[Arranged]:
    """One layer's per-expert linears as its two stacks."""
    found = {(expert.number, expert.projection): layer for layer in members if (expert := expert_of(layer.name))}
    count = source.config.expert_count or len(members) // 3
    for leaf, projections in ((GATE_UP, ("gate", "up")), (DOWN, ("down",))):
        layers = [found.get((number, projection)) for number in range(count) for projection in projections]
        whole = [layer for layer in layers if layer and f"{layer.name}.bias" not in source.tensors]
        if len(members) != 3 * count or len(whole) < len(layers) or len({layer.shape for layer in whole}) != 1:
            message = (
                f"{parent} cannot be stacked: that takes a gate, up and "
                "down of one size, with no bias, for every expert"
            )
            raise refusal("bad-layout", parent, message, "leave --experts out")
        rows, cols = whole[0].shape
        name, transposed = f"{parent}.{leaf}", source.config.family.transposed_experts
        layer = Layer(name, {}, (count, len(projections) * rows, cols), None, transposed)
        yield Arranged(layer, tuple(member.whole() for member in whole), name)
