"""Reading a band of weights at a time, from any scheme and layout, into reused buffers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ckptconv.checkpoint.damage import CODE_SAMPLE, check_not_codes, check_scales, not_finite, overflow
from ckptconv.errors import CkptconvError
from ckptconv.formats.layer import Matrix, Piece
from ckptconv.kernels import cpu
from ckptconv.kernels.interface import BITS, LARGEST_BAND, Device, DeviceArray, Grid, HostArray
from ckptconv.kernels.scales import all_finite, widen
from ckptconv.schemes import F32, INT8, PER_TENSOR, WHOLE, Block, Element
from ckptconv.storage.headers import Tensor
from ckptconv.storage.windows import Reader, Window

UNIT_GRID = Grid(np.ones((1, 1), np.float32), PER_TENSOR)


class Segment(NamedTuple):
    """A run of a stored matrix's rows."""

    matrix: Matrix
    start: int
    rows: int
    row_factors: tuple[Tensor, int] | None = None  # and the index of this run's first
    col_factors: Tensor | None = None

    @property
    def is_smoothed(self) -> bool:
        return self.row_factors is not None or self.col_factors is not None


def segments_of(pieces: Sequence[Piece], start: int, stop: int) -> list[Segment]:
    """Where rows `start:stop` of the pieces, laid end to end, are stored."""
    segments, top = [], 0
    for piece in pieces:
        row, end, height = max(start - top, 0), min(stop - top, piece.rows), piece.layer.matrix_rows
        while row < end:
            index, within = divmod(piece.start + row, height)
            count = min(height - within, end - row)
            row_factors = piece.row_factors and (piece.row_factors, row)
            segments.append(Segment(piece.layer.matrix(index), within, count, row_factors, piece.col_factors))
            row += count
        top += piece.rows
        if top >= stop:
            break
    return segments


def steps(span: range, step: int) -> Iterator[range]:
    for start in range(span.start, span.stop, step):
        yield range(start, min(start + step, span.stop))


def band_shape(matrices: Sequence[Matrix], whole: Block | None, budget: int) -> tuple[int, int]:
    """The height and width of bands that hold `whole` blocks and start on every matrix's block columns."""
    cols = matrices[0].cols
    row_step = whole.rows if whole and whole.rows < WHOLE else 1
    width = cols
    if row_step * cols > LARGEST_BAND:
        col_step = math.lcm(2, *(matrix.block.cols for matrix in matrices if matrix.block.cols < cols))
        width = min(cols, max(LARGEST_BAND // row_step // col_step, 1) * col_step)
    if any(matrix.weight.transposed for matrix in matrices):
        budget = LARGEST_BAND  # each stored row takes a system call, so make the runs long
    return max(min(budget, LARGEST_BAND) // width // row_step, 1) * row_step, width


def tiles(rows: range, cols: int, shape: tuple[int, int]) -> Iterator[tuple[range, range]]:
    """The rows and columns of each band of that shape."""
    return ((band, across) for band in steps(rows, shape[0]) for across in steps(range(cols), shape[1]))


def overlaps(segments: Sequence[Segment], rows: range) -> Iterator[tuple[Segment, range, slice]]:
    """Each segment that holds some of `rows`: which rows of its matrix, and where they go in the band."""
    top = 0
    for segment in segments:
        first, last = max(rows.start, top), min(rows.stop, top + segment.rows)
        if first < last:
            shift = segment.start - top
            yield segment, range(first + shift, last + shift), slice(first - rows.start, last - rows.start)
        top += segment.rows


def grid_span(span: range, side: int) -> range:
    return range(span.start // side, -(-span.stop // side))


class BandReader:
    """For one thread. An array that it returns is valid until its next call."""

    def __init__(self, device: Device, *, sequential: bool = True) -> None:
        self.device = device
        self.files = Reader(sequential=sequential)
        self._factors: dict[Tensor, HostArray] = {}

    def stored(self, window: Window, rows: range, cols: range, element: Element) -> HostArray:
        """A rectangle's bits, in host memory, `[out, in]` whichever way it is stored."""
        out = self.device.host_buffer("in", (len(rows), len(cols)), element)
        if window.transposed:
            for first, strip in self.files.strips(window, cols.start, rows.start, out.shape[::-1], out.dtype):
                cpu.transpose(strip, out, first)
        else:
            self.files.read(window, rows.start, cols.start, out)
        return out

    def small(self, window: Window, rows: range, cols: range) -> HostArray:
        """A rectangle of a scale or zero-point grid, as float32."""
        first, second = (cols, rows) if window.transposed else (rows, cols)
        bits = np.empty((len(first), len(second)), BITS[window.tensor.itemsize])
        self.files.read(window, first.start, second.start, bits)
        return widen(np.ascontiguousarray(bits.T) if window.transposed else bits, window.tensor.dtype)

    def floats(self, tensor: Tensor, first: int = 0, count: int | None = None) -> HostArray:
        return widen(self.files.bits(tensor, first, count), tensor.dtype)

    def grid(self, matrix: Matrix, rows: range, cols: range) -> Grid:
        """The scales of a rectangle, on the host; those of a float matrix are 1."""
        block = matrix.block
        if matrix.scale is None:
            return UNIT_GRID
        span = grid_span(rows, block.rows), grid_span(cols, block.cols)
        scales = self.small(matrix.scale, *span)
        if matrix.second_scale:
            tensor, index, divides = matrix.second_scale
            with np.errstate(all="ignore"):  # the kernel reports what is not finite
                scales = (np.divide if divides else np.multiply)(scales, self.floats(tensor, index, 1))
        zero_points = matrix.zero_point and self.small(matrix.zero_point, *span)
        return Grid(scales, block, rows.start % block.rows if block.rows < WHOLE else 0, zero_points)

    def sound_grid(self, matrix: Matrix, rows: range, cols: range) -> Grid:
        """`grid`, refusing scales that are zero or negative where that is damage. It may read the codes."""
        grid = self.grid(matrix, rows, cols)
        if matrix.scale and matrix.scheme:
            name = matrix.scale.tensor.name
            check_scales(name, matrix.scheme, grid, lambda: self.device.download(self.codes(matrix, rows, cols)))
        return grid

    def codes(self, matrix: Matrix, rows: range, cols: range) -> DeviceArray:
        """A rectangle's elements on the device, with 4-bit codes widened to 8."""
        device, packing = self.device, matrix.packing
        if packing is None:
            bits = self.stored(matrix.weight, rows, cols, matrix.element)
            if matrix.scale is None and rows.start == cols.start == 0:
                check_not_codes(matrix.name, bits.reshape(-1)[:CODE_SAMPLE], matrix.element)
            return device.upload(bits, "in")
        stored = (grid_span(rows, 2), cols) if packing.along_rows else (rows, grid_span(cols, 2))
        packed = device.upload(self.stored(matrix.weight, *stored, INT8), "in")
        height = 2 * len(stored[0]) if packing.along_rows else len(rows)
        out = device.buffer("unpacked", (height, len(cols)), INT8)
        device.unpack(packed, packing, out)
        return out[rows.start % 2 :][: len(rows)] if packing.along_rows else out

    def decode(self, segments: Sequence[Segment], rows: range, cols: range, out: DeviceArray, target: Element) -> None:
        """Write a band's weights into `out`."""
        device = self.device
        if target != F32 and any(segment.is_smoothed for segment in segments):
            values, element = self.values(segments, rows, cols)
            device.decode(values, element, Grid(device.upload(UNIT_GRID.scales), PER_TENSOR), out, target)
            return
        for segment, own_rows, place in overlaps(segments, rows):
            matrix = segment.matrix
            scales, block, first_row, zeros = self.sound_grid(matrix, own_rows, cols)
            grid = Grid(device.upload(scales), block, first_row, None if zeros is None else device.upload(zeros))
            device.decode(self.codes(matrix, own_rows, cols), matrix.element, grid, out[place], target)
            if segment.row_factors:
                first = segment.row_factors[1] + own_rows.start - segment.start
                device.multiply(out[place], self._factor(segment.row_factors[0])[first : first + len(own_rows), None])
            if segment.col_factors:
                device.multiply(out[place], self._factor(segment.col_factors)[cols.start : cols.stop])

    def _factor(self, tensor: Tensor) -> HostArray:
        if tensor not in self._factors:
            if len(self._factors) > 1:  # a layer has at most two, of its rows and of its columns
                del self._factors[next(iter(self._factors))]
            self._factors[tensor] = self.floats(tensor)
        return self._factors[tensor]

    def values(self, segments: Sequence[Segment], rows: range, cols: range) -> tuple[DeviceArray, Element]:
        """A band's weights in a float type that holds them exactly."""
        matrix, start, _, row_factors, col_factors = segments[0]
        if len(segments) == 1 and matrix.scale is None and row_factors is None and col_factors is None:
            return self.codes(matrix, range(start + rows.start, start + rows.stop), cols), matrix.element
        out = self.device.buffer("values", (len(rows), len(cols)), F32)
        self.decode(segments, rows, cols, out, F32)
        return out, F32

    def non_finite(self, segments: Sequence[Segment], rows: range, cols: range, target: Element) -> CkptconvError:
        """Why a band that the kernels flagged is not finite."""
        for segment, own_rows, _ in overlaps(segments, rows):
            matrix = segment.matrix
            grid = self.grid(matrix, own_rows, cols)
            for window, values in ((matrix.scale, grid.scales), (matrix.zero_point, grid.zero_points)):
                if window and values is not None and not np.isfinite(values).all():
                    return not_finite(window.tensor.name)
            if not matrix.packing:
                stored = self.stored(matrix.weight, own_rows, cols, matrix.element)
                if not all_finite(stored, matrix.element):
                    return not_finite(matrix.name)
        return overflow(segments[0].matrix.name, target)

    def close(self) -> None:
        self.files.close()


def runs_along_rows(matrix: Matrix) -> bool:
    """Whether the kernels stay fast on its transpose: they share a scale along a row, and unpack along one."""
    return matrix.packing is None and matrix.block.rows > 1
