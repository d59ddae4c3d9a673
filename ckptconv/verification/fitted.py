"""Comparing a linear with its source's where calibrated rounding has moved its weights on purpose."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from ckptconv.checkpoint.bands import BandReader, segments_of
from ckptconv.checkpoint.checksums import add_to_checksum, whole_rows
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import Code, Fault
from ckptconv.formats.layer import Piece
from ckptconv.formats.rounding_record import ROUNDING_RECORD, is_fitted_by_another_tool, read_record
from ckptconv.kernels.drift import Drift
from ckptconv.kernels.scales import widen
from ckptconv.schemes import F32
from ckptconv.verification.elements import SAME_MODEL
from ckptconv.verification.passes import Unit

Fitted = dict[str, int | None]  # by linear: its checksum, if one was recorded
# GPTQ can move the few rows that make huge activations by more than their own norm.
_ROWS_PER_FAR_ROW, _FEWEST_FAR_ROWS = 100, 4


def fitted_linears(checkpoint: Checkpoint, source: Checkpoint) -> Fitted:
    """A source that was fitted itself is not moved again by whatever made the checkpoint from it."""
    if record := checkpoint.folder.files.get(ROUNDING_RECORD):
        return dict(read_record(record))
    is_fitted = [is_fitted_by_another_tool(it.folder, it.dialect.settings) for it in (checkpoint, source)]
    return dict.fromkeys(
        name for name, it in checkpoint.linears.items() if it.layer.scheme and is_fitted == [True, False]
    )


def fitted_unit(found: Piece, wanted: Piece, checksum: int | None) -> Unit:
    size = sum(piece.layer.weight.nbytes * piece.rows // piece.layer.rows for piece in (found, wanted))
    return Unit("against", size, partial(_compare, found, wanted, checksum))


def _compare(found: Piece, wanted: Piece, recorded: int | None, reader: BandReader) -> Iterator[Fault]:
    sources, cols = segments_of([wanted], 0, wanted.rows), range(wanted.layer.cols)
    checksum, sums = 0, []
    for rows, weights, grid in whole_rows(reader, found):
        values, element = reader.values(sources, rows, cols)
        exact = widen(values, element.dtype)
        if not (reader.device.stayed_finite() and np.isfinite(exact).all()):
            raise reader.non_finite(sources, rows, cols, F32)
        sums.append(Drift.of(weights, exact, grid, found.layer.element).sums)
        checksum = add_to_checksum(checksum, weights)
    drift, far_rows = (
        Drift(np.hstack(sums)),
        max(found.rows // _ROWS_PER_FAR_ROW, _FEWEST_FAR_ROWS) if recorded is None else 0,
    )
    if excess := drift.excess(far_rows=far_rows):
        message = f"{found.name} {excess}, which is more than calibrated rounding explains"
        yield Fault(Code.VALUE_MISMATCH, found.name, message, SAME_MODEL)
    elif excess := drift.excess():
        yield Fault(Code.FAR_ROW, found.name, f"{found.name} {excess}", "judge the model with `ckptconv eval`")
    elif recorded is not None and checksum != recorded:
        message = f"{found.name} has changed since it was written: {ROUNDING_RECORD} has another checksum for it"
        yield Fault(Code.VALUE_MISMATCH, found.name, message, "download or copy it again, or convert it again")
