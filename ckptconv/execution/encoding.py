"""Quantizing some rows of one matrix: choose scales, encode, and sample the error."""

from __future__ import annotations

import functools
import math
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ckptconv.checkpoint.bands import BandReader, Segment, band_shape, grid_span, spans, stay_codes, tiles
from ckptconv.checkpoint.damage import overflow
from ckptconv.errors import Code, refusal
from ckptconv.execution.band_loops import BandLoop
from ckptconv.execution.output import OpenOutput, read_bias
from ckptconv.execution.scale_choice import SharedPeaks, band_peaks, still_fit, strip_peaks
from ckptconv.formats.dialect import Writer
from ckptconv.formats.layer import Matrix
from ckptconv.kernels import cpu
from ckptconv.kernels.cpu import Cpu, choose_scales
from ckptconv.kernels.interface import Device, DeviceArray, Grid, HostArray, Source
from ckptconv.kernels.rounding import Dither, Survey, Survival, added, may_hide_an_update
from ckptconv.kernels.scales import divisors
from ckptconv.planning.plan import LayerJob
from ckptconv.schemes import F32, FLOATS, INT8, PER_TENSOR, Element

_BIAS_HEADROOM = 2.0**30  # of the 32 bits of `quant_bias`
_SAMPLED_ROWS = 16  # of each matrix
_SMALLEST_STRIDE = 8
_WIDEST = 16384
_LONGER_AS_CODES = 3  # a band of codes takes a third of the memory that it would with its float32 values
_RUINOUS_ERROR = {8: 0.15, 4: 0.25}  # by bits: FP8 has 3% wherever its range reaches, and NVFP4 has 9%
_NEGLIGIBLE = 2.0**-23  # the weights of a dead expert


@functools.cache
def _largest_scale(target: Element) -> np.float64:
    return np.float64(F32.max_value / target.max_value)


class ErrorSums(NamedTuple):
    """Over sampled weights. They add up across tasks, and the journal keeps them as a list."""

    squared_errors: float = 0.0
    squared_weights: float = 0.0
    whole: float = 0.0  # the rest are those of a `Survival`
    kept: float = 0.0
    variance: float = 0.0

    @property
    def survival(self) -> Survival:
        return Survival(self.whole, self.kept, self.variance)

    @property
    def relative_error(self) -> float:
        # The last digits follow the order of the sums, which differs between devices.
        return round(math.sqrt(self.squared_errors / self.squared_weights), 8) if self.squared_weights else 0.0


class _ErrorSample:
    """The error of a matrix, from a fixed sample of its rows taken as they pass."""

    def __init__(self, device: Device, target: Matrix) -> None:
        self._device, self._target = device, target
        self._stride = max(target.rows // _SAMPLED_ROWS, _SMALLEST_STRIDE)
        self._squares = np.zeros(2)
        self._survival = Survival()

    @property
    def sums(self) -> ErrorSums:
        return ErrorSums(*self._squares.tolist(), *map(float, self._survival))

    @property
    def is_ruined(self) -> bool:
        errors, weights = self._squares
        ruinous = _RUINOUS_ERROR[self._target.element.bits]
        return bool(errors > ruinous**2 * weights and weights > _NEGLIGIBLE**2 * _SAMPLED_ROWS * self._target.cols)

    def add_survival(self, survival: Survival) -> None:
        self._survival = added(self._survival, survival)

    def add(self, rows: range, values: DeviceArray, source: Source, codes: HostArray, scales: HostArray) -> None:
        if picked := range(-rows.start % self._stride, len(rows), self._stride):
            sampled = np.ascontiguousarray(self._device.download(values[picked.start :: picked.step, :_WIDEST]))
            grid = Grid(scales, self._target.block)
            cpu.add_squares(sampled, source, codes, self._target.element, grid, picked, self._squares)


class Encoding(BandLoop):
    def __init__(
        self, reader: BandReader, output: OpenOutput, job: LayerJob, index: int, rows: range, shared: SharedPeaks
    ) -> None:
        super().__init__(reader, output, job, index, rows)
        assert job.target.scheme and job.scales
        self._policy = policy = job.scales
        self._scheme, self._shared = job.target.scheme, shared
        if self._scheme.block != self._target.block:  # the matrix is flipped
            self._scheme = self._scheme._replace(block=self._target.block)
        self._cols = range(self._target.cols)
        self._is_signed = policy.reference is not None and self._target.element.is_integer
        self._has_one_scale = self._target.block == PER_TENSOR or bool(policy.shared_by)
        self._sample = _ErrorSample(self._device, self._target)
        self._may_hide_an_update = may_hide_an_update(job.pieces[0].layer.scheme) or any(
            it.updates for it in self._matrices
        )
        # A survey needs floats, and so does a search.
        is_plain = not (self._may_hide_an_update or self._scheme.packing)
        self._stays_codes = is_plain and stay_codes(self._segments, self._target.block)
        # The same on any device, because the rounding is chosen, and one-byte scales are judged, band by band.
        self._band_elements = Cpu.band_elements
        if self._stays_codes and (stored := self._segments[0].matrix.scheme) and stored.scale_dtype in FLOATS:
            self._band_elements *= _LONGER_AS_CODES

    def run(self, writer: Writer | None) -> ErrorSums:
        self._encode()
        if (self._has_one_scale or self._scheme.second_scale) and self._sample.is_ruined:
            name = self._job.target.name
            message = f"{name} would be wiped out by the one scale that it shares with a far larger weight"
            other = "int4" if self._scheme.packing else "fp8-channel"
            hint = f"use --to {other}, whose rows share no scale, or --keep '{name.rpartition('.')[0]}.*'"
            raise refusal(Code.WIPED_OUT, name, message, hint)
        self._output.finish(writer)
        return self._sample.sums

    def _encode(self) -> None:
        block = self._target.block
        height, width = band_shape(self._matrices, block, self._band_elements)
        if width == len(self._cols) and not self._has_one_scale:
            for rows in spans(self._rows, height):
                self._in_one_pass(rows)
        else:
            # Reading a row of blocks twice is cheaper than cutting it into columns, each written a row at a time.
            for rows in spans(self._rows, block.rows):
                self._with_peaks(rows, self._strip_peaks(rows))

    def _strip_peaks(self, rows: range) -> HostArray:
        reader, block, signed = self._reader, self._target.block, self._is_signed
        if not self._has_one_scale:
            return strip_peaks(reader, self._segments, rows, block, signed=signed)
        if self._policy.shared_by:
            peak = self._shared.of_pieces(reader, self._policy.shared_by, signed=signed)
        else:
            peak = self._shared.of(reader, (self._target.name, self._index), [self._segments], signed=signed)
        return peak.repeat(len(grid_span(self._cols, block.cols)), axis=2)

    def _prior_peaks(self, prior: Matrix, rows: range) -> HostArray:
        """The peaks of the reference's own blocks, which are seldom needed."""
        segments = [Segment(prior, 0, prior.rows)]
        with closing(BandReader(Cpu())) as reader:  # this thread's own buffers are in use
            if self._policy.shared_by:
                return self._shared.of_pieces(reader, self._policy.shared_in_reference, signed=False)
            if self._has_one_scale:
                return self._shared.of(reader, (self._target.name, self._index, "prior"), [segments], signed=False)
            strips = spans(rows, prior.block.rows)
            return np.hstack([strip_peaks(reader, segments, strip, prior.block, signed=False) for strip in strips])

    def _band(self, rows: range, cols: range) -> tuple[DeviceArray, Source]:
        if self._stays_codes:
            return self._reader.to_requantize(self._segments, rows, cols, self._target.block)
        return self._reader.values(self._segments, rows, cols)

    def _in_one_pass(self, rows: range) -> None:
        device, block, cols = self._device, self._target.block, self._cols
        values, source = self._band(rows, cols)
        if self._policy.reference is None and self._job.bias is None:
            out = self._buffer(rows, cols)
            scales = device.download(device.quantize(values, source, self._scheme, out))
            self._put_codes(rows, cols, values, source, scales, nearest=out)
        else:
            scales = self._scales(rows, band_peaks(self._reader, values, source, block, signed=self._is_signed))
            self._put_codes(rows, cols, values, source, scales)
        self._output.put_scales(rows, cols, scales)

    def _with_peaks(self, strip: range, peaks: HostArray) -> None:
        """Encode rows that all lie in one row of blocks."""
        scales = self._scales(strip, peaks)
        for rows, cols in tiles(strip, self._target.cols, band_shape(self._matrices, None, self._band_elements)):
            span = grid_span(cols, self._target.block.cols)
            values, source = self._band(rows, cols)
            self._put_codes(rows, cols, values, source, scales[:, span.start : span.stop])
        self._output.put_scales(strip, self._cols, scales)

    def _scales(self, rows: range, peaks: HostArray) -> HostArray:
        job = self._job
        if reference := self._policy.reference:
            prior = reference.matrix(self._index)
            if prior.weight.transposed != self._target.weight.transposed:
                prior = prior.flipped()
            scales = self._reader.grid(prior, rows, self._cols).scales
            is_kept = still_fit(peaks, scales, self._target.element, lambda: self._prior_peaks(prior, rows))
            return scales if is_kept.all() else np.where(is_kept, scales, choose_scales(peaks[0], self._scheme))
        if job.bias and job.inputs:
            # The bias is stored in steps of the row's scale, so a row of zeros still needs a scale that suits it.
            reach = np.float32(INT8.max_value / _BIAS_HEADROOM / job.inputs.scale)
            peaks = np.maximum(peaks, np.abs(read_bias(self._reader, job, rows))[:, None] * reach)
        return choose_scales(peaks[0], self._scheme)

    def _put_codes(
        self,
        rows: range,
        cols: range,
        values: DeviceArray,
        source: Source,
        scales: HostArray,
        nearest: DeviceArray | None = None,
    ) -> None:
        """Round a band and write it. `nearest` holds its nearest codes, if they came with the scales."""
        device, target = self._device, self._target.element
        grid = Grid(divisors(scales) if self._policy.reference else scales, self._target.block)
        update = None
        if self._may_hide_an_update:
            assert isinstance(source, Element)
            update = Survey(device, values, source, grid, target).update(is_own_grid=self._policy.reference is not None)
        out = self._buffer(rows, cols) if nearest is None else nearest
        if nearest is None and (update is None or update.spares_runs):
            device.encode(values, source, Grid(device.upload(grid.scales), grid.block), out, target)
        codes = device.download(out, "out")
        if not device.stayed_finite():
            raise self._reader.non_finite(self._segments, rows, cols, F32)
        if np.abs(scales).max() > _largest_scale(target):
            raise overflow(self._target.name, F32)
        if update:
            update.round_without_bias(device.download(values, "values"), self._dither(rows, cols), codes)
            self._sample.add_survival(update.survival(codes, target))
        if cols.start == 0:
            self._sample.add(rows, values, source, codes, scales)
        self._output.put_weights(rows, cols, codes)

    def _buffer(self, rows: range, cols: range) -> DeviceArray:
        return self._device.buffer("out", (len(rows), len(cols)), self._target.element)

    def _dither(self, rows: range, cols: range) -> Dither:
        layer = self._job.target
        dither = layer.dither(self._index)
        is_flipped = layer.transposed and not self._target.weight.transposed
        return (dither.flipped() if is_flipped else dither).at(rows.start, cols.start)
