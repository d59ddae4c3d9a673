"""Where loaders put a scale on the wrong weights, and raise no error."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from ckptconv.formats.dialect import Dialect
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.layer import Layer
from ckptconv.model.config import ModelConfig
from ckptconv.model.groups import fused_name, place_in_fused
from ckptconv.schemes import PER_TENSOR, WHOLE
from ckptconv.storage.windows import Reader


def _ragged_sides(layer: Layer) -> list[tuple[int, int]]:
    """The size, and the number of blocks, of each side that has whole blocks and then a short one."""
    sides = zip((layer.matrix_rows, layer.cols), layer.scheme.block, strict=True) if layer.scheme else ()
    return [(size, -(-size // side)) for size, side in sides if size > side and size % side]


def is_ragged(layer: Layer) -> bool:
    return bool(_ragged_sides(layer))


def divides_evenly(layer: Layer) -> bool:
    """transformers dequantizes with blocks of `size / grid size`: 192 rows as two of 96. At 576 rows it raises."""
    return all(size % blocks == 0 for size, blocks in _ragged_sides(layer))


def shifts_its_neighbour(layer: Layer, members: Iterable[Layer]) -> bool:
    """Whether the next member of its fused matrix starts inside a block. vLLM and transformers load it all the same."""
    side, place = layer.scheme.block.rows if layer.scheme else WHOLE, place_in_fused(layer.name)
    return side < WHOLE and layer.matrix_rows % side != 0 and any(place_in_fused(it.name) > place for it in members)


def misplaced_groups(layers: Sequence[Layer], dialect: type[Dialect], config: ModelConfig) -> dict[str, list[Layer]]:
    """The fused matrices, with their members, that some loader misreads unless each has one scale throughout."""
    if not dialect.has_fp8_linears or not config.raw.get("architectures"):  # without which no loader meets them
        return {}
    is_block_guessed = dialect is Fp8 and all(map(divides_evenly, layers))

    def is_exposed(layer: Layer, members: list[Layer]) -> bool:
        return layer.stack == 1 and ((is_block_guessed and is_ragged(layer)) or shifts_its_neighbour(layer, members))

    return {name: group for name, group in fused_groups(layers).items() if any(is_exposed(it, group) for it in group)}


def requantized_groups(layers: Iterable[Layer]) -> set[str]:
    """The fused matrices that vLLM rounds again, to the largest of their members' scales, unless those are equal."""
    return {fused_name(layer.name) for layer in layers if layer.scheme and layer.scheme.block == PER_TENSOR}


def fused_groups(layers: Iterable[Layer]) -> dict[str, list[Layer]]:
    groups: dict[str, list[Layer]] = {}
    for layer in layers:
        groups.setdefault(fused_name(layer.name), []).append(layer)
    return groups


def have_one_scale(layers: Iterable[Layer]) -> bool:
    with Reader(sequential=False) as reader:
        scales = [reader.bits(layer.parts["scale"]) for layer in layers if "scale" in layer.parts]
    return len(np.unique(np.concatenate(scales))) == 1
