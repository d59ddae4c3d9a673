"""The CPU's loops for weights that lie near a grid. `rounding.py` says what they are for.

Whatever decides a byte is counted in integers, so that it is the same on every CPU.
"""

# mypy: disable-error-code="untyped-decorator, no-any-return"

from __future__ import annotations

from typing import Any

from numba import float32 as f32
from numba import int32 as i32
from numba import uint64 as index

from ckptconv.kernels.cpu_elements import (
    Loop,
    accumulate,
    as_bits,
    as_float,
    count_ones,
    from_float,
    inlined,
    larger,
    smaller,
    to_float,
)
from ckptconv.kernels.interface import HostArray
from ckptconv.schemes import BF16, F16, F32, Element

_MAGNITUDE, _EXPONENT, _MANTISSA = 0x7FFFFFFF, 0x7F800000, 0x007FFFFF
_WHOLE_STEPS = 2.0**23  # adding it rounds a smaller number to a whole one
_FP8_MANTISSAS = 8


def _locate(target: Element) -> Loop:
    """Where `|value| / scale` lies among the codes: its count of steps, the step, and the code of zero steps."""
    largest = f32(target.max_code + 1 if target.is_integer else target.max_value)
    dropped, smallest_normal = 23 - target.mantissa_bits, (128 - target.bias) << 23
    shift, is_integer = target.mantissa_bits << 23, target.is_integer

    @inlined
    def locate(value: Any, scale: Any) -> Any:
        bits = smaller(i32(as_bits(value / scale) & _MAGNITUDE), as_bits(largest))
        if is_integer:
            return as_float(bits), f32(1), i32(0)
        exponent = larger(i32(bits & _EXPONENT), smallest_normal)
        steps = as_float(bits) * as_float(i32((254 << 23) + shift - exponent))
        return steps, as_float(i32(exponent - shift)), i32(i32(exponent - smallest_normal) >> dropped)

    return locate


@inlined
def _nearest(steps: Any) -> Any:
    return steps + f32(_WHOLE_STEPS) - f32(_WHOLE_STEPS)


@inlined
def _rounded(value: Any, element: Element) -> Any:
    return to_float(from_float(value, element), element)


def _is_decoded(source: Element) -> Loop:
    """Whether a magnitude is a code's own value, as it was saved. A model trained in float32 may start from 16 bits."""
    is_wide = source == F32

    @inlined
    def is_decoded(magnitude: Any, exact: Any) -> Any:
        if is_wide:
            return (magnitude == exact) | (magnitude == _rounded(exact, BF16)) | (magnitude == _rounded(exact, F16))
        return magnitude == _rounded(exact, source)

    return is_decoded


@inlined
def _chance(row_key: Any, col_key: Any) -> Any:
    """A uniform number from 0 up to 1, with few enough bits to add to any count of steps exactly."""
    return f32(i32(row_key ^ col_key)) * f32(2.0**-16)


def waves_loop(source: Element, target: Element, unit: int) -> Loop:
    """For each run: how many weights count, and the sums of three triangular waves over their places between codes.

    The waves have one, two and three periods in a step, and are `unit` high on a code. Each sums to about zero over
    weights that are spread evenly. `places` has each run's start in `values` and in `scales`, which are flat. Two more
    columns of `out` take the totals and the totals of the squares, with the number of runs that count in the corner.
    """
    locate, top = _locate(target), f32(target.max_code if target.is_integer else target.max_value)

    fewest_steps = f32(3.5 if target.bits == 8 else 0.5)

    # Float32 often holds values that were BF16, and those are always fine enough for FP8's steps.
    last_bit, finest = (f32(2.0**-10), f32(F16.min_value)) if source == F16 else (f32(2.0**-7), f32(0))
    may_be_coarse = target.is_integer or source == F16

    @inlined
    def is_fine(value: Any, step: Any) -> Any:
        """Values that are over a quarter of a step apart cannot lie evenly."""
        spacing = larger(as_bits(as_float(i32(as_bits(value) & _EXPONENT)) * last_bit), as_bits(finest))
        return as_float(spacing) <= step * f32(0.25) if may_be_coarse else True

    @inlined
    def wave(periods: Any) -> Any:
        return i32(f32(unit) - abs(periods - _nearest(periods)) * f32(4 * unit))

    @inlined
    def waves(places: HostArray, values: HostArray, scales: HostArray, out: HostArray, length: int) -> int:
        runs = index(places.shape[1])
        for part in range(index(4)):
            out[part, runs], out[part, runs + index(1)] = 0, 0
        for run in range(runs):
            start, scale = index(places[0, run]), abs(scales[0, index(places[1, run])])
            count, first, second, third = i32(0), i32(0), i32(0), i32(0)
            for at in range(index(length)):
                value = to_float(i32(values[0, start + at]), source)
                steps, step, _ = locate(value, scale)
                # Any weights crowd about zero, and a block's largest are put on the top code.
                counts = -i32(
                    (steps >= fewest_steps) & ((steps + f32(0.5)) * step < top) & is_fine(value, step * scale)
                )
                count, first = i32(count - counts), i32(first + (wave(steps) & counts))
                second = i32(second + (wave(steps + steps) & counts))
                third = i32(third + (wave(steps * f32(3)) & counts))
            out[0, run], out[1, run], out[2, run], out[3, run] = count, first, second, third
            for part in range(index(4)):
                out[part, runs] += out[part, run]
                out[part, runs + index(1)] += out[part, run] * out[part, run] if part else count > 0
        return 0

    return waves


def _has_few_mantissas(source: Element) -> Loop:
    """Whether a run could be FP8 or 4-bit codes times any one scale: such values have at most eight mantissas."""
    smallest = f32(2.0**-14 if source == F16 else 2.0**-126)  # below it, rounding has changed them

    @inlined
    def has_few_mantissas(values: HostArray, row: Any, start: Any, length: Any, _: HostArray) -> Any:
        low, high = index(0), index(0)  # a set of 128 bits
        for offset in range(length):
            value = to_float(i32(values[row, start + offset]), source)
            mantissa = i32(as_bits(value) & _MANTISSA)
            slot = index(i32((mantissa >> 16) ^ (mantissa >> 9) ^ (mantissa >> 2)) & 127)
            bit, is_high = index(abs(value) >= smallest) << (slot & index(63)), index(0) - (slot >> index(6))
            low, high = low | (bit & ~is_high), high | (bit & is_high)
        return count_ones(low) + count_ones(high) <= index(_FP8_MANTISSAS)

    return has_few_mantissas


def _has_no_near_twins(source: Element) -> Loop:
    """Whether a run could be INT8 codes times any one scale: no two differ by a mere fraction of a step."""

    @inlined
    def has_no_near_twins(values: HostArray, row: Any, start: Any, length: Any, seen: HostArray) -> Any:
        peak, last = i32(0), seen.shape[1] - 1
        for offset in range(length):
            peak = larger(peak, as_bits(to_float(i32(values[row, start + offset]), source)) & _MAGNITUDE)
        for slot in range(index(seen.shape[1])):
            seen[0, slot] = -1
        slots_for_one, twins = f32(last) / as_float(larger(peak, as_bits(f32(2.0**-100)))), False
        for offset in range(length):
            bits = i32(as_bits(to_float(i32(values[row, start + offset]), source)) & _MAGNITUDE)
            slot = index(smaller(larger(i32(as_float(bits) * slots_for_one + f32(0.5)), 0), last))
            twins |= (seen[0, slot] != bits) & (seen[0, slot] >= 0)
            seen[0, slot] = bits
        return not twins

    return has_no_near_twins


def on_a_grid_loop(source: Element, of_integers: bool) -> Loop:
    is_on_a_grid = (_has_no_near_twins if of_integers else _has_few_mantissas)(source)

    @inlined
    def on_a_grid(runs: HostArray, scratch: HostArray, out: HostArray) -> int:
        for run in range(index(runs.shape[0])):
            out[0, run] = is_on_a_grid(runs, run, index(0), index(runs.shape[1]), scratch)
        return 0

    return on_a_grid


def offsets_loop(source: Element, target: Element) -> Loop:
    """For each run: how many weights are not a code's own value, and how many are not that even if rounded twice."""
    locate, is_decoded = _locate(target), _is_decoded(source)

    @inlined
    def offsets(runs: HostArray, scales: HostArray, out: HostArray) -> int:
        for run in range(index(runs.shape[0])):
            off, moved, scale = i32(0), i32(0), abs(scales[run, 0])
            for at in range(index(runs.shape[1])):
                value = abs(to_float(i32(runs[run, at]), source))
                steps, step, _ = locate(value, scale)
                code = _nearest(steps) * step
                is_own = is_decoded(value, code * scale)
                is_recast = is_decoded(value, _rounded(code * scale, BF16)) | is_decoded(
                    value, _rounded(code * scale, F16)
                )
                is_rescaled = is_decoded(value, code * _rounded(scale, BF16))
                off, moved = i32(off + (not is_own)), i32(moved + (not (is_own | is_recast | is_rescaled)))
            out[0, run], out[1, run] = off, moved
        return 0

    return offsets


def exact_scales_loop(source: Element, target: Element, stored: Element) -> Loop:
    """Move each group's scale to the `stored` one above or below, if that gives its weights back exactly."""
    is_decoded = _is_decoded(source)

    @inlined
    def exact_scales(groups: HostArray, scales: HostArray) -> int:
        for group in range(index(groups.shape[0])):
            for offset in (0, 1, -1):
                scale, inexact = to_float(i32(from_float(scales[0, group], stored) + offset), stored), i32(0)
                for at in range(index(groups.shape[1])):
                    value = to_float(i32(groups[group, at]), source)
                    inexact = i32(inexact + (not is_decoded(abs(value), abs(_rounded(value / scale, target) * scale))))
                if inexact == 0:
                    scales[0, group] = scale
                    break
        return 0

    return exact_scales


def survival_loop(source: Element, target: Element, stored: Element) -> Loop:
    """With `d` a weight's offset from its nearest code in steps: `d * d`, `d * (found - nearest)`, its variance."""
    locate, is_decoded, is_code = _locate(target), _is_decoded(source), stored.is_code

    @inlined
    def survival(runs: HostArray, scales: HostArray, found: HostArray, out: HostArray) -> int:
        for run in range(index(runs.shape[0])):
            whole, kept, variance, scale = f32(0), f32(0), f32(0), abs(scales[run, 0])
            unit = f32(1) if is_code else scale
            for at in range(index(runs.shape[1])):
                value = to_float(i32(runs[run, at]), source)
                steps, step, _ = locate(value, scale)
                nearest = _nearest(steps)
                offset = f32(0) if is_decoded(abs(value), nearest * step * scale) else steps - nearest
                moved = abs(to_float(i32(found[run, at]), stored)) / (unit * step) - nearest
                whole, kept = accumulate(whole, offset * offset), accumulate(kept, offset * moved)
                variance = accumulate(variance, offset * offset * abs(offset))
            out[0, run], out[1, run], out[2, run] = whole, kept, variance
        return 0

    return survival


def unbiased_loop(source: Element, target: Element, width: int, spares_runs: bool) -> Loop:
    """Round up with the chance that makes the mean right. If `spares_runs`, runs that are on a grid are not written."""
    locate, is_decoded = _locate(target), _is_decoded(source)
    is_on_a_grid = (_has_no_near_twins if target.is_integer else _has_few_mantissas)(source)
    is_integer, fnuz, max_code, sign_bits = target.is_integer, target.fnuz, target.max_code, -1 << target.bits - 1

    @inlined
    def encode(bits: Any, scale: Any, chance: Any) -> Any:
        value = to_float(i32(bits), source)
        steps, step, base = locate(value, scale)
        nearest = _nearest(steps)
        code = i32(base + i32(nearest if is_decoded(abs(value), nearest * step * abs(scale)) else steps + chance))
        sign = i32((as_bits(value) ^ as_bits(scale)) >> 31)
        if is_integer:
            return smaller(i32((code ^ sign) - sign), max_code)
        return code if fnuz and code == 0 else i32(code | (sign & sign_bits))

    @inlined
    def unbiased(
        values: HostArray,
        scales: HostArray,
        row_keys: HostArray,
        col_keys: HostArray,
        out: HostArray,
        scratch: HostArray,
        rows: int,
        cols: int,
        run: int,
    ) -> int:
        side, length = index(width or cols), index(values.shape[1])
        for row in range(index(values.shape[0])):
            row_key, grid_row = row_keys[0, row], row // index(rows)
            for grid_col in range(index(scales.shape[1])):
                scale, start = scales[grid_row, grid_col], grid_col * side
                end = start + smaller(side, length - start)
                while start < end:
                    count = smaller(index(run) if spares_runs else side, end - start)
                    if not (spares_runs and is_on_a_grid(values, row, start, count, scratch)):
                        for at in range(count):
                            chance = _chance(row_key, col_keys[0, start + at])
                            out[row, start + at] = encode(values[row, start + at], scale, chance)
                    start += count
        return 0

    return unbiased


def aim_loop(source: Element, target: Element) -> Loop:
    """Each weight, or else what `unbiased_loop` rounds to nearest in its place, whichever is closer to `found`."""
    locate = _locate(target)

    @inlined
    def aim(
        values: HostArray,
        scales: HostArray,
        row_keys: HostArray,
        col_keys: HostArray,
        found: HostArray,
        out: HostArray,
        rows: int,
        cols: int,
    ) -> int:
        side, length = index(cols), index(values.shape[1])
        for row in range(index(values.shape[0])):
            row_key, grid_row = row_keys[0, row], row // index(rows)
            for grid_col in range(index(scales.shape[1])):
                scale, start = abs(scales[grid_row, grid_col]), grid_col * side
                for at in range(smaller(side, length - start)):
                    value, stored = to_float(i32(values[row, start + at]), source), found[row, start + at]
                    shift = (_chance(row_key, col_keys[0, start + at]) - f32(0.5)) * locate(value, scale)[1] * scale
                    moved = value - shift if as_bits(value) < 0 else value + shift
                    out[row, start + at] = moved if abs(moved - stored) < abs(value - stored) else value
        return 0

    return aim


def clip_loop(source: Element, target: Element, most: float) -> Loop:
    """Each weight, or else the code's value that it is clipped to, if it is at most `most` times that."""
    highest = f32(target.max_code if target.is_integer else target.max_value)
    lowest = -highest - f32(target.is_integer)

    @inlined
    def clip(values: HostArray, scales: HostArray, out: HostArray, cols: int) -> int:
        side, length = index(cols), index(values.shape[1])
        for row in range(index(values.shape[0])):
            for grid_col in range(index(scales.shape[1])):
                scale, start = scales[row, grid_col], grid_col * side
                low, high = min(lowest * scale, highest * scale), max(lowest * scale, highest * scale)
                for at in range(smaller(side, length - start)):
                    value = to_float(i32(values[row, start + at]), source)
                    clipped = min(max(value, low), high)
                    out[row, start + at] = clipped if abs(value) <= f32(most) * abs(clipped) else value
        return 0

    return clip
