"""The bytes that an engine gives one fused matrix: as it loads it, and more once its kernels have laid it out."""

from __future__ import annotations

import math
from typing import NamedTuple

from ckptconv.engines.cards import FIRST_BLACKWELL, FIRST_FP8_GPU
from ckptconv.engines.catalog import SGLANG, VLLM, VLLM_ASCEND, Engine
from ckptconv.engines.deployment import Deployment
from ckptconv.engines.shares import rounded_up
from ckptconv.formats.awq import Awq
from ckptconv.formats.bitsandbytes import BitsAndBytes
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.gpt_oss import GptOss
from ckptconv.formats.gptq import Gptq
from ckptconv.formats.layer import Layer
from ckptconv.formats.modelopt import ModelOpt
from ckptconv.schemes import DEFAULT_BLOCK, E4M3, FP4, INT4, INT8, MX_BLOCK, PER_ROW, PER_TENSOR, Block, Scheme
from ckptconv.storage.computed import stored_bytes
from ckptconv.storage.headers import Tensor

HALF, SINGLE = 2, 4  # servers run a float32 model in 16 bits too
_SHAPE_BYTES = 2 * 8
_FINEST_BLOCK = 32
_HOPPER = 90
_BY_WEIGHT = Block(1, 1)  # how GPTQ's groups are shown if its columns are in another order
_PACKED_IN_TRANSFORMERS = (Awq, BitsAndBytes, Gptq, GptOss)  # given the libraries that have their kernels
_MARLIN_TILES = Block(64, 128), Block(128, 64)
_EXPERT_STEP, _MXFP4_EXPERT_STEP, _MXFP4_HIDDEN_STEP = 64, 128, 256


class Fused(NamedTuple):
    """One rank's share of a fused linear, or of one of a layer's two stacks of experts."""

    deployment: Deployment
    engine: Engine
    first: Layer
    heights: tuple[int, ...]
    cols: int
    experts: int  # 0 for a linear
    column_ways: int

    @property
    def rows(self) -> int:
        return sum(self.heights)

    @property
    def scale_shape(self) -> list[int] | None:
        """For one expert."""
        if (scheme := self.first.scheme) is None:
            return None
        if scheme.block == PER_TENSOR:
            return [len(self.heights)]
        return [sum(-(-it // scheme.block.rows) for it in self.heights), -(-self.cols // scheme.block.cols)]

    @property
    def float_size(self) -> int:
        return HALF if self.engine.is_server else self.deployment.dtype.itemsize

    def as_allocated(self) -> Fused:
        """MXFP4 experts are padded to their kernel's tiles before they are loaded."""
        scheme = self.first.scheme
        if self.engine is VLLM and self.experts and scheme and scheme.element == FP4 and scheme.block == MX_BLOCK:
            is_in_triton = self.deployment.dialect is GptOss and _HOPPER <= self._level < FIRST_BLACKWELL
            return self._padded(*((_EXPERT_STEP, 1) if is_in_triton else (_MXFP4_EXPERT_STEP, _MXFP4_HIDDEN_STEP)))
        return self

    @property
    def allocated_bytes(self) -> int:
        scheme, weights = self.first.scheme, self.rows * self.cols
        if scheme is None:
            size = weights * self.float_size
        elif scheme.element.is_code:
            size = weights * scheme.element.bits // 8 + self._scale_bytes(scheme) + self._bytes_beside(scheme)
        else:  # codes that pick from a table
            size = self._share_of(self.first.weight) + self._share_of(self.first.parts["scale"])
        return size * (self.experts or 1)

    @property
    def extra_bytes(self) -> int:
        return max(self._ready_bytes() - self.allocated_bytes, 0) + self._absorbed_bytes()

    def _share_of(self, part: Tensor) -> int:
        """The bytes of a part that is kept as it is stored."""
        return self.rows * self.cols * stored_bytes(part) // max(self.first.rows * self.first.cols, 1)

    def _scale_bytes(self, scheme: Scheme) -> int:
        count = len(self.heights)
        if scheme.block == _BY_WEIGHT:
            scales = self.first.parts["scale"]
            count = self._share_of(scales) // scales.itemsize
        elif scheme.block != PER_TENSOR:
            rows, cols = self._refined(scheme.block).grid(self.rows, self.cols)
            count = rows * cols
        is_grouped = scheme.block.rows == 1 and scheme.block != PER_ROW
        if is_grouped and (scheme.power_of_two or scheme.second_scale):
            return count
        if self.engine is VLLM_ASCEND and scheme.element.is_integer:  # with an offset for each scale
            return 2 * count * (SINGLE if scheme.packing else HALF)
        if not self.engine.is_server and not self.deployment.dialect.has_fp8_linears:
            return count * self.float_size
        zero_points = count * scheme.element.bits // 8 if scheme.zero_point else 0
        return count * (HALF if is_grouped else SINGLE) + zero_points

    def _refined(self, block: Block) -> Block:
        """Where ranks cut an expert's blocks, each gets a copy of the scale for its smaller ones."""
        if not (self.experts and block == DEFAULT_BLOCK and self.deployment.dialect is Fp8):
            return block
        side = math.gcd(block.rows, self.cols, *self.heights)
        return Block(side, side) if side >= _FINEST_BLOCK and self.engine in (VLLM, SGLANG) else block

    def _bytes_beside(self, scheme: Scheme) -> int:
        """Input scales, second scales and the like."""
        parts = len(self.heights)
        if self.engine is VLLM_ASCEND and scheme.element.is_integer:
            if scheme.packing:
                return self.rows * -(-self.first.row_slices // self.column_ways) * SINGLE
            dequantizing = SINGLE if self.deployment.dtype.dtype != "F16" else 2 * SINGLE
            return HALF + 1 + self.rows * (SINGLE + dequantizing) if scheme.is_static else 0
        if scheme.second_scale:
            has_inputs = scheme.is_static or self.experts
            unused = HALF if self.deployment.dialect is ModelOpt else 0
            return parts * (SINGLE + (SINGLE if has_inputs else unused))
        if scheme.element == INT4:
            return 2 * HALF if self.experts else _SHAPE_BYTES
        if scheme.is_static:
            return SINGLE * (1 if self.experts or scheme.element == INT8 else parts)
        return 0

    def _ready_bytes(self) -> int:
        """Where the steps after loading can make it larger."""
        scheme, count = self.first.scheme, self.experts or 1
        if scheme is None:
            return 0
        if not self.engine.is_server:  # transformers decodes what it has no kernel for
            dialect = self.deployment.dialect
            has_kernel = dialect in _PACKED_IN_TRANSFORMERS or (
                dialect.has_fp8_linears and self._level >= FIRST_FP8_GPU
            )
            return 0 if has_kernel else count * self.rows * self.cols * self.float_size
        if self.engine is SGLANG and self.experts and scheme.element == FP4 and scheme.block == MX_BLOCK:
            # Its default runner decodes them. For gpt-oss it picks another.
            is_decoded = self._level < FIRST_BLACKWELL and self.deployment.dialect is not GptOss
            return count * self.rows * self.cols * HALF if is_decoded else 0
        if self.engine is VLLM_ASCEND and scheme.block == DEFAULT_BLOCK:  # it requantizes them to MXFP8
            return count * self.rows * (self.cols + self.cols // MX_BLOCK.cols)
        if not self._runs_in_marlin(scheme):
            return 0
        padded = self._padded(_EXPERT_STEP, 1) if self.experts else self._in_marlins_tiles()
        if scheme.element != E4M3 or scheme.block == MX_BLOCK:
            return padded.allocated_bytes
        # Marlin has no tall blocks, so each row gets scales of its own.
        return count * padded.rows * (padded.cols + -(-padded.cols // scheme.block.cols) * HALF)

    @property
    def _level(self) -> int:
        card = self.deployment.card
        return card.level if card else _HOPPER

    def _runs_in_marlin(self, scheme: Scheme) -> bool:
        card = self.deployment.card
        if self.engine not in (VLLM, SGLANG) or (card and not card.sm):
            return False
        if scheme.element == E4M3:
            return self._level < (FIRST_BLACKWELL if scheme.block == MX_BLOCK else FIRST_FP8_GPU)
        if scheme.element == INT4 and self.experts:  # another kernel takes the widths that it cannot
            return (self.rows if self.is_down else self.cols) % _MARLIN_TILES[0].cols == 0
        return scheme.element in (FP4, INT4)

    def _padded(self, width_step: int, hidden_step: int) -> Fused:
        """An expert's own width is the rows of gate and up, and the columns of down."""
        rows, cols = (hidden_step, width_step) if self.is_down else (width_step, hidden_step)
        heights = tuple(rounded_up(height, rows) for height in self.heights)
        return self._replace(heights=heights, cols=rounded_up(self.cols, cols))

    @property
    def is_down(self) -> bool:
        return self.first.name.endswith(("down_proj", "w2"))

    def _in_marlins_tiles(self) -> Fused:
        shapes = ((rounded_up(self.rows, tile.rows), rounded_up(self.cols, tile.cols)) for tile in _MARLIN_TILES)
        rows, cols = min(shapes, key=lambda shape: shape[0] * shape[1])
        return self._replace(heights=(*self.heights[:-1], self.heights[-1] + rows - self.rows), cols=cols)

    def _absorbed_bytes(self) -> int:
        """MLA decodes with kv_b_proj's two halves in 16 bits. vLLM needs no copy of one that is not quantized."""
        if not (self.engine.is_server and self.first.name.endswith(("kv_b_proj", "wkv_b"))):
            return 0
        scheme = self.first.scheme
        if self.engine is SGLANG and scheme and scheme.element == E4M3 and scheme.block == PER_ROW:
            return self.rows * self.cols  # its copy stays in FP8
        return 0 if self.engine is VLLM and scheme is None else self.rows * self.cols * HALF
