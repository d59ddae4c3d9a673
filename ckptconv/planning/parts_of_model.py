"""Which matrices are the language model's linears, in a model that may be of a family that nobody has seen."""

from __future__ import annotations

from collections import Counter
from functools import cached_property

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.engines.architectures import Architecture
from ckptconv.formats.dialect import Dialect
from ckptconv.formats.layer import Layer
from ckptconv.model.groups import decoder_layer, expert_of
from ckptconv.model.projections import Cut, projection_of

_THINNEST = 4  # a matrix under a quarter of the model's width is a gate or a low-rank factor, and is sensitive


class PartsOfModel:
    def __init__(self, source: Checkpoint, architectures: list[Architecture], dialect: type[Dialect]) -> None:
        """`architectures` are those that were traced in the engines that the output is for."""
        self._source, self._architectures, self._dialect = source, architectures, dialect

    def other_part(self, module: str) -> str | None:
        """If it belongs to an encoder, projector or the like, the word of its name that sets it apart."""
        main = self._main_stack
        if main is None or module.startswith(f"{main}.") or self._source.is_mtp(module):
            return None
        return next((word for word in module.split(".") if word not in main.split(".")), None)

    @cached_property
    def _main_stack(self) -> str | None:
        """The language model's list of layers, if the config says that there are other parts."""
        source, config = self._source, self._source.config
        if not config.has_several_parts or config.raw.get("is_encoder_decoder"):
            return None
        weights, depths, widths, roots = Counter[str](), Counter[str](), set[tuple[str, int]](), set[str]()
        for name, layer in source.layers.items():
            place, kind = decoder_layer(name), source.role(name).kind
            if kind == "embedding" and layer.rows >= (config.number("vocab_size") or 0):
                roots.add(name.rpartition(".")[0])
            elif place and kind != "tower" and not source.is_mtp(name):
                weights[place.stack] += layer.weight.numel
                depths[place.stack] = max(depths[place.stack], place.number + 1)
                widths.add((place.stack, layer.cols))

        def likeness(stack: str) -> tuple[bool, bool, bool, int]:
            has_embedding = stack.rpartition(".")[0] in roots
            return (
                (stack, config.hidden_size) in widths,
                depths[stack] == config.layer_count,
                has_embedding,
                weights[stack],
            )

        return max(weights, key=likeness, default=None)

    def is_linear_to_engines(self, layer: Layer) -> bool:
        """For a name that says nothing: whether every engine builds it as a linear that a config can quantize."""
        places = [architecture.place_of(layer.name, self._dialect) for architecture in self._architectures]
        is_wide = len(layer.shape) == 2 and min(layer.shape) * _THINNEST >= (self._source.config.hidden_size or 0)
        return bool(places and is_wide and decoder_layer(layer.name)) and all(p.row and p.asked for p in places)

    def may_be_fused(self, unknown: list[Layer]) -> dict[str, str]:
        """The linears that take the same input as a matrix which no engine was seen to load, and its last word."""
        unseen = {
            (layer.name.rpartition(".")[0], layer.cols): layer.name.rpartition(".")[2]
            for layer in unknown
            if len(layer.shape) == 2 and not any(each.row_of(layer.name) for each in self._architectures)
        }
        found = {}
        for name, layer in self._source.layers.items() if unseen else ():
            leaf = unseen.get((name.rpartition(".")[0], layer.cols))
            if leaf and projection_of(name).cut is not Cut.COLUMNS:
                found[name] = leaf
        return found

    def fused_groups(self) -> list[list[str]]:
        """As the engines build them."""
        groups: dict[object, list[str]] = {}
        dense = [name for name in self._source.layers if not expert_of(name)] if self._architectures else []
        for architecture in self._architectures:
            for name in dense:
                if group := architecture.fused_with(name):
                    groups.setdefault((architecture, group), []).append(name)
        return list(groups.values())
