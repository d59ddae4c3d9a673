"""Scales that one pass over a band cannot choose: those of blocks larger than a band, and those reused."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Sequence

import numpy as np

from ckptconv.checkpoint.bands import BandReader, Segment, band_shape, segments_of, steps
from ckptconv.formats.layer import Piece
from ckptconv.kernels.cpu import choose_scales
from ckptconv.kernels.interface import DeviceArray, HostArray
from ckptconv.schemes import F32, PER_ROW, PER_TENSOR, Block, Element, Scheme


def band_peaks(reader: BandReader, values: DeviceArray, element: Element, block: Block, *, signed: bool) -> HostArray:
    """Each block's largest magnitude and, if `signed`, its largest positive value, stacked."""
    device = reader.device
    sides = (False, True) if signed else (False,)
    return np.stack([device.download(device.peaks(values, element, block, positive=side)) for side in sides])


def peaks_across(
    reader: BandReader, segments: Sequence[Segment], rows: range, block: Block, *, signed: bool
) -> HostArray:
    """The peaks of `rows` under a block that spans every column: one in all, or one for each of its rows."""
    matrices = [segment.matrix for segment in segments]
    height, width = band_shape(matrices, None, reader.device.band_elements)
    found = []
    for band in steps(rows, height):
        peaks = []
        for cols in steps(range(matrices[0].cols), width):
            inner = PER_TENSOR if block == PER_TENSOR else PER_ROW
            peaks.append(band_peaks(reader, *reader.values(segments, band, cols), inner, signed=signed))
            if not reader.device.stayed_finite():
                raise reader.non_finite(segments, band, cols, F32)
        found.append(np.maximum.reduce(peaks))
    together: HostArray = np.concatenate(found, axis=1)
    return np.maximum.reduceat(together, range(0, together.shape[1], block.rows), axis=1)


class SharedPeaks:
    """Peaks that several tasks need. The first to ask measures, so the second read finds the page cache warm."""

    def __init__(self) -> None:
        self._locks: dict[object, threading.Lock] = {}
        self._peaks: dict[object, HostArray] = {}

    def of(self, reader: BandReader, key: object, groups: Iterable[Sequence[Segment]], *, signed: bool) -> HostArray:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._peaks:
                spans = [(group, range(sum(segment.rows for segment in group))) for group in groups]
                peaks = [peaks_across(reader, *span, PER_TENSOR, signed=signed) for span in spans]
                self._peaks[key] = np.maximum.reduce(peaks)
            return self._peaks[key]

    def of_pieces(self, reader: BandReader, pieces: Sequence[Piece], *, signed: bool) -> HostArray:
        groups = ([segment] for piece in pieces for segment in segments_of([piece], 0, piece.rows))
        return self.of(reader, pieces[0].name, groups, signed=signed)


def reuse_scales(peaks: HostArray, prior: HostArray, scheme: Scheme) -> HostArray:
    """The prior scale wherever the block's values still round to a finite code, and not all to zero."""
    element = scheme.element
    with np.errstate(all="ignore"):
        reach = peaks / prior
    if element.is_integer:  # int8 reaches one step further below zero than above
        fits = (reach[0] <= element.overflow_value + 1) & (reach[1] < element.overflow_value)
    elif element.max_code % 2:  # a tie at the edge rounds to the even code, which is past it
        fits = reach[0] < element.overflow_value
    else:
        fits = reach[0] <= element.overflow_value
    survives = reach[0] > element.min_value / 2
    is_empty = (peaks[0] == 0) & np.isfinite(prior) & (prior >= 0)
    return np.where((fits & survives) | is_empty, prior, choose_scales(peaks[0], scheme))
