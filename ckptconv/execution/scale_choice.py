"""Scales that one pass over a band cannot choose: those of blocks larger than a band, and those reused."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ckptconv.checkpoint.bands import BandReader, Segment, band_shape, grid_span, segments_of, tiles
from ckptconv.formats.layer import Piece
from ckptconv.kernels.interface import DeviceArray, HostArray, Source
from ckptconv.schemes import F32, PER_TENSOR, Block, Element
from ckptconv.storage.read_ahead import to_be_read_again
from ckptconv.storage.stopping import check_not_stopping

# From zero to a block's peak, by a code's bits. With fewer, rounding is so coarse that `verify --against` objects.
_FEWEST_STEPS = {8: 32, 4: 4}


def band_peaks(reader: BandReader, values: DeviceArray, source: Source, block: Block, *, signed: bool) -> HostArray:
    """Each block's largest magnitude and, if `signed`, its largest positive value, stacked."""
    device = reader.device
    sides = (0, 1) if signed else (0,)
    return np.stack([device.download(device.peaks(values, source, block, side=side)) for side in sides])


def strip_peaks(
    reader: BandReader, segments: Sequence[Segment], rows: range, block: Block, *, signed: bool
) -> HostArray:
    """`band_peaks` of rows that make one row of blocks, however many bands they fill."""
    matrices = [segment.matrix for segment in segments]
    peaks = np.zeros((2 if signed else 1, *block.grid(1, matrices[0].cols)), np.float32)
    gridded = matrices[0]._replace(block=block)  # so that bands start on these blocks' columns too
    for band, cols in tiles(rows, gridded.cols, band_shape([gridded, *matrices], None, reader.device.band_elements)):
        check_not_stopping()
        with to_be_read_again():  # once the scales are known
            values, source = reader.to_requantize(segments, band, cols, block)
        span = grid_span(cols, block.cols)
        own = peaks[..., span.start : span.stop]
        np.maximum(own, band_peaks(reader, values, source, block, signed=signed), out=own)
        if not reader.device.stayed_finite():
            raise reader.non_finite(segments, band, cols, F32)
    return peaks


class SharedPeaks:
    """Peaks that several tasks need. The first to ask measures, so the second read finds the page cache warm."""

    def __init__(self) -> None:
        self._locks: dict[object, threading.Lock] = {}
        self._peaks: dict[object, HostArray] = {}

    def of(self, reader: BandReader, key: object, groups: Iterable[Sequence[Segment]], *, signed: bool) -> HostArray:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._peaks:
                wholes = [(group, range(sum(segment.rows for segment in group))) for group in groups]
                peaks = [strip_peaks(reader, group, rows, PER_TENSOR, signed=signed) for group, rows in wholes]
                self._peaks[key] = np.maximum.reduce(peaks)
            return self._peaks[key]

    def of_pieces(self, reader: BandReader, pieces: Sequence[Piece], *, signed: bool) -> HostArray:
        groups = ([segment] for piece in pieces for segment in segments_of([piece], 0, piece.rows))
        return self.of(reader, (pieces[0].name, pieces[0].layer.weight), groups, signed=signed)


def still_fit(peaks: HostArray, prior: HostArray, element: Element, prior_peaks: Callable[[], HostArray]) -> HostArray:
    """Which blocks keep their prior scale: all but those that outgrew it, or shrank until it is too coarse."""
    with np.errstate(all="ignore"):
        reach = peaks / prior
    if element.is_integer:  # it reaches one step further below zero than above
        fits = (reach[0] <= element.overflow_value + 1) & (reach[1] < element.overflow_value)
    elif element.max_code % 2:  # a tie at the edge rounds to the even code, which is past it
        fits = reach[0] < element.overflow_value
    else:
        fits = reach[0] <= element.overflow_value
    is_coarse = (peaks[0] > 0) & (reach[0] < _FEWEST_STEPS[element.bits] * element.min_value)
    if is_coarse.any():  # a block that was always that small keeps its scale, so that a round trip changes no bit
        is_coarse &= peaks[0] < prior_peaks()[0] / 2
    survives = (reach[0] > element.min_value / 2) & ~is_coarse
    is_empty = (peaks[0] == 0) & np.isfinite(prior) & (prior >= 0)
    is_kept: HostArray = (fits & survives) | is_empty
    return is_kept
