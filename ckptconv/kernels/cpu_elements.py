"""Converting one element, in branch-free bit operations that LLVM vectorizes for the host.

Numba widens integers to 64 bits unless each step is cast back, which halves the lanes; hence all the `i32(...)`.
"""

# mypy: disable-error-code="untyped-decorator, no-any-return"

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from llvmlite.ir import FloatType, HalfType, IntType
from numba import boolean
from numba import float32 as f32
from numba import int16 as i16
from numba import int32 as i32
from numba.extending import intrinsic

from ckptconv.kernels.interface import BITS
from ckptconv.schemes import Element

Loop = Callable[..., Any]
_SIGN = -0x80000000


def _those_known(**options: bool) -> dict[str, bool]:
    """Of some undocumented options, those that this Numba has. They only make the code smaller."""
    with suppress(ImportError):
        from numba.core.cpu import CPUTargetOptions

        return {name: value for name, value in options.items() if hasattr(CPUTargetOptions, name)}
    return {}


inlined = numba.njit(
    forceinline=True, error_model="numpy", **_those_known(no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
)


@intrinsic
def as_float(_: Any, bits: Any) -> Any:
    return f32(i32), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(f32))


@intrinsic
def as_bits(_: Any, value: Any) -> Any:
    return i32(f32), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(i32))


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    """`max` in the type of `a`, without the cost of compiling the builtin."""
    return a(a, a), lambda _, builder, __, args: builder.select(builder.icmp_signed(">", *args), *args)


@intrinsic
def smaller(_: Any, a: Any, b: Any) -> Any:
    return a(a, a), lambda _, builder, __, args: builder.select(builder.icmp_signed("<", *args), *args)


@intrinsic
def count_ones(_: Any, bits: Any) -> Any:
    return bits(bits), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def accumulate(_: Any, total: Any, term: Any) -> Any:
    """An addition that may be reordered, so that a sum can be vectorized."""
    return total(total, total), lambda _, builder, __, args: builder.fadd(*args, flags=["reassoc"])


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, fused if the CPU can: only for results that are exact."""
    flags = ["contract"]
    return a(a, a, a), lambda _, builder, __, args: builder.fadd(
        builder.fmul(*args[:2], flags=flags), args[2], flags=flags
    )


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


@inlined
def to_float(bits: Any, element: Element) -> Any:
    if element.mantissa_bits == 0:
        return f32(bits)
    if element.bias == 127:
        return as_float(bits << (32 - element.bits))
    magnitude = bits & ((1 << (element.bits - 1)) - 1)
    if _has_float16() and element.bias <= 15:  # then the code fits inside a float16, subnormals and all
        shift = 10 - element.mantissa_bits
        half = i16(bits << shift) & (-0x8000 | ((1 << (element.bits - 1)) - 1) << shift)
        return _from_float16(half) * f32(1 << (15 - element.bias))
    normal = as_float((magnitude << (23 - element.mantissa_bits)) + ((127 - element.bias) << 23))
    # A subnormal read as a normal has a leading 1 too many. This takes it out, is larger for any true normal,
    # and meets no float32 denormal, which some CPUs are slow at.
    subnormal = normal - as_float((128 - element.bias) << 23) + normal
    return as_float(smaller(as_bits(normal), as_bits(subnormal)) | (bits & _SIGN))


@inlined
def from_float(value: Any, element: Element) -> Any:
    """Round to nearest even. Codes saturate; wider ones overflow to infinity."""
    bits = as_bits(value)
    if element.bits == 32:
        return bits
    if element.bias == 127:
        return i32(i32(bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    if element.mantissa_bits == 0:
        # Adding 1.5 * 2^23 leaves the rounded integer in the low bits. Past 2^22 the bits still order as the value.
        shifted = as_bits(value + f32(12582912))
        lowest, highest = 0x4B400000 - element.max_code - 1, 0x4B400000 + element.max_code
        return i32(smaller(larger(shifted, lowest), highest) - 0x4B400000)
    if _has_float16() and element.bits == 16:
        return i32(_to_float16(value))
    dropped = 23 - element.mantissa_bits
    last_code = element.max_code + (element.bits > 8)
    magnitude = smaller(i32(bits & ~_SIGN), (last_code << dropped) + ((127 - element.bias) << 23))
    smallest_normal = (128 - element.bias) << 23
    exponent = larger(i32(magnitude & 0x7F800000), smallest_normal)
    # The last bit of `anchor` is worth one step of the target, so the addition rounds and counts the steps.
    anchor = i32(exponent + (dropped << 23))
    steps = as_bits(as_float(magnitude) + as_float(anchor)) - anchor
    code = i32(steps + (i32(exponent - smallest_normal) >> dropped))
    if element.fnuz and code == 0:
        return code
    return i32(code | ((bits >> (32 - element.bits)) & -(1 << (element.bits - 1))))


def finite_test(element: Element) -> tuple[Any, Any, int]:
    """`(bits ^ flip) & mask <= limit` holds for exactly the finite codes."""
    kind = BITS[element.itemsize].type
    top = (1 << (element.bits - 1)) - 1
    return (kind(-1), kind(-1), top - 1) if element.fnuz else (kind(0), kind(top), element.max_code)
