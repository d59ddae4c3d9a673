"""Pairing a checkpoint's tensors with its source's, across formats and expert layouts."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.smoothing import smoothing_between
from ckptconv.errors import CkptconvError, Code, Fault, raise_if_any, show_shape
from ckptconv.formats.calibration_file import UNSMOOTHED, Factors
from ckptconv.kernels.scales import widen
from ckptconv.schemes import F32, FLOATS
from ckptconv.storage.headers import Tensor
from ckptconv.storage.windows import Reader
from ckptconv.verification.elements import SAME_MODEL, linear_units, plain_units
from ckptconv.verification.fitted import Fitted, fitted_linears, fitted_unit
from ckptconv.verification.passes import Unit

_COMPUTED = (".position_ids", ".inv_freq", ".masked_bias")  # older checkpoints stored these
Units = dict[str, list[Unit]]  # by the checkpoint's layer or tensor


def comparison(checkpoint: Checkpoint, source: Checkpoint, *, reads_values: bool) -> tuple[list[Fault], Units]:
    """What the headers show, and the checks of the values."""
    location = checkpoint.folder.location
    is_unmarked_rotation = reads_values and _has_unit_norms(checkpoint) and not _has_unit_norms(source)
    if bool(checkpoint.rotation) != bool(source.rotation) or is_unmarked_rotation:
        message = f"one of {location} and its source is rotated (QuaRot), so their weights cannot be compared"
        return [Fault(Code.NOT_COMPARABLE, location, message, "judge it with `ckptconv eval`")], {}
    if checkpoint.linears and source.linears and checkpoint.linears.keys().isdisjoint(source.linears):
        ours, theirs = (next(iter(each.linears)) for each in (checkpoint, source))
        message = f"{location} and its source name no matrix alike: one has {ours}, and the other {theirs}"
        return [Fault(Code.NOT_COMPARABLE, location, message, SAME_MODEL)], {}
    try:
        raise_if_any(checkpoint.obstacles)
        factors = smoothing_between(source, checkpoint) if reads_values else {}
        fitted = fitted_linears(checkpoint, source) if reads_values else {}
    except CkptconvError as error:
        return [fault._replace(code=Code.NOT_COMPARABLE) for fault in error.faults], {}
    units: Units = {}
    faults = [
        *_pair_linears(checkpoint, source, factors, fitted, units),
        *_pair_others(checkpoint, source, factors, units),
    ]
    return faults, units if reads_values else {}


def _pair_linears(
    checkpoint: Checkpoint, source: Checkpoint, factors: Factors, fitted: Fitted, units: Units
) -> Iterator[Fault]:
    ours, theirs = dict(checkpoint.linears_named_as(source)), dict(source.linears)
    for name in (name for name in ours.keys() ^ theirs.keys() if name.endswith("lm_head") and source.config.ties_head):
        embeddings = [piece for piece in theirs.values() if piece.name.endswith("embed_tokens")]
        if name in ours and embeddings:  # ModelSlim stores a copy of a tied head
            theirs[name] = embeddings[0]
        elif checkpoint.config.ties_head:
            theirs.pop(name, None)
    for name, wanted in theirs.items():
        found = ours.pop(name, None)
        if found is None:
            yield from _absent(checkpoint, name, wanted.layer.weight.name)
        elif (found.rows, found.layer.cols) != (wanted.rows, wanted.layer.cols):
            yield _misshapen(name, (found.rows, found.layer.cols), (wanted.rows, wanted.layer.cols))
        else:
            smoothed = wanted._replace(transforms=factors.get(name, UNSMOOTHED).transforms)
            own = units.setdefault(found.layer.name, [])
            if found.name in fitted:
                own.append(fitted_unit(found, smoothed, fitted[found.name]))
            else:
                own.extend(linear_units(found, smoothed, checkpoint.dialect))
    yield from _extras(checkpoint, source, ours)


def _pair_others(checkpoint: Checkpoint, source: Checkpoint, factors: Factors, units: Units) -> Iterator[Fault]:
    ours = {tensor.name: tensor for tensor in checkpoint.others}
    for wanted in source.others:
        name, found = wanted.name, ours.pop(wanted.name, None)
        if found is None:
            yield from _absent(checkpoint, name, name)
        elif found.shape != wanted.shape or not _are_castable(found.dtype, wanted.dtype):
            yield _misshapen(name, (found.dtype, *found.shape), (wanted.dtype, *wanted.shape))
        elif wanted.dtype == F32.dtype != found.dtype and source.dtype != F32 and not _is_linear_bias(source, wanted):
            message = f"{name} was F32 in a {source.dtype.name} model, and is narrowed to {found.dtype}"
            yield Fault(Code.VALUE_MISMATCH, name, message, SAME_MODEL)
        else:
            units[name] = plain_units(found, wanted, factors.get(name, UNSMOOTHED).rows)
    yield from _extras(checkpoint, source, ours)


def _are_castable(first: str, second: str) -> bool:
    return first == second or (first in FLOATS and second in FLOATS)


def _extras(checkpoint: Checkpoint, source: Checkpoint, names: Iterable[str]) -> Iterator[Fault]:
    for name in names:
        if checkpoint.is_mtp(name) and not source.has_draft_layers:
            message = "the draft (MTP) layers are not in the source, so they were not compared"
            yield Fault(Code.ADDED_MTP, "", message, "`convert --like` takes them from its reference")
        else:
            yield Fault(Code.EXTRA_TENSOR, name, f"{name} is not in the source", "check that it is meant to be there")


def _is_linear_bias(source: Checkpoint, tensor: Tensor) -> bool:
    """ModelSlim widens these, so narrowing them back loses nothing."""
    layer = source.layers.get(tensor.name.removesuffix(".bias"))
    return bool(layer and layer.scheme)


def _absent(checkpoint: Checkpoint, name: str, tensor: str) -> Iterator[Fault]:
    if tensor in checkpoint.shards.unreadable or checkpoint.shards.hides_unknown_tensors:
        return  # its shard is reported, once
    if name.endswith(_COMPUTED):
        return
    if tensor in checkpoint.tensors:
        message = f"{name} cannot be read, so it was not compared"
        yield Fault(Code.NOT_COMPARABLE, name, message, "fix the other findings on it first")
    else:
        yield Fault(Code.MISSING_TENSOR, name, f"{name} is in the source, but was dropped", SAME_MODEL)


def _misshapen(name: str, found: tuple[object, ...], wanted: tuple[object, ...]) -> Fault:
    message = f"{name} is {show_shape(found)}, but {show_shape(wanted)} in the source"
    return Fault(Code.SHAPE_MISMATCH, name, message, SAME_MODEL)


def _has_unit_norms(checkpoint: Checkpoint) -> bool:
    """The lasting sign of a rotation whose marker was left out: norm weights are folded into the linears."""
    norms = [t for t in checkpoint.others if t.name.endswith("input_layernorm.weight") and t.dtype in FLOATS][:4]
    with Reader(sequential=False) as reader:
        return bool(norms) and all((widen(reader.bits(norm), norm.dtype) == 1).all() for norm in norms)
