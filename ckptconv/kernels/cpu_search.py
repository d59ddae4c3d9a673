"""The CPU's loop for the search of `search.py`. Each lane of a vector takes a group of its own."""

# mypy: disable-error-code="untyped-decorator, no-any-return"

from __future__ import annotations

from typing import Any

import numpy as np
from numba import float32 as f32
from numba import int32 as i32
from numba import uint64 as index

from ckptconv.kernels.cpu_elements import Loop, as_bits, as_float, inlined, larger, multiply_add, smaller, to_float
from ckptconv.kernels.cpu_loops import transpose_loop
from ckptconv.kernels.interface import SEARCH_LANES as LANES
from ckptconv.kernels.interface import HostArray
from ckptconv.kernels.search import LEVELS, RUN, SMALLEST_PEAK, Search
from ckptconv.schemes import Element

_MAGNITUDE, _SIGN = 0x7FFFFFFF, -0x80000000
# The scratch has rows of `LANES` numbers: a run of weights, two rows for the groups, and four for each trial.
_UNIT, _SQUARES, _TRIALS = range(RUN, RUN + 3)
_SCALE, _INVERSE, _PRODUCTS, _CODE_SQUARES = range(4)


@inlined
def _at(row: Any, lane: Any) -> Any:
    return index(row) * index(LANES) + lane


def _nearest_code(element: Element) -> Loop:
    """The value of the code that is nearest to a quotient. FP4 is given magnitudes."""
    is_integer, top = element.is_integer, f32(element.max_code if element.is_integer else element.max_value)

    @inlined
    def nearest_code(quotient: Any) -> Any:
        if is_integer:
            return as_float(_clamped(as_bits(np.rint(quotient)), top))
        bits = smaller(as_bits(quotient), as_bits(top))
        anchor = as_float(i32(larger(bits, as_bits(f32(1))) + (22 << 23)))  # its last bit is worth one step
        return as_float(bits) + anchor - anchor

    return nearest_code


@inlined
def _clamped(bits: Any, top: Any) -> Any:
    """A negative float's bits grow with its magnitude if they are taken as unsigned."""
    return i32(min(np.uint32(smaller(bits, as_bits(top))), np.uint32(as_bits(-top - f32(1)))))


def _trial_scale(search: Search) -> Loop:
    last_bit, step, lowest, highest = 1 << search.dropped_bits, search.step, f32(search.lowest), f32(search.highest)
    anchor = f32(step * 2**23)  # adding it rounds a smaller number to whole steps

    @inlined
    def trial_scale(wanted: Any, offset: Any) -> Any:
        scale = as_float(i32((as_bits(wanted) + last_bit // 2 & -last_bit) + offset * last_bit))
        if step and scale < anchor:
            scale = scale + anchor - anchor
        return as_float(smaller(larger(as_bits(scale), as_bits(lowest)), as_bits(highest)))

    return trial_scale


def search_loop(source: Element, search: Search) -> Loop:
    """Each row of `groups` is a group. `peaks` are signed as the scales should be, and become the stored scales."""
    transpose = transpose_loop(source.itemsize)
    nearest_code, trial_scale = _nearest_code(search.element), _trial_scale(search)
    shares, offsets = tuple(f32(1 / it.divisor) for it in search.trials), tuple(it.offset for it in search.trials)
    count, emphasis, mask = len(shares), f32(search.emphasis), -1 if search.element.is_integer else _MAGNITUDE

    @inlined
    def prepare(peaks: HostArray, multiplier: Any, work: HostArray, top: Any, lanes: Any) -> None:
        for lane in range(lanes):
            peak = as_bits(peaks[0, top + lane])
            unit = f32(LEVELS) / as_float(larger(i32(peak & _MAGNITUDE), as_bits(f32(SMALLEST_PEAK))))
            work[0, _at(_UNIT, lane)] = as_float(as_bits(unit) | (peak & _SIGN))
            work[0, _at(_SQUARES, lane)] = 0
        for trial in range(count):
            own, share, offset = _TRIALS + 4 * trial, shares[trial] / multiplier, i32(offsets[trial])
            for lane in range(lanes):
                scale = trial_scale(abs(peaks[0, top + lane]) * share, offset)
                work[0, _at(own + _SCALE, lane)] = scale
                work[0, _at(own + _INVERSE, lane)] = f32(1) / (scale * multiplier * abs(work[0, _at(_UNIT, lane)]))
                work[0, _at(own + _PRODUCTS, lane)] = work[0, _at(own + _CODE_SQUARES, lane)] = 0

    @inlined
    def four_columns(work: HostArray, first: int, lane: Any, inverse: Any) -> Any:
        products, squares = f32(-0.0), f32(-0.0)
        for col in range(first, first + 4):
            level = work[0, _at(col, lane)]
            code = nearest_code(level * inverse)
            products, squares = multiply_add(code, level, products), multiply_add(code, code, squares)
        return products, squares

    @inlined
    def add_run(columns: HostArray, work: HostArray, left: Any, lanes: Any) -> None:
        width = smaller(index(RUN), index(columns.shape[0]) - left)
        for col in range(width):
            for lane in range(lanes):
                level = np.rint(to_float(i32(columns[left + col, lane]), source) * work[0, _at(_UNIT, lane)])
                work[0, _at(col, lane)] = as_float(as_bits(level) & mask)
        for at in range(_at(width, index(0)), _at(RUN, index(0))):
            work[0, at] = 0
        for lane in range(lanes):
            squares = f32(0)
            for col in range(RUN):
                squares = multiply_add(work[0, _at(col, lane)], work[0, _at(col, lane)], squares)
            work[0, _at(_SQUARES, lane)] += squares
        for trial in range(count):
            own = _TRIALS + 4 * trial
            for lane in range(lanes):
                inverse = work[0, _at(own + _INVERSE, lane)]
                # Sums of four, since one long chain of additions would wait on itself.
                a, b = four_columns(work, 0, lane, inverse), four_columns(work, 4, lane, inverse)
                c, d = four_columns(work, 8, lane, inverse), four_columns(work, 12, lane, inverse)
                work[0, _at(own + _PRODUCTS, lane)] += (a[0] + b[0]) + (c[0] + d[0])
                work[0, _at(own + _CODE_SQUARES, lane)] += (a[1] + b[1]) + (c[1] + d[1])

    @inlined
    def choose(peaks: HostArray, multiplier: Any, work: HostArray, top: Any, lanes: Any) -> None:
        for lane in range(lanes):
            squares, unit = work[0, _at(_SQUARES, lane)], work[0, _at(_UNIT, lane)]
            least, best = f32(np.inf), work[0, _at(_TRIALS + _SCALE, lane)]
            for trial in range(count):
                own = _TRIALS + 4 * trial
                scale, products = work[0, _at(own + _SCALE, lane)], work[0, _at(own + _PRODUCTS, lane)]
                size, code_squares = scale * multiplier * abs(unit), work[0, _at(own + _CODE_SQUARES, lane)]
                along = squares - size * products
                cost = (along - size * (products - size * code_squares)) * squares + emphasis * along * along
                least, best = (cost, scale) if cost < least else (least, best)
            peaks[0, top + lane] = as_float(as_bits(best) | (as_bits(unit) & _SIGN))

    @inlined
    def run(groups: HostArray, peaks: HostArray, multipliers: HostArray, columns: HostArray, work: HostArray) -> int:
        for first in range(0, groups.shape[0], LANES):
            top, lanes = index(first), index(smaller(groups.shape[0] - first, LANES))
            transpose(groups[first : first + LANES], columns, 0)
            prepare(peaks, multipliers[0, 0], work, top, lanes)
            for left in range(0, groups.shape[1], RUN):
                add_run(columns, work, index(left), lanes)
            choose(peaks, multipliers[0, 0], work, top, lanes)
        return 0

    return run
