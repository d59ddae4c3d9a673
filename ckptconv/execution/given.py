"""A target matrix's codes in memory: those that plain rounding gives it, and writing any others in their place."""

from __future__ import annotations

import threading
from typing import NamedTuple

import numpy as np

from ckptconv.checkpoint.bands import BandReader, grid_span
from ckptconv.execution.encoding import ErrorSums
from ckptconv.execution.output import MatrixOutput, ShardFile
from ckptconv.execution.pipeline import encoding_of
from ckptconv.execution.run import Work
from ckptconv.execution.scale_choice import SharedPeaks
from ckptconv.execution.tasks import oriented
from ckptconv.formats.catalog import WRITERS
from ckptconv.formats.dialect import Writer
from ckptconv.formats.layer import Matrix
from ckptconv.kernels.cpu import Cpu
from ckptconv.kernels.interface import UNIT_GRID, Grid, HostArray
from ckptconv.kernels.scales import SecondLevel
from ckptconv.planning.plan import LayerJob
from ckptconv.schemes import F32, Scheme
from ckptconv.storage.files import io_failure


class Codes(NamedTuple):
    """One `[out, in]` matrix."""

    bits: HostArray  # a byte for each code
    scales: HostArray  # with any second level applied
    second_level: SecondLevel | None

    def weights(self, scheme: Scheme) -> HostArray:
        out = np.empty(self.bits.shape, np.int32)
        Cpu().decode(self.bits, scheme.element, Grid(self.scales, scheme.block), out, F32)
        return out.view(np.float32)

    def replaced(self, values: HostArray, scales: HostArray, scheme: Scheme) -> Codes:
        """`values` are those of the new codes, in float32."""
        bits = np.empty(values.shape, np.int8)
        Cpu().encode(np.ascontiguousarray(values).view(np.int32), F32, UNIT_GRID, bits, scheme.element)
        return self._replace(bits=bits, scales=np.ascontiguousarray(scales))


class _Kept:
    """An `Output` into memory."""

    def __init__(self, target: Matrix) -> None:
        self._block = target.block
        self.bits = np.empty((target.rows, target.cols), np.int8)
        self.scales = np.empty(target.block.grid(target.rows, target.cols), np.float32)
        self.second_level: SecondLevel | None = None

    def put_weights(self, rows: range, cols: range, data: HostArray) -> None:
        self.bits[rows.start : rows.stop, cols.start : cols.stop] = data

    def put_scales(self, rows: range, cols: range, scales: HostArray) -> None:
        down, across = grid_span(rows, self._block.rows), grid_span(cols, self._block.cols)
        self.scales[down.start : down.stop, across.start : across.stop] = scales

    def finish(self, writer: Writer | None) -> None:
        """Nothing is derived from them until they are written."""


def plain_codes(reader: BandReader, job: LayerJob, index: int, peaks: SharedPeaks) -> tuple[Codes, ErrorSums]:
    """What a conversion with no text writes for that matrix of the job."""
    target, _ = oriented(job, index)
    kept = _Kept(target)
    sums = encoding_of(reader, lambda *_: kept, job, index, range(target.rows), peaks).run(None)
    bits, scales = kept.bits, kept.scales
    if target.weight.transposed != job.target.transposed:
        bits, scales = np.ascontiguousarray(bits.T), np.ascontiguousarray(scales.T)
    return Codes(bits, scales, kept.second_level), sums


def write_codes(reader: BandReader, work: Work, job: LayerJob, index: int, codes: Codes) -> None:
    target = job.target.matrix(index)
    rows, cols = range(target.rows), range(target.cols)
    try:
        with ShardFile(work.path, work.offsets, threading.Event()) as file:
            output = MatrixOutput(file, reader, job, target, rows)
            output.second_level = codes.second_level
            output.put_weights(rows, cols, codes.bits)
            output.put_scales(rows, cols, codes.scales)
            output.finish(WRITERS.get(work.dialect or ""))
    except OSError as error:
        raise io_failure("write", work.path, error) from error
