"""The CPU device."""

from __future__ import annotations

import functools

import numpy as np

from ckptconv.kernels.cpu_linker import run
from ckptconv.kernels.interface import (
    BITS,
    SEARCH_LANES,
    UNIT_GRID,
    Cells,
    Grid,
    HostArray,
    Scaled,
    Slots,
    Source,
    can_stay_codes,
)
from ckptconv.kernels.search import RUN, Search
from ckptconv.schemes import F32, WHOLE, Block, Element, Packing, Scheme

# Loops for these widths are compiled apart: with a constant trip count they have no set-up cost per block.
_UNROLLED_WIDTHS = (16, 32, 64, 128)
_CACHE_LINE = 64


def unrolled_width(block: Block) -> int:
    return block.cols if block.cols in _UNROLLED_WIDTHS else 0


@functools.cache
def _cells(block: Block, source_block: Block | None) -> tuple[Cells, int]:
    """With their width."""
    if source_block is None:
        return Cells(unrolled_width(block)), block.cols
    cell = Block(1, min(block.cols, source_block.cols))
    counts = (0 if cell.cols < it.cols == WHOLE else it.cols // cell.cols for it in (block, source_block))
    return Cells(unrolled_width(cell), *counts), cell.cols


def _placing(band: HostArray, source: Source, block: Block) -> tuple[Element, Cells, tuple[HostArray | int, ...]]:
    """What a loop is compiled for, and its last arguments."""
    if isinstance(source, Scaled):
        element, under = source
        assert can_stay_codes(element, under.block, block)
        _check_fit(band, band, under)
        cells, width = _cells(block, under.block)
    else:
        element, under = source, UNIT_GRID
        cells, width = _cells(block, None)
    return element, cells, (block.rows, width, under.scales, under.block.rows, under.first_row)


def _check_fit(data: HostArray, out: HostArray, grid: Grid) -> None:
    """The loops check no bounds."""
    rows, cols = data.shape
    assert out.shape == data.shape and grid.scales.shape == grid.block.grid(grid.first_row + rows, cols)


def _aligned_bytes(size: int) -> HostArray:
    padded = np.empty(size + _CACHE_LINE, np.int8)
    start = -padded.ctypes.data % _CACHE_LINE
    return padded[start : start + size]


def choose_scales(peaks: HostArray, scheme: Scheme) -> HostArray:
    """The smallest storable scales that clip nothing; 1 for an all-zero block."""
    scales = np.array(peaks, np.float32, order="C")
    run(("scales_loop", scheme.element, *scheme.scale_rounding), scales.reshape(1, -1))
    return scales


def transpose(data: HostArray, out: HostArray, first: int = 0) -> None:
    """`out[i, first + j] = data[j, i]`, for each row of `out`."""
    run(("transpose_loop", data.itemsize), data, out, first)


def pack(codes: HostArray, packing: Packing, out: HostArray) -> None:
    """The reverse of `Device.unpack`."""
    assert codes.size == 2 * out.size
    run(("pack_loop", packing), codes, out)


def count_misses(found: HostArray, wanted: HostArray, element: Element, slack: Grid, relative: float) -> int:
    """How many float32 values are further from the wanted ones than `slack + relative * |wanted|`."""
    _check_fit(wanted, found, slack)
    share = np.array([[relative]], np.float32)
    return run(("misses_loop", element), found, wanted, slack.scales, share, *slack.block)


def add_row_sums(codes: HostArray, sums: HostArray) -> None:
    run(("row_sums_loop",), codes, sums[None])


def add_squares(
    values: HostArray, source: Source, codes: HostArray, target: Element, grid: Grid, rows: range, sums: HostArray
) -> None:
    """Add up the squared errors and the squared weights of some `rows` of `codes`, whose sources are `values`."""
    element, cells, places = _placing(codes, source, grid.block)
    variant = "squares_loop", element, target, cells._replace(width=0)
    run(variant, values, codes, grid.scales, sums[None], rows.start, rows.step, *places)


def add_changes(before: HostArray, first: Element, after: HostArray, second: Element, sums: HostArray) -> None:
    """Add up how many values differ, the squares of their differences, and the squares of the first's values."""
    assert before.shape == after.shape
    run(("changes_loop", first, second), before, after, sums[None])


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

    def runs(self, array: HostArray, places: HostArray, length: int) -> tuple[HostArray, HostArray]:
        return array, places

    def unpack(self, packed: HostArray, packing: Packing, out: HostArray) -> None:
        run(("unpack_loop", packing), packed, out)

    def multiply(self, values: HostArray, factors: HostArray) -> None:
        floats = values.view(np.float32)
        floats *= factors

    def add_product(self, values: HostArray, left: HostArray, right: HostArray, scale: float) -> None:
        assert values.shape == (len(left), right.shape[1]) and left.shape[1] == len(right)
        run(("product_loop",), values.view(np.float32), left, right, np.array([[scale]], np.float32))

    def decode(self, codes: HostArray, source: Element, grid: Grid, out: HostArray, target: Element) -> None:
        _check_fit(codes, out, grid)
        scales, block, first_row, zeros = grid
        variant = "decode_loop", source, target, unrolled_width(block), zeros is not None
        self._finite &= bool(run(variant, codes, scales, scales if zeros is None else zeros, out, *block, first_row))

    def encode(self, values: HostArray, source: Source, grid: Grid, out: HostArray, target: Element) -> None:
        _check_fit(values, out, grid)
        element, cells, places = _placing(values, source, grid.block)
        run(("encode_loop", element, target, cells), values, grid.scales, out, grid.first_row, *places)

    def peaks(self, values: HostArray, source: Source, block: Block, *, side: int = 0) -> HostArray:
        peaks = np.empty(block.grid(*values.shape), np.float32)
        element, cells, places = _placing(values, source, block)
        self._finite &= bool(run(("peaks_loop", element, cells, side), values, peaks, *places))
        return peaks

    def search(self, groups: HostArray, source: Element, search: Search, peaks: HostArray, multiplier: float) -> None:
        assert peaks.size == len(groups)
        columns = self.buffer("columns", (groups.shape[1], min(len(groups), SEARCH_LANES)), source)
        work = self.buffer("search", (1, (RUN + 2 + 4 * len(search.trials)) * SEARCH_LANES), F32).view(np.float32)
        multipliers = np.array([[multiplier]], np.float32)
        run(("search_loop", source, search), groups, peaks.reshape(1, -1), multipliers, columns, work)

    def quantize(self, values: HostArray, source: Source, scheme: Scheme, out: HostArray) -> HostArray:
        scales = np.empty(scheme.block.grid(*values.shape), np.float32)
        element, cells, places = _placing(values, source, scheme.block)
        variant = "quantize_loop", element, scheme.element, cells, *scheme.scale_rounding
        self._finite &= bool(run(variant, values, scales, out, *places))
        return scales

    def stayed_finite(self) -> bool:
        finite, self._finite = self._finite, True
        return finite
