"""Arithmetic on scale grids and other small arrays, where NumPy is fast enough."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ckptconv.kernels.interface import BITS, HostArray
from ckptconv.schemes import E4M3, EXPONENT_DTYPES, SMALLEST_SCALE, Element, SecondScale

_NATIVE = {"F32": np.float32, "F16": np.float16, "I8": np.int8, "I32": np.int32}
_SMALLEST_EXPONENT_SCALE = 0x00400000  # 2^-127 is a float32 denormal


@functools.cache
def _e4m3_values() -> HostArray:
    magnitudes = [code * E4M3.min_value for code in range(8)] + [E4M3.value(code) for code in range(8, 127)] + [np.nan]
    return np.array(magnitudes + [-magnitude for magnitude in magnitudes], np.float32)


def widen(bits: HostArray, dtype: str) -> HostArray:
    """Stored scales, zero points or float weights as float32, exactly."""
    if dtype == "BF16":
        return np.left_shift(bits, 16, dtype=np.int32).view(np.float32)
    if dtype in EXPONENT_DTYPES:
        shifted = np.left_shift(bits.view(np.uint8), 23, dtype=np.int32)
        return np.maximum(shifted, _SMALLEST_EXPONENT_SCALE).view(np.float32)
    if dtype == E4M3.dtype:
        return _e4m3_values().take(bits.view(np.uint8))
    if dtype == "I64":  # Ascend keeps a float32's bits in the low half
        return bits.astype(np.int32).view(np.float32)
    values: HostArray = bits.view(_NATIVE[dtype]).astype(np.float32)
    if dtype == "F16" and (is_nan := np.isnan(values)).any():  # Arm would set a bit in a signalling one
        values.view(np.int32)[is_nan] = bits.view(np.int16)[is_nan].astype(np.int32) << 13 | 0x7F800000
    return values


def narrow(scales: HostArray, dtype: str) -> HostArray:
    """The stored bits of float32 values, rounded to nearest even. An exponent type takes only powers of two."""
    if dtype == "BF16":
        bits = scales.view(np.int32)
        rounded = np.where(np.isnan(scales), 0x7FC00000, bits + 0x7FFF + ((bits >> 16) & 1))
        return (rounded >> 16).astype(np.int16)
    if dtype in EXPONENT_DTYPES:
        return (scales.view(np.int32) >> 23).astype(np.int8)
    if dtype == E4M3.dtype:  # none is negative. A product this small has its bits where e4m3 has them, subnormals too
        return (((scales * np.float32(2.0**-120)).view(np.int32) + (1 << 19)) >> 20).astype(np.int8)
    with np.errstate(over="ignore"):
        stored: HostArray = scales.astype(_NATIVE[dtype])
    return stored.view(BITS[stored.itemsize])


class SecondLevel(NamedTuple):
    """The one number that all of a matrix's stored scales are multiplied or divided by."""

    value: np.float32
    effect: SecondScale

    @property
    def multiplier(self) -> float:
        return float(self.stored_as(SecondScale.MULTIPLIES).value)

    def stored_as(self, effect: SecondScale) -> SecondLevel:
        with np.errstate(all="ignore"):
            return self if effect is self.effect else SecondLevel(1 / self.value, effect)

    def doubled(self) -> SecondLevel:
        return self._replace(value=self.value * np.float32(2 if self.effect is SecondScale.MULTIPLIES else 0.5))

    def applied_to(self, stored: HostArray) -> HostArray:
        with np.errstate(all="ignore"):  # the kernels report what is not finite
            return stored * self.value if self.effect is SecondScale.MULTIPLIES else stored / self.value

    def taken_off(self, scales: HostArray) -> HostArray:
        """To within a float32 rounding, which storing them removes."""
        return scales / np.float32(self.multiplier)

    def nearest_storable(self, scales: HostArray) -> HostArray:
        stored = np.clip(np.nan_to_num(self.taken_off(scales)), 0, E4M3.max_value)
        return self.applied_to(widen(narrow(stored, E4M3.dtype), E4M3.dtype))


def divisors(scales: HostArray) -> HostArray:
    """Stored scales to divide by: one may be zero, over a block of zeros."""
    return np.where(scales != 0, scales, np.float32(SMALLEST_SCALE))


def is_power_of_two(scales: HostArray) -> HostArray:
    return np.frexp(scales)[0] == 0.5  # type: ignore[no-any-return]


def all_finite(bits: HostArray, element: Element) -> bool:
    sign = 1 << (element.bits - 1)
    if element.is_integer or element.bits < 8 or not bits.size:
        return True
    if element.fnuz:
        return bool(bits.min() != -sign)
    return bool(bits.max() <= element.max_code and bits.view(f"u{element.itemsize}").max() <= sign | element.max_code)
