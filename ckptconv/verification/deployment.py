"""The facts about a checkpoint and its layers that engine rules turn on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.formats.catalog import format_of
from ckptconv.formats.compressed_tensors import CompressedTensors
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.layer import Layer
from ckptconv.formats.misplaced import (
    divides_evenly,
    fused_groups,
    have_one_scale,
    is_ragged,
    loses_scales_to_reordering,
    shifts_its_neighbour,
)
from ckptconv.model.groups import expert_of, fused_name
from ckptconv.schemes import WHOLE, Scheme
from ckptconv.verification.engine_table import FIRST_FP8_GPU, Gpu


@dataclass(frozen=True)
class Deployment:
    checkpoint: Checkpoint
    layers: list[Layer]  # with only the first of each layer's routed experts
    gpu: Gpu | None

    @property
    def lacks_fp8(self) -> bool:
        """Whether it may run on a CPU, or on a GPU with no FP8 instructions."""
        return self.gpu is None or self.gpu.level < FIRST_FP8_GPU

    @cached_property
    def routed_formats(self) -> dict[str, str]:
        """The format of the routed experts, by the module that holds them."""
        experts = ((expert_of(layer.name), layer) for layer in self.layers)
        return {expert.parent: format_of(layer, self.checkpoint.dialect.name) for expert, layer in experts if expert}

    @cached_property
    def has_float_experts(self) -> bool:
        return any(layer.scheme is None and expert_of(layer.name) for layer in self.layers)

    @cached_property
    def has_named_groups(self) -> bool:
        return len({scheme._replace(scale_dtype="") for layer in self.layers if (scheme := layer.scheme)}) > 1

    @cached_property
    def dense_blocks(self) -> set[object]:
        return {layer.scheme.block for layer in self.layers if layer.scheme and not expert_of(layer.name)}

    @cached_property
    def _group_has_one_scale(self) -> Callable[[str], bool]:
        """Each member of a group asks, under several rules, and its scales are read once."""
        groups = fused_groups(self.layers)
        return cache(lambda name: have_one_scale(groups[name]))

    def has_one_scale(self, layer: Layer) -> bool:
        """Whether all the blocks of its fused matrix have the same scale, so that none can be misplaced."""
        return self._group_has_one_scale(fused_name(layer.name))


class Case(NamedTuple):
    """One layer, as the rules see it."""

    deployment: Deployment
    layer: Layer
    scheme: Scheme

    @property
    def dialect(self) -> str:
        return self.deployment.checkpoint.dialect.name

    @property
    def model_type(self) -> str:
        return self.deployment.checkpoint.config.model_type

    @property
    def role(self) -> str:
        return self.deployment.checkpoint.role(self.layer.name).kind

    @property
    def is_expert(self) -> bool:
        return expert_of(self.layer.name) is not None

    @property
    def is_stack(self) -> bool:
        return len(self.layer.shape) == 3

    @property
    def is_ct8(self) -> bool:
        """8-bit, under compressed-tensors."""
        return self.dialect == CompressedTensors.name and not self.scheme.packing

    @property
    def is_int8(self) -> bool:
        return self.scheme.element.is_integer and not self.scheme.packing

    @property
    def has_tall_blocks(self) -> bool:
        return 1 < self.scheme.block.rows < WHOLE

    @property
    def is_reordered(self) -> bool:
        config = self.deployment.checkpoint.config
        return loses_scales_to_reordering(self.layer.name, self.scheme.block, self.dialect, config)

    @property
    def is_shifting(self) -> bool:
        return (
            self.dialect == Fp8.name
            and shifts_its_neighbour(self.layer)
            and not self.deployment.has_one_scale(self.layer)
        )

    @property
    def is_misread_by_shape(self) -> bool:
        layer = self.layer
        return is_ragged(layer) and not (divides_evenly(layer) and self.deployment.has_one_scale(layer))

    def is_named(self, *endings: str) -> bool:
        return self.layer.name.endswith(endings)
