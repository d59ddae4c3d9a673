"""In a MoE, a 4-bit target is only for the routed experts. They are nearly all of it, and its least sensitive part."""

from __future__ import annotations

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.formats.catalog import FORMATS, holds
from ckptconv.formats.dialect import Writer
from ckptconv.formats.layer import Layer
from ckptconv.model.groups import expert_of
from ckptconv.planning.recipe import Recipe


class RestOfMoe:
    """Its other linears, and its draft layers."""

    def __init__(self, source: Checkpoint, target: str, writer: Writer, *, keeps_8_bits: bool) -> None:
        self._source, self._target, self._writer, self._keeps_8_bits = source, target, writer, keeps_8_bits
        self._fixed = FORMATS[target].rest
        # A release that quantizes only its experts says nothing about which of its other linears are sensitive.
        dense = (layer for name, layer in source.layers.items() if not expert_of(name))
        self.takes_floats = bool(self._fixed) and not any(layer.scheme for layer in dense)

    def includes(self, layer: Layer) -> bool:
        return not expert_of(layer.name) or (self._source.has_draft_layers and self._source.is_mtp(layer.name))

    def format_of(self, layer: Layer) -> str | None:
        """The target's own choice, or else what the layer has now, if the dialect can say that. None is float."""
        scheme = layer.scheme
        if self._fixed or scheme is None:
            return self._fixed
        if scheme.packing:
            return self._target
        if scheme.activations == "mix" or (scheme.is_static and type(self._source.dialect) is not self._writer.dialect):
            scheme = scheme._replace(activations="dynamic")  # another dialect's input scales may not carry over
        same = (name for name, format in FORMATS.items() if format.is_that_of(scheme) and holds(self._writer, name))
        return next(same, None) if self._keeps_8_bits else None


def rest_of(source: Checkpoint, recipe: Recipe, writer: Writer) -> RestOfMoe | None:
    is_for_experts = recipe.spares_rest and recipe.to in FORMATS and FORMATS[recipe.to].scheme.packing
    if recipe.to and is_for_experts and any(map(expert_of, source.layers)):
        return RestOfMoe(source, recipe.to, writer, keeps_8_bits=not recipe.float_rest)
    return None
