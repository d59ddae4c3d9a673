"""Writing results at their final offsets: weights, and the scales and other tensors that go with them."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from ckptconv.checkpoint.bands import BandReader, grid_span
from ckptconv.checkpoint.damage import not_finite, overflow
from ckptconv.formats.dialect import Writer
from ckptconv.formats.layer import Matrix, Part
from ckptconv.kernels import cpu
from ckptconv.kernels.interface import HostArray
from ckptconv.kernels.scales import SecondLevel, all_finite, narrow
from ckptconv.planning.plan import LayerJob
from ckptconv.schemes import F16, INT8, PER_TENSOR, SecondScale
from ckptconv.storage.headers import Tensor
from ckptconv.storage.scatter import ScatterWriter
from ckptconv.storage.windows import Window


class Interrupted(Exception):
    """The run is ending, so this task is left undone."""


class TensorSink(ABC):
    """Where the bytes of a job's tensors go."""

    @abstractmethod
    def write_tensor(self, tensor: Tensor, start: int, data: HostArray) -> None: ...

    def write_window(self, window: Window, top: int, left: int, data: HostArray) -> None:
        for start, run in window.runs(top, left, data):
            self.write_tensor(window.tensor, start, run)


class ShardFile(ScatterWriter, TensorSink):
    """Writes by tensor, for one task."""

    def __init__(self, path: Path, offsets: dict[str, int], stopping: threading.Event) -> None:
        super().__init__(path)
        self._offsets, self._stopping = offsets, stopping

    def write_tensor(self, tensor: Tensor, start: int, data: HostArray) -> None:
        if self._stopping.is_set():
            raise Interrupted
        self.write(self._offsets[tensor.name] + start, data)


def read_bias(reader: BandReader, job: LayerJob, rows: range) -> HostArray:
    """The bias that the layer folds into its own tensors; zeros if there is none."""
    if job.bias is None:
        return np.zeros(len(rows), np.float32)
    bias = reader.floats(job.bias.source, rows.start, len(rows))
    if not np.isfinite(bias).all():
        raise not_finite(job.bias.source.name)
    if job.bias.factors:
        bias *= reader.floats(job.bias.factors, rows.start, len(rows))
    return bias


class Output(Protocol):
    """Where some rows of one target matrix go."""

    second_level: SecondLevel | None

    def put_weights(self, rows: range, cols: range, data: HostArray) -> None: ...

    def put_scales(self, rows: range, cols: range, scales: HostArray) -> None: ...

    def finish(self, writer: Writer | None) -> None: ...


OpenOutput = Callable[[BandReader, LayerJob, Matrix, range], Output]


class MatrixOutput:
    """An `Output` into the tensors of a job."""

    def __init__(self, file: TensorSink, reader: BandReader, job: LayerJob, target: Matrix, rows: range) -> None:
        self._file, self._reader, self._job, self._target, self._rows = file, reader, job, target, rows
        # Per-row tensors are written once, at the end: a write for each band would cost more than its math.
        self._row_scales: list[HostArray] = []
        parts = job.target.parts
        # Ascend derives tensors from the sums of each row's codes, or of equal slices of them.
        self._slices = job.target.row_slices if "scale_bias" in parts or "deq_scale" in parts else 0
        self._sums = np.zeros(len(rows) * self._slices, np.int32)
        self.second_level: SecondLevel | None = None

    def put_weights(self, rows: range, cols: range, data: HostArray) -> None:
        window, packing = self._target.weight, self._target.packing
        if slices := self._slices:
            cpu.add_row_sums(
                data.reshape(len(rows) * slices, -1), self._sums[(rows.start - self._rows.start) * slices :]
            )
        if packing:
            down, across = (2, 1) if packing.along_rows else (1, 2)
            packed = self._reader.device.host_buffer("packed", (len(rows) // down, len(cols) // across), INT8)
            cpu.pack(data, packing, packed)
            self._file.write_window(window, rows.start // down, cols.start // across, packed)
        elif window.transposed:
            as_stored = self._reader.device.host_buffer("transposed", (len(cols), len(rows)), self._target.element)
            cpu.transpose(data, as_stored)
            self._file.write_window(window, cols.start, rows.start, as_stored)
        else:
            self._file.write_window(window, rows.start, cols.start, data)

    def put_scales(self, rows: range, cols: range, scales: HostArray) -> None:
        if self.second_level:
            scales = self.second_level.taken_off(scales)
        if self._target.block.cols < self._target.cols:
            self._write_scales(rows, cols, scales)
        elif cols.start == 0:
            self._row_scales.append(scales)

    def finish(self, writer: Writer | None) -> None:
        layer, rows, inputs = self._job.target, self._rows, self._job.inputs
        if self._row_scales:
            scales = self._row_scales[0] if self._target.block == PER_TENSOR else np.concatenate(self._row_scales)
            if "scale" in layer.parts:
                self._write_scales(rows, range(self._target.cols), scales)
            if writer and len(layer.parts) > 2:
                bias = read_bias(self._reader, self._job, rows)
                for part, values in writer.derive(layer, scales[:, 0], self._sums, bias, inputs).items():
                    if part in layer.parts:
                        self._file.write_tensor(layer.parts[part], rows.start * values.nbytes // len(rows), values)
        if rows.start == 0:
            self._write_constants()

    def _write_constants(self) -> None:
        layer, inputs = self._job.target, self._job.inputs
        if inputs:
            is_inverted = layer.scheme and layer.scheme.second_scale is SecondScale.DIVIDES
            self._write_scalar("input_scale", 1 / inputs.scale if is_inverted else inputs.scale)
            self._write_scalar("input_zero_point", inputs.zero_point)
        if self.second_level:
            self._write_scalar("second_scale", float(self.second_level.value))
        if tensor := layer.parts.get("shape"):
            self._file.write_tensor(tensor, 0, np.array(layer.shape, np.int64))

    def _write_scalar(self, part: Part, value: float) -> None:
        if tensor := self._job.target.parts.get(part):
            self._file.write_tensor(tensor, 0, narrow(np.array([value], np.float32), tensor.dtype))

    def _write_scales(self, rows: range, cols: range, scales: HostArray) -> None:
        window, block = self._target.scale, self._target.block
        assert window
        stored = narrow(scales, window.tensor.dtype)
        if window.tensor.dtype == F16.dtype and not all_finite(stored, F16):
            raise overflow(window.tensor.name, F16)
        top, left = grid_span(rows, block.rows).start, grid_span(cols, block.cols).start
        if window.transposed:
            top, left, stored = left, top, np.ascontiguousarray(stored.T)
        self._file.write_window(window, top, left, stored)
