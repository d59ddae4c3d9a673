"""How the Triton kernels cut a matrix into tiles. The sizes were tuned on an H100."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from ckptconv.schemes import Block

_LONGEST_SIDE = 1 << 30  # keeps a block's sides within the kernels' 32-bit arithmetic
_WIDEST_SEGMENT = 128
_MOST_TILES = 64  # to one program; a larger block is quantized by two kernels
_WARP = 32


class Tiling(NamedTuple):
    constants: dict[str, Any]
    down: int = 1
    across: int = 1
    whole_blocks: bool = False

    def programs(self, rows: int, cols: int) -> int:
        height = self.down * self.constants["ROWS"]
        width = self.across * self.constants["SEGMENTS"] * self.constants["STEP"]
        return math.prod(Block(height, width).grid(rows, cols))


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _constants(block: Block, cols: int, size: int, widest: int, per_thread: int, aligned: bool) -> dict[str, Any]:
    spans_row = block.cols >= cols
    step = _WIDEST_SEGMENT if spans_row else block.cols
    if step > _WIDEST_SEGMENT:
        step = math.gcd(step, _WIDEST_SEGMENT)
    width = power_of_two(step)
    segments = min(max(widest // width, 1), power_of_two(-(-cols // step)))
    rows = max(size // (segments * width), 1)
    return {
        "BLOCK_ROWS": min(block.rows, _LONGEST_SIDE),
        "BLOCK_COLS": _LONGEST_SIDE if spans_row else block.cols,
        "ROWS": rows,
        "SEGMENTS": segments,
        "WIDTH": width,
        "STEP": step,
        "SCALE_ROWS": 1 if aligned and block.rows % rows == 0 else rows,
        "SCALE_COLS": 1 if spans_row or block.cols % (segments * step) == 0 else segments,
        "num_warps": size // (_WARP * per_thread),
    }


@functools.cache
def for_rescaling(block: Block, cols: int, *, aligned: bool, encoding: bool) -> Tiling:
    size, per_thread = (4096, 32) if encoding else (1024, 16)
    return Tiling(_constants(block, cols, size, 1024, per_thread, aligned))


@functools.cache
def for_measuring(block: Block, cols: int) -> Tiling:
    vectorized = cols % 16 == 0  # Triton loads single elements from rows that it cannot prove aligned
    if block.rows > 1:
        size, per_thread = (8192, 32) if vectorized else (4096, 16)
        widest = _WIDEST_SEGMENT
    elif block.cols < cols:
        size, widest, per_thread = 1024, 1024, 32
    else:
        # Enough warps to a row that the rows in flight stay in cache for their second read.
        size, per_thread = (4096 if cols > 8192 else 2048, 16) if vectorized else (1024, 8)
        widest = size
    constants = _constants(block, cols, size, widest, per_thread, aligned=True)
    rows, step = constants["ROWS"], constants["STEP"]
    down = block.rows // rows if block.rows % rows == 0 else 1
    shared_across = constants["SCALE_COLS"] == 1
    across = -(-min(block.cols, cols) // (constants["SEGMENTS"] * step)) if shared_across else 1
    if down * across > _MOST_TILES:
        return Tiling(constants, down=math.gcd(down, 8))
    whole_rows = block.rows == 1 or block.rows % rows == 0
    return Tiling(constants, down, across, whole_rows and (shared_across or block.cols == step))


def groups_to_search(size: int, *, is_interpreted: bool) -> int:
    """For one program. Whole rows are few, so each gets its own. The interpreter's cost is per program."""
    return 1024 if is_interpreted else 16 if size <= _WIDEST_SEGMENT else 1
