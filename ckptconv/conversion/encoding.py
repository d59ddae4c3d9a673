"""Quantizing some rows of one matrix: choose scales, encode, and sample the error."""

from __future__ import annotations

from contextlib import closing

import numpy as np

from ckptconv.checkpoint.bands import BandReader, Segment, band_shape, grid_span, steps
from ckptconv.conversion.error_sample import ErrorSample
from ckptconv.conversion.matrix_output import read_bias
from ckptconv.conversion.matrix_steps import MatrixStep
from ckptconv.conversion.plan import LayerJob
from ckptconv.conversion.scale_choice import SharedPeaks, band_peaks, reuse_scales, strip_peaks
from ckptconv.conversion.shard_file import ShardFile
from ckptconv.formats.dialect import Writer
from ckptconv.formats.layer import Matrix
from ckptconv.kernels.cpu import Cpu, choose_scales
from ckptconv.kernels.interface import DeviceArray, Grid, HostArray
from ckptconv.schemes import F32, INT8, PER_TENSOR, SMALLEST_SCALE, Element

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

    def run(self, writer: Writer | None) -> HostArray:
        """Returns the sampled sums of squared errors and of squared weights."""
        block = self._target.block
        height, width = band_shape(self._matrices, block, self._device.band_elements)
        if width == len(self._cols) and not self._has_one_scale:
            for rows in steps(self._rows, height):
                self._in_one_pass(rows)
        else:
            # Reading a row of blocks twice is cheaper than cutting it into columns, each written a row at a time.
            for rows in steps(self._rows, block.rows):
                self._with_peaks(rows, self._strip_peaks(rows))
        self._output.finish(writer)
        return self._sample.squares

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
        out = self._buffer(rows, cols)
        if self._job.prior is None and self._job.bias is None:
            scales = device.download(device.quantize(values, element, self._scheme, out))
        else:
            scales = self._scales(rows, band_peaks(self._reader, values, element, block, signed=self._is_signed))
            self._encode(values, element, scales, out)
        self._put_codes(rows, cols, values, element, out, scales)
        self._output.put_scales(rows, cols, scales)

    def _with_peaks(self, strip: range, peaks: HostArray) -> None:
        """Encode rows that all lie in one row of blocks."""
        scales = self._scales(strip, peaks)
        for rows, cols in self._bands(strip):
            span = grid_span(cols, self._target.block.cols)
            own, out = scales[:, span.start : span.stop], self._buffer(rows, cols)
            values, element = self._reader.values(self._segments, rows, cols)
            self._encode(values, element, own, out)
            self._put_codes(rows, cols, values, element, out, own)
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

    def _encode(self, values: DeviceArray, element: Element, scales: HostArray, out: DeviceArray) -> None:
        # A reused scale may be zero, over a block of zeros.
        divisors = self._device.upload(np.where(scales > 0, scales, np.float32(SMALLEST_SCALE)))
        self._device.encode(values, element, Grid(divisors, self._target.block), out, self._target.element)

    def _put_codes(
        self, rows: range, cols: range, values: DeviceArray, element: Element, out: DeviceArray, scales: HostArray
    ) -> None:
        codes = self._finished(out, rows, cols, F32)
        if cols.start == 0:
            self._sample.add(rows, values, element, codes, scales)
        self._output.put_weights(rows, cols, codes)
