"""Rounding that keeps a light fine-tune.

A fine-tune of a quantized release starts with every weight on the release's grid, and moves most by far less than a
step. Rounding to nearest puts those back, and so erases the training. It keeps an update only as far as weights are
found halfway between two codes, where a nudge tips them over: ordinary weights are there as often as anywhere else.
So each band is sampled, and where the halfway points are deserted, it is rounded up or down by chance, without bias.

All of this runs on the host, whatever the device.
"""

from __future__ import annotations

import functools
import math
import zlib
from typing import NamedTuple

import numpy as np

from ckptconv.kernels import cpu
from ckptconv.kernels.cpu_cache import run
from ckptconv.kernels.interface import Device, DeviceArray, Grid, HostArray
from ckptconv.schemes import Block, Element, Scheme

_SAMPLED_WEIGHTS = 16384  # of a band
_RUN = 64  # neighbouring weights, enough to show all of FP8's mantissas
_UNIT = 256
_CROWDING_DEVIATION = 1.29  # of one ordinary weight's count, in units
SURE = 5  # standard deviations
_LEAST_SHORTFALL = 0.05  # rounding to nearest then keeps over 90% of an update
_LEAST_EXCESS = 0.1
_TWIN_SLOTS = 256  # two for each of INT8's steps
_GOLDEN = 0x9E3779B1  # 2^32 over the golden ratio


class Dither(NamedTuple):
    """A weight's chance is the exclusive or of a key of its row and one of its column, so any two are independent.

    `verify` repeats it on stored checkpoints, so it is part of their format and must not change.
    """

    first_row: int  # the numbers that the first keys are hashed from
    first_col: int = 0

    @classmethod
    def of(cls, name: str) -> Dither:
        return cls(zlib.crc32(name.encode()))

    def at(self, top: int, left: int = 0) -> Dither:
        return Dither(self.first_row + top, self.first_col + left)

    def flipped(self) -> Dither:
        return Dither(self.first_col, self.first_row)

    def keys(self, rows: int, cols: int) -> tuple[HostArray, HostArray]:
        return _hashes(self.first_row, rows), _hashes(self.first_col, cols)


@functools.lru_cache(maxsize=4)
def _hashes(first: int, count: int) -> HostArray:
    """16 bits for each of `count` numbers, as one row."""
    bits = np.arange(count, dtype=np.uint32) + np.uint32(first % 2**32)
    for factor in (_GOLDEN, 0x85EBCA77, 0xC2B2AE3D):
        bits = (bits ^ bits >> 15) * np.uint32(factor)
    return (bits >> 16).view(np.int32)[None]


def may_hide_an_update(source: Scheme | None) -> bool:
    """Whether weights stored like this are fine enough to lie just off an 8-bit grid."""
    return source is None or (source.element.is_integer and not source.packing)


class _Places(NamedTuple):
    starts: HostArray  # of the runs in the band, flat
    scales: HostArray  # of their scales in the grid, flat
    length: int


@functools.lru_cache(maxsize=256)
def _places(rows: int, cols: int, block: Block) -> _Places:
    """Runs that are spread over the band, each within one block."""
    side = min(block.cols, cols)
    length = min(_RUN if side % _RUN == 0 or side == cols else _RUN // 2, side)
    in_block = side // length
    in_row = cols // side * in_block + cols % side // length
    count = min(_SAMPLED_WEIGHTS // length, rows * in_row)
    bounds = np.arange(count + 1) * (rows * in_row) // count
    row, within = np.divmod(bounds[:-1] + _hashes(0, count)[0] % np.diff(bounds), in_row)
    grid_col, within = np.divmod(within, in_block)
    scales = row // block.rows * block.grid(rows, cols)[1] + grid_col
    return _Places(row * cols + grid_col * side + within * length, scales[:, None], length)


def sample_runs(device: Device, band: DeviceArray, block: Block) -> HostArray:
    """A fixed sample of a band, as `[runs, length]`."""
    starts, _, length = _places(*band.shape, block)
    return device.runs(band, starts, length)


class Survival(NamedTuple):
    """Sums over the sampled weights that training moved, where `d` is each one's offset from its nearest code."""

    weights: float = 0
    halfway: float = 0  # as many as `weights`, among ordinary weights
    whole: float = 0  # of d * d
    kept: float = 0  # of d times the stored code's own offset from the nearest
    variance: float = 0  # of `kept`, under unbiased rounding

    def plus(self, other: Survival) -> Survival:
        return Survival(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))

    @property
    def share(self) -> float:
        """An estimate of how much of the update is there: what rounding to nearest keeps, and `kept` of the rest."""
        anyway = min(self.halfway / self.weights, 1) if self.weights else 0
        return anyway + (1 - anyway) * self.kept / self.whole

    @property
    def uncertainty(self) -> float:
        return math.sqrt(self.variance) / self.whole + _CROWDING_DEVIATION / math.sqrt(max(self.weights, 1))


class Survey:
    """Where a band's weights lie between the codes. `grid` is on the host, and its scales are positive."""

    def __init__(self, device: Device, values: DeviceArray, source: Element, grid: Grid, target: Element) -> None:
        self.source, self.grid, self.target = source, grid, target
        self.runs = sample_runs(device, values, grid.block)
        self.scales = grid.scales.take(_places(*values.shape, grid.block).scales)
        self.crowding = np.empty((2, len(self.runs)), np.int32)
        run(("crowding_loop", source, target, _UNIT), self.runs, self.scales, self.crowding)
        self.count, halfway = self.crowding.sum(1).tolist()
        self.halfway = halfway / _UNIT
        # About the share of an update that rounding to nearest would erase.
        self.shortfall: float = 1 - self.halfway / self.count if self.count else 0

    def update(self, *, is_own_grid: bool) -> Update | None:
        """None if rounding to nearest loses nothing. `is_own_grid` says that the scales are the release's."""
        noise = SURE * _CROWDING_DEVIATION / math.sqrt(max(self.count, 1))
        # Under another scale, FP8's few values may lie right at the halfway points, where an update is magnified.
        is_magnified = not self.target.is_integer and -self.shortfall > max(_LEAST_EXCESS, noise)
        if self.shortfall <= max(_LEAST_SHORTFALL, noise) and not is_magnified:
            return None
        # Decoded INT8 has few enough values to miss FP8's halfway points by chance, and the other way round.
        if self.shortfall < 0.5 and self._on_a_grid(of_integers=not self.target.is_integer).mean() > 0.9:
            return None
        untouched = self._on_a_grid(of_integers=self.target.is_integer)
        if not untouched.any():
            return Update(self, untouched, spares_runs=False)
        off, far = offsets = np.empty((2, len(self.runs)), np.int32)
        run(("offsets_loop", self.source, self.target), self.runs, self.scales, offsets)
        if is_own_grid:  # a run that is on another grid was multiplied, and that is an update too
            untouched &= far == 0
        # Where only a few are off, they are updates that the test of whole runs missed.
        is_beside = off[untouched].sum() > 0.05 * self.runs[untouched].size
        return Update(self, untouched, spares_runs=bool(is_beside or (untouched.all() and not is_own_grid)))

    def _on_a_grid(self, *, of_integers: bool) -> HostArray:
        flags = np.empty(len(self.runs), np.bool_)
        run(("on_a_grid_loop", self.source, of_integers), self.runs, _scratch(), flags.view(np.int8)[None])
        return flags


class Update(NamedTuple):
    """A band that lies near its grid, and so may hold an update.

    A weight that is a code's own value keeps that code. Untouched weights are not quite that if they were decoded with
    a slightly other scale; then they are told in whole runs, by having so few distinct values.
    """

    survey: Survey
    untouched: HostArray  # which of the sampled runs
    spares_runs: bool

    def round_without_bias(self, values: HostArray, dither: Dither, codes: HostArray) -> None:
        """Write the band's codes. If `spares_runs`, `codes` must hold the nearest ones, which untouched runs keep."""
        survey, (scales, block, *_) = self.survey, self.survey.grid
        assert codes.shape == values.shape and scales.shape == block.grid(*values.shape)
        # Near twins show only among many weights, and an INT8 scale spans a row.
        length = block.cols if survey.target.is_integer else survey.runs.shape[1]
        variant = "unbiased_loop", survey.source, survey.target, cpu.unrolled_width(block), self.spares_runs
        run(variant, values, scales, *dither.keys(*values.shape), codes, _scratch(), *block, length)

    def survival(self, found: HostArray, stored: Element) -> Survival:
        """`found` is the band as it is stored: codes, or their values in float32."""
        survey, touched = self.survey, ~self.untouched
        if not touched.any():
            return Survival()
        sums, found = np.empty((3, len(touched))), sample_runs(cpu.Cpu(), found, survey.grid.block)
        run(("survival_loop", survey.source, survey.target, stored), survey.runs, survey.scales, found, sums)
        count, halfway = (survey.crowding @ touched).tolist()
        return Survival(count, halfway / _UNIT, *sums.sum(1, where=touched).tolist())


def _scratch() -> HostArray:
    return np.empty((1, _TWIN_SLOTS), np.int32)


def aim(
    values: HostArray, source: Element, grid: Grid, target: Element, dither: Dither, found: HostArray, out: HostArray
) -> None:
    """Write the float32 values that `found` is the nearest rounding of, if it was rounded in either of our ways."""
    assert values.shape == found.shape == out.shape and grid.scales.shape == grid.block.grid(*values.shape)
    run(("aim_loop", source, target), values, grid.scales, *dither.keys(*values.shape), found, out, *grid.block)
