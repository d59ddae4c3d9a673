"""What one rank holds once an engine has fused and split the weights."""

from __future__ import annotations

import math
from dataclasses import dataclass

from ckptconv.engines.catalog import Engine
from ckptconv.engines.deployment import Deployment
from ckptconv.errors import Code, refusal
from ckptconv.formats.catalog import format_of
from ckptconv.formats.layer import Layer
from ckptconv.model.groups import expert_of, fused_name
from ckptconv.model.parallel import Parallel, norm_ways, split_of
from ckptconv.schemes import PER_ROW, PER_TENSOR
from ckptconv.storage.computed import stored_bytes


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


def rank_of(deployment: Deployment, engine: Engine, parallel: Parallel) -> Rank:
    checkpoint = deployment.origin
    if not parallel.is_even:
        message = f"{parallel.tp} ranks do not form {parallel.ep} groups"
        raise refusal(Code.BAD_OPTION, "--ep", message, "let --ep divide --tp")
    fused: dict[str, list[Layer]] = {}
    experts: dict[str, int] = {}
    for name, layer in checkpoint.layers.items():
        if expert := expert_of(name):
            experts[expert.parent] = max(experts.get(expert.parent, 0), layer.stack, (expert.number or 0) + 1)
    for layer in deployment.layers:
        name, expert = layer.name, expert_of(layer.name)
        if expert is None:
            fused.setdefault(fused_name(name), []).append(layer)
        elif not expert.number:  # the first stands for them all
            key = f"{expert.parent}.{'w2' if expert.part == 'down' else 'w13'}"
            fused.setdefault(key, []).append(layer)
    tensors = []
    for name, members in fused.items():
        if not checkpoint.is_mtp(name):
            count = experts.get(name.rpartition(".")[0])
            tensors.append(_fused(deployment, name, members, parallel, [-(-count // parallel.ep)] if count else []))
    config = checkpoint.config
    small = sum(
        t.nbytes // norm_ways(t.name, t.numel, config, parallel.tp)
        for t in checkpoint.others
        if not checkpoint.is_mtp(t.name)
    )
    return Rank(parallel.tp, parallel.ep, small + sum(tensor.bytes for tensor in tensors), tensors)


def _fused(deployment: Deployment, name: str, members: list[Layer], parallel: Parallel, stack: list[int]) -> RankTensor:
    first = members[0]
    heights, cols = [], first.cols
    for layer in members:
        rows = layer.shape[-2] if stack else layer.rows
        split = split_of(layer.name, rows, layer.cols, deployment.config, parallel)
        heights += [-(-size // ways) for size, ways in split.parts] if split.axis == "rows" else [rows]
        cols = split.size if split.axis == "cols" else cols
    shape, scale_shape, scheme = [*stack, sum(heights), cols], None, first.scheme
    size = math.prod(shape) * stored_bytes(first.weight) // math.prod(first.shape)
    if scheme:
        grids = [scheme.block.grid(height, cols) for height in heights]
        scale_shape = (
            [*stack, len(grids)]
            if scheme.block == PER_TENSOR
            else [*stack, sum(rows for rows, _ in grids), -(-cols // scheme.block.cols)]
        )
        is_grouped = scheme.block.rows == 1 and scheme.block != PER_ROW  # engines widen other scales to float32
        size += math.prod(scale_shape) * (first.parts["scale"].itemsize if is_grouped else 4)
    shown = name if len(members) > 1 or stack else first.name
    return RankTensor(shown, format_of(first, deployment.dialect), shape, scale_shape, size)
