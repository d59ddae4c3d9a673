"""Rounding that keeps a light fine-tune.

A fine-tune of a quantized release starts with every weight on the release's grid, and moves most by less than a step.
Rounding to nearest puts those back, and so erases the training. It is free of bias only for weights that are spread
evenly between the codes, as ordinary ones are. So each band is sampled, and one whose weights are not spread evenly is
rounded up or down by chance.

All of this runs on the host, whatever the device.
"""

from __future__ import annotations

import functools
import math
import operator
import zlib
from typing import NamedTuple

import numpy as np

from ckptconv.kernels import cpu
from ckptconv.kernels.cpu_linker import run
from ckptconv.kernels.interface import Device, DeviceArray, Grid, HostArray
from ckptconv.kernels.search import MOST_CLIPPING
from ckptconv.schemes import FLOATS, INT8, NV_BLOCK, Block, Element, Scheme

_SAMPLED_WEIGHTS = 16384  # of a band
_RUN = 64  # neighbouring weights, enough to show all of FP8's mantissas
_UNIT = 256
_SHORTEST_RUN = 32  # fewer weights than this have few distinct values by themselves
_WAVE_VARIANCE = 1 / 3  # of one ordinary weight's term
_SURE = 5  # standard deviations
_SAME_GRID = 0.4  # of the first wave
_FOUR_BIT_MAGNITUDES = 9  # from 0 to 8
# A search picks the scale that puts a group's weights nearest to their codes. By that alone, n ordinary weights have a
# first wave of up to half of this over the square root of n.
_BY_SEARCH = 1.0
_SAME_FOUR_BIT_GRID = 0.95  # an update that leaves a group few magnitudes is under a last bit, so all stay this close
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
    """Whether weights stored like this are fine enough to lie just off a grid of codes."""
    return source is None or source.element == INT8


class _Places(NamedTuple):
    starts: HostArray  # two rows: where each run is in the band, and where its scale is in the grid, both flat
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
    return _Places(np.stack([row * cols + grid_col * side + within * length, scales]), length)


def sample_runs(band: HostArray, block: Block) -> HostArray:
    """A fixed sample of a band, as `[runs, length]`."""
    starts, length = _places(*band.shape, block)
    return _gather(band, starts[0], length)


def _gather(values: HostArray, starts: HostArray, length: int) -> HostArray:
    strides = values.itemsize, values.itemsize
    return np.ndarray((values.size - length + 1, length), values.dtype, values, 0, strides)[starts]


class _Limits(NamedTuple):
    means: tuple[float, float, float]  # of each wave
    scatters: tuple[float, float, float]  # the variance of its sum over one run, where 1 is that of ordinary weights


# Under the first mean, rounding to nearest keeps 93% of a Gaussian update. Ordinary BF16 weights come halfway to each
# limit, because they too have only so many values.
_UNEVEN = _Limits((0.027, 0.06, 0.08), (1.6, 1.8, 2.2))
_NEARLY_UNEVEN = _Limits((0.014, 0.03, 0.04), (1.3, 1.4, 1.6))
_PLAINLY_UNEVEN = _Limits((0.06, 0.2, 0.2), (5, 5, 5))  # over the first mean, it keeps under 85%


class Spread(NamedTuple):
    """How evenly some runs lie between the codes: each wave's sum, and the sum of its squared sums over single runs.

    Rows with other scales can be uneven in opposite ways, which cancel in the first and show in the second.
    """

    runs: float = 0
    weights: float = 0
    first: float = 0
    second: float = 0
    third: float = 0
    first_squares: float = 0
    second_squares: float = 0
    third_squares: float = 0

    @classmethod
    def of(cls, totals: list[int], squares: list[int]) -> Spread:
        """From the last two columns that `waves_loop` writes."""
        (count, first, second, third), (runs, *rest) = totals, squares
        return cls(runs, count, first / _UNIT, second / _UNIT, third / _UNIT, *[each / _UNIT**2 for each in rest])

    @property
    def closeness(self) -> float:
        """The mean of the first wave: 1 if every weight is on a code."""
        return self.first / max(self.weights, 1)

    def exceeds(self, limits: _Limits, sure: float = _SURE) -> bool:
        runs, weights, first, second, third, *squares = self
        variance = _WAVE_VARIANCE * weights
        by_chance = sure * math.sqrt(variance)
        noise = sure * math.sqrt(2 / max(runs, 1)) + sure**2 / max(runs, 1)  # a chi-squared's upper tail
        for wave, square, mean, scatter in zip((first, second, third), squares, *limits, strict=True):
            if (abs(wave) > by_chance and abs(wave) > mean * weights) or square > max(scatter, 1 + noise) * variance:
                return True
        return False


class Survival(NamedTuple):
    """Sums over the sampled weights that training moved, where `d` is each one's offset from its nearest code."""

    whole: float = 0  # of d * d
    kept: float = 0  # of d times the stored code's own offset from the nearest
    variance: float = 0  # of `kept`, under unbiased rounding

    @property
    def share(self) -> float | None:
        """How much of the weights' distance from the grid is kept; None if too few were sampled to tell."""
        return self.kept / self.whole if math.sqrt(self.variance) < self.whole / 30 else None

    def is_erased(self, spread: Spread) -> bool:
        """Whether weights that plainly needed rounding by chance were rounded to nearest."""
        is_nearest = self.kept < min(self.whole / 2, self.whole - _SURE * math.sqrt(self.variance))
        return is_nearest and spread.exceeds(_PLAINLY_UNEVEN)


def added[Sums: tuple[float, ...]](first: Sums, second: Sums) -> Sums:
    return type(first)(*map(operator.add, first, second))


class Survey:
    """Where a band's weights lie between the codes. `grid` is on the host, and none of its scales is zero."""

    def __init__(self, device: Device, values: DeviceArray, source: Element, grid: Grid, target: Element) -> None:
        self.source, self.grid, self.target = source, grid, target
        self._group_size = min(grid.block.cols, values.shape[1])
        places, self.length = _places(*values.shape, grid.block)
        self._values, self._places = device.runs(values, places, self.length)
        self.sums = np.empty((4, places.shape[1] + 2), np.int64)
        arrays = self._places, self._values.reshape(1, -1), grid.scales.reshape(1, -1), self.sums
        run(("waves_loop", source, target, _UNIT), *arrays, self.length)
        self.spread = Spread.of(*self.sums[:, -2:].T.tolist())

    @functools.cached_property
    def runs(self) -> HostArray:
        return _gather(self._values, self._places[0], self.length)

    @property
    def scales(self) -> HostArray:
        return np.take(self.grid.scales, self._places[1:].T)

    @property
    def may_be_uneven(self) -> bool:
        """Whether some part of it could be, which a survey of that part would settle."""
        return self.spread.exceeds(_NEARLY_UNEVEN, _SURE / 2)

    def update(self, *, is_own_grid: bool) -> Update | None:
        """None if rounding to nearest loses nothing. `is_own_grid` says that the scales are the release's."""
        if self.target.bits == 4:
            return self._four_bit_update()
        if not self.spread.exceeds(_UNEVEN):
            return None
        if self.length < _SHORTEST_RUN:
            return Update(self, np.zeros(len(self.runs), np.bool_), spares_runs=False)
        # A release in another format has few distinct values, which are uneven on this grid without any training.
        is_elsewhere = self.spread.first < _SAME_GRID * self.spread.weights and not is_own_grid
        untouched = self._on_a_grid(of_integers=self.target.is_integer)
        if is_elsewhere and (untouched | self._on_a_grid(of_integers=not self.target.is_integer)).mean() > 0.95:
            return None
        if not untouched.any():
            return Update(self, untouched, spares_runs=False)
        off, moved = self._offsets()
        if is_own_grid:  # a run that is on another grid was multiplied, and that is an update too
            untouched &= moved == 0
        # Where only a few are off, they are updates that the test of whole runs missed.
        is_beside = off[untouched].sum() > 0.05 * self.runs[untouched].size
        return Update(
            self, untouched, spares_runs=bool(is_beside or (untouched.all() and (off.any() or not is_own_grid)))
        )

    def _four_bit_update(self) -> Update | None:
        """Steps are so large that a light fine-tune leaves all weights near a code, and the first wave shows that."""
        spread = self.spread
        limit = max(_UNEVEN.means[0], _BY_SEARCH / math.sqrt(self._group_size))
        if spread.first <= max(limit * spread.weights, _SURE * math.sqrt(_WAVE_VARIANCE * spread.weights)):
            return None
        if spread.closeness < _SAME_FOUR_BIT_GRID and self._has_few_magnitudes():  # a release on another 4-bit grid
            return None
        _, moved = self._offsets()
        return Update(self, moved == 0, spares_runs=False) if moved.any() else None

    def _has_few_magnitudes(self) -> bool:
        groups = self.runs[:, : NV_BLOCK.cols]  # the shortest of any format
        distinct = 1 + np.count_nonzero(np.diff(np.sort(groups & np.iinfo(groups.dtype).max)), axis=1)
        return bool((distinct <= _FOUR_BIT_MAGNITUDES).mean() > 0.95)

    def _offsets(self) -> HostArray:
        offsets = np.empty((2, len(self.runs)), np.int32)
        run(("offsets_loop", self.source, self.target), self.runs, self.scales, offsets)
        return offsets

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
        length = block.cols if survey.target.is_integer else survey.length
        variant = "unbiased_loop", survey.source, survey.target, cpu.unrolled_width(block), self.spares_runs
        run(variant, values, scales, *dither.keys(*values.shape), codes, _scratch(), *block, length)

    @property
    def spread(self) -> Spread:
        """That of the runs that training moved."""
        sums = self.survey.sums[:, :-2][:, ~self.untouched]
        return Spread.of(sums.sum(1).tolist(), [int(np.count_nonzero(sums[0])), *np.square(sums[1:]).sum(1).tolist()])

    def survival(self, found: HostArray, stored: Element) -> Survival:
        """`found` is the band as it is stored: codes, or their values in float32."""
        survey, touched = self.survey, ~self.untouched
        if not touched.any():
            return Survival()
        sums, found = np.empty((3, len(touched))), sample_runs(found, survey.grid.block)
        run(("survival_loop", survey.source, survey.target, stored), survey.runs, survey.scales, found, sums)
        return Survival(*sums.sum(1, where=touched).tolist())


def _scratch() -> HostArray:
    return np.empty((1, _TWIN_SLOTS), np.int32)


def aim(
    values: HostArray, source: Element, grid: Grid, target: Element, dither: Dither, found: HostArray, out: HostArray
) -> None:
    """Write the float32 values that `found` is the nearest rounding of, if it was rounded in either of our ways."""
    assert values.shape == found.shape == out.shape and grid.scales.shape == grid.block.grid(*values.shape)
    run(("aim_loop", source, target), values, grid.scales, *dither.keys(*values.shape), found, out, *grid.block)


def clip(values: HostArray, source: Element, grid: Grid, target: Element, out: HostArray) -> None:
    """Write the float32 values that a search for 4-bit scales may have clipped them to."""
    assert values.shape == out.shape and grid.block.rows == 1 and grid.scales.shape == grid.block.grid(*values.shape)
    run(("clip_loop", source, target, MOST_CLIPPING), values, grid.scales, out, grid.block.cols)


def settle_on_exact_scales(groups: HostArray, source: Element, scheme: Scheme, scales: HostArray) -> None:
    """Decoding rounded each group's peak, so the scale that follows from it may be the neighbour of the one it had."""
    run(("exact_scales_loop", source, scheme.element, FLOATS[scheme.scale_dtype]), groups, scales.reshape(1, -1))
