"""The layers to write: the source's own, or its experts split or stacked."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.engines.architectures import FLOAT, ExpertLayout, architectures_of
from ckptconv.errors import Code, refusal
from ckptconv.formats.layer import NO_PARTS, Layer, Piece
from ckptconv.model.groups import expert_leaves, expert_of
from ckptconv.model.projections import DOWN, GATE_UP, ExpertPart, projection_of

_STACKS: dict[str, tuple[ExpertPart, ...]] = {GATE_UP: ("gate", "up"), DOWN: ("down",)}
_UNGATED_STACKS: dict[str, tuple[ExpertPart, ...]] = {"up_proj": ("up",), DOWN: ("down",)}


class Arranged(NamedTuple):
    layer: Layer  # with no parts or scheme yet
    pieces: tuple[Piece, ...]
    float_name: str  # of its weight, if it is written unquantized


def as_it_is(source: Checkpoint, layer: Layer) -> Arranged:
    name, transposed = source.dialect.float_form(layer)
    return Arranged(Layer(layer.name, NO_PARTS, layer.shape, None, transposed, layer.chunks), (layer.whole(),), name)


def restacked(layer: Layer, layout: ExpertLayout) -> Arranged:
    """A stack under its usual name, either way round."""
    stack = Layer(layer.name, NO_PARTS, layer.shape, None, layout is ExpertLayout.TRANSPOSED, layer.chunks)
    return Arranged(stack, (layer.whole(),), layer.name)


def other_layouts(source: Checkpoint, asked: str | None) -> list[ExpertLayout]:
    """Those that `--experts` allows, and that some engine was tried with on this architecture."""
    tried = {layout for each in architectures_of(source.config) for layout in each.expert_layouts}
    allowed = (layout for layout in ExpertLayout if asked in (None, "split" if layout.is_split else "stacked"))
    return [layout for layout in allowed if layout in tried and layout is not ExpertLayout.OWN]


def proven_split(source: Checkpoint) -> ExpertLayout | None:
    """A layout in which a server found, in this family's split experts, the weights that it finds in its stacks."""
    found = (
        layout
        for each in architectures_of(source.config, servers_only=True)
        for layout in (ExpertLayout.SPLIT, ExpertLayout.NUMBERED)
        if layout in each.expert_layouts and not each.failure(layout, FLOAT)
    )
    return next(found, None)


def can_be_rearranged(source: Checkpoint, layer: Layer) -> bool:
    """Sizes cannot tell whether a stack of a family's own has gate before up, after it, or in every other row."""
    fused = source.layers.get(f"{layer.name.rpartition('.')[0]}.{GATE_UP}")
    if (fused or layer).stored_name == (fused or layer).name:
        return True
    was_tried = any(each.expert_layouts for each in architectures_of(source.config))
    return not (fused or was_tried) or proven_split(source) is not None


def split(source: Checkpoint, layer: Layer, layout: ExpertLayout | None = None) -> list[Arranged]:
    if f"{layer.name}_bias" in source.tensors:
        message = f"{layer.name} has stacked biases, which no engine loads beside split experts"
        raise refusal(Code.BAD_LAYOUT, layer.name, message, "leave --experts out")
    if layer.name.endswith(GATE_UP) and layer.shape[1] % 2:
        message = f"{layer.name} has {layer.shape[1]} rows for each expert, which are not two halves"
        raise refusal(Code.BAD_LAYOUT, layer.name, message, "check the checkpoint with `ckptconv verify`")
    layout = layout or (proven_split(source) if layer.stored_name != layer.name else None)
    leaves = expert_leaves(layer.name.rpartition(".")[0], numbered=layout is ExpertLayout.NUMBERED if layout else None)
    arranged, pieces = [], layer.linears()
    for piece in pieces[: len(pieces) // source.outline.experts]:
        name = f"{piece.name.rpartition('.')[0]}.{leaves[projection_of(piece.name).part]}"
        arranged.append(Arranged(Layer(name, NO_PARTS, (piece.rows, layer.cols)), (piece,), f"{name}.weight"))
    return arranged


def stacked(
    source: Checkpoint, parent: str, members: list[Layer], layout: ExpertLayout | None = None, *, to_run: bool = False
) -> Iterator[Arranged]:
    """One layer's per-expert linears as its two stacks. Experts with no gate are stacked only `to_run` them."""
    found = {(expert.number, expert.part): layer for layer in members if (expert := expert_of(layer.name))}
    stacks = _UNGATED_STACKS if to_run and (0, "gate") not in found else _STACKS
    each = sum(map(len, stacks.values()))
    count = source.config.expert_count or len(members) // each
    step = source.outline.experts
    for leaf, parts in stacks.items():
        layers = [found.get((number // step, part)) for number in range(count) for part in parts]
        whole = [layer for layer in layers if layer and f"{layer.name}.bias" not in source.tensors]
        if (
            len(members) * step != each * count
            or len(whole) < len(layers)
            or len({layer.shape for layer in whole}) != 1
        ):
            message = (
                f"{parent} cannot be stacked: that takes a gate, up and "
                "down of one size, with no bias, for every expert"
            )
            raise refusal(Code.BAD_LAYOUT, parent, message, "use no sample text" if to_run else "leave --experts out")
        rows, cols = whole[0].shape
        name = f"{parent}.{leaf}"
        transposed = layout is ExpertLayout.TRANSPOSED if layout else source.config.family.transposed_experts
        layer = Layer(name, NO_PARTS, (count, len(parts) * rows, cols), None, transposed)
        yield Arranged(layer, tuple(member.whole() for member in whole), name)
