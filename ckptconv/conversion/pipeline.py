"""Carrying out tasks: read a band, run the kernels, write it at its final offset."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckptconv.checkpoint.bands import BandReader, band_shape, grid_span, overlaps, steps, tiles
from ckptconv.checkpoint.plain import CHUNK_BYTES, read_plain
from ckptconv.conversion.error_sample import ErrorSample
from ckptconv.conversion.matrix_output import MatrixOutput, read_bias
from ckptconv.conversion.plan import LayerJob, TensorJob
from ckptconv.conversion.scale_choice import SharedPeaks, band_peaks, reuse_scales, strip_peaks
from ckptconv.conversion.shard_file import ShardFile
from ckptconv.conversion.tasks import Step, oriented
from ckptconv.errors import refusal
from ckptconv.formats.dialect import Writer
from ckptconv.kernels.cpu import choose_scales
from ckptconv.kernels.interface import DeviceArray, Grid, HostArray
from ckptconv.kernels.scales import all_finite, is_power_of_two
from ckptconv.schemes import F32, INT8, PER_TENSOR, SMALLEST_SCALE, Element
from ckptconv.storage.files import io_failure

Errors = dict[str, list[float]]  # for each layer, the sampled sums of squared errors and of squared weights
_BIAS_HEADROOM = 2.0**30  # of the 32 bits of `quant_bias`


class ShardWriter(NamedTuple):
    """Runs one shard's tasks, from any number of threads."""

    path: Path
    offsets: dict[str, int]
    writer: Writer | None
    peaks: SharedPeaks
    stopping: threading.Event

    def run(self, reader: BandReader, task: list[Step]) -> Errors:
        errors: Errors = {}
        try:
            with ShardFile(self.path, self.offsets, self.stopping) as file:
                for job, index, span, _ in task:
                    if isinstance(job, TensorJob):
                        _copy(reader, file, job, span)
                    elif job.mode == "decode":
                        _Decoding(reader, file, job, index, span).run()
                    elif job.mode == "recode":
                        _Recoding(reader, file, job, index, span).run(self.writer)
                    else:
                        squares = _Encoding(reader, file, job, index, span).run(self.writer, self.peaks)
                        errors[job.target.name] = (squares + errors.get(job.target.name, 0.0)).tolist()
        except OSError as error:
            raise io_failure("write", self.path, error) from error
        return errors


def _copy(reader: BandReader, file: ShardFile, job: TensorJob, span: range) -> None:
    for chunk in steps(span, CHUNK_BYTES):
        data = reader.device.host_buffer("out", (1, len(chunk)), INT8)[0]
        read_plain(reader, job.source, job.target.dtype, chunk.start, data, job.factors)
        file.write_tensor(job.target, chunk.start, data)


class _MatrixStep:
    """Some rows of one target matrix."""

    def __init__(self, reader: BandReader, file: ShardFile, job: LayerJob, index: int, rows: range) -> None:
        self._reader, self._device, self._job, self._index, self._rows = reader, reader.device, job, index, rows
        self._target, self._segments = oriented(job, index)
        self._matrices = [self._target, *(segment.matrix for segment in self._segments)]
        self._output = MatrixOutput(file, reader, job, self._target, rows)

    def _bands(self, rows: range) -> Iterator[tuple[range, range]]:
        return tiles(rows, self._target.cols, band_shape(self._matrices, None, self._device.band_elements))

    def _buffer(self, rows: range, cols: range) -> DeviceArray:
        return self._device.buffer("out", (len(rows), len(cols)), self._target.element)

    def _finished(self, out: DeviceArray, rows: range, cols: range, widest: Element) -> HostArray:
        result = self._device.download(out, "out")
        if not self._device.stayed_finite():
            raise self._reader.non_finite(self._segments, rows, cols, widest)
        return result


class _Decoding(_MatrixStep):
    def run(self) -> None:
        element = self._target.element
        for rows, cols in self._bands(self._rows):
            out = self._buffer(rows, cols)
            self._reader.decode(self._segments, rows, cols, out, element)
            self._output.put_weights(rows, cols, self._finished(out, rows, cols, element))


class _Recoding(_MatrixStep):
    """The source's codes and scales, as they are."""

    def run(self, writer: Writer | None) -> None:
        shape = band_shape(self._matrices, self._target.block, self._device.band_elements)
        for rows, cols in tiles(self._rows, self._target.cols, shape):
            grids = []
            for segment, own_rows, place in overlaps(self._segments, rows):
                matrix = segment.matrix
                scales = self._reader.grid(matrix, own_rows, cols).scales
                codes = self._reader.stored(matrix.weight, own_rows, cols, matrix.element)
                if not (all_finite(codes, matrix.element) and np.isfinite(scales).all()):
                    raise self._reader.non_finite(self._segments, rows, cols, F32)
                self._check_power_of_two(matrix.name, scales)
                self._output.put_weights(rows[place], cols, codes)
                grids.append(scales)
            self._output.put_scales(rows, cols, np.concatenate(grids))
        self._output.finish(writer)

    def _check_power_of_two(self, name: str, scales: HostArray) -> None:
        scheme = self._job.target.scheme
        if scheme and scheme.power_of_two and not is_power_of_two(scales).all():
            message = f"the scales of {name} are not the powers of two that its config claims"
            raise refusal("not-power-of-two", name, message, "remove `scale_fmt` from the source's config")


class _Encoding(_MatrixStep):
    def __init__(self, reader: BandReader, file: ShardFile, job: LayerJob, index: int, rows: range) -> None:
        super().__init__(reader, file, job, index, rows)
        assert job.target.scheme
        self._scheme = job.target.scheme._replace(block=self._target.block)
        self._cols = range(self._target.cols)
        self._is_signed = job.prior is not None and self._target.element.is_integer
        self._sample = ErrorSample(self._device, self._target)

    def run(self, writer: Writer | None, shared: SharedPeaks) -> HostArray:
        """Returns the sampled sums of squared errors and of squared weights."""
        block = self._target.block
        height, width = band_shape(self._matrices, block, self._device.band_elements)
        if block == PER_TENSOR:
            self._with_peaks(self._rows, self._tensor_peaks(shared))
        elif width == len(self._cols):
            for rows in steps(self._rows, height):
                self._in_one_pass(rows)
        else:
            # Reading a row of blocks twice is cheaper than cutting it into columns, each written a row at a time.
            for rows in steps(self._rows, block.rows):
                peaks = strip_peaks(self._reader, self._segments, self._bands(rows), block, signed=self._is_signed)
                self._with_peaks(rows, peaks)
        self._output.finish(writer)
        return self._sample.squares

    def _tensor_peaks(self, shared: SharedPeaks) -> HostArray:
        if self._job.shares_scale_with:
            return shared.of_pieces(self._reader, self._job.shares_scale_with, signed=self._is_signed)
        return shared.of(self._reader, (self._target.name, self._index), [self._segments], signed=self._is_signed)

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
            return reuse_scales(peaks, self._reader.grid(prior, rows, self._cols).scales, self._scheme)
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
