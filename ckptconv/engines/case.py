"""One layer of a deployment in one engine, with all that the rules ask about it."""

from __future__ import annotations

import math
from typing import NamedTuple

from ckptconv.engines.architectures import (
    EVERY_LINEAR,
    FLOAT,
    TIED_HEAD,
    UNDER_EP,
    UNDER_TP,
    Architecture,
    ExpertLayout,
    Failure,
    Place,
)
from ckptconv.engines.cache_scales import Fate, caches_a_latent, fate_in, is_fp8_by_default
from ckptconv.engines.catalog import TRANSFORMERS, Engine
from ckptconv.engines.deployment import Deployment
from ckptconv.engines.matching import Built
from ckptconv.engines.misplaced import divides_evenly, is_ragged, shifts_its_neighbour
from ckptconv.formats.cache_forms import KEY_LEAVES, Declared
from ckptconv.formats.catalog import FORMATS, format_of
from ckptconv.formats.compressed_tensors import describes
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.layer import Layer
from ckptconv.formats.modelslim import bias_slices
from ckptconv.model.config import ModelConfig
from ckptconv.model.groups import expert_of
from ckptconv.model.parallel import Parallel, Split, split_by, usual_cut
from ckptconv.model.projections import Cut, projection_of
from ckptconv.model.roles import Kind, role_of
from ckptconv.schemes import E4M3, INT8, PER_TENSOR, WHOLE, Scheme

MARLIN_ROWS = 64
_UNSEEN = "unseen"


class Case(NamedTuple):
    deployment: Deployment
    layer: Layer
    engine: Engine

    @property
    def scheme(self) -> Scheme:
        assert self.layer.scheme, "only a rule for `Scope.MODEL` is shown float layers"
        return self.layer.scheme

    @property
    def config(self) -> ModelConfig:
        return self.deployment.config

    @property
    def _architecture(self) -> Architecture | None:
        return self.deployment.architecture(self.engine)

    @property
    def _place(self) -> Place:
        return self.deployment.place(self.layer, self.engine)

    @property
    def _members(self) -> list[Layer]:
        return self.deployment.members(self.layer, self.engine)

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
        return f"{self.layer.name}_bias" in self.deployment.origin.tensors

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
    def has_blocks_across_heads(self) -> bool:
        """Whether it takes turns with Q, K and V head by head, and a block of scales covers more than one turn."""
        is_interleaved = self.config.family.interleaves_qkv and self.is_named("query_key_value")
        return is_interleaved and self.has_tall_blocks and (self.config.head_dim or 1) % self.scheme.block.rows != 0

    @property
    def is_shifting(self) -> bool:
        return shifts_its_neighbour(self.layer, self._members) and not self.deployment.has_one_scale(self.layer)

    @property
    def is_misread_by_shape(self) -> bool:
        layer = self.layer
        return is_ragged(layer) and not (divides_evenly(layer) and self.deployment.has_one_scale(layer))

    @property
    def differs_from_its_routed_experts(self) -> bool:
        block, is_shared, _ = self.layer.name.partition(".shared_expert")
        routed = self.deployment.routed_formats.get(f"{block}.experts")
        return bool(is_shared and routed) and self.role == "linear" and routed != self.format

    @property
    def overruns_its_fused_grid(self) -> bool:
        """Whether some part's rows of scales, set down where vLLM sets them, end past those of the fused matrix."""
        sizes, side = self.fused_rows, self.scheme.block.rows
        ends = (math.ceil(sum(sizes[:at]) / side) + math.ceil(size / side) for at, size in enumerate(sizes))
        return max(ends) > math.ceil(sum(sizes) / side)

    @property
    def has_a_ragged_seam(self) -> bool:
        """Whether one part of a fused linear ends, and the next begins, inside a block."""
        is_in_blocks = self.has_tall_blocks and not self.is_expert
        return is_in_blocks and any(rows % self.scheme.block.rows for rows in self.fused_rows[:-1])

    @property
    def fused_rows(self) -> list[int]:
        """The rows of each part of the engine's matrix, whether those are stored apart or together."""
        members = self._members
        split = self.split(Parallel()) if len(members) == 1 else None
        return [size for size, _ in split.parts] if split and split.axis == "rows" else [it.rows for it in members]

    def misses_marlins_tiles(self, parallel: Parallel) -> bool:
        """A GPU with no FP8 instructions runs FP8 linears in the Marlin kernel, which SGLang does not pad for."""
        if self.scheme.element != E4M3 or self.is_expert or not self.is_on_a_gpu_without_fp8:
            return False
        return self.rows_on_a_rank(parallel) % MARLIN_ROWS != 0

    def rows_on_a_rank(self, parallel: Parallel) -> int:
        """Of its fused matrix."""
        members = (self._replace(layer=member) for member in self._members)
        splits = ((member.split(parallel), member.layer.rows) for member in members)
        return sum(split.size if split and split.axis == "rows" else rows for split, rows in splits)

    @property
    def seen_cut(self) -> str | int | None:
        """As in `Architecture.cuts`."""
        return self._architecture.cuts.get(self._place.row or "", _UNSEEN) if self._architecture else _UNSEEN

    @property
    def bias_slices(self) -> int:
        stored = self.layer.parts.get("scale_bias")
        return stored.numel // self.layer.rows if stored else bias_slices(self.layer.name)

    @property
    def has_several_parts(self) -> bool:
        """Uneven ones have a loader of their own, and only the fp8 dialect checks their sizes first."""
        return (self.seen_cut == "uneven" and self.deployment.dialect.has_fp8_linears) or len(self.fused_rows) > 1

    @property
    def is_copied_to_each_rank(self) -> bool:
        return usual_cut(self.layer.name, self.config) is Cut.NONE if self.seen_cut == _UNSEEN else not self.seen_cut

    def split(self, parallel: Parallel) -> Split | None:
        """As the engine was seen to cut it, or else as its name suggests. None if that is not known."""
        layer, seen, usual = self.layer, self.seen_cut, projection_of(self.layer.name).cut
        if seen == _UNSEEN or self.role == "head":
            cut = usual_cut(layer.name, self.config) if self.role == "linear" else None
        elif self.role == "tower" and layer.scheme is None:
            cut = None
        elif isinstance(seen, int):
            return Split("rows", ((layer.rows // seen, parallel.tp),) * seen)
        else:
            by_rows = Cut.KV_HEADS if usual is Cut.KV_HEADS else Cut.ROWS
            cut = {None: Cut.NONE, "cols": Cut.COLUMNS, "qkv": Cut.QKV}.get(seen, by_rows)
        if cut is Cut.QKV and self.role == "tower":  # the config's heads are the language model's
            return Split("rows", ((layer.rows // 3, parallel.tp),) * 3)
        return cut and split_by(cut, layer.name, layer.shape[-2], layer.cols, self.config, parallel)

    @property
    def was_traced(self) -> bool:
        """Whether the engine was seen to load this module of this architecture."""
        return self._place.row is not None

    @property
    def is_always_float(self) -> bool:
        return self._place.asked is None

    @property
    def failure(self) -> Failure | None:
        """What the engine did with this module in this format."""
        return None if self.is_expert else self._failure_of(self._place.row)

    @property
    def failure_of_every_linear(self) -> Failure | None:
        """transformers decodes all that it merges, such as float experts, by the first scheme. Some fail on that."""
        deployment = self.deployment
        has_own_scheme = deployment.routed_formats and not deployment.has_float_experts
        may_fail = self.is_int8 or not self.is_8_bit
        is_spared = self.engine is TRANSFORMERS and may_fail and (has_own_scheme or deployment.starts_with_fp8)
        return None if self.is_expert or is_spared else self._failure_of(EVERY_LINEAR)

    @property
    def is_cut_up(self) -> bool:
        return bool(self._architecture and self._place.row in self._architecture.cut_up)

    @property
    def is_an_unwanted_head(self) -> bool:
        is_copy = self.layer.name == "lm_head" and self.config.ties_head
        return bool(is_copy and self._architecture and self._architecture.failure(TIED_HEAD, FLOAT))

    @property
    def has_an_untried_layout(self) -> bool:
        tried = self._architecture.expert_layouts if self._architecture and self.is_expert and self.was_traced else []
        return bool(tried) and ExpertLayout.of(self.layer) not in tried

    @property
    def failure_of_layout(self) -> Failure | None:
        return self._failure_of(ExpertLayout.of(self.layer)) if self.is_expert and self.was_traced else None

    def fails_under(self, parallel: Parallel) -> bool:
        """Whether the engine was seen to fail on it only once it was split."""
        if self.is_expert:
            return bool(
                parallel.ep > 1
                and self._architecture
                and self._architecture.failure(ExpertLayout.of(self.layer), UNDER_EP)
            )
        return bool(parallel.tp > 1 and self._failure_of(self._place.row, UNDER_TP))

    def _failure_of(self, subject: str | None, *conditions: str) -> Failure | None:
        if not (self._architecture and subject in self._architecture.fails):
            return None
        name = self.format.removesuffix("-ue8m0")  # formats that loaders treat alike were probed once
        is_probed_as_dynamic = self.deployment.dialect.is_for_npu or self.is_expert or self.role == "head"
        if name in FORMATS and is_probed_as_dynamic and not FORMATS[name].scheme.packing:
            name = FORMATS[name].dynamic or name
        # It was tried on a CPU, where transformers expands this dialect with other code than it runs on an FP8 GPU.
        is_untried = self.engine is TRANSFORMERS and self.deployment.dialect is Fp8 and not self.deployment.lacks_fp8
        dialect = Fp8 if self.deployment.dialect.has_fp8_linears and name != "w4afp8" else self.deployment.dialect
        probe = f"{dialect.name} {name}" if self.layer.scheme and not is_untried else FLOAT
        return self._architecture.failure(subject, " ".join((probe, *conditions)))

    @property
    def listing(self) -> Built | None:
        """What the engine builds it as, going by the config, if that is not what is stored."""
        built, scheme = self.deployment.built(self.layer, self.engine), self.layer.scheme
        if isinstance(built, dict):
            return None if scheme and describes(built, scheme, self.layer.weight) else Built.QUANTIZED
        return None if built is (Built.QUANTIZED if scheme else Built.FLOAT) else built

    @property
    def feeds_an_fp8_cache(self) -> bool:
        """Whether it makes keys, and the config declares an FP8 cache for them."""
        deployment = self.deployment
        return self.is_named(*KEY_LEAVES) and deployment.dialect.declared_cache(deployment.settings) is Declared.FP8

    @property
    def starts_an_fp8_cache(self) -> bool:
        return self.feeds_an_fp8_cache and is_fp8_by_default(self.engine, self.config, self.deployment.dialect)

    @property
    def fate_of_cache_scales(self) -> Fate | None:
        """None if there are none. A latent's are 1, so that only a refusal matters."""
        if not self.feeds_an_fp8_cache:
            return None
        fate = fate_in(self.engine, self.config, self.deployment.dialect)
        return Fate.LOADED if fate is Fate.IGNORED and caches_a_latent(self.config) else fate

    @property
    def is_on_a_gpu_without_fp8(self) -> bool:
        return self.deployment.card is not None and self.deployment.lacks_fp8

    def is_named(self, *endings: str) -> bool:
        return self.layer.name.endswith(endings)
