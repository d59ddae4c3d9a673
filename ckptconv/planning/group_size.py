"""The size of INT4's groups, where `--block` does not give it."""

from __future__ import annotations

import math
from contextlib import closing

import numpy as np

from ckptconv.checkpoint.bands import BandReader, segments_of
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.formats.layer import Layer
from ckptconv.kernels.cpu import Cpu
from ckptconv.kernels.group_scales import closeness, searched_scales
from ckptconv.model.parallel import Parallel, split_of
from ckptconv.schemes import INT4, Block, Scheme

_USUAL_RANKS = (8, 4, 2, 1)
_SAMPLED_ROWS = 8
_NEAR_A_GRID = 0.5


def default_group(
    source: Checkpoint, layers: list[Layer], scheme: Scheme, groups: tuple[Block, ...], parallel: Parallel
) -> Block:
    """The largest of `groups` that no rank's share of these layers cuts, unless their weights lie on a grid."""
    kinds = list({(layer.name.rpartition(".")[2], layer.shape, layer.scheme): layer for layer in layers}.values())

    def fitting(split: Parallel) -> list[Block]:
        widths = [_columns_on_a_rank(source, layer, split) for layer in kinds]
        widths += [layer.scheme.block.cols for layer in kinds if layer.scheme and layer.scheme.element == INT4]
        return [group for group in groups if math.gcd(*widths) % group.cols == 0]

    allowed = fitting(parallel) or [groups[-1]]
    floats = [layer for layer in kinds if layer.scheme is None and layer.weight.file]  # a stream's are yet to come
    grids = [_grid_of(layer, scheme, allowed) for layer in floats if len(allowed) > 1 and source.outline.has_values]
    if found := [grid for grid in grids if grid]:
        return min(found)
    heads = source.config.heads or 1
    usual = (fitting(Parallel(tp)) for tp in _USUAL_RANKS if heads % tp == 0 and parallel == Parallel())
    return next(filter(None, usual), allowed)[0]


def _columns_on_a_rank(source: Checkpoint, layer: Layer, parallel: Parallel) -> int:
    split = split_of(layer.name, layer.shape[-2], layer.cols, source.config, parallel)
    return math.gcd(split.size, layer.cols) if split.axis == "cols" else layer.cols


def _grid_of(layer: Layer, scheme: Scheme, groups: list[Block]) -> Block | None:
    """That of floats which were trained for INT4, or decoded from it. A light fine-tune since then does not hide it."""
    rows = range(min(layer.matrix_rows, _SAMPLED_ROWS))
    with closing(BandReader(Cpu(), sequential=False)) as reader, np.errstate(all="ignore"):
        values, element = reader.values(segments_of([layer.whole()], 0, len(rows)), rows, range(layer.cols))
        for tried in (scheme._replace(block=group) for group in groups):
            scales = searched_scales(reader.device, values, element, tried, None, signed=False)
            if closeness(reader.device, values, element, tried, scales) > _NEAR_A_GRID:
                return tried.block
    return None
