"""The CPU device."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ckptconv.kernels.interface import BITS, Grid, HostArray, Slots
from ckptconv.kernels.scales import all_finite, choose_scales
from ckptconv.schemes import F32, Block, Element, Packing, Scheme

# Loops for these widths are compiled apart: with a constant trip count they have no set-up cost per block.
_UNROLLED_WIDTHS = (16, 32, 128)
_CACHE_LINE = 64
_loading = threading.Lock()


@functools.cache
def _build(factory: str, *variant: object) -> Callable[..., Any]:
    from ckptconv.kernels import cpu_loops  # Numba takes 0.2 s to import, which plain copies need not wait for

    return getattr(cpu_loops, factory)(*variant)  # type: ignore[no-any-return]


def _loop(factory: str, *variant: object) -> Callable[..., Any]:
    with _loading:
        return _build(factory, *variant)


def _width(block: Block) -> int:
    return block.cols if block.cols in _UNROLLED_WIDTHS else 0


def _aligned_bytes(size: int) -> HostArray:
    padded = np.empty(size + _CACHE_LINE, np.int8)
    start = -padded.ctypes.data % _CACHE_LINE
    return padded[start : start + size]


def transpose(data: HostArray, out: HostArray) -> None:
    _loop("transpose_loop")(data, out)


def count_misses(found: HostArray, wanted: HostArray, element: Element, slack: Grid, relative: float) -> int:
    """How many float32 values are further from the wanted ones than `slack + relative * |wanted|`."""
    return int(_loop("misses_loop", element)(found, wanted, slack.scales, *slack.block, np.float32(relative)))


def add_row_sums(codes: HostArray, sums: HostArray) -> None:
    _loop("row_sums_loop")(codes, sums)


class Cpu:
    """See `Device`."""

    band_elements = 1 << 20  # stays in cache from read to write, and is long enough to amortize the Python around it

    def __init__(self) -> None:
        self._slots = Slots(_aligned_bytes, BITS)
        self._finite = True

    def host_buffer(self, slot: str, shape: tuple[int, int], element: Element) -> HostArray:
        return self._slots(slot, shape, element.itemsize)  # type: ignore[no-any-return]

    buffer = host_buffer

    def upload(self, array: HostArray, slot: str | None = None) -> HostArray:
        return array

    def download(self, array: HostArray, slot: str | None = None) -> HostArray:
        return array

    def unpack(self, packed: HostArray, packing: Packing, out: HostArray) -> None:
        _loop("unpack_loop", packing)(packed, out)

    def multiply(self, values: HostArray, factors: HostArray) -> None:
        floats = values.view(np.float32)
        floats *= factors

    def decode(self, codes: HostArray, source: Element, grid: Grid, out: HostArray, target: Element) -> None:
        loop = _loop("rescale_loop", source, target, _width(grid.block), grid.zero_points is not None)
        zeros = grid.scales if grid.zero_points is None else grid.zero_points
        self._finite &= loop(codes, grid.scales, zeros, out, *grid.block, grid.first_row)
        # A NaN product can round to a finite BF16 bit pattern, so the loop's own test would miss it.
        self._finite &= all_finite(grid.scales.view(np.int32), F32)

    encode = decode  # the loop divides when the target is a code

    def peaks(self, values: HostArray, source: Element, block: Block, *, positive: bool = False) -> HostArray:
        peaks = np.zeros(block.grid(*values.shape), np.int32)
        self._finite &= _loop("peaks_loop", source, _width(block), positive)(values, peaks, *block)
        return peaks.view(np.float32)

    def quantize(self, values: HostArray, source: Element, scheme: Scheme, out: HostArray) -> HostArray:
        scales = choose_scales(self.peaks(values, source, scheme.block), scheme)
        self.encode(values, source, Grid(scales, scheme.block), out, scheme.element)
        return scales

    def stayed_finite(self) -> bool:
        finite, self._finite = self._finite, True
        return finite
