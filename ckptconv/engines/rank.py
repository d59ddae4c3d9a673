"""What one rank holds once an engine has fused and split the weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ckptconv.engines.allocation import HALF, SINGLE, Fused
from ckptconv.engines.catalog import Engine
from ckptconv.engines.deployment import Deployment
from ckptconv.engines.shares import Shares
from ckptconv.errors import Code, refusal
from ckptconv.formats.catalog import format_of
from ckptconv.formats.layer import Layer
from ckptconv.model.groups import expert_of, fused_name, place_in_fused
from ckptconv.model.parallel import Parallel
from ckptconv.model.roles import HEAD_LEAVES, INDEX, is_lookup_table
from ckptconv.schemes import FLOATS
from ckptconv.storage.headers import Tensor

_ALWAYS_SINGLE = ("e_score_correction_bias", ".expert_bias", ".A_log", "indexer.k_norm.weight", "indexer.k_norm.bias")
_NEVER_LOADED = ("inv_freq", "masked_bias", "position_ids", "_cached", ".input_scale", ".input_zero_point")


@dataclass
class RankTensor:
    name: str  # as engines name it: qkv_proj, gate_up_proj, experts.w13, experts.w2
    format: str
    shape: list[int]
    scale_shape: list[int] | None
    bytes: int


@dataclass
class Rank:
    tp: int
    ep: int
    weight_bytes: int  # without MTP layers, which load only for speculative decoding
    tensors: list[RankTensor]
    extra_bytes: int = 0  # that the steps after loading add: copies, padding and wider scales


@dataclass
class _Block:
    """The tensors whose names agree up to their first number, such as a decoder layer's."""

    layers: dict[str, Layer] = field(default_factory=dict)
    vectors: list[Tensor] = field(default_factory=list)

    def likeness(self, start: int) -> tuple[object, ...]:
        """Equal for blocks that take the same room."""
        layers = [(name[start:], it.shape, it.scheme or it.weight.dtype) for name, it in self.layers.items()]
        return *layers, *[(it.name[start:], it.shape, it.dtype) for it in self.vectors]


class _Sized(NamedTuple):
    prefix: str
    tensors: list[RankTensor]
    weight_bytes: int
    extra_bytes: int


def rank_of(deployment: Deployment, engine: Engine, parallel: Parallel) -> Rank:
    if not parallel.is_even:
        message = f"{parallel.tp} ranks do not form {parallel.ep} groups"
        raise refusal(Code.BAD_OPTION, "--ep", message, "let --ep divide --tp")
    sizer, rank = _Sizer(deployment, engine, parallel), Rank(parallel.tp, parallel.ep, 0, [])
    known: dict[object, _Sized] = {}
    for prefix, block in _blocks(deployment).items():
        if prefix and deployment.origin.is_mtp(f"{prefix}."):
            continue
        key = prefix.rpartition(".")[0], sizer.counted_experts(block), block.likeness(len(prefix))
        if (sized := known.get(key)) is None:
            sized = known[key] = sizer.sized(prefix, block)
        start = len(sized.prefix)
        rank.tensors += [
            RankTensor(prefix + it.name[start:], it.format, it.shape, it.scale_shape, it.bytes) for it in sized.tensors
        ]
        copies = deployment.origin.outline.layers_like(f"{prefix}.")
        rank.weight_bytes += copies * sized.weight_bytes
        rank.extra_bytes += copies * sized.extra_bytes
    return rank


def _blocks(deployment: Deployment) -> dict[str, _Block]:
    blocks: dict[str, _Block] = {}

    def block_of(name: str) -> _Block:
        prefix = name[: number.end()] if (number := INDEX.search(name)) else ""
        return blocks.get(prefix) or blocks.setdefault(prefix, _Block())

    for layer in deployment.layers:
        block_of(layer.name).layers[layer.name] = layer
    for tensor in deployment.origin.others:
        block_of(tensor.name).vectors.append(tensor)
    return blocks


class _Sizer:
    def __init__(self, deployment: Deployment, engine: Engine, parallel: Parallel) -> None:
        self._deployment, self._engine, self._parallel = deployment, engine, parallel
        self._origin, self._declared_experts = deployment.origin, deployment.config.expert_count

    def counted_experts(self, block: _Block) -> tuple[int, ...]:
        """Where the config does not say, blocks that look alike may have different numbers of them."""
        experts = () if self._declared_experts else filter(None, map(expert_of, block.layers))
        return tuple(self._stored_experts.get(expert.parent, 1) for expert in experts)

    def sized(self, prefix: str, block: _Block) -> _Sized:
        layers = {name: layer for name, layer in block.layers.items() if not self._origin.is_mtp(name)}
        vectors = [it for it in block.vectors if it.name not in layers and self._is_loaded(it)]
        shares = Shares(self._deployment, self._engine, self._parallel, layers, vectors)
        tensors, extra = [], 0
        for name, members in self._groups(layers):
            first, own = members[0], [shares.of_layer(layer) for layer in members]
            heights, cols = tuple(height for share in own for height in share.heights), own[0].cols
            ways = max(first.cols // max(cols, 1), 1)
            fused = Fused(self._deployment, self._engine, first, heights, cols, self._experts_of(first), ways)
            fused = fused.as_allocated()
            stack, scales = [fused.experts] if fused.experts else [], fused.scale_shape
            size = fused.allocated_bytes
            shown, format = (
                name if len(members) > 1 or stack else first.name,
                format_of(first, self._deployment.dialect),
            )
            tensors.append(RankTensor(shown, format, [*stack, fused.rows, fused.cols], scales and stack + scales, size))
            extra += fused.extra_bytes
        small = sum(self._vector_bytes(vector, shares, layers) for vector in vectors)
        return _Sized(prefix, tensors, small + sum(tensor.bytes for tensor in tensors), extra)

    def _groups(self, layers: dict[str, Layer]) -> Iterator[tuple[str, list[Layer]]]:
        groups: dict[tuple[str, object, int], list[Layer]] = {}
        for name, layer in layers.items():
            if expert := expert_of(name):
                fused = f"{expert.parent}.{'w2' if expert.part == 'down' else 'w13'}"
            elif layer.scheme is None and name.endswith(HEAD_LEAVES) and self._ties_head():
                continue
            else:
                fused = fused_name(name)
            groups.setdefault((fused, layer.scheme, layer.cols), []).append(layer)
        for (name, _, _), members in groups.items():
            yield name, sorted(members, key=lambda layer: place_in_fused(layer.name))

    def _ties_head(self) -> bool:
        """A stored copy of the embedding is dropped once it is loaded."""
        deployment = self._deployment
        is_tied = deployment.config.raw.get("tie_word_embeddings", deployment.config.ties_head) is True
        return is_tied and any(is_lookup_table(it.name) for it in deployment.layers)

    def _experts_of(self, layer: Layer) -> int:
        """On the fullest rank."""
        if (expert := expert_of(layer.name)) is None:
            return 0
        count = layer.stack if expert.number is None else self._declared_experts
        return -(-(count or self._stored_experts.get(expert.parent, 1)) // self._parallel.ep)

    @cached_property
    def _stored_experts(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for name, layer in self._origin.layers.items():
            if expert := expert_of(name):
                counts[expert.parent] = max(counts.get(expert.parent, 0), layer.stack, (expert.number or 0) + 1)
        return counts

    def _is_loaded(self, tensor: Tensor) -> bool:
        is_mask = len(tensor.shape) == 4 and tensor.name.endswith(".bias")
        return not (is_mask or tensor.name.endswith(_NEVER_LOADED) or self._origin.is_mtp(tensor.name))

    def _vector_bytes(self, tensor: Tensor, shares: Shares, layers: dict[str, Layer]) -> int:
        owner = tensor.name.removesuffix("bias")[:-1]
        if (expert := expert_of(owner)) and expert.number and tensor.name.endswith("bias"):
            return 0  # the first expert's stands for them all
        if expert and owner in layers:
            count = self._experts_of(layers[owner]) * shares.of_layer(layers[owner]).rows
        else:
            count = shares.of_vector(tensor)
        if tensor.dtype not in FLOATS:
            return tensor.nbytes * count // max(tensor.numel, 1)
        if not self._engine.is_server:
            return count * self._deployment.dtype.itemsize
        return count * (SINGLE if tensor.name.endswith(_ALWAYS_SINGLE) else HALF)
