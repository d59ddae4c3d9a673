"""The layout of AutoGPTQ, GPTQModel and AutoRound: `[in, out]` codes, packed along the inputs. It is only read."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from ckptconv.errors import Code, refusal
from ckptconv.formats.awq import packing_of, with_overrides
from ckptconv.formats.dialect import Dialect, check_is_no_conv1d, group_size, settings_in, unsupported
from ckptconv.formats.layer import Part, Parts
from ckptconv.formats.presenting import (
    WORD_BITS,
    Members,
    Presented,
    read_columns,
    read_rows,
    replacing,
    rows_of_fields,
    rows_together,
    signed,
)
from ckptconv.kernels.interface import HostArray
from ckptconv.model.config import ModelConfig, whole_number, word
from ckptconv.schemes import FLOATS, INT4, INT8, OFFSET_COLUMN_PAIRS, Block, Scheme
from ckptconv.storage.computed import computed
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.jsonfile import Json

_SIDECAR = "quantize_config.json"
_ITS_OWN_CONFIG = "restore the config that came with the weights"


class _Linear(NamedTuple):
    bits: int
    group: int
    is_symmetric: bool
    is_reordered: bool  # its columns belong to the groups in any order
    is_first_version: bool  # whose writers take one off each zero point, by subtracting from whole words
    scales: Tensor
    zeros: Tensor
    column_groups: Tensor | None

    def zero_points(self, rows: range) -> HostArray:
        fields = WORD_BITS // self.bits
        words = read_columns(self.zeros, range(rows.start // fields, rows.stop // fields), 4)
        if self.is_first_version:
            words += np.int32(0xFFFFFFFF // ((1 << self.bits) - 1))
        return signed(rows_of_fields(words, self.bits), self.bits)

    def spread(self, grid: HostArray) -> HostArray:
        """If it is reordered, with a value for each column."""
        if self.column_groups is None:
            return grid
        groups, name = _column_groups(self.column_groups), self.column_groups.name
        if not (
            _are_in_order(groups, self.group)
            or (self.is_reordered and 0 <= groups.min() <= groups.max() < grid.shape[1])
        ):
            message = f"{name} does not agree with the config's `desc_act` and `group_size`"
            raise refusal(Code.CONFIG_MISMATCH, name, message, _ITS_OWN_CONFIG)
        return grid.take(groups, axis=1) if self.is_reordered else grid


def _column_groups(tensor: Tensor) -> HostArray:
    return read_rows(tensor, range(1), tensor.numel)[0]  # type: ignore[no-any-return]


def _are_in_order(groups: HostArray, size: int) -> bool:
    return np.array_equal(groups, np.arange(len(groups)) // size)


@dataclass(frozen=True)
class _Codes:
    stored: Tensor
    bits: int

    def __call__(self, rows: range) -> HostArray:
        words = read_columns(self.stored, rows, 4)
        return signed(words.view(np.uint8), 8) if self.bits == 8 else words


@dataclass(frozen=True)
class _Scales:
    linear: _Linear

    def __call__(self, rows: range) -> HostArray:
        linear = self.linear
        if linear.is_symmetric and linear.zero_points(rows).any():
            message = f"{linear.zeros.name} does not agree with the config's `sym` and `checkpoint_format`"
            raise refusal(Code.CONFIG_MISMATCH, linear.zeros.name, message, _ITS_OWN_CONFIG)
        return linear.spread(read_columns(linear.scales, rows, linear.scales.itemsize))


@dataclass(frozen=True)
class _ZeroPoints:
    linear: _Linear

    def __call__(self, rows: range) -> HostArray:
        return self.linear.spread(self.linear.zero_points(rows))


def _settings(config: ModelConfig, folder: Folder) -> Json:
    return config.quantization or settings_in(folder, _SIDECAR)


class Gptq(Dialect):
    name = "gptq"
    suffixes: ClassVar[dict[str, Part]] = {"qweight": "weight", "scales": "scale", "qzeros": "zero_point"}

    def __init__(self, config: ModelConfig, folder: Folder) -> None:
        super().__init__(config, folder)
        self.settings = _settings(config, folder)
        layout = word(self.settings.get("checkpoint_format") or self.settings.get("format")) or "gptq"
        if layout not in ("gptq", "gptq_v2") or self.settings.get("is_marlin_format"):
            raise unsupported("config.json", f"for GPTQ in the {'marlin' if layout == 'gptq' else layout:.20} layout")
        if self.settings.get("rotation") or self.settings.get("adapter"):
            raise unsupported("config.json", "for GPTQ with a rotation or an adapter of its own")
        self._is_first_version = layout == "gptq"
        self._linears: dict[str, _Linear] = {}

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        settings = _settings(config, folder)
        method = word(settings.get("quant_method"))
        return (
            method in (cls.name, "gptq_marlin")
            or "auto_gptq" in packing_of(settings)
            or (not method and "desc_act" in settings)
        )

    def presented(self, tensors: dict[str, Tensor]) -> Presented:
        return replacing(tensors, (".qweight", ".scales", ".qzeros", ".g_idx", ".bias"), self._linear)

    def _linear(self, members: Members) -> Iterator[Tensor]:
        stored, settings = members[".qweight"], with_overrides(self.settings, members.module)
        bits, group = whole_number(settings.get("bits")), group_size(settings, "group_size")
        if bits not in (4, 8) or stored.dtype != "I32" or len(stored.shape) != 2 or not stored.numel:
            raise unsupported(stored.name, f"{settings.get('bits')!r:.20}-bit GPTQ in {stored.dtype}")
        assert bits
        fields = WORD_BITS // bits
        rows, cols = stored.shape[1], stored.shape[0] * fields
        groups = -(-cols // group)
        scales = members.checked(".scales", FLOATS, (groups, rows))
        zeros = members.checked(".qzeros", ["I32"], (groups, -(-rows // fields)))
        order = members.checked(".g_idx", ["I32", "I64"], (cols,)) if ".g_idx" in members else None
        if rows % fields:
            raise unsupported(stored.name, f"for {rows} outputs, which do not fill whole words")
        is_reordered = bool(order and settings.get("desc_act") and not _are_in_order(_column_groups(order), group))
        is_symmetric = settings.get("sym") is not False
        linear = _Linear(bits, group, is_symmetric, is_reordered, self._is_first_version, scales, zeros, order)
        self._linears[members.module] = linear
        codes = Tensor(stored.name, "I8", (rows, cols)) if bits == 8 else Tensor(stored.name, "I32", stored.shape[::-1])
        grid = rows, cols if is_reordered else groups
        ahead = rows_together(cols * (16 if is_reordered else 1))
        yield computed(codes, stored, _Codes(stored, bits), ahead=rows_together(cols))
        yield computed(Tensor(scales.name, scales.dtype, grid), scales, _Scales(linear), step=fields, ahead=ahead)
        if not is_symmetric:
            yield computed(Tensor(zeros.name, "I8", grid), zeros, _ZeroPoints(linear), step=fields, ahead=ahead)
        if (bias := members.get(".bias")) and not self._is_padding(bias):
            yield bias

    def _is_padding(self, bias: Tensor) -> bool:
        """AutoGPTQ stores zeros where the model has no bias, and loaders of other formats fail on those."""
        is_declared = any(value is True for key, value in self.config.text.items() if key.endswith("bias"))
        return not (is_declared or read_rows(bias, range(1), bias.numel).any())

    def scheme(self, module: str, parts: Parts) -> Scheme:
        check_is_no_conv1d(module, self.config)
        linear = self._linears.get(module)
        if linear is None:
            raise unsupported(parts["weight"].name, "not in GPTQ's layout")
        element, packing = (INT4, OFFSET_COLUMN_PAIRS) if linear.bits == 4 else (INT8, None)
        block = Block(1, 1 if linear.is_reordered else linear.group)
        return Scheme(element, block, linear.scales.dtype, False, not linear.is_symmetric, "float", packing)
