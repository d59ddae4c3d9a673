"""The tensors of a merged model that are more than a low-rank update. Each is computed as it is read."""

from __future__ import annotations

import functools
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ckptconv.checkpoint.bands import BandReader, segments_of
from ckptconv.checkpoint.damage import not_finite, overflow
from ckptconv.checkpoint.plain import read_plain
from ckptconv.formats.layer import Piece
from ckptconv.kernels.cpu import Cpu
from ckptconv.kernels.interface import BITS, HostArray
from ckptconv.kernels.scales import all_finite, narrow
from ckptconv.schemes import F32, FLOATS
from ckptconv.storage.computed import computed
from ckptconv.storage.headers import Tensor


def _reader() -> closing[BandReader]:
    return closing(BandReader(Cpu(), sequential=False))


def _narrowed(values: HostArray, dtype: str, source: Tensor) -> HostArray:
    if not np.isfinite(values).all():
        raise not_finite(source.name)
    bits = narrow(values, dtype)
    if not all_finite(bits, FLOATS[dtype]):
        raise overflow(source.name, FLOATS[dtype])
    return bits


@dataclass(frozen=True)
class _Patched:
    source: Tensor
    dtype: str
    numbers: tuple[int, ...] = ()  # of the rows that `patch` replaces
    patch: Tensor | None = None

    def __call__(self, rows: range) -> HostArray:
        cols, bits = (self.source.shape or (1,))[-1], BITS[FLOATS[self.dtype].itemsize]
        out = np.empty((len(rows), cols), bits)
        with _reader() as reader:
            read_plain(reader, self.source, self.dtype, rows.start * out[0].nbytes, out.reshape(-1).view(np.int8))
            for at, number in enumerate(self.numbers):
                if number in rows and self.patch:
                    out[number - rows.start] = _narrowed(
                        reader.floats(self.patch, at * cols, cols), self.dtype, self.patch
                    )
            reader.files.confirm()
        return out


def in_place_of(name: str, dtype: str, tensor: Tensor) -> Tensor:
    """Trainers often keep in float32 what the model holds in 16 bits."""
    if tensor.dtype == dtype:
        return tensor._replace(name=name)
    return computed(Tensor(name, dtype, tensor.shape), tensor, _Patched(tensor, dtype))


def with_rows(table: Tensor, numbers: tuple[int, ...], rows: Tensor) -> Tensor:
    return computed(table.planned(), table, _Patched(table, table.dtype, numbers, rows))


@dataclass(frozen=True)
class _Sum:
    bias: Tensor
    added: Tensor
    scale: float

    def __call__(self, _: range) -> HostArray:
        with _reader() as reader:
            values = reader.floats(self.bias) + reader.floats(self.added) * np.float32(self.scale)
            reader.files.confirm()
        return _narrowed(values, self.bias.dtype, self.added)


def with_added(bias: Tensor, added: Tensor, scale: float) -> Tensor:
    return computed(bias.planned(), bias, _Sum(bias, added, scale))


@dataclass(frozen=True)
class _Ratios:
    linear: Piece
    axis: Literal["rows", "cols"]
    magnitudes: Tensor

    def __call__(self, _: range) -> HostArray:
        return _ratios(self)


@functools.lru_cache(maxsize=16)  # each thread that has some of the rows asks
def _ratios(wanted: _Ratios) -> HostArray:
    linear, cols, squares = wanted.linear, wanted.linear.layer.cols, np.zeros(wanted.magnitudes.numel)
    with _reader() as reader:
        shape = max(Cpu.band_elements // cols, 1), cols
        for rows, _, bits in reader.decoded(segments_of([linear], 0, linear.rows), range(linear.rows), shape, F32):
            values = np.square(bits.view(np.float32), out=bits.view(np.float32))
            if wanted.axis == "rows":
                squares[rows.start : rows.stop] = values.sum(1)
            else:
                squares += values.sum(0, dtype=np.float64)
        magnitudes = reader.floats(wanted.magnitudes)
        reader.files.confirm()
    # A row of zeros stays one.
    return _narrowed(
        magnitudes / np.sqrt(np.where(squares, squares, 1)).astype(np.float32), F32.dtype, wanted.magnitudes
    )


def ratios_to(magnitudes: Tensor, linear: Piece, axis: Literal["rows", "cols"]) -> Tensor:
    """The factors that give each of its rows or columns that norm, as DoRA does."""
    return computed(
        Tensor(magnitudes.name, F32.dtype, (magnitudes.numel,)), magnitudes, _Ratios(linear, axis, magnitudes)
    )
