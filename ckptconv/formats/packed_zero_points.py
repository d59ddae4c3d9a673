"""compressed-tensors packs the zero points of packed integers along the rows, and their codes along the columns."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ckptconv.formats.layer import Layer, Piece
from ckptconv.formats.presenting import WORD_BITS, read_rows, rows_of_fields, signed
from ckptconv.kernels.interface import HostArray
from ckptconv.schemes import INT4
from ckptconv.storage.computed import computed
from ckptconv.storage.headers import Tensor

_IN_A_WORD = WORD_BITS // INT4.bits


@dataclass(frozen=True)
class _Unpacked:
    stored: Tensor
    bits: int

    def __call__(self, rows: range) -> HostArray:
        fields = WORD_BITS // self.bits
        words = read_rows(self.stored, range(rows.start // fields, -(-rows.stop // fields)), self.stored.shape[1])
        return signed(rows_of_fields(words, self.bits), self.bits)[: len(rows)]


def unpacked_zero_points(stored: Tensor, rows: int, bits: int) -> Tensor:
    return computed(
        Tensor(stored.name, "I8", (rows, stored.shape[1])), stored, _Unpacked(stored, bits), step=WORD_BITS // bits
    )


@dataclass(frozen=True)
class _Packed:
    source: Tensor | None  # with none, they are zeros
    first_row: int
    shape: tuple[int, ...]

    def __call__(self, words: range) -> HostArray:
        height, groups = self.shape
        rows = range(words.start * _IN_A_WORD, min(words.stop * _IN_A_WORD, height))
        fields = np.zeros((len(words) * _IN_A_WORD, groups), np.uint32)
        fields[: len(rows)] = 8
        if source := self.source:
            found = read_rows(source, range(self.first_row + rows.start, self.first_row + rows.stop), source.shape[-1])
            fields[: len(rows)] = (found + 8).repeat(groups // source.shape[-1], axis=1)
        shifts = np.arange(0, WORD_BITS, INT4.bits, dtype=np.uint32)[:, None]
        return np.bitwise_or.reduce(fields.reshape(len(words), _IN_A_WORD, groups) << shifts, axis=1)  # type: ignore[no-any-return]


def packed_zero_points(target: Layer, piece: Piece, *, has_its_codes: bool) -> Tensor:
    """Those of an INT4 linear: the piece's if it has its codes, and else zeros."""
    grid = target.parts["scale"].shape
    planned = Tensor(f"{target.name}.weight_zero_point", "I32", (-(-grid[0] // _IN_A_WORD), grid[1]))
    source = piece.layer.parts.get("zero_point") if has_its_codes else None
    return computed(planned, piece.layer.weight, _Packed(source, piece.start, grid))
