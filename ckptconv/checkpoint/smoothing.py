"""Whether a checkpoint's smoothing lies between it and another one."""

from __future__ import annotations

import itertools
from contextlib import closing

import numpy as np

from ckptconv.checkpoint.bands import BandReader, segments_of
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import Code, refusal
from ckptconv.formats.calibration_file import SMOOTHING, SMOOTHING_RECORD, Factors, read_calibration
from ckptconv.kernels.cpu import Cpu
from ckptconv.kernels.interface import HostArray
from ckptconv.schemes import F32, FLOATS

_SAMPLED_TENSORS, _SAMPLED_ROWS = 16, 4
_NEGLIGIBLE = 0.01  # factors this near to 1 cannot be told from rounding


def misfit(factors: Factors, source: Checkpoint) -> str | None:
    """A tensor whose factors are not of its size in the source."""
    for name, (rows, cols) in factors.items():
        piece, tensor = source.linears.get(name), source.tensors.get(name)
        sizes = (piece.rows, piece.layer.cols) if piece else (tensor.numel, None) if tensor else (None, None)
        if any(found and found.numel != size for found, size in zip((rows, cols), sizes, strict=True)):
            return name
    return None


def smoothing_between(source: Checkpoint, smoothed: Checkpoint) -> Factors:
    """The recorded factors, unless the source's weights have them already.

    A model tuned from a smoothed release has them, and one tuned from its original has not. Trainers drop the record
    and people copy it along, so only the weights tell.
    """
    record = smoothed.folder.files.get(SMOOTHING_RECORD)
    if record is None:
        return {}
    factors, hint = read_calibration(record, SMOOTHING).factors, "check that the two are one model"
    if name := misfit(factors, source):
        message = f"the smoothing factors for {name} in {record.label} do not fit {source.folder.location}"
        raise refusal(Code.WRONG_CALIBRATION, record.label, message, hint)
    share = _share_still_to_apply(factors, source, smoothed)
    if min(abs(share), abs(1 - share)) > 0.25:
        message = f"{source.folder.location} is smoothed neither as {smoothed.folder.location} is, nor not at all"
        raise refusal(Code.WRONG_CALIBRATION, record.label, message, f"{hint}; or calibrate it afresh, and use --to")
    return factors if share > 0.5 else {}


def _share_still_to_apply(factors: Factors, source: Checkpoint, smoothed: Checkpoint) -> float:
    """How far the ratios of their weights follow the factors, by least squares on logarithms."""
    along = whole = count = 0.0
    names = (name for name in factors if _shape(smoothed, name) == _shape(source, name) is not None)
    with closing(BandReader(Cpu(), sequential=False)) as reader:
        for name in itertools.islice(names, _SAMPLED_TENSORS):
            before, after = (_first_rows(reader, checkpoint, name) for checkpoint in (source, smoothed))
            (rows, cols), wanted = factors[name], np.ones_like(before)
            wanted *= reader.floats(rows, 0, len(wanted))[:, None] if rows else 1
            wanted *= reader.floats(cols) if cols else 1
            with np.errstate(all="ignore"):
                found, wanted = np.log(np.abs(after / before)), np.log(np.abs(wanted))
                is_known = np.isfinite(found * wanted)
            along += float(found[is_known] @ wanted[is_known])
            whole += float(wanted[is_known] @ wanted[is_known])
            count += is_known.sum()
    return along / whole if whole > count * _NEGLIGIBLE**2 else 1.0


def _shape(checkpoint: Checkpoint, name: str) -> tuple[int, int] | None:
    if piece := checkpoint.linears.get(name):
        return piece.rows, piece.layer.cols
    tensor = checkpoint.tensors.get(name)
    return (tensor.numel, 1) if tensor and tensor.dtype in FLOATS else None


def _first_rows(reader: BandReader, checkpoint: Checkpoint, name: str) -> HostArray:
    """Those of a linear, or all of a vector as one column."""
    piece = checkpoint.linears.get(name)
    if piece is None:
        return reader.floats(checkpoint.tensors[name])[:, None]
    rows, cols = range(min(piece.rows, _SAMPLED_ROWS)), range(piece.layer.cols)
    out = np.empty((len(rows), len(cols)), np.int32)
    reader.decode(segments_of([piece], 0, len(rows)), rows, cols, out, F32)
    return out.view(np.float32)
