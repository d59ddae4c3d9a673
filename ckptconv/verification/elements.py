"""Comparing each element of a matrix or tensor with its source's, within what its format allows."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ckptconv.checkpoint.bands import BandReader, Segment, band_shape, runs_along_rows, segments_of, spans
from ckptconv.checkpoint.plain import CHUNK_BYTES, read_plain
from ckptconv.errors import Code, Fault
from ckptconv.formats.dialect import Dialect
from ckptconv.formats.layer import Layer, Matrix, Piece
from ckptconv.kernels import cpu
from ckptconv.kernels.interface import LARGEST_BAND, Device, Grid, HostArray
from ckptconv.kernels.rounding import (
    Dither,
    Spread,
    Survey,
    Survival,
    added,
    aim,
    clip,
    may_hide_an_update,
    sample_runs,
)
from ckptconv.kernels.scales import divisors, is_power_of_two, widen
from ckptconv.model.groups import expert_of, fused_name
from ckptconv.schemes import E4M3, F32, FP4, INT8, PER_TENSOR, TABLES, Block, Element
from ckptconv.storage.headers import Tensor
from ckptconv.verification.passes import UNIT_BYTES, Unit

SAME_MODEL = "check that CKPT is the conversion, and --against what it was made from; if so, convert it again"
_NOT_ROUNDED = (
    f"{SAME_MODEL}. AWQ and other tools' smoothing move weights on purpose, as does calibrated rounding that left no "
    "record: judge those with `ckptconv eval`"
)
_BF16_SLACK = 2.0**-7  # tools that divide in BF16 round twice
_OFFSET_STEPS = 1.25  # with a zero point, those roundings are of the code, which is large where the value is not
_FP4_SLOPE = 0.15  # with half of its smallest step, this reaches from 5 to the codes on either side
_HALF_A_TABLE_STEP = 0.2  # of the widest in NF4 or FP4, with room for a scale that is quantized too
_LARGEST_GAIN = 0.0125  # a scale that is rounded up to BF16, and comes from a peak in BF16, is off by less
_TINY = 2.0**-23  # tools floor their scales about here, which flushes smaller blocks to zero


class Bound(NamedTuple):
    """An element may be `of_scale * scale + relative * |source|` from its source."""

    of_scale: float
    relative: float
    headroom: float = np.inf  # a scale counts for at most this many times the source's peak, or any could hide a block


def bound_of(layer: Layer, source: Layer, dialect: Dialect) -> Bound:
    element = layer.element
    if layer.scheme is None:
        return _float_bound(element, source)
    if element in TABLES.values():
        return Bound(_HALF_A_TABLE_STEP, _BF16_SLACK)
    half_step = element.min_value / 2 * 1.02
    if element.is_integer:
        # A scale recovered from deq_scale is itself up to 0.6% off.
        return Bound(half_step, _BF16_SLACK * (1 if "scale" in layer.parts else 2), 4 / element.max_value)
    if element == FP4:
        return Bound(half_step, _FP4_SLOPE + _BF16_SLACK, 1)
    rounding = _last_place(element) if dialect.rounds_scales_down else _last_place(element) / 2
    return Bound(half_step, rounding + _BF16_SLACK, 2**-5 / element.min_value)


def _float_bound(element: Element, source: Layer) -> Bound:
    """Equal; or, from another type, within a rounding of the value and one of any scale."""
    if source.scheme is None and element in (source.element, F32):
        return Bound(0, 0)
    roundings = 4 if element == F32 else 2 if source.scheme else 1
    return Bound(element.min_value / 2, roundings * _last_place(element) / 2 * 1.01)


def _last_place(element: Element) -> float:
    """The largest step between neighbouring values, as a share of them."""
    return 2.0**-element.mantissa_bits


def plain_units(found: Tensor, wanted: Tensor, factors: Tensor | None = None) -> list[Unit]:
    runs = spans(range(found.nbytes), UNIT_BYTES)
    return [Unit("against", 2 * len(span), partial(_compare_plain, found, wanted, factors, span)) for span in runs]


def _compare_plain(
    found: Tensor, wanted: Tensor, factors: Tensor | None, span: range, reader: BandReader
) -> Iterator[Fault]:
    for chunk in spans(span, CHUNK_BYTES):
        ours, theirs = (reader.device.host_buffer(slot, (1, len(chunk)), INT8)[0] for slot in ("found", "wanted"))
        reader.files.read_flat(found, chunk.start, ours)
        read_plain(reader, wanted, found.dtype, chunk.start, theirs, factors)
        if not np.array_equal(ours, theirs):
            at = (chunk.start + int(np.flatnonzero(ours != theirs)[0])) // max(found.itemsize, 1)
            message = f"{found.name} differs from the source's, first at element {at}"
            yield Fault(Code.VALUE_MISMATCH, found.name, message, _NOT_ROUNDED)
            return


def linear_units(found: Piece, wanted: Piece, dialect: Dialect) -> Iterator[Unit]:
    ours, theirs = found.layer, wanted.layer
    is_plain = ours.scheme is None and theirs.scheme is None and len(ours.shape) == len(theirs.shape) == 2
    if is_plain and wanted.is_as_stored:
        yield from plain_units(ours.weight, theirs.weight)
        return
    bound = bound_of(ours, theirs, dialect)
    if not wanted.is_as_stored and ours.scheme is None:
        bound = Bound(ours.element.min_value / 2, _last_place(ours.element))
    row_bytes = ours.weight.nbytes // ours.rows + theirs.weight.nbytes // theirs.rows
    scheme, start = ours.scheme, 0
    may_hold_update = scheme and scheme.element.is_code and (theirs.updates or may_hide_an_update(theirs.scheme))
    for segment in segments_of([found], 0, found.rows):
        dither = ours.dither((found.start + start) // ours.matrix_rows) if may_hold_update else None
        side = segment.matrix.block.rows if segment.matrix.block.rows < segment.matrix.rows else 1
        height = segment.rows if ours.transposed else max(UNIT_BYTES // max(row_bytes, 1) // side, 1) * side
        for span in spans(range(segment.rows), height):
            comparison = _Comparison(found.name, segment, wanted, start, span, bound, dither)
            yield Unit("against", len(span) * row_bytes, comparison.run)
        start += segment.rows


def _is_uniform(reader: BandReader, matrix: Matrix) -> bool:
    """Whether its tall blocks are several, and all have one scale, which then need not suit each of them."""
    if matrix.block.rows == 1:
        return False
    scales = reader.grid(matrix, range(matrix.rows), range(matrix.cols)).scales
    return bool(scales.size > 1 and scales.min() == scales.max())


def _common_factor(found: HostArray, wanted: HostArray, element: Element) -> float | None:
    """The factor between two bands, if one explains nearly all of their difference.

    Where the source lies on a grid, a scale that is a few percent off leaves each weight within half a step.
    """
    ours, theirs = (sample_runs(band, PER_TENSOR).ravel() for band in (found, wanted))
    exact = widen(theirs, element.dtype).astype(np.float64)
    errors = ours - exact
    size, along, whole = (
        float(np.einsum("i,i", *pair)) for pair in ((exact, exact), (errors, exact), (errors, errors))
    )
    return 1 + along / size if abs(along) > _LARGEST_GAIN * size and along**2 > 0.8 * whole * size else None


class _Comparison:
    """Rows `span` of a segment, whose first row is row `start` of the source's linear."""

    def __init__(
        self, name: str, segment: Segment, wanted: Piece, start: int, span: range, bound: Bound, dither: Dither | None
    ) -> None:
        """`dither` is that of the segment's matrix, if it may have been rounded by chance."""
        self._name, self._start, self._bound, self._dither = name, start, bound, dither
        self._source_scheme = wanted.layer.scheme
        self._segment, self._sources, self._span = segment, segments_of([wanted], start, start + segment.rows), span
        matrix, source = segment.matrix, self._sources[0].matrix
        both_transposed = all(each.weight.transposed and runs_along_rows(each) for each in (matrix, source))
        self._is_flipped = both_transposed and segment.rows == matrix.rows == source.rows and not wanted.transforms
        if self._is_flipped:  # read both as they lie
            self._segment, self._span = Segment(matrix.flipped(), 0, matrix.cols), range(matrix.cols)
            self._sources = [Segment(source.flipped(), 0, matrix.cols)]
            self._dither = dither and dither.flipped()

    def run(self, reader: BandReader) -> Iterator[Fault]:
        matrix, device = self._segment.matrix, reader.device
        block = matrix.block
        fits_a_band = block.rows * min(block.cols, matrix.cols) <= LARGEST_BAND
        whole = block if fits_a_band and self._segment.start % block.rows == 0 else None
        shape = band_shape([matrix, *(source.matrix for source in self._sources)], whole, device.band_elements)
        has_one_scale = matrix.scale is not None and (block == PER_TENSOR or _is_uniform(reader, matrix))
        is_capped = whole and matrix.scale and (block == PER_TENSOR or not has_one_scale)
        second = reader.second_level(matrix)
        floor = max(_TINY, E4M3.min_value * second.multiplier) if second and matrix.packing else _TINY
        kept = original = 0.0
        survival, spread = Survival(), Spread()
        for rows, cols, bits in reader.decoded([self._segment], self._span, shape, F32):
            found, (values, element) = bits.view(np.float32), reader.values(self._sources, rows, cols)
            peaks = device.peaks(values, element, block) if is_capped else None
            grid = self._grid(reader, rows, cols)
            slack = self._slack(grid, peaks if min(block.cols, matrix.cols) <= shape[1] else None, floor)
            wanted, wanted_element = self._clipped(device, values, element, grid)
            misses = cpu.count_misses(found, wanted, wanted_element, slack, self._bound.relative)
            if not device.stayed_finite():
                raise reader.non_finite(self._sources, rows, cols, F32)
            is_symmetric = grid.zero_points is None or not grid.zero_points.any()
            if self._dither and is_symmetric and (matrix.packing or grid.scales.min() >= 0):
                grid = Grid(divisors(grid.scales), grid.block)
                survey = Survey(device, values, element, grid, matrix.element)
                update = survey.update(is_own_grid=False)
                spread = added(spread, (update or survey).spread)
                survival = added(survival, update.survival(bits, F32)) if update else survival
                if misses:
                    aimed = device.buffer("aimed", found.shape, F32)
                    dither = self._dither.at(self._segment.start + rows.start, cols.start)
                    aim(wanted, wanted_element, grid, matrix.element, dither, found, aimed.view(np.float32))
                    wanted, wanted_element = aimed, F32
                    misses = cpu.count_misses(found, wanted, wanted_element, slack, self._bound.relative)
            if misses:
                yield self._mismatch(found, widen(wanted, wanted_element.dtype), slack, rows, cols)
                return
            is_first = rows.start == self._span.start and cols.start == 0
            if (
                is_first
                and self._has_free_scales(grid, has_one_scale)
                and (gain := _common_factor(found, wanted, wanted_element))
            ):
                message = f"{self._name} is {gain:.3f} times the source's, as if its scales were off by that much"
                yield Fault(Code.VALUE_MISMATCH, self._name, message, _NOT_ROUNDED)
                return
            if has_one_scale:
                kept += float(np.abs(found[0]).sum())
                original += float(np.abs(widen(values[0], element.dtype)).sum())
        if kept < original / 2 and original > _TINY * matrix.cols:  # one huge scale would excuse any loss
            message = f"{self._name} has lost most of the source's magnitude"
            yield Fault(Code.VALUE_MISMATCH, self._name, message, _NOT_ROUNDED)
        if survival.is_erased(spread):
            message = f"{self._name} is lightly tuned in the source, and rounding to nearest has undone much of that"
            yield Fault(
                Code.UPDATE_ERASED, self._name, message, "run `ckptconv convert SRC OUT --like RELEASE`, which keeps it"
            )

    def _grid(self, reader: BandReader, rows: range, cols: range) -> Grid:
        """The band's scales, with the first of their blocks at its top."""
        start = self._segment.start
        grid = reader.grid(self._segment.matrix, range(start + rows.start, start + rows.stop), cols)
        if not grid.first_row:
            return grid
        scales = grid.scales[(grid.first_row + np.arange(len(rows))) // grid.block.rows]
        return Grid(scales, Block(1, grid.block.cols), 0, grid.zero_points)

    def _clipped(self, device: Device, values: HostArray, element: Element, grid: Grid) -> tuple[HostArray, Element]:
        """A 4-bit scale is often chosen to clip a group's largest weights, for finer steps among the others."""
        matrix = self._segment.matrix
        if not matrix.packing or grid.block.rows > 1 or (grid.zero_points is not None and grid.zero_points.any()):
            return values, element
        out = device.buffer("clipped", (len(values), values.shape[1]), F32)
        clip(values, element, grid, matrix.element, out.view(np.float32))
        return out, F32

    def _slack(self, grid: Grid, peaks: HostArray | None, floor: float) -> Grid:
        """The part of the bound that follows the scale. `peaks` are the source's, if the band holds whole blocks."""
        scales = np.abs(grid.scales)
        if peaks is not None and grid.block == self._segment.matrix.block:
            scales = np.minimum(scales, peaks * np.float32(self._bound.headroom) + np.float32(floor))
        is_offset = grid.zero_points is not None and grid.zero_points.any()
        return Grid(scales * np.float32(_OFFSET_STEPS if is_offset else self._bound.of_scale), grid.block)

    def _has_free_scales(self, grid: Grid, has_one_scale: bool) -> bool:
        """Whether its scales could follow the source's. A shared one, or a power of two, may just miss them."""
        ours, theirs = self._segment.matrix.scheme, self._source_scheme
        if ours is None or ours.packing or not ours.element.is_code or is_power_of_two(grid.scales).all():
            return False
        is_shared = has_one_scale and (fused_name(self._name) != self._name or expert_of(self._name) is not None)
        return not is_shared or (theirs is not None and (theirs.element, theirs.block) == (ours.element, ours.block))

    def _mismatch(self, found: HostArray, wanted: HostArray, slack: Grid, rows: range, cols: range) -> Fault:
        grid_rows, grid_cols = (np.arange(size) // side for size, side in zip(found.shape, slack.block, strict=True))
        allowed = slack.scales[grid_rows][:, grid_cols] + np.float32(self._bound.relative) * np.abs(wanted)
        at = np.unravel_index(np.argmax(np.abs(found - wanted) - allowed), found.shape)
        row, col = (cols[at[1]], rows[at[0]]) if self._is_flipped else (rows[at[0]], cols[at[1]])
        message = (
            f"{self._name}[{self._start + row}, {col}] is {found[at]:.4g}, but {wanted[at]:.4g} in the source; "
            f"its format allows a difference of {allowed[at]:.2g}"
        )
        return Fault(Code.VALUE_MISMATCH, self._name, message, _NOT_ROUNDED)
