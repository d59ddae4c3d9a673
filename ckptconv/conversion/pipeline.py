"""Carrying out tasks: read a band, run the kernels, write it at its final offset."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ckptconv.checkpoint.bands import BandReader, band_shape, grid_span, not_finite, overflow, overlaps, steps
from ckptconv.checkpoint.plain import CHUNK_BYTES, read_plain
from ckptconv.conversion.error_sample import ErrorSample
from ckptconv.conversion.plan import LayerJob, TensorJob
from ckptconv.conversion.scale_choice import SharedPeaks, band_peaks, peaks_across, reuse_scales
from ckptconv.conversion.tasks import Step, oriented
from ckptconv.errors import refusal
from ckptconv.formats.dialect import Writer
from ckptconv.kernels import cpu
from ckptconv.kernels.interface import DeviceArray, Grid, HostArray
from ckptconv.kernels.scales import all_finite, is_power_of_two, narrow
from ckptconv.schemes import F16, F32, INT8, PER_TENSOR, SMALLEST_SCALE, Element
from ckptconv.storage.files import io_failure
from ckptconv.storage.headers import Tensor
from ckptconv.storage.scatter import ScatterWriter
from ckptconv.storage.windows import Window

Errors = dict[str, list[float]]  # for each layer, the sampled sums of squared errors and of squared weights
_BIAS_HEADROOM = 2.0**30  # of the 32 bits of `quant_bias`


class Interrupted(Exception):
    """The run is ending, so this task is left undone."""


class ShardWriter:
    """Runs one shard's tasks, from any number of threads."""

    def __init__(
        self, path: Path, offsets: dict[str, int], writer: Writer | None, peaks: SharedPeaks, stopping: threading.Event
    ) -> None:
        self.path, self.offsets, self.writer, self.peaks, self.stopping = path, offsets, writer, peaks, stopping

    def run(self, reader: BandReader, task: list[Step]) -> Errors:
        errors: Errors = {}
        try:
            with ScatterWriter(self.path) as file:
                output = _Output(self, file)
                for step in task:
                    if isinstance(step.job, TensorJob):
                        _copy(reader, output, step.job, step.span)
                    elif squares := _LayerStep(self, reader, output, step.job, step.matrix, step.span).run():
                        total = errors.setdefault(step.job.target.name, [0.0, 0.0])
                        total[:] = total[0] + squares[0], total[1] + squares[1]
        except OSError as error:
            raise io_failure("write", self.path, error) from error
        return errors


class _Output(NamedTuple):
    shard: ShardWriter
    file: ScatterWriter

    def write(self, tensor: Tensor, start: int, data: HostArray) -> None:
        if self.shard.stopping.is_set():
            raise Interrupted
        self.file.write(self.shard.offsets[tensor.name] + start, data)

    def write_window(self, window: Window, top: int, left: int, data: HostArray) -> None:
        for start, run in window.runs(top, left, data):
            self.write(window.tensor, start, run)


def _copy(reader: BandReader, output: _Output, job: TensorJob, span: range) -> None:
    for chunk in steps(span, CHUNK_BYTES):
        data = reader.device.host_buffer("out", (1, len(chunk)), INT8)[0]
        read_plain(reader, job.source, job.target.dtype, chunk.start, data, job.factors)
        output.write(job.target, chunk.start, data)


class _LayerStep:
    """Some rows of one target matrix."""

    def __init__(
        self, shard: ShardWriter, reader: BandReader, output: _Output, job: LayerJob, index: int, rows: range
    ) -> None:
        self._shard, self._reader, self._output, self._job, self._index, self._rows = (
            shard,
            reader,
            output,
            job,
            index,
            rows,
        )
        self._device = reader.device
        self._target, self._segments = oriented(job, index)
        matrices = [self._target, *(segment.matrix for segment in self._segments)]
        whole = None if job.mode == "decode" else self._target.block
        self._height, self._width = band_shape(matrices, whole, self._device.band_elements)
        self._is_signed = job.prior is not None and self._target.element.is_integer

    def _tiles(self) -> Iterator[range]:
        return steps(range(self._target.cols), self._width)

    def run(self) -> tuple[float, float] | None:
        target, mode = self._target, self._job.mode
        if mode == "decode":
            for rows in steps(self._rows, self._height):
                for cols in self._tiles():
                    out = self._device.buffer("out", (len(rows), len(cols)), target.element)
                    self._reader.decode(self._segments, rows, cols, out, target.element)
                    self._write_weights(rows, cols, self._finished(out, rows, cols, target.element))
            return None
        sample = ErrorSample(self._device, target)
        # Per-row tensors are written once for the step: a write for each band would cost more than its math.
        row_scales, row_sums = [], np.zeros(len(self._rows), np.int32)
        for rows in steps(self._rows, self._height):
            peaks = self._spanning_peaks(rows) if mode == "encode" else None
            for cols in self._tiles():
                codes, scales = (
                    self._encode(rows, cols, peaks, sample) if mode == "encode" else self._recode(rows, cols)
                )
                self._write_weights(rows, cols, codes)
                if "quant_bias" in self._job.target.parts:
                    cpu.add_row_sums(codes, row_sums[rows.start - self._rows.start :])
                if target.block.cols < target.cols:
                    self._write_scales(rows, cols, scales)
                elif cols.start == 0:
                    row_scales.append(scales)
        if row_scales:
            self._write_per_row(row_scales[0] if target.block == PER_TENSOR else np.concatenate(row_scales), row_sums)
        self._write_input_scale()
        return tuple(sample.squares.tolist()) if mode == "encode" else None

    def _finished(self, out: DeviceArray, rows: range, cols: range, element: Element) -> HostArray:
        result = self._device.download(out, "out")
        if not self._device.stayed_finite():
            raise self._reader.non_finite(self._segments, rows, cols, element)
        return result

    def _spanning_peaks(self, rows: range) -> HostArray | None:
        """The peaks of blocks that no one band holds."""
        target, shared = self._target, self._shard.peaks
        if target.block == PER_TENSOR and self._job.shares_scale_with:
            return shared.of_pieces(self._reader, self._job.shares_scale_with, signed=self._is_signed)
        if target.block == PER_TENSOR:
            return shared.of(self._reader, (target.name, self._index), [self._segments], signed=self._is_signed)
        if self._width < target.cols <= target.block.cols:
            return peaks_across(self._reader, self._segments, rows, target.block, signed=self._is_signed)
        return None

    def _encode(
        self, rows: range, cols: range, peaks: HostArray | None, sample: ErrorSample
    ) -> tuple[HostArray, HostArray]:
        job, device, target = self._job, self._device, self._target
        assert job.target.scheme
        scheme = job.target.scheme._replace(block=target.block)
        values, element = self._reader.values(self._segments, rows, cols)
        out = device.buffer("out", (len(rows), len(cols)), target.element)
        if peaks is None and job.prior is None and job.bias is None:
            scales = device.download(device.quantize(values, element, scheme, out))
        else:
            if peaks is None:
                peaks = band_peaks(self._reader, values, element, target.block, signed=self._is_signed)
            if job.prior:
                scales = reuse_scales(peaks, self._prior_scales(rows, cols), scheme)
            else:
                scales = cpu.choose_scales(np.maximum(peaks[0], self._peak_for_bias(rows)), scheme)
            # A reused scale may be zero, over a block of zeros.
            divisors = device.upload(np.where(peaks[0] > 0, scales, np.maximum(scales, np.float32(SMALLEST_SCALE))))
            device.encode(values, element, Grid(divisors, target.block), out, target.element)
        codes = self._finished(out, rows, cols, F32)
        if cols.start == 0:
            sample.add(rows, values, element, codes, scales)
        return codes, scales

    def _prior_scales(self, rows: range, cols: range) -> HostArray:
        assert self._job.prior
        prior = self._job.prior.matrix(self._index)
        is_flipped = prior.weight.transposed != self._target.weight.transposed
        scales: HostArray = self._reader.grid(prior.flipped() if is_flipped else prior, rows, cols).scales
        return scales

    def _bias(self, rows: range) -> HostArray:
        bias, job = np.zeros(len(rows), np.float32), self._job.bias
        if job:
            bias = self._reader.floats(job.source, rows.start, len(rows))
            if not np.isfinite(bias).all():
                raise not_finite(job.source.name)
            if job.factors:
                bias *= self._reader.floats(job.factors, rows.start, len(rows))
        return bias

    def _peak_for_bias(self, rows: range) -> HostArray | float:
        """The bias is stored in steps of the row's scale, so a row of zeros still needs a scale that suits it."""
        if self._job.bias is None or self._job.inputs is None:
            return 0.0
        return np.abs(self._bias(rows))[:, None] * np.float32(INT8.max_value / _BIAS_HEADROOM / self._job.inputs.scale)

    def _recode(self, rows: range, cols: range) -> tuple[HostArray, HostArray]:
        codes, grids = [], []
        for segment, own_rows, _ in overlaps(self._segments, rows):
            grids.append(self._reader.grid(segment.matrix, own_rows, cols).scales)
            stored = self._reader.stored(segment.matrix.weight, own_rows, cols, segment.matrix.element)
            if not (all_finite(stored, segment.matrix.element) and np.isfinite(grids[-1]).all()):
                raise self._reader.non_finite(self._segments, rows, cols, F32)
            codes.append(stored if len(own_rows) == len(rows) else stored.copy())
        return (codes[0], grids[0]) if len(codes) == 1 else (np.concatenate(codes), np.concatenate(grids))

    def _write_weights(self, rows: range, cols: range, data: HostArray) -> None:
        window = self._target.weight
        if window.transposed:
            as_stored = self._device.host_buffer("transposed", (len(cols), len(rows)), self._target.element)
            cpu.transpose(data, as_stored)
            self._output.write_window(window, cols.start, rows.start, as_stored)
        else:
            self._output.write_window(window, rows.start, cols.start, data)

    def _write_scales(self, rows: range, cols: range, scales: HostArray) -> None:
        window, block = self._target.scale, self._target.block
        assert window
        name, dtype = window.tensor.name, window.tensor.dtype
        stored = narrow(scales, dtype)
        if dtype == F16.dtype and not all_finite(stored, F16):
            raise overflow(name, F16)
        scheme = self._job.target.scheme
        if self._job.mode == "recode" and scheme and scheme.power_of_two and not is_power_of_two(scales).all():
            message = f"the scales of {self._segments[0].matrix.name} are not the powers of two that its config claims"
            raise refusal("not-power-of-two", name, message, "remove `scale_fmt` from the source's config")
        top, left = grid_span(rows, block.rows).start, grid_span(cols, block.cols).start
        if window.transposed:
            top, left, stored = left, top, np.ascontiguousarray(stored.T)
        self._output.write_window(window, top, left, stored)

    def _write_per_row(self, scales: HostArray, row_sums: HostArray) -> None:
        layer, rows, writer = self._job.target, self._rows, self._shard.writer
        if "scale" in layer.parts:
            self._write_scales(rows, range(self._target.cols), scales)
        if writer and len(layer.parts) > 2:
            for part, values in writer.derive(
                layer, scales[:, 0], row_sums, self._bias(rows), self._job.inputs
            ).items():
                if part in layer.parts:
                    self._output.write(layer.parts[part], rows.start * values.itemsize, values)

    def _write_input_scale(self) -> None:
        parts, inputs = self._job.target.parts, self._job.inputs
        if inputs and self._rows.start == 0:
            for tensor, value in (
                (parts.get("input_scale"), inputs.scale),
                (parts.get("input_zero_point"), inputs.zero_point),
            ):
                if tensor:
                    self._output.write(tensor, 0, narrow(np.array([value], np.float32), tensor.dtype))
