"""How far each weight of one checkpoint has moved in another. Equal bytes are not decoded."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ckptconv.checkpoint.bands import BandReader, Segment, band_shape, overlaps, segments_of, spans, tiles
from ckptconv.checkpoint.workers import Workers, batches
from ckptconv.formats.layer import Matrix, Piece
from ckptconv.kernels import cpu
from ckptconv.kernels.interface import HostArray
from ckptconv.schemes import F32, INT8, Element

_UNIT_WEIGHTS = 16 << 20
_UNIT_COST = 64 << 10


class Change(NamedTuple):
    count: float  # type: ignore[assignment]  # of the weights that differ
    squared_changes: float
    squared_weights: float


class _Unit(NamedTuple):
    name: str
    sides: tuple[Piece, Piece]
    rows: range

    @property
    def size(self) -> int:
        return len(self.rows) * self.sides[0].layer.cols


def changes(
    pairs: dict[str, tuple[Piece, Piece]], threads: int, progress: Callable[[int, int], None] | None
) -> dict[str, Change]:
    """Of those that differ. Each pair has one shape."""
    units = [_Unit(name, sides, rows) for name, sides in pairs.items() for rows in _runs(sides[0])]
    sums: dict[str, HostArray] = {}
    done, total, alike = 0, sum(unit.size for unit in units), []
    with Workers(threads=threads) as workers:

        def each(
            work: Callable[[BandReader, _Unit], HostArray | None], own: list[_Unit]
        ) -> Iterator[tuple[_Unit, HostArray | None]]:
            grouped = batches(own, lambda unit: unit.size + _UNIT_COST, _UNIT_WEIGHTS)
            for found in workers.map(lambda reader, batch: [(it, work(reader, it)) for it in batch], grouped):
                yield from found

        for unit, found in each(lambda reader, it: None if _has_same_bytes(reader, it) else _sums(reader, it), units):
            if found is None:
                alike.append(unit)
            else:
                sums[unit.name] = sums.get(unit.name, 0) + found
            if progress:
                progress(done := done + unit.size, total)
        sums = {name: found for name, found in sums.items() if found[0]}
        for unit, found in each(_sums, [unit for unit in alike if unit.name in sums]):  # they count towards the norm
            sums[unit.name] = np.add(sums[unit.name], found)  # type: ignore[arg-type]
    return {name: Change(*found.tolist()) for name, found in sums.items()}


def _runs(piece: Piece) -> Iterator[range]:
    return spans(range(piece.rows), max(_UNIT_WEIGHTS // piece.layer.cols, 1))


def _has_same_bytes(reader: BandReader, unit: _Unit) -> bool:
    first, second = (piece.layer for piece in unit.sides)
    if (first.scheme, first.element) != (second.scheme, second.element):
        return False
    ours, theirs = (list(overlaps(segments_of([it], 0, it.rows), unit.rows)) for it in unit.sides)
    return [place for *_, place in ours] == [place for *_, place in theirs] and all(
        _are_same_rows(reader, one.matrix, rows, other.matrix, other_rows.start - rows.start)
        for (one, rows, _), (other, other_rows, _) in zip(ours, theirs, strict=True)
    )


def _are_same_rows(reader: BandReader, one: Matrix, span: range, other: Matrix, shift: int) -> bool:
    def theirs(rows: range) -> range:
        return range(rows.start + shift, rows.stop + shift)

    grids = reader.grid(one, span, range(one.cols)), reader.grid(other, theirs(span), range(one.cols))
    return all(np.array_equal(*it) for it in zip(*grids, strict=True)) and all(  # type: ignore[arg-type]
        _are_equal(_stored(reader, one, rows, cols, "one"), _stored(reader, other, theirs(rows), cols, "other"))
        for rows, cols in tiles(span, one.cols, band_shape([one, other], None, cpu.Cpu.band_elements))
    )


def _stored(reader: BandReader, matrix: Matrix, rows: range, cols: range, slot: str) -> HostArray:
    if matrix.packing and matrix.packing.along_rows:
        return np.array(reader.codes(matrix, rows, cols))
    if matrix.packing:
        return reader.stored(matrix.weight, rows, range(cols.start // 2, cols.stop // 2), INT8, slot)
    return reader.stored(matrix.weight, rows, cols, matrix.element, slot)


def _are_equal(first: HostArray, second: HostArray) -> bool:
    if first.nbytes % 8 == 0:
        first, second = (it.reshape(-1).view(np.int64) for it in (first, second))
    return np.array_equal(first, second)


def _sums(reader: BandReader, unit: _Unit) -> HostArray:
    sums, sides = np.zeros(3), [segments_of([piece], 0, piece.rows) for piece in unit.sides]
    shape = band_shape([it.matrix for side in sides for it in side], None, cpu.Cpu.band_elements)
    for rows, cols in tiles(unit.rows, unit.sides[0].layer.cols, shape):
        first, second = (
            _values(reader, side, rows, cols, slot) for side, slot in zip(sides, ("one", "other"), strict=True)
        )
        cpu.add_changes(*first, *second, sums)
    reader.device.stayed_finite()  # NaN is one more value to differ in
    return sums


def _values(
    reader: BandReader, segments: list[Segment], rows: range, cols: range, slot: str
) -> tuple[HostArray, Element]:
    (segment, own, _), *others = overlaps(segments, rows)
    if segment.matrix.scheme is None and not others:
        return _stored(reader, segment.matrix, own, cols, slot), segment.matrix.element
    out = reader.device.buffer(slot, (len(rows), len(cols)), F32)
    reader.decode(segments, rows, cols, out, F32)
    return out, F32
