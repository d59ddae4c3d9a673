"""The CPU's inner loops, compiled by Numba for one element type and block width each.

They are branch-free bit operations that LLVM vectorizes for the host. Numba widens integers to 64 bits unless each
step is cast back, which halves the lanes; hence all the `i32(...)`. Numba's cache is keyed on this file alone, so the
loops call nothing outside it.
"""

# mypy: disable-error-code="untyped-decorator, no-any-return"

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from llvmlite.ir import FloatType, HalfType, IntType
from numba import boolean
from numba import float32 as f32
from numba import int8 as i8
from numba import int16 as i16
from numba import int32 as i32
from numba import uint64 as index  # unsigned, so that indexing has no wraparound branch
from numba.extending import intrinsic

from ckptconv.kernels.interface import BITS, HostArray
from ckptconv.schemes import Element, Packing

Loop = Callable[..., Any]
_SIGN = -0x80000000
_TRANSPOSE_TILE = 16

_inlined = numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)


def _compiled(function: Loop, *variant: object) -> Loop:
    # Cached variants that share a name can resolve to each other's machine code when loaded into one process.
    function.__qualname__ = "_".join(map(str, (function.__name__, *variant)))
    return numba.njit(nogil=True, cache=True, error_model="numpy", no_cfunc_wrapper=True, _nrt=False)(function)


@intrinsic
def _as_float(_: Any, bits: Any) -> Any:
    return f32(i32), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(f32))


@intrinsic
def _as_bits(_: Any, value: Any) -> Any:
    return i32(f32), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(i32))


@intrinsic
def _larger(_: Any, a: Any, b: Any) -> Any:
    """`max` in the type of `a`, without the cost of compiling the builtin."""
    return a(a, a), lambda _, builder, __, args: builder.select(builder.icmp_signed(">", *args), *args)


@intrinsic
def _smaller(_: Any, a: Any, b: Any) -> Any:
    return a(a, a), lambda _, builder, __, args: builder.select(builder.icmp_signed("<", *args), *args)


@intrinsic
def _has_float16(_: Any) -> Any:
    """Whether the CPU converts float16 itself. Without that, LLVM would call a library that Numba does not link."""

    def generate(context: Any, *_: Any) -> Any:
        triple, _name, features = context.codegen().magic_tuple()
        return context.get_constant(boolean, "+f16c" in features or triple.startswith(("aarch64", "arm64")))

    return boolean(), generate


@intrinsic
def _from_float16(_: Any, bits: Any) -> Any:
    return f32(i16), lambda _, builder, __, args: builder.fpext(builder.bitcast(args[0], HalfType()), FloatType())


@intrinsic
def _to_float16(_: Any, value: Any) -> Any:
    return i16(f32), lambda _, builder, __, args: builder.bitcast(builder.fptrunc(args[0], HalfType()), IntType(16))


@_inlined
def _to_float(bits: Any, element: Element) -> Any:
    if element.mantissa_bits == 0:
        return f32(bits)
    if element.bias == 127:
        return _as_float(bits << (32 - element.bits))
    magnitude = bits & ((1 << (element.bits - 1)) - 1)
    if _has_float16() and element.bias <= 15:  # then the code fits inside a float16, subnormals and all
        shift = 10 - element.mantissa_bits
        half = i16(bits << shift) & (-0x8000 | ((1 << (element.bits - 1)) - 1) << shift)
        return _from_float16(half) * f32(1 << (15 - element.bias))
    normal = _as_float((magnitude << (23 - element.mantissa_bits)) + ((127 - element.bias) << 23))
    # A subnormal read as a normal has a leading 1 too many. This takes it out, is larger for any true normal,
    # and meets no float32 denormal, which some CPUs are slow at.
    subnormal = normal - _as_float((128 - element.bias) << 23) + normal
    return _as_float(_smaller(_as_bits(normal), _as_bits(subnormal)) | (bits & _SIGN))


@_inlined
def _from_float(value: Any, element: Element) -> Any:
    """Round to nearest even. 8-bit types saturate; wider ones overflow to infinity."""
    bits = _as_bits(value)
    if element.bits == 32:
        return bits
    if element.bias == 127:
        return i32(i32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    if element.mantissa_bits == 0:
        # Adding 1.5 * 2^23 leaves the rounded integer in the low bits. Past 2^22 the bits still order as the value.
        shifted = _as_bits(value + f32(12582912))
        return i32(_smaller(_larger(shifted, 0x4B400000 - 128), 0x4B400000 + 127) - 0x4B400000)
    if _has_float16() and element.bits == 16:
        return i32(_to_float16(value))
    dropped = 23 - element.mantissa_bits
    last_code = element.max_code + (element.bits > 8)
    magnitude = _smaller(i32(bits & ~_SIGN), (last_code << dropped) + ((127 - element.bias) << 23))
    smallest_normal = (128 - element.bias) << 23
    exponent = _larger(i32(magnitude & 0x7F800000), smallest_normal)
    # The last bit of `anchor` is worth one step of the target, so the addition rounds and counts the steps.
    anchor = i32(exponent + (dropped << 23))
    steps = _as_bits(_as_float(magnitude) + _as_float(anchor)) - anchor
    code = i32(steps + (i32(exponent - smallest_normal) >> dropped))
    if element.fnuz and code == 0:
        return code
    return i32(code | ((bits >> (32 - element.bits)) & -(1 << (element.bits - 1))))


def _finite_test(element: Element) -> tuple[Any, Any, int]:
    """`(bits ^ flip) & mask <= limit` holds for exactly the finite codes."""
    kind = BITS[element.itemsize].type
    top = (1 << (element.bits - 1)) - 1
    return (kind(-1), kind(-1), top - 1) if element.fnuz else (kind(0), kind(top), element.max_code)


def rescale_loop(source: Element, target: Element, width: int, zero_point: bool) -> Loop:
    """Multiply by the scales if the target is a float type, else divide. `width` 0 takes the width at run time."""
    divide = target.bits == 8
    in_flip, in_mask, in_limit = _finite_test(source)
    out_flip, out_mask, out_limit = _finite_test(target)

    def rescale(
        data: HostArray, scales: HostArray, zeros: HostArray, out: HostArray, rows: int, cols: int, first_row: int
    ) -> Any:
        height, length = data.shape
        step = index(width or cols)
        worst_in, worst_out = in_flip, out_flip
        for row in range(height):
            grid_row = (first_row + row) // rows
            for grid_col in range(index(scales.shape[1])):
                scale, start = scales[index(grid_row), grid_col], grid_col * step
                zero = zeros[index(grid_row), grid_col] if zero_point else f32(0)
                for offset in range(_smaller(step, index(length) - start)):
                    value = _to_float(i32(data[index(row), start + offset]), source) - zero
                    out[index(row), start + offset] = _from_float(value / scale if divide else value * scale, target)
            # Loops of their own are cheaper than a test in the one above: their lanes are narrower.
            # Whoever encodes has measured these very values' peaks, which showed any NaN.
            for col in range(index(0 if divide else length)):
                worst_in = _larger(worst_in, (data[index(row), col] ^ in_flip) & in_mask)
            for col in range(index(0 if divide else length)):
                worst_out = _larger(worst_out, out[index(row), col] & out_mask)
        return worst_in <= in_limit and worst_out <= out_limit

    return _compiled(rescale, source.dtype, target.dtype, width, zero_point)


def peaks_loop(source: Element, width: int, positive: bool) -> Loop:
    """Floats of one sign order as their bits do, so the maximum is taken on integers."""
    _, magnitude_mask, limit = _finite_test(source)
    zero, mask = magnitude_mask * 0, magnitude_mask | -int(positive)

    def peaks(values: HostArray, out: HostArray, rows: int, cols: int) -> Any:
        height, length = values.shape
        step = index(width or cols)
        for row in range(height):
            grid_row = index(row // rows)
            for grid_col in range(index(out.shape[1])):
                peak, start = zero, grid_col * step
                for offset in range(_smaller(step, index(length) - start)):
                    peak = _larger(peak, values[index(row), start + offset] & mask)
                out[grid_row, grid_col] = _larger(out[grid_row, grid_col], peak)
        worst = i32(0)
        for grid_row in range(index(out.shape[0])):
            for grid_col in range(index(out.shape[1])):
                worst = _larger(worst, out[grid_row, grid_col])
                out[grid_row, grid_col] = _as_bits(_to_float(out[grid_row, grid_col], source))
        return worst <= limit

    return _compiled(peaks, source.dtype, width, positive)


@_inlined
def _from_nibble(nibble: Any, is_integer: bool, flip: int) -> Any:
    if is_integer:
        return i8((nibble ^ flip) - 8)
    magnitude = i8(nibble & 7)
    # e2m1 to e4m3: the exponents differ by 6, and e2m1's one subnormal, 0.5, is a normal number.
    return i8(_smaller(i8((magnitude << 2) + 0x30), i8(_smaller(magnitude, 2) * 0x30)) | (nibble & 8) << 4)


def unpack_loop(packing: Packing) -> Loop:
    is_integer, flip, along_rows = packing.element.is_integer, 8 * packing.twos_complement, packing.along_rows

    def unpack(packed: HostArray, out: HostArray) -> None:
        for row in range(index(packed.shape[0])):
            for col in range(index(packed.shape[1])):
                low = _from_nibble(i8(packed[row, col] & 15), is_integer, flip)
                high = _from_nibble(i8((packed[row, col] >> 4) & 15), is_integer, flip)
                if along_rows:
                    out[row + row, col], out[row + row + index(1), col] = low, high
                else:
                    out[row, col + col], out[row, col + col + index(1)] = low, high

    return _compiled(unpack, packing.name, flip, along_rows)


def misses_loop(source: Element) -> Loop:
    def misses(found: HostArray, wanted: HostArray, slack: HostArray, rows: int, cols: int, relative: Any) -> Any:
        height, length = found.shape
        count, step = i32(0), index(cols)
        for row in range(height):
            for grid_col in range(index(slack.shape[1])):
                absolute, start = slack[index(row // rows), grid_col], grid_col * step
                for offset in range(_smaller(step, index(length) - start)):
                    value = _to_float(i32(wanted[index(row), start + offset]), source)
                    distance = abs(found[index(row), start + offset] - value)
                    count = i32(count + (not distance <= absolute + relative * abs(value)))
        return count

    return _compiled(misses, source.dtype)


def row_sums_loop() -> Loop:
    def row_sums(codes: HostArray, sums: HostArray) -> None:
        for row in range(index(codes.shape[0])):
            total = i32(0)
            for col in range(index(codes.shape[1])):
                total = i32(total + codes[row, col])
            sums[row] += total

    return _compiled(row_sums)


def transpose_loop() -> Loop:
    def transpose(data: HostArray, out: HostArray) -> None:
        height, length = data.shape
        for top in range(0, height, _TRANSPOSE_TILE):
            for col in range(index(length)):
                for row in range(index(top), index(_smaller(top + _TRANSPOSE_TILE, height))):
                    out[col, row] = data[row, col]

    return _compiled(transpose)
