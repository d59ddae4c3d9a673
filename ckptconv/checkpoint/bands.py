"""Reading a band of weights at a time, from any scheme and layout, into reused buffers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ckptconv.checkpoint.damage import CODE_SAMPLE, check_not_codes, check_scales, not_finite, overflow
from ckptconv.errors import CkptconvError
from ckptconv.formats.layer import Factor, Matrix, Piece, Transform, Update
from ckptconv.kernels import cpu
from ckptconv.kernels.interface import (
    BITS,
    LARGEST_BAND,
    UNIT_GRID,
    Device,
    DeviceArray,
    Grid,
    HostArray,
    Scaled,
    Source,
    can_stay_codes,
)
from ckptconv.kernels.scales import SecondLevel, all_finite, widen
from ckptconv.schemes import F32, INT8, PER_TENSOR, WHOLE, Block, Element
from ckptconv.storage.headers import Tensor
from ckptconv.storage.windows import Reader, Window


class Segment(NamedTuple):
    """A run of a stored matrix's rows."""

    matrix: Matrix
    start: int
    rows: int
    transforms: tuple[Transform, ...] = ()  # those of the piece that it is a run of
    row_in_piece: int = 0  # of its first

    @property
    def is_as_stored(self) -> bool:
        return not (self.transforms or self.matrix.updates)


def segments_of(pieces: Sequence[Piece], start: int, stop: int) -> list[Segment]:
    """Where rows `start:stop` of the pieces, laid end to end, are stored."""
    segments, top = [], 0
    for piece in pieces:
        row, end, height = max(start - top, 0), min(stop - top, piece.rows), piece.layer.matrix_rows
        while row < end:
            index, within = divmod(piece.start + row, height)
            count = min(height - within, end - row)
            segments.append(Segment(piece.layer.matrix(index), within, count, piece.transforms, row))
            row += count
        top += piece.rows
        if top >= stop:
            break
    return segments


def spans(span: range, step: int) -> Iterator[range]:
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
    return ((band, across) for band in spans(rows, shape[0]) for across in spans(range(cols), shape[1]))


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


def stay_codes(segments: Sequence[Segment], block: Block) -> bool:
    """Whether the kernels can measure and encode these in such blocks, with no pass to decode them first."""
    matrix = segments[0].matrix
    is_possible = can_stay_codes(matrix.element, matrix.block, block)
    return is_possible and len(segments) == 1 and segments[0].is_as_stored and not matrix.zero_point


class Bands(ABC):
    """Decodes bands, wherever their bits are kept. For one thread; an array is valid until the next call."""

    def __init__(self, device: Device) -> None:
        self.device = device

    @abstractmethod
    def _bits(self, matrix: Matrix, rows: range, cols: range, element: Element) -> DeviceArray:
        """A rectangle of the stored weight, on the device."""

    @abstractmethod
    def _device_grid(self, matrix: Matrix, rows: range, cols: range) -> Grid:
        """The scales of a rectangle, on the device."""

    def _factors(self, tensor: Tensor) -> HostArray:
        """A transform's tensor, as float32. Only stored layers have transforms."""
        raise NotImplementedError

    def _update(self, update: Update, values: DeviceArray, rows: range, cols: range) -> None:
        """In place, on float32 values that are those `rows` and `cols` of their matrix. Likewise."""
        raise NotImplementedError

    @abstractmethod
    def non_finite(self, segments: Sequence[Segment], rows: range, cols: range, target: Element) -> CkptconvError:
        """Why a band that the kernels flagged is not finite."""

    def codes(self, matrix: Matrix, rows: range, cols: range) -> DeviceArray:
        """A rectangle's elements on the device, with a byte for each 4-bit code."""
        packing = matrix.packing
        if packing is None:
            return self._bits(matrix, rows, cols, matrix.element)
        byte_rows, byte_cols = (grid_span(rows, 2), cols) if packing.along_rows else (rows, grid_span(cols, 2))
        packed = self._bits(matrix, byte_rows, byte_cols, INT8)
        out = self.device.buffer("unpacked", (2 * len(byte_rows) if packing.along_rows else len(rows), len(cols)), INT8)
        self.device.unpack(packed, packing, out)
        return out[rows.start % 2 :][: len(rows)] if packing.along_rows else out

    def decode(self, segments: Sequence[Segment], rows: range, cols: range, out: DeviceArray, target: Element) -> None:
        """Write a band's weights into `out`. The device notes whether they are finite."""
        device = self.device
        if target != F32 and not all(it.is_as_stored for it in segments):  # so that they are rounded only once
            values, element = self.values(segments, rows, cols)
            device.decode(values, element, Grid(device.upload(UNIT_GRID.scales), PER_TENSOR), out, target)
            return
        for segment, own_rows, place in overlaps(segments, rows):
            matrix = segment.matrix
            grid = self._device_grid(matrix, own_rows, cols)
            device.decode(self.codes(matrix, own_rows, cols), matrix.element, grid, out[place], target)
            for update in matrix.updates:
                self._update(update, out[place], own_rows, cols)
            for transform in segment.transforms:
                first = segment.row_in_piece + own_rows.start - segment.start
                self._transform(transform, out[place], range(first, first + len(own_rows)), cols)

    def _transform(self, transform: Transform, values: DeviceArray, rows: range, cols: range) -> None:
        """In place, on float32 values that are those `rows` and `cols` of their piece."""
        factors = self._factors(transform.factors)
        own = factors[rows.start : rows.stop, None] if transform.axis == "rows" else factors[cols.start : cols.stop]
        self.device.multiply(values, own)

    def decoded(
        self,
        segments: Sequence[Segment],
        span: range,
        shape: tuple[int, int],
        target: Element,
        place: Callable[[range, range], DeviceArray] | None = None,
    ) -> Iterator[tuple[range, range, DeviceArray]]:
        """Each band of that shape: its rows, its columns and its finite weights, in a buffer or where `place` says."""
        for rows, cols in tiles(span, segments[0].matrix.cols, shape):
            out = place(rows, cols) if place else self.device.buffer("out", (len(rows), len(cols)), target)
            self.decode(segments, rows, cols, out, target)
            if not self.device.stayed_finite():
                raise self.non_finite(segments, rows, cols, target)
            yield rows, cols, out

    def values(self, segments: Sequence[Segment], rows: range, cols: range) -> tuple[DeviceArray, Element]:
        """A band's weights in a float type that holds them exactly."""
        first = segments[0]
        if len(segments) == 1 and first.matrix.scale is None and first.is_as_stored:
            own_rows = range(first.start + rows.start, first.start + rows.stop)
            return self._bits(first.matrix, own_rows, cols, first.matrix.element), first.matrix.element
        out = self.device.buffer("values", (len(rows), len(cols)), F32)
        self.decode(segments, rows, cols, out, F32)
        return out, F32


class _LowRankFactors:
    """Reads an update's matrices as float32, and keeps the latest."""

    def __init__(self, files: Reader) -> None:
        self._files, self._recent, self._whole = files, dict[Factor, HostArray](), dict[Tensor, HostArray]()

    def __call__(self, factor: Factor) -> HostArray:
        if factor not in self._recent:
            self._recent = dict([*self._recent.items()][-3:]) | {factor: self._read(factor)}
        return self._recent[factor]

    def _read(self, factor: Factor) -> HostArray:
        tensor, start, shape, steps = factor
        if min(steps) == 1:
            bits = self._files.bits(tensor, start, 1 + (shape[0] - 1) * steps[0] + (shape[1] - 1) * steps[1])
        else:  # each expert's is spread over the whole tensor
            if tensor not in self._whole:
                self._whole = dict([*self._whole.items()][-1:]) | {tensor: self._files.bits(tensor)}
            bits = self._whole[tensor][start:]
        own = np.ndarray(shape, bits.dtype, bits, 0, [step * bits.itemsize for step in steps])
        values = widen(np.ascontiguousarray(own), tensor.dtype)
        if not np.isfinite(values).all():
            raise not_finite(tensor.name)
        return values


class BandReader(Bands):
    """Bands from a checkpoint's files."""

    def __init__(self, device: Device, *, sequential: bool = True) -> None:
        super().__init__(device)
        self.files = Reader(sequential=sequential)
        self._recent_factors: dict[Tensor, HostArray] = {}
        self._low_rank = _LowRankFactors(self.files)

    def stored(self, window: Window, rows: range, cols: range, element: Element, slot: str = "in") -> HostArray:
        """A rectangle's bits, in host memory, `[out, in]` whichever way it is stored."""
        out = self.device.host_buffer(slot, (len(rows), len(cols)), element)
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
        if second := self.second_level(matrix):
            scales = second.applied_to(scales)
        zero_points = matrix.zero_point and self.small(matrix.zero_point, *span)
        return Grid(scales, block, rows.start % block.rows if block.rows < WHOLE else 0, zero_points)

    def second_level(self, matrix: Matrix) -> SecondLevel | None:
        if matrix.second_scale is None:
            return None
        tensor, position, effect = matrix.second_scale
        return SecondLevel(self.floats(tensor, position, 1)[0], effect)

    def sound_grid(self, matrix: Matrix, rows: range, cols: range) -> Grid:
        """`grid`, refusing scales that are zero or negative where that is damage. It may read the codes."""
        grid = self.grid(matrix, rows, cols)
        if matrix.scale and matrix.scheme:
            name = matrix.scale.tensor.name
            check_scales(name, matrix.scheme, grid, lambda: self.device.download(self.codes(matrix, rows, cols)))
        return grid

    def to_requantize(
        self, segments: Sequence[Segment], rows: range, cols: range, block: Block
    ) -> tuple[DeviceArray, Source]:
        """The stored codes if they can `stay_codes`, and else their `values`."""
        if not stay_codes(segments, block):
            return self.values(segments, rows, cols)
        matrix, start, *_ = segments[0]
        own_rows = range(start + rows.start, start + rows.stop)
        grid = self.sound_grid(matrix, own_rows, cols)
        return self.codes(matrix, own_rows, cols), Scaled(matrix.element, grid)

    def _bits(self, matrix: Matrix, rows: range, cols: range, element: Element) -> DeviceArray:
        bits = self.stored(matrix.weight, rows, cols, element)
        if matrix.scale is None and rows.start == cols.start == 0:
            check_not_codes(matrix.name, bits.reshape(-1)[:CODE_SAMPLE], element)
        return self.device.upload(bits, "in")

    def _device_grid(self, matrix: Matrix, rows: range, cols: range) -> Grid:
        scales, block, first_row, zeros = self.sound_grid(matrix, rows, cols)
        return Grid(self.device.upload(scales), block, first_row, None if zeros is None else self.device.upload(zeros))

    def _factors(self, tensor: Tensor) -> HostArray:
        recent = self._recent_factors
        if tensor not in recent:
            if len(recent) > 1:  # a layer has at most two, of its rows and of its columns
                del recent[next(iter(recent))]
            recent[tensor] = self.floats(tensor)
        return recent[tensor]

    def _update(self, update: Update, values: DeviceArray, rows: range, cols: range) -> None:
        own = range(max(rows.start, update.start) - update.start, min(rows.stop, update.stop) - update.start)
        if not own:
            return
        values = values[own.start + update.start - rows.start :][: len(own)]
        left, right = self._low_rank(update.left)[own.start : own.stop], self._low_rank(update.right)
        self.device.add_product(values, left, np.ascontiguousarray(right[:, cols.start : cols.stop]), update.scale)
        if update.then:
            self._transform(update.then, values, own, cols)

    def non_finite(self, segments: Sequence[Segment], rows: range, cols: range, target: Element) -> CkptconvError:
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
    return matrix.packing is None and matrix.block.rows > 1 and not matrix.updates
