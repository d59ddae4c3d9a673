"""What the rules look at: a model as it is stored, or as a plan would store it."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.engines.cards import FIRST_FP8_GPU, Card
from ckptconv.engines.misplaced import divides_evenly, fused_groups, have_one_scale, is_ragged, shifts_its_neighbour
from ckptconv.formats.catalog import format_of
from ckptconv.formats.dialect import Dialect
from ckptconv.formats.layer import Layer
from ckptconv.model.config import ModelConfig
from ckptconv.model.groups import expert_of, fused_name
from ckptconv.model.roles import Kind, role_of
from ckptconv.schemes import INT8, PER_TENSOR, WHOLE, Block, Element, Scheme


def stands_for_its_kind(module: str) -> bool:
    """A layer's routed experts are alike, or `verify`'s structural checks say so. The rules see only the first."""
    expert = expert_of(module)
    return not (expert and expert.number)


@dataclass(frozen=True)
class Deployment:
    location: str  # of the checkpoint that a hint would convert
    config: ModelConfig
    dialect: type[Dialect]
    dtype: Element
    tensors: Container[str]  # with at least the names of all that are no layer's parts
    layers: tuple[Layer, ...] = ()  # those that stand for their kind
    have_one_scale: Callable[[Iterable[Layer]], bool] = have_one_scale
    card: Card | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint, card: Card | None = None) -> Deployment:
        layers = tuple(layer for name, layer in checkpoint.layers.items() if stands_for_its_kind(name))
        location, dialect = checkpoint.folder.location, type(checkpoint.dialect)
        return cls(location, checkpoint.config, dialect, checkpoint.dtype, checkpoint.tensors, layers, card=card)

    def conversion(self, options: str) -> str:
        """The command that converts it."""
        return f"ckptconv convert {shlex.quote(self.location)} out/ {options}"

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
    def has_named_groups(self) -> bool:
        return len({scheme._replace(scale_dtype="") for layer in self.layers if (scheme := layer.scheme)}) > 1

    @cached_property
    def dense_blocks(self) -> set[Block]:
        return {layer.scheme.block for layer in self.layers if layer.scheme and not expert_of(layer.name)}

    @cached_property
    def _group_has_one_scale(self) -> Callable[[str], bool]:
        """Each member of a group asks, under several rules, and its scales are read once."""
        groups = fused_groups(self.layers)
        return cache(lambda name: self.have_one_scale(groups[name]))

    def has_one_scale(self, layer: Layer) -> bool:
        """Whether all the blocks of its fused matrix have the same scale, so that none can be misplaced."""
        return self._group_has_one_scale(fused_name(layer.name))


class Case(NamedTuple):
    """One layer, as the rules see it."""

    deployment: Deployment
    layer: Layer

    @property
    def scheme(self) -> Scheme:
        assert self.layer.scheme, "only a rule for `Scope.MODEL` is shown float layers"
        return self.layer.scheme

    @property
    def config(self) -> ModelConfig:
        return self.deployment.config

    @property
    def format(self) -> str:
        return format_of(self.layer, self.deployment.dialect)

    @property
    def role(self) -> Kind:
        return role_of(self.layer.name, self.config.family).kind

    @property
    def is_expert(self) -> bool:
        return expert_of(self.layer.name) is not None

    @property
    def is_stack(self) -> bool:
        return len(self.layer.shape) == 3

    @property
    def has_stacked_biases(self) -> bool:
        return f"{self.layer.name}_bias" in self.deployment.tensors

    @property
    def is_8_bit(self) -> bool:
        return self.scheme.element.bits == 8

    @property
    def is_int8(self) -> bool:
        return self.scheme.element == INT8

    @property
    def has_tall_blocks(self) -> bool:
        return 1 < self.scheme.block.rows < WHOLE

    @property
    def is_reordered(self) -> bool:
        """Whether engines reorder the rows of each of its heads, and it has more than one scale."""
        return (
            self.config.family.reorders_qk and self.is_named(".q_proj", ".k_proj") and self.scheme.block != PER_TENSOR
        )

    @property
    def splits_a_head(self) -> bool:
        """Whether some head's rows have different scales."""
        return not self.config.head_dim or self.scheme.block.rows % self.config.head_dim != 0

    @property
    def is_shifting(self) -> bool:
        return shifts_its_neighbour(self.layer) and not self.deployment.has_one_scale(self.layer)

    @property
    def is_misread_by_shape(self) -> bool:
        layer = self.layer
        return is_ragged(layer) and not (divides_evenly(layer) and self.deployment.has_one_scale(layer))

    @property
    def differs_from_its_routed_experts(self) -> bool:
        block, is_shared, _ = self.layer.name.partition(".shared_experts.")
        return bool(is_shared) and self.deployment.routed_formats.get(f"{block}.experts", self.format) != self.format

    def is_named(self, *endings: str) -> bool:
        return self.layer.name.endswith(endings)
