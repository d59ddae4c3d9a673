"""Quantizing some rows of one matrix: choose scales, encode, and sample the error."""

from __future__ import annotations

from contextlib import closing

import numpy as np

from ckptconv.checkpoint.bands import BandReader, Segment, band_shape, grid_span, steps
from ckptconv.checkpoint.damage import overflow
from ckptconv.conversion.error_sample import ErrorSample
from ckptconv.conversion.matrix_output import read_bias
from ckptconv.conversion.matrix_steps import MatrixStep
from ckptconv.conversion.plan import LayerJob
from ckptconv.conversion.scale_choice import SharedPeaks, band_peaks, reuse_scales, strip_peaks
from ckptconv.conversion.shard_file import ShardFile
from ckptconv.errors import refusal
from ckptconv.formats.dialect import Writer
from ckptconv.formats.layer import Matrix
from ckptconv.kernels.cpu import Cpu, choose_scales
from ckptconv.kernels.interface import DeviceArray, Grid, HostArray
from ckptconv.kernels.rounding import Dither, Survey, may_hide_an_update
from ckptconv.kernels.scales import divisors
from ckptconv.schemes import F32, INT8, PER_TENSOR, Element

_BIAS_HEADROOM = 2.0**30  # of the 32 bits of `quant_bias`


class Encoding(MatrixStep):
    def __init__(
        self, reader: BandReader, file: ShardFile, job: LayerJob, index: int, rows: range, shared: SharedPeaks
    ) -> None:
        super().__init__(reader, file, job, index, rows)
        assert job.target.scheme
        self._scheme, self._shared = job.target.scheme._replace(block=self._target.block), shared
        self._cols = range(self._target.cols)
        self._is_signed = job.prior is not None and self._target.element.is_integer
        self._has_one_scale = self._target.block == PER_TENSOR or bool(job.shares_scale_with)
        self._sample = ErrorSample(self._device, self._target)
        self._band_elements = Cpu.band_elements  # on any device, because the rounding is chosen band by band
        self._may_hide_an_update = may_hide_an_update(job.pieces[0].layer.scheme)

    def run(self, writer: Writer | None) -> HostArray:
        """Returns the sums of an `ErrorSample`."""
        block = self._target.block
        height, width = band_shape(self._matrices, block, self._band_elements)
        if width == len(self._cols) and not self._has_one_scale:
            for rows in steps(self._rows, height):
                self._in_one_pass(rows)
        else:
            # Reading a row of blocks twice is cheaper than cutting it into columns, each written a row at a time.
            for rows in steps(self._rows, block.rows):
                self._with_peaks(rows, self._strip_peaks(rows))
        if self._has_one_scale and self._sample.is_ruined:
            name = self._job.target.name
            message = f"{name} would be wiped out by the one scale that it shares with a far larger weight"
            hint = f"use --to fp8-channel, which has a scale for each row, or --keep '{name.rpartition('.')[0]}.*'"
            raise refusal("wiped-out", name, message, hint)
        self._output.finish(writer)
        return self._sample.sums

    def _strip_peaks(self, rows: range) -> HostArray:
        reader, block, signed = self._reader, self._target.block, self._is_signed
        if not self._has_one_scale:
            return strip_peaks(reader, self._segments, rows, block, signed=signed)
        if self._job.shares_scale_with:
            peak = self._shared.of_pieces(reader, self._job.shares_scale_with, signed=signed)
        else:
            peak = self._shared.of(reader, (self._target.name, self._index), [self._segments], signed=signed)
        return peak.repeat(len(grid_span(self._cols, block.cols)), axis=2)

    def _prior_peaks(self, prior: Matrix, rows: range) -> HostArray:
        """The peaks of the reference's own blocks, which are seldom needed."""
        segments = [Segment(prior, 0, prior.rows)]
        with closing(BandReader(Cpu())) as reader:  # this thread's own buffers are in use
            if self._job.shares_scale_with:
                return self._shared.of_pieces(reader, self._job.shared_priors, signed=False)
            if self._has_one_scale:
                return self._shared.of(reader, (self._target.name, self._index, "prior"), [segments], signed=False)
            strips = steps(rows, prior.block.rows)
            return np.hstack([strip_peaks(reader, segments, strip, prior.block, signed=False) for strip in strips])

    def _in_one_pass(self, rows: range) -> None:
        device, block, cols = self._device, self._target.block, self._cols
        values, element = self._reader.values(self._segments, rows, cols)
        if self._job.prior is None and self._job.bias is None:
            out = self._buffer(rows, cols)
            scales = device.download(device.quantize(values, element, self._scheme, out))
            self._put_codes(rows, cols, values, element, scales, nearest=out)
        else:
            scales = self._scales(rows, band_peaks(self._reader, values, element, block, signed=self._is_signed))
            self._put_codes(rows, cols, values, element, scales)
        self._output.put_scales(rows, cols, scales)

    def _with_peaks(self, strip: range, peaks: HostArray) -> None:
        """Encode rows that all lie in one row of blocks."""
        scales = self._scales(strip, peaks)
        for rows, cols in self._bands(strip):
            span = grid_span(cols, self._target.block.cols)
            values, element = self._reader.values(self._segments, rows, cols)
            self._put_codes(rows, cols, values, element, scales[:, span.start : span.stop])
        self._output.put_scales(strip, self._cols, scales)

    def _scales(self, rows: range, peaks: HostArray) -> HostArray:
        job = self._job
        if job.prior:
            prior = job.prior.matrix(self._index)
            if prior.weight.transposed != self._target.weight.transposed:
                prior = prior.flipped()
            scales = self._reader.grid(prior, rows, self._cols).scales
            return reuse_scales(peaks, scales, self._scheme, lambda: self._prior_peaks(prior, rows))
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
        element: Element,
        scales: HostArray,
        nearest: DeviceArray | None = None,
    ) -> None:
        """Round a band and write it. `nearest` holds its nearest codes, if they came with the scales."""
        device, target = self._device, self._target.element
        grid = Grid(divisors(scales) if self._job.prior else scales, self._target.block)
        update = None
        if self._may_hide_an_update:
            update = Survey(device, values, element, grid, target).update(is_own_grid=self._job.prior is not None)
        out = self._buffer(rows, cols) if nearest is None else nearest
        if nearest is None and (update is None or update.spares_runs):
            device.encode(values, element, Grid(device.upload(grid.scales), grid.block), out, target)
        codes = self._finished(out, rows, cols, F32)
        if float(scales.max()) * target.max_value > F32.max_value:
            raise overflow(self._target.name, F32)
        if update:
            update.round_without_bias(device.download(values, "values"), self._dither(rows, cols), codes)
            self._sample.add_survival(update.survival(codes, target))
        if cols.start == 0:
            self._sample.add(rows, values, element, codes, scales)
        self._output.put_weights(rows, cols, codes)

    def _dither(self, rows: range, cols: range) -> Dither:
        layer = self._job.target
        dither = layer.dither(self._index)
        is_flipped = layer.transposed and not self._target.weight.transposed
        return (dither.flipped() if is_flipped else dither).at(rows.start, cols.start)
