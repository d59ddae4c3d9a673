"""Converting some rows of one matrix without choosing scales: to floats, or to the same codes in another layout."""

from __future__ import annotations

import numpy as np

from ckptconv.checkpoint.bands import BandReader, band_shape, overlaps, tiles
from ckptconv.errors import Code, refusal
from ckptconv.execution.output import OpenOutput
from ckptconv.execution.tasks import oriented
from ckptconv.formats.dialect import Writer
from ckptconv.formats.layer import Matrix
from ckptconv.kernels.interface import HostArray
from ckptconv.kernels.scales import all_finite, is_power_of_two
from ckptconv.planning.plan import LayerJob
from ckptconv.schemes import F32


class BandLoop:
    """Some rows of one target matrix."""

    def __init__(self, reader: BandReader, output: OpenOutput, job: LayerJob, index: int, rows: range) -> None:
        self._reader, self._device, self._job, self._index, self._rows = reader, reader.device, job, index, rows
        self._target, self._segments = oriented(job, index)
        self._matrices = [self._target, *(segment.matrix for segment in self._segments)]
        self._band_elements = reader.device.band_elements
        self._output = output(reader, job, self._target, rows)


class Decoding(BandLoop):
    def run(self) -> None:
        shape = band_shape(self._matrices, None, self._band_elements)
        for rows, cols, out in self._reader.decoded(self._segments, self._rows, shape, self._target.element):
            self._output.put_weights(rows, cols, self._device.download(out, "out"))


class Recoding(BandLoop):
    """The source's codes and scales, as they are."""

    def run(self, writer: Writer | None) -> None:
        target = self._target
        unit = target.scheme.unit if target.scheme and target.packing else target.block
        for rows, cols in tiles(self._rows, target.cols, band_shape(self._matrices, unit, self._band_elements)):
            grids = []
            for segment, own_rows, place in overlaps(self._segments, rows):
                matrix = segment.matrix
                if matrix.packing:  # a second scale is copied as a tensor of its own
                    matrix = matrix._replace(second_scale=None)
                scales = self._reader.sound_grid(matrix, own_rows, cols).scales
                codes = self._codes(matrix, own_rows, cols)
                if not (all_finite(codes, matrix.element) and np.isfinite(scales).all()):
                    raise self._reader.non_finite(self._segments, rows, cols, F32)
                self._check_power_of_two(matrix.name, scales)
                self._output.put_weights(rows[place], cols, codes)
                if matrix.block.cols > target.block.cols:  # each part of a larger group takes its scale
                    scales = scales.repeat(min(matrix.block.cols, len(cols)) // target.block.cols, axis=1)
                grids.append(scales)
            self._output.put_scales(rows, cols, np.concatenate(grids))
        self._output.finish(writer)

    def _codes(self, matrix: Matrix, rows: range, cols: range) -> HostArray:
        if matrix.packing:
            return self._device.download(self._reader.codes(matrix, rows, cols), "out")
        return self._reader.stored(matrix.weight, rows, cols, matrix.element)

    def _check_power_of_two(self, name: str, scales: HostArray) -> None:
        scheme = self._job.target.scheme
        if scheme and scheme.power_of_two and not is_power_of_two(scales).all():
            message = f"the scales of {name} are not the powers of two that its config claims"
            raise refusal(Code.NOT_POWER_OF_TWO, name, message, "remove `scale_fmt` from the source's config")
