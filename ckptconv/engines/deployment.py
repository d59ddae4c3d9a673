"""What the rules look at: a model as it is stored, or as a plan would store it."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.engines.architectures import (
    Architecture,
    Place,
    architectures_of,
)
from ckptconv.engines.cards import FIRST_FP8_GPU, Card
from ckptconv.engines.catalog import Engine
from ckptconv.engines.matching import Built, EngineView
from ckptconv.engines.misplaced import fused_groups, have_one_scale
from ckptconv.formats.catalog import FORMATS, format_of
from ckptconv.formats.dialect import Dialect
from ckptconv.formats.layer import Layer
from ckptconv.model.config import ModelConfig, section, word
from ckptconv.model.groups import expert_of, fused_name, place_in_fused
from ckptconv.schemes import Block, Element
from ckptconv.storage.jsonfile import Json


def stands_for_its_kind(module: str) -> bool:
    """A layer's routed experts are alike, or `verify`'s structural checks say so. The rules see only the first."""
    expert = expert_of(module)
    return not (expert and expert.number)


def built_as_linears(model: Checkpoint) -> list[Layer]:
    """Its bare matrices that some engine asks the quantization config about."""
    architectures = architectures_of(model.config) if model.bare_matrices else []
    return [it for it in model.bare_matrices if any(each.row_of(it.name) for each in architectures)]


def conversion_command(location: str, options: str) -> str:
    return f"ckptconv convert {shlex.quote(location)} out/ {options}"


@dataclass(frozen=True)
class Deployment:
    origin: Checkpoint  # itself, or for a plan its source, which has the same config and the same other tensors
    dialect: type[Dialect]
    dtype: Element
    settings: Json = field(default_factory=dict)  # the dialect's own
    layers: tuple[Layer, ...] = ()  # those that stand for their kind
    have_one_scale: Callable[[Iterable[Layer]], bool] = have_one_scale
    card: Card | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint, card: Card | None = None) -> Deployment:
        layers = (
            *(it for it in checkpoint.layers.values() if stands_for_its_kind(it.name)),
            *built_as_linears(checkpoint),
        )
        dialect = checkpoint.dialect
        return cls(checkpoint, type(dialect), checkpoint.dtype, dialect.settings, layers, card=card)

    @property
    def config(self) -> ModelConfig:
        return self.origin.config

    def architecture(self, engine: Engine) -> Architecture | None:
        return self._views(engine).architecture

    def place(self, layer: Layer, engine: Engine) -> Place:
        return self._views(engine).place(layer.name)

    def built(self, layer: Layer, engine: Engine) -> Built | Json | None:
        return self._views(engine).built(layer.name)

    @cached_property
    def _views(self) -> Callable[[Engine], EngineView]:
        return cache(lambda engine: EngineView(engine, self.origin, self.dialect, self.settings))

    @property
    def lacks_fp8(self) -> bool:
        """Whether it may run on a CPU, or on a GPU with no FP8 instructions."""
        return self.card is None or self.card.level < FIRST_FP8_GPU

    @cached_property
    def routed_formats(self) -> dict[str, str]:
        """The format of the routed experts, by the module that holds them."""
        experts = ((expert_of(layer.name), layer) for layer in self.layers)
        return {expert.parent: format_of(layer, self.dialect) for expert, layer in experts if expert}

    @cached_property
    def has_float_experts(self) -> bool:
        return any(layer.scheme is None and expert_of(layer.name) for layer in self.layers)

    @cached_property
    def starts_with_fp8(self) -> bool:
        """Whether the first of a compressed-tensors config's schemes is."""
        groups = section(self.settings, "config_groups")
        firsts = (section(section(groups, name), "weights") for name in list(groups)[:1])
        return any(word(first.get("type")) != "int" and first.get("num_bits", 8) == 8 for first in firsts)

    @cached_property
    def is_all_dynamic_int8(self) -> bool:
        schemes = {layer.scheme for layer in self.layers if layer.scheme}
        is_alike = all(FORMATS["w8a8"].is_that_of(scheme) and not scheme.zero_point for scheme in schemes)
        return is_alike and not self.has_float_experts

    @cached_property
    def has_named_groups(self) -> bool:
        return len({scheme._replace(scale_dtype="") for layer in self.layers if (scheme := layer.scheme)}) > 1

    @cached_property
    def dense_blocks(self) -> set[Block]:
        return {layer.scheme.block for layer in self.layers if layer.scheme and not expert_of(layer.name)}

    @cached_property
    def groups(self) -> dict[str, list[Layer]]:
        return fused_groups(self.layers)

    def members(self, layer: Layer, engine: Engine) -> list[Layer]:
        """The layers that the engine loads into one matrix with it, in order."""
        return self._matrices(engine)[self._matrix_of(layer, engine)]

    def _matrix_of(self, layer: Layer, engine: Engine) -> object:
        architecture = self.architecture(engine)
        if architecture and self.place(layer, engine).row and not expert_of(layer.name):
            return architecture.fused_with(layer.name) or layer.name
        return fused_name(layer.name)

    @cached_property
    def _matrices(self) -> Callable[[Engine], dict[object, list[Layer]]]:
        def of(engine: Engine) -> dict[object, list[Layer]]:
            found: dict[object, list[Layer]] = {}
            for layer in sorted(self.layers, key=lambda layer: place_in_fused(layer.name)):
                found.setdefault(self._matrix_of(layer, engine), []).append(layer)
            return found

        return cache(of)

    @cached_property
    def _group_has_one_scale(self) -> Callable[[str], bool]:
        """Each member of a group asks, under several rules, and its scales are read once."""
        return cache(lambda name: self.have_one_scale(self.groups[name]))

    def has_one_scale(self, layer: Layer) -> bool:
        """Whether all the blocks of its fused matrix have the same scale, so that none can be misplaced."""
        return self._group_has_one_scale(fused_name(layer.name))
