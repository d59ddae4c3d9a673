"""What a layer's scales and codes look like."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ckptconv.checkpoint.bands import BandReader, spans
from ckptconv.formats.layer import Layer, Matrix
from ckptconv.kernels.interface import LARGEST_BAND, HostArray
from ckptconv.schemes import INT4

BINS_PER_OCTAVE = 4
OUTLIER_OCTAVES = 3  # an outlier is over 8 times the median
_FINE_SHIFT = 19  # float32 bits without their low 19 are a logarithm, in 16 steps to the octave
_FINE_PER_OCTAVE = 1 << (23 - _FINE_SHIFT)
_GRID_BAND = 1 << 18
_SAMPLE_RUNS = 8
_THUMBNAIL_SIDE = 96


@dataclass
class ScaleStats:
    min: float | None  # of the finite scales
    median: float | None  # to within 3%
    max: float | None
    outliers: int
    invalid: int  # zero, negative, NaN or infinite
    histogram_start: float  # log2 of the first bin's lower edge
    histogram: list[int]
    saturated: float  # the share of sampled codes at either end of the range
    zeros: float
    codes_sampled: int

    @property
    def spread(self) -> float:
        """How far the largest scale stands above the median."""
        return self.max / self.median if self.max and self.median else 1.0


def scale_stats(reader: BandReader, layer: Layer, code_budget: int) -> ScaleStats:
    """Reads every scale, and about `code_budget` codes, spread over the rows."""
    counts = np.zeros(1 << (31 - _FINE_SHIFT), np.int64)
    low, high, invalid = np.inf, -np.inf, 0
    for index in range(layer.stack * layer.chunks):
        matrix = layer.matrix(index)
        height = max(_GRID_BAND // matrix.block.grid(1, matrix.cols)[1], 1) * matrix.block.rows
        for rows in spans(range(matrix.rows), height):
            scales = _scales(reader, matrix, rows).ravel()
            total, least, most = len(scales), scales.min(), scales.max()
            if not 0 < least <= most < np.inf:
                finite = scales[np.isfinite(scales)]
                scales, least, most = finite[finite > 0], finite.min(initial=np.inf), finite.max(initial=-np.inf)
            low, high, invalid = min(low, float(least)), max(high, float(most)), invalid + total - len(scales)
            found = np.bincount(scales.view(np.int32) >> _FINE_SHIFT)
            counts[: len(found)] += found
    used = np.flatnonzero(counts)
    median, outliers, start, histogram = None, 0, 0.0, []
    if len(used):
        running = counts[used].cumsum()
        middle = int(used[np.searchsorted(running, running[-1] / 2)])
        median = min(max(float(np.int32((2 * middle + 1) << (_FINE_SHIFT - 1)).view(np.float32)), low), high)
        outliers = int(counts[middle + OUTLIER_OCTAVES * _FINE_PER_OCTAVE + 1 :].sum())
        merge = _FINE_PER_OCTAVE // BINS_PER_OCTAVE
        first, last = int(used[0]) // merge, int(used[-1]) // merge + 1
        start, histogram = (
            first / BINS_PER_OCTAVE - 127,
            counts[first * merge : last * merge].reshape(-1, merge).sum(1).tolist(),
        )
    limits = (low, high) if low <= high else (None, None)
    return ScaleStats(
        limits[0], median, limits[1], outliers, invalid, start, histogram, *_code_shares(reader, layer, code_budget)
    )


def _scales(reader: BandReader, matrix: Matrix, rows: range) -> HostArray:
    """INT4's may have either sign, so it is their sizes that count."""
    scales: HostArray = reader.grid(matrix, rows, range(matrix.cols)).scales
    return np.abs(scales) if matrix.element == INT4 else scales


def _code_shares(reader: BandReader, layer: Layer, budget: int) -> tuple[float, float, int]:
    assert layer.scheme
    element = layer.scheme.element
    top, magnitude_bits = element.max_code, (1 << (element.bits - 1)) - 1
    count = layer.stack * layer.chunks
    saturated = zeros = sampled = 0
    for index in range(0, count, -(-count // _SAMPLE_RUNS)):
        matrix = layer.matrix(index)
        matrix = matrix.flipped() if matrix.weight.transposed else matrix
        share = budget // min(count, _SAMPLE_RUNS)
        width = min(matrix.cols, LARGEST_BAND // 8)
        runs = max(min(share // (16 * width), _SAMPLE_RUNS), 1)
        stride = -(-matrix.rows // runs)
        for first in range(0, matrix.rows, stride):
            height = stride if matrix.rows * width <= share else min(max(share // runs // width, 1), stride)
            codes = reader.codes(matrix, range(first, min(first + height, matrix.rows)), range(width))
            magnitudes = np.abs(codes).view(np.uint8) if element.is_integer else codes & magnitude_bits
            saturated += int(np.count_nonzero(magnitudes >= top))
            zeros += codes.size - int(np.count_nonzero(magnitudes))
            sampled += codes.size
    return saturated / sampled, zeros / sampled, sampled


def thumbnail(reader: BandReader, layer: Layer) -> HostArray:
    """Its scales at a size to draw, each cell the largest of those that it covers."""
    rows = []
    for index in range(layer.stack * layer.chunks):
        matrix = layer.matrix(index)
        grid_rows, grid_cols = matrix.block.grid(matrix.rows, matrix.cols)
        merged = -(-grid_rows * layer.stack * layer.chunks // _THUMBNAIL_SIDE)
        for band in spans(range(matrix.rows), merged * matrix.block.rows):
            largest = np.fmax.reduce(_scales(reader, matrix, band))
            rows.append(np.fmax.reduceat(largest, range(0, grid_cols, -(-grid_cols // _THUMBNAIL_SIDE))))
    return np.stack(rows)
