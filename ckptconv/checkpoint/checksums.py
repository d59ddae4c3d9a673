"""A checksum of a linear's weights, which is the same however they are stored."""

from __future__ import annotations

import zlib
from collections.abc import Iterator

import numpy as np

from ckptconv.checkpoint.bands import BandReader, overlaps, segments_of, spans
from ckptconv.formats.layer import Piece
from ckptconv.kernels.interface import Grid, HostArray
from ckptconv.schemes import F32


def whole_rows(reader: BandReader, linear: Piece) -> Iterator[tuple[range, HostArray, Grid]]:
    """Each band's rows, its float32 weights and their scales."""
    segments, cols = segments_of([linear], 0, linear.rows), linear.layer.cols
    shape = max(reader.device.band_elements // cols, 1), cols
    for segment, _, place in overlaps(segments, range(linear.rows)):
        for rows in spans(range(place.start, place.stop), shape[0]):
            stored = range(segment.start + rows.start - place.start, segment.start + rows.stop - place.start)
            ((_, _, bits),) = reader.decoded(segments, rows, shape, F32)
            yield rows, bits.view(np.float32), reader.grid(segment.matrix, stored, range(cols))


def add_to_checksum(checksum: int, weights: HostArray) -> int:
    return zlib.crc32((weights + np.float32(0)).data, checksum)  # the sum makes -0 the same as 0


def checksum_of(reader: BandReader, linear: Piece) -> int:
    checksum = 0
    for _, weights, _ in whole_rows(reader, linear):
        checksum = add_to_checksum(checksum, weights)
    return checksum
