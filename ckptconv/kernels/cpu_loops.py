"""The CPU's loops. Each factory makes one for given element types and `Cells`.

Where the source may be `Scaled`, `under` holds its scales, and `under_rows` and `under_first` place them.
"""

# mypy: disable-error-code="untyped-decorator, no-any-return"

from __future__ import annotations

from typing import Any

import numpy as np
from numba import float32 as f32
from numba import float64 as f64
from numba import int8 as i8
from numba import int32 as i32
from numba import uint64 as index  # unsigned, so that indexing has no wraparound branch

from ckptconv.kernels.cpu_elements import (
    Loop,
    accumulate,
    as_bits,
    as_float,
    finite_test,
    from_float,
    inlined,
    larger,
    smaller,
    to_float,
)
from ckptconv.kernels.cpu_tiles import PRODUCT_TILE, TILE_BYTES, add_product_tile, fused_multiply_add, transpose_tile
from ckptconv.kernels.interface import Cells, HostArray
from ckptconv.schemes import F32, SMALLEST_SCALE, WHOLE, Element, Packing

_STRIP_BYTES = 128  # a transpose fills whole cache lines of its output
_MAGNITUDE = 0x7FFFFFFF
_FINITE = F32.max_code


def _grid_col(cells_in_block: int) -> Loop:
    divisor = cells_in_block or WHOLE

    @inlined
    def grid_col(cell: Any) -> Any:
        return cell // index(divisor)

    return grid_col


def _rescale_row(source: Element, target: Element, cells: Cells, zero_point: bool, power_of_two: bool = False) -> Loop:
    """Multiply a row by its scales if the target is a float type, else divide."""
    invert = target.is_code and power_of_two  # such a reciprocal is exact, and multiplying is faster
    divide = target.is_code and not invert
    width, is_scaled = cells.width, cells.in_source_block is not None
    own_col, under_col = _grid_col(cells.in_block), _grid_col(cells.in_source_block or 0)

    @inlined
    def rescale_cell(
        data: HostArray, out: HostArray, row: Any, start: Any, count: Any, zero: Any, factor: Any, scale: Any
    ) -> None:
        for offset in range(count):
            value = (to_float(i32(data[row, start + offset]), source) - zero) * factor
            out[row, start + offset] = from_float(value / scale if divide else value * scale, target)

    @inlined
    def rescale_row(
        data: HostArray,
        scales: HostArray,
        zeros: HostArray,
        under: HostArray,
        out: HostArray,
        row: int,
        grid_row: int,
        under_row: int,
        cols: int,
    ) -> None:
        step, length = index(width or cols), index(data.shape[1])
        for cell in range((length + step - index(1)) // step):
            scale, start = scales[index(grid_row), own_col(cell)], cell * step
            scale = f32(1) / scale if invert else scale
            zero = zeros[index(grid_row), own_col(cell)] if zero_point else f32(0)
            factor = under[index(under_row), under_col(cell)] if is_scaled else f32(1)
            if width and start + step <= length:  # a constant count leaves no loop to set up
                rescale_cell(data, out, index(row), start, step, zero, factor, scale)
            else:
                rescale_cell(data, out, index(row), start, smaller(step, length - start), zero, factor, scale)

    return rescale_row


def decode_loop(source: Element, target: Element, width: int, zero_point: bool) -> Loop:
    rescale_row = _rescale_row(source, target, Cells(width), zero_point)
    in_flip, in_mask, in_limit = finite_test(source)
    _, out_mask, out_limit = finite_test(target)
    zero = out_mask * 0
    # No code overflows under a scale up to this. A zero point can add anything.
    safe_scale = -1.0 if zero_point else target.max_value / (source.max_value + source.is_integer)

    @inlined
    def decode(
        data: HostArray, scales: HostArray, zeros: HostArray, out: HostArray, rows: int, cols: int, first_row: int
    ) -> Any:
        height, length = data.shape
        largest_scale, worst_in, worst_out = i32(0), in_flip, zero
        for grid_row in range(index(scales.shape[0])):
            for grid_col in range(index(scales.shape[1])):
                largest_scale = larger(largest_scale, as_bits(scales[grid_row, grid_col]) & _MAGNITUDE)
        may_overflow = as_float(largest_scale) > safe_scale
        for row in range(height):
            rescale_row(data, scales, zeros, scales, out, row, (first_row + row) // rows, 0, cols)
            # Loops of their own are cheaper than a test in the one above: their lanes are narrower.
            for col in range(index(length)):
                worst_in = larger(worst_in, (data[index(row), col] ^ in_flip) & in_mask)
            for col in range(index(length if may_overflow else 0)):
                worst_out = larger(worst_out, out[index(row), col] & out_mask)
        return worst_in <= in_limit and worst_out <= out_limit and largest_scale <= _FINITE

    return decode


def encode_loop(source: Element, target: Element, cells: Cells) -> Loop:
    rescale_row = _rescale_row(source, target, cells, False)

    @inlined
    def encode(
        values: HostArray,
        scales: HostArray,
        out: HostArray,
        first_row: int,
        rows: int,
        cols: int,
        under: HostArray,
        under_rows: int,
        under_first: int,
    ) -> int:
        for row in range(values.shape[0]):
            grid_row, under_row = (first_row + row) // rows, (under_first + row) // under_rows
            rescale_row(values, scales, scales, under, out, row, grid_row, under_row, cols)
        return 0

    return encode


def _measure_strip(source: Element, cells: Cells, side: int) -> Loop:
    """Write the peaks of one row of blocks, and say whether they are finite.

    Floats of one sign order as their bits do, and a scale keeps that order. So only a cell's largest is decoded.
    """
    _, magnitude_mask, limit = finite_test(source)
    zero, mask = magnitude_mask * 0, magnitude_mask | -abs(side)
    flip = ~magnitude_mask if side < 0 else zero
    width, is_scaled = cells.width, cells.in_source_block is not None
    own_col, under_col = _grid_col(cells.in_block), _grid_col(cells.in_source_block or 0)

    @inlined
    def largest(values: HostArray, row: Any, start: Any, count: Any) -> Any:
        peak = zero
        for offset in range(count):
            peak = larger(peak, (values[row, start + offset] ^ flip) & mask)
        return peak

    @inlined
    def measure_strip(
        values: HostArray,
        peaks: HostArray,
        grid_row: int,
        rows: int,
        cols: int,
        under: HostArray,
        under_rows: int,
        under_first: int,
    ) -> Any:
        step, length, at, top = index(width or cols), index(values.shape[1]), index(grid_row), grid_row * rows
        largest_code, worst = zero, i32(0)
        for grid_col in range(index(peaks.shape[1])):
            peaks[at, grid_col] = 0
        for row in range(top, top + smaller(rows, values.shape[0] - top)):
            under_row = index((under_first + row) // under_rows)
            for cell in range((length + step - index(1)) // step):
                start = cell * step
                if width and start + step <= length:
                    peak = largest(values, index(row), start, step)
                else:
                    peak = largest(values, index(row), start, smaller(step, length - start))
                bits = i32(peak)  # with no scale, `peaks` holds the source's bits until the end
                if is_scaled:
                    largest_code = larger(largest_code, peak)
                    bits = i32(as_bits(to_float(bits, source) * under[under_row, under_col(cell)]) & _MAGNITUDE)
                peaks[at, own_col(cell)] = as_float(larger(as_bits(peaks[at, own_col(cell)]), bits))
        for grid_col in range(index(peaks.shape[1])):
            bits = as_bits(peaks[at, grid_col])
            worst = larger(worst, bits)
            if not is_scaled:
                peaks[at, grid_col] = to_float(bits, source)
        return largest_code <= limit and worst <= (_FINITE if is_scaled else limit)

    return measure_strip


def peaks_loop(source: Element, cells: Cells, side: int) -> Loop:
    measure_strip = _measure_strip(source, cells, side)

    @inlined
    def peaks(
        values: HostArray, out: HostArray, rows: int, cols: int, under: HostArray, under_rows: int, under_first: int
    ) -> Any:
        finite = True
        for grid_row in range(out.shape[0]):
            finite &= measure_strip(values, out, grid_row, rows, cols, under, under_rows, under_first)
        return finite

    return peaks


def _choose_row(target: Element, dropped_bits: int, step: float) -> Loop:
    """Turn a row of peaks into the smallest storable scales that clip nothing; 1 for an all-zero block."""
    max_value, dropped = f32(target.max_value), (1 << dropped_bits) - 1

    @inlined
    def choose_row(peaks: HostArray, grid_row: int) -> None:
        for grid_col in range(index(peaks.shape[1])):
            peak = peaks[index(grid_row), grid_col]
            scale = as_float(larger(as_bits(peak / max_value), as_bits(f32(SMALLEST_SCALE))))
            if step:
                scale = f32(np.ceil(f64(scale) / step) * step)
            peaks[index(grid_row), grid_col] = as_float((as_bits(scale) + dropped) & ~dropped) if peak else f32(1)

    return choose_row


def scales_loop(target: Element, dropped_bits: int, step: float) -> Loop:
    choose_row = _choose_row(target, dropped_bits, step)

    @inlined
    def scales(peaks: HostArray) -> int:
        for grid_row in range(peaks.shape[0]):
            choose_row(peaks, grid_row)
        return 0

    return scales


def quantize_loop(source: Element, target: Element, cells: Cells, dropped_bits: int, step: float) -> Loop:
    """A row of blocks at a time, so that it is encoded while still in the nearest cache."""
    measure_strip = _measure_strip(source, cells, 0)
    choose_row = _choose_row(target, dropped_bits, step)
    rescale_row = _rescale_row(source, target, cells, False, dropped_bits == F32.mantissa_bits)

    @inlined
    def quantize(
        values: HostArray,
        scales: HostArray,
        out: HostArray,
        rows: int,
        cols: int,
        under: HostArray,
        under_rows: int,
        under_first: int,
    ) -> Any:
        finite = True
        for grid_row in range(scales.shape[0]):
            finite &= measure_strip(values, scales, grid_row, rows, cols, under, under_rows, under_first)
            choose_row(scales, grid_row)
            top = grid_row * rows
            for row in range(top, top + smaller(rows, values.shape[0] - top)):
                rescale_row(values, scales, scales, under, out, row, grid_row, (under_first + row) // under_rows, cols)
        return finite

    return quantize


def squares_loop(source: Element, target: Element, cells: Cells) -> Loop:
    """`values` holds the start of every `stride`th row of `codes`, from `first` on."""
    own_col, under_col = _grid_col(cells.in_block), _grid_col(cells.in_source_block or 0)

    @inlined
    def squares(
        values: HostArray,
        codes: HostArray,
        scales: HostArray,
        sums: HostArray,
        first: int,
        stride: int,
        rows: int,
        cols: int,
        under: HostArray,
        under_rows: int,
        under_first: int,
    ) -> int:
        of_errors, of_values, step, length = 0.0, 0.0, index(cols), index(values.shape[1])
        for sampled in range(values.shape[0]):
            row = first + sampled * stride
            grid_row, under_row = index(row // rows), index((under_first + row) // under_rows)
            for cell in range((length + step - index(1)) // step):
                scale, factor, start = scales[grid_row, own_col(cell)], under[under_row, under_col(cell)], cell * step
                for offset in range(smaller(step, length - start)):
                    value = to_float(i32(values[index(sampled), start + offset]), source) * factor
                    error = f64(to_float(i32(codes[index(row), start + offset]), target) * scale - value)
                    of_errors = accumulate(of_errors, error * error)
                    of_values = accumulate(of_values, f64(value) * f64(value))
        sums[0, 0] += of_errors
        sums[0, 1] += of_values
        return 0

    return squares


def unpack_loop(packing: Packing) -> Loop:
    flip, along_rows = 0 if packing.offset else 8, packing.along_rows

    @inlined
    def unpack(packed: HostArray, out: HostArray) -> int:
        for row in range(index(packed.shape[0])):
            for col in range(index(packed.shape[1])):
                low = i8((packed[row, col] & 15 ^ flip) - 8)
                high = i8((packed[row, col] >> 4 & 15 ^ flip) - 8)
                if along_rows:
                    out[row + row, col], out[row + row + index(1), col] = low, high
                else:
                    out[row, col + col], out[row, col + col + index(1)] = low, high
        return 0

    return unpack


def pack_loop(packing: Packing) -> Loop:
    flip, along_rows = 0x88 if packing.offset else 0, packing.along_rows

    @inlined
    def pack(codes: HostArray, out: HostArray) -> int:
        for row in range(index(out.shape[0])):
            for col in range(index(out.shape[1])):
                if along_rows:
                    low, high = codes[row + row, col], codes[row + row + index(1), col]
                else:
                    low, high = codes[row, col + col], codes[row, col + col + index(1)]
                out[row, col] = i8((low & 15 | high << 4) ^ flip)
        return 0

    return pack


def misses_loop(source: Element) -> Loop:
    @inlined
    def misses(found: HostArray, wanted: HostArray, slack: HostArray, shares: HostArray, rows: int, cols: int) -> Any:
        height, length = found.shape
        count, step, relative = i32(0), index(cols), shares[0, 0]
        for row in range(height):
            for grid_col in range(index(slack.shape[1])):
                absolute, start = slack[index(row // rows), grid_col], grid_col * step
                for offset in range(smaller(step, index(length) - start)):
                    value = to_float(i32(wanted[index(row), start + offset]), source)
                    distance = abs(found[index(row), start + offset] - value)
                    count = i32(count + (not distance <= absolute + relative * abs(value)))
        return count

    return misses


def row_sums_loop() -> Loop:
    @inlined
    def row_sums(codes: HostArray, sums: HostArray) -> int:
        for row in range(index(codes.shape[0])):
            total = i32(0)
            for col in range(index(codes.shape[1])):
                total = i32(total + codes[row, col])
            sums[0, row] += total
        return 0

    return row_sums


def transpose_loop(itemsize: int) -> Loop:
    side, strip = TILE_BYTES // itemsize, _STRIP_BYTES // itemsize

    @inlined
    def transpose(data: HostArray, out: HostArray, first: int) -> int:
        height, length = data.shape[0], out.shape[0]
        tiled_height, tiled_length = height - height % side, length - length % side
        for start in range(0, tiled_height, strip):
            for left in range(0, tiled_length, side):
                for top in range(start, smaller(start + strip, tiled_height), side):
                    transpose_tile(data, out, top, left, first)
        for row in range(height):
            for col in range(tiled_length if row < tiled_height else 0, length):
                out[index(col), index(first + row)] = data[index(row), index(col)]
        return 0

    return transpose


def product_loop() -> Loop:
    """A library's sums would follow the shape of the band, and its own threads."""
    down, across = PRODUCT_TILE

    @inlined
    def product(values: HostArray, left: HostArray, right: HostArray, scales: HostArray) -> int:
        (height, length), scale = values.shape, scales[0, 0]
        tiled_height, tiled_length = height - height % down, length - length % across
        for top in range(0, tiled_height, down):
            for first in range(0, tiled_length, across):
                add_product_tile(values, left, right, scale, top, first)
        for row in range(height):
            for col in range(tiled_length if row < tiled_height else 0, length):
                total = f32(0)
                for at in range(index(right.shape[0])):
                    total = fused_multiply_add(left[index(row), at], right[at, index(col)], total)
                values[index(row), index(col)] += total * scale
        return 0

    return product


def changes_loop(first: Element, second: Element) -> Loop:
    @inlined
    def changes(before: HostArray, after: HostArray, sums: HostArray) -> int:
        for row in range(index(before.shape[0])):
            count, of_changes, of_values = i32(0), f32(0), f32(0)
            for col in range(index(before.shape[1])):
                old, new = to_float(i32(before[row, col]), first), to_float(i32(after[row, col]), second)
                differs = (old != new) & (as_bits(old) != as_bits(new))
                change = new - old if differs else f32(0)  # a mask may hold infinity in both
                count = i32(count + differs)
                of_changes, of_values = accumulate(of_changes, change * change), accumulate(of_values, old * old)
            sums[0, 0] += count
            sums[0, 1] += of_changes
            sums[0, 2] += of_values
        return 0

    return changes
