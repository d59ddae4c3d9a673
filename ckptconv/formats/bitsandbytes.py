"""bitsandbytes' NF4, FP4 and INT8. They are only read."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np

from ckptconv import limits
from ckptconv.errors import Code, refusal
from ckptconv.formats.dialect import Dialect, check_is_no_conv1d, unsupported
from ckptconv.formats.layer import Part, Parts
from ckptconv.formats.presenting import Members, Presented, read_rows, replacing
from ckptconv.kernels.interface import HostArray
from ckptconv.model.config import ModelConfig, whole_number, word
from ckptconv.schemes import INT8, PER_ROW, TABLES, Block, Scheme
from ckptconv.storage.computed import computed
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.windows import Reader

_STATE = ".weight.quant_state.bitsandbytes__"
_MEMBERS = (".weight", *(f".weight.{it}" for it in ("absmax", "quant_map", "nested_absmax", "nested_quant_map")))
_F32 = ["F32"]


def _floats(reader: Reader, tensor: Tensor, first: int = 0, count: int | None = None) -> HostArray:
    return reader.bits(tensor, first, count).view(np.float32)


@dataclass(frozen=True)
class _Values:
    """Each code's entry in the table. The matrix is stored flat, with the first of a pair in a byte's high half."""

    stored: Tensor
    table: Tensor
    cols: int

    def __call__(self, rows: range) -> HostArray:
        start, count = rows.start * self.cols, len(rows) * self.cols
        packed = np.empty(-(-(start + count) // 2) - start // 2, np.uint8)
        with Reader(sequential=False) as reader:
            reader.read_flat(self.stored, start // 2, packed)
            table = _floats(reader, self.table)
        pairs = np.stack([table.repeat(16), np.tile(table, 16)], axis=1).view(np.int64)[:, 0]
        return pairs.take(packed, mode="wrap").view(np.float32)[start % 2 :][:count]


class _Nested(NamedTuple):
    """The scales are quantized too."""

    table: Tensor
    scales: Tensor
    size: int
    offset: float


@dataclass(frozen=True)
class _Scales:
    """A block may run on into the next row, so the grid has a scale for each `width` weights."""

    stored: Tensor
    nested: _Nested | None
    size: int
    width: int
    cols: int

    def __call__(self, rows: range) -> HostArray:
        blocks = np.arange(rows.start * self.cols, rows.stop * self.cols, self.width) // self.size
        first, count, nested = int(blocks[0]), int(blocks[-1] - blocks[0]) + 1, self.nested
        with Reader(sequential=False) as reader:
            stored = reader.bits(self.stored, first, count).take(blocks - first)
            if nested is None:
                return stored
            outer = _floats(reader, nested.scales).take(blocks // nested.size)
            scales: HostArray = _floats(reader, nested.table).take(stored.view(np.uint8)) * outer + nested.offset
        return scales


@dataclass(frozen=True)
class _RowScales:
    peaks: Tensor

    def __call__(self, rows: range) -> HostArray:
        peaks: HostArray = read_rows(self.peaks, rows, 1).view(np.float32)
        return peaks / INT8.max_code


class BitsAndBytes(Dialect):
    name = "bitsandbytes"
    suffixes: ClassVar[dict[str, Part]] = {"weight": "weight", "weight_scale": "scale"}

    def __init__(self, config: ModelConfig, folder: Folder) -> None:
        super().__init__(config, folder)
        self._schemes: dict[str, Scheme] = {}

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        settings = config.quantization
        method = word(settings.get("quant_method"))
        return method == cls.name or (not method and bool(settings.get("load_in_4bit") or settings.get("load_in_8bit")))

    def presented(self, tensors: dict[str, Tensor]) -> Presented:
        tensors, faults = replacing(tensors, (".SCB", ".weight_format"), self._eight_bits)
        for kind in TABLES:
            tensors, more = replacing(tensors, (_STATE + kind, *_MEMBERS), partial(self._four_bits, kind))
            faults += more
        # Without its state, a packed weight could pass for a float one.
        for name in [name for name in tensors if name.endswith(".weight.absmax")]:
            message = f"{name.removesuffix('.absmax')} has no quant_state"
            faults += refusal(Code.MISSING_SCALE, name, message, "give the whole checkpoint, with every shard").faults
        return Presented(tensors, faults)

    def _eight_bits(self, members: Members) -> Iterator[Tensor]:
        peaks, layout = members.checked(".SCB", _F32, (members[".SCB"].numel,)), members.get(".weight_format")
        if layout and read_rows(layout, range(1), layout.numel).any():
            raise unsupported(f"{members.module}.weight", "in tiles for one kind of GPU")
        self._schemes[members.module] = Scheme(INT8, PER_ROW)
        yield computed(Tensor(f"{members.module}.weight_scale", "F32", (peaks.numel, 1)), peaks, _RowScales(peaks))

    def _four_bits(self, kind: str, members: Members) -> Iterator[Tensor]:
        stored, (rows, cols, size, nested_size, offset) = members[".weight"], _state_of(members[_STATE + kind])
        if stored.nbytes != -(-rows * cols // 2):
            raise unsupported(stored.name, f"{stored.nbytes:,} bytes for {rows}x{cols} weights")
        blocks, nested = -(-rows * cols // size), None
        if nested_size:
            table = members.checked(".weight.nested_quant_map", _F32, (256,))
            outer = members.checked(".weight.nested_absmax", _F32, (-(-blocks // nested_size),))
            nested = _Nested(table, outer, nested_size, offset)
        scales = members.checked(".weight.absmax", ["U8"] if nested else _F32, (blocks,))
        values, width = _Values(stored, members.checked(".weight.quant_map", _F32, (16,)), cols), math.gcd(size, cols)
        self._schemes[members.module] = Scheme(TABLES[kind], Block(1, width), activations="float")
        yield computed(Tensor(stored.name, "I32", (rows, cols)), stored, values)
        grid = Tensor(f"{members.module}.weight_scale", "F32", (rows, cols // width))
        yield computed(grid, scales, _Scales(scales, nested, size, width, cols))

    def scheme(self, module: str, parts: Parts) -> Scheme:
        check_is_no_conv1d(module, self.config)
        scheme = self._schemes.get(module)
        if scheme is None or (scheme.element == INT8 and parts["weight"].dtype != INT8.dtype):
            raise unsupported(parts["weight"].name, "not as bitsandbytes stores it")
        return scheme


def _state_of(tensor: Tensor) -> tuple[int, int, int, int | None, float]:
    """Rows, columns, the block size, and any block size and offset of the scales' own quantization."""
    try:
        state = json.loads(read_rows(tensor, range(1), min(tensor.numel, limits.NAME_LENGTH)).tobytes())
        rows, cols, size = (whole_number(it) for it in (*state["shape"], state["blocksize"]))
        if rows and cols and size:
            return rows, cols, size, whole_number(state.get("nested_blocksize")), float(state.get("nested_offset", 0))
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        pass
    raise unsupported(tensor.name, "not the state of a matrix")
