"""The sizes that 4-bit kernels take, where an engine does not pad a rank's share of a matrix to fit."""

from __future__ import annotations

from ckptconv.engines.cards import FIRST_BLACKWELL
from ckptconv.engines.case import MARLIN_ROWS, Case
from ckptconv.engines.catalog import SGLANG, VLLM, VLLM_ASCEND
from ckptconv.formats.compressed_tensors import CompressedTensors
from ckptconv.formats.w4afp8 import W4afp8
from ckptconv.model.parallel import Parallel, Split
from ckptconv.schemes import FP4, INT4, Block

_UNPADDED_MXFP4 = ("granitemoe", "granitemoeshared", "granitemoe_swa")  # in SGLang


def misfit_of_tiles(case: Case, parallel: Parallel, split: Split) -> str | None:
    cols = split.size if split.axis == "cols" else case.layer.cols
    rows = split.size // len(split.parts) if split.axis == "rows" and case.is_expert else case.layer.shape[-2]
    if case.is_expert:  # gate and up are judged apart, and have the sizes of down the other way round
        hidden, width = _expert_tile(case)
        tile = Block(width, hidden) if split.axis == "rows" else Block(hidden, width)
    else:
        rows = case.rows_on_a_rank(parallel)
        tile = _dense_tile(case, rows)
    for axis, size, side in (("rows", rows, tile.rows), ("cols", cols, tile.cols)):
        if size % side:
            where = " on each rank" if axis == split.axis and split.parts[0][1] > 1 else ""
            return f"has {size} {axis}{where}, and the kernel for {case.format} takes multiples of {side}"
    return None


def _expert_tile(case: Case) -> tuple[int, int]:
    """For the model's width, and for an expert's own."""
    engine, scheme, dialect, card = case.engine, case.scheme, case.deployment.dialect, case.deployment.card
    if engine is VLLM and dialect is W4afp8:
        return 256, 256
    if engine is VLLM_ASCEND and dialect.is_for_npu:
        return (8, 4) if scheme.element == INT4 else (64, 64)
    if scheme.second_scale:
        is_unpadded = not (scheme.is_static and (card is None or card.level >= FIRST_BLACKWELL))
    else:
        is_unpadded = scheme.element == FP4 and case.config.model_type in _UNPADDED_MXFP4
    if engine is SGLANG and dialect is CompressedTensors and is_unpadded:
        return 2 * MARLIN_ROWS, MARLIN_ROWS
    return 1, 1


def _dense_tile(case: Case, rows: int) -> Block:
    if case.engine is VLLM_ASCEND and case.deployment.dialect.is_for_npu:
        return Block(8, 1) if case.scheme.element == INT4 else Block(1, 64)
    if case.engine is SGLANG and case.scheme.element == INT4:  # Marlin's tiles are 64 by 128, either way round
        is_tall = -(-rows // MARLIN_ROWS) % 2 == 0
        return Block(1, MARLIN_ROWS if is_tall else 2 * MARLIN_ROWS)
    return Block(1, 1)
