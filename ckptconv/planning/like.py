"""`--like`: a plan that quantizes a fine-tune as its original was."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import numpy as np

from ckptconv import limits
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.smoothing import smoothing_between
from ckptconv.engines.architectures import architectures_of
from ckptconv.engines.misplaced import have_one_scale, misplaced_groups
from ckptconv.errors import Code, Fault, raise_if_any, refusal, show_shape
from ckptconv.formats.calibration_file import Factors
from ckptconv.formats.dialect import packing_objection
from ckptconv.formats.layer import FrozenParts, Layer, Part, Piece
from ckptconv.kernels.interface import HostArray
from ckptconv.kernels.scales import widen
from ckptconv.model.config import DRAFT_KEYS
from ckptconv.model.groups import decoder_layer, expert_of, fused_name
from ckptconv.planning import layouts
from ckptconv.planning.draft import Decision, Draft, Reason
from ckptconv.planning.jobs import (
    cast_dtype,
    float_job,
    in_source_order,
    smoothed,
    tensor_job,
    unquantized_element,
    without_stale_input_scales,
)
from ckptconv.planning.notes import examples
from ckptconv.planning.plan import COPIED, Job, LayerJob, ScalePolicy, ScalesFrom, TensorJob
from ckptconv.planning.scales import share_scales, share_second_scales
from ckptconv.schemes import FLOATS, WHOLE, Element, Scheme
from ckptconv.storage.headers import Tensor
from ckptconv.storage.windows import Reader

_SAME_MODEL = "give --like the quantized release that this model was tuned from"
_SAMPLED_NORMS, _LARGEST_NORM_CHANGE = 32, 0.2
_Match = tuple[Layer, tuple[Piece, ...]]


def draft_like(source: Checkpoint, reference: Checkpoint) -> Draft:
    _check_writable(reference)
    draft_layers = _dropped_draft_layers(source, reference)
    matched, absent = _match_layers(source, reference)
    factors = smoothing_between(source, reference)
    draft, why = Draft(type(reference.dialect), reference.dtype, factors=factors), Reason.AS_REFERENCE.told()
    draft.settings = reference.dialect.settings
    for layer, pieces in matched:
        name = reference.format_of(layer)
        draft.jobs += _jobs(layer, pieces, name, source.dtype, factors)
        draft.record(layer.name, source.format_of(pieces[0].layer), Decision(name, why, layer.scheme))
    for layer in _unmatched(source, matched):
        element = unquantized_element(layer, source.dtype, reference.dtype)
        draft.jobs.append(float_job(layouts.as_it_is(source, layer), element))

    quantized = [job.target for job in draft.jobs if isinstance(job, LayerJob) and job.target.scheme]
    for tensor in without_stale_input_scales(source.others, quantized):
        theirs = reference.tensors.get(tensor.name)
        element = FLOATS.get(theirs.dtype, reference.dtype) if theirs else reference.dtype
        draft.jobs.append(tensor_job(tensor, cast_dtype(tensor, source.dtype, element), factors))
    taken = {tensor.name for tensor in source.others}
    cache_scales = _cache_scales_for(source, reference)
    copies = [tensor for tensor in (*cache_scales, *draft_layers) if tensor.name not in taken]
    draft.jobs += _checked_copies(reference, copies)
    jobs = share_scales(draft.jobs, _groups_with_one_scale(reference))
    draft.jobs = in_source_order(share_second_scales(jobs, _groups_with_one_second_scale(reference)))

    config = source.config if source.config.exists else reference.config
    if config.exists:
        more = DRAFT_KEYS if draft_layers else ()
        draft.documents[config.file_name] = config.rewritten_like(reference.config, reference.dtype, more)
    draft.copies = {name: file for name, file in reference.folder.files.items() if name in reference.dialect.sidecars}
    if draft_layers:
        draft.notes.append(
            f"The source has no draft (MTP) layers, so the reference's {len(draft_layers):,} tensors are copied. They "
            "were not tuned: speculative decoding gives the same text, but may accept fewer tokens."
        )
    if absent := [name for name in absent if not (draft_layers and reference.is_mtp(name))]:
        draft.notes.append(
            f"{len(absent)} of the reference's layers are not in the source, nor in the output: {examples(absent)}."
        )
    has_input_scales = any("input_scale" in layer.parts for layer, _ in matched)
    if has_input_scales:
        _check_inputs_alike(source, reference, factors)
    for scales, are_copied in (("Static input scales", has_input_scales), ("KV-cache scales", cache_scales)):
        if are_copied:
            draft.notes.append(f"{scales} are the reference's. If tuning moved the activations, calibrate afresh.")
    return draft


def _match_layers(source: Checkpoint, reference: Checkpoint) -> tuple[list[_Match], list[str]]:
    """Each of the reference's layers with the source's rows for it, and the names of those that have none."""
    matched, absent, faults, linears = [], [], [], source.linears_named_as(reference)
    for layer in reference.layers.values():
        wanted = layer.linears()
        pieces = tuple(linears[piece.name] for piece in wanted if piece.name in linears)
        if not pieces:
            absent.append(layer.name)
            continue
        matched.append((layer, pieces))
        if fault := _misfit(layer, wanted, pieces):
            faults.append(fault)
    location = reference.folder.location
    for layer in _unmatched(source, matched):
        if source.role(layer.name).kind in ("linear", "unknown") or len(layer.shape) > 2:
            faults.append(Fault(Code.LIKE_MISMATCH, layer.name, f"{layer.name} is not in {location}", _SAME_MODEL))
    raise_if_any(faults)
    if not any(layer.scheme for layer, _ in matched):
        message = f"{source.folder.location} has none of the layers that {location} quantizes"
        raise refusal(Code.LIKE_MISMATCH, location, message, _SAME_MODEL)
    return matched, absent


def _unmatched(source: Checkpoint, matched: list[_Match]) -> list[Layer]:
    used = {piece.name for _, pieces in matched for piece in pieces}
    return list({piece.layer.name: piece.layer for name, piece in source.linears.items() if name not in used}.values())


def _dropped_draft_layers(source: Checkpoint, reference: Checkpoint) -> list[Tensor]:
    """Trainers do not load draft layers, so a fine-tune is saved without them."""
    drafts = [tensor for name, tensor in reference.tensors.items() if reference.is_mtp(name)]
    if source.folder.only or any(reference.is_mtp(name) for name in source.tensors):
        return []
    old, new = (checkpoint.config.number("vocab_size") for checkpoint in (reference, source))
    has_own_vocabulary = any(tensor.shape[:1] == (old,) and len(tensor.shape) == 2 for tensor in drafts)
    is_pruned = source.config.layer_count not in (None, reference.config.layer_count)
    return [] if is_pruned or (has_own_vocabulary and new not in (None, old)) else drafts


def _cache_scales_for(source: Checkpoint, reference: Checkpoint) -> list[Tensor]:
    """Engines fail on those of a decoder layer that the model does not have."""
    places = {None, *map(decoder_layer, source.layers)} if reference.cache_scales else set()
    return [tensor for tensor in reference.cache_scales if decoder_layer(tensor.name) in places]


def _checked_copies(reference: Checkpoint, tensors: list[Tensor]) -> list[Job]:
    """Codes and scales go through a job of their layer's, which stops on damage as a plain copy would not."""
    names = {tensor.name for tensor in tensors}
    jobs: list[Job] = []
    for layer in reference.layers.values():
        if layer.scheme and layer.weight.name in names:
            target = _with_planned_parts(layer, "weight", "scale")
            jobs.append(LayerJob(target, (layer.whole(),), reference.format_of(layer), COPIED))
            names -= {tensor.name for tensor in target.parts.values()}
    return jobs + [TensorJob.unchanged(tensor) for tensor in dict.fromkeys(tensors) if tensor.name in names]


def _with_planned_parts(layer: Layer, *parts: Part) -> Layer:
    return layer._replace(parts=FrozenParts({part: it.planned() for part, it in layer.parts.items() if part in parts}))


def _check_inputs_alike(source: Checkpoint, reference: Checkpoint, factors: Factors) -> None:
    """Another tool's smoothing or rotation leaves no record, but it shows in the norms, which training barely moves."""
    theirs = {tensor.name: tensor for tensor in reference.others if tensor.dtype in FLOATS}
    norms = (tensor for tensor in source.others if tensor.name.endswith("norm.weight") and tensor.dtype in FLOATS)
    pairs = ((ours, theirs[ours.name]) for ours in norms if ours.name in theirs and ours.name not in factors)
    with Reader(sequential=False) as reader:
        for ours, wanted in itertools.islice(pairs, _SAMPLED_NORMS):
            check_norm_alike(wanted, widen(reader.bits(ours), ours.dtype), reference)


def check_norm_alike(norm: Tensor, ours: HostArray, reference: Checkpoint) -> None:
    """`norm` is the reference's."""
    with Reader(sequential=False) as reader:
        wanted = widen(reader.bits(norm), norm.dtype)
    # Some norms multiply by 1 + weight, so a weight near zero may change by many times its size.
    size = max(float(np.linalg.norm(ours)), float(np.linalg.norm(wanted)), 0.1 * math.sqrt(ours.size))
    if ours.shape == wanted.shape and np.linalg.norm(ours - wanted) > _LARGEST_NORM_CHANGE * size:
        message = (
            f"{norm.name} is far from that of {reference.folder.location}, as after smoothing, "
            "so the static input scales there would not fit this model"
        )
        hint = "run `ckptconv calibrate` on it, and convert with --to and --calibration"
        raise refusal(Code.LIKE_MISMATCH, norm.name, message, hint)


def _groups_with_one_scale(reference: Checkpoint) -> set[str]:
    """Rescaling only some of their blocks would make loaders misread them."""
    quantized = [layer for layer in reference.layers.values() if layer.scheme]
    groups = misplaced_groups(quantized, type(reference.dialect), reference.config)
    return {name for name, members in groups.items() if have_one_scale(members)}


def _groups_with_one_second_scale(reference: Checkpoint) -> Callable[[LayerJob], object]:
    """The fused matrices, by the usual names or as the first engine that was seen to fuse them does."""
    architectures = architectures_of(reference.config, servers_only=True)

    def group_of(job: LayerJob) -> object:
        name = job.target.name
        seen = ((it, group) for it in architectures if not expert_of(name) and (group := it.fused_with(name)))
        return next(seen, fused_name(name))

    return group_of


def _check_writable(reference: Checkpoint) -> None:
    location = reference.folder.location
    hint = "choose a format with --to"
    if not reference.is_quantized:
        raise refusal(Code.LIKE_MISMATCH, location, f"{location} is not quantized", f"{_SAME_MODEL}, or {hint}")
    if reference.dialect.is_for_npu and (reference.rotation or reference.cache_scales):
        message = f"--like does not take {location}, whose rotation or cache scales were fitted to its own weights"
        raise refusal(Code.UNSUPPORTED, location, message, hint)
    if not reference.is_as_stored:
        message = f"--like cannot write the layout of {location}, which is only read"
        raise refusal(Code.UNSUPPORTED, location, message, hint)
    for layer in reference.layers.values():
        if layer.scheme and not _can_be_written(layer, layer.scheme, is_for_npu=reference.dialect.is_for_npu):
            message = (
                f"{layer.name} of {location} is in a form of {reference.format_of(layer)} that --like cannot write"
            )
            raise refusal(Code.UNSUPPORTED, layer.name, message, hint)


def _can_be_written(layer: Layer, scheme: Scheme, *, is_for_npu: bool) -> bool:
    if is_for_npu:
        # A dynamic layer's offsets are zeros. What the others derive from their weights cannot be copied.
        if scheme.activations != "dynamic" or not layer.row_slices or layer.cols % layer.row_slices:
            return False
        scheme = scheme._replace(zero_point=False)
    is_stacked = len(layer.shape) > 2 and scheme.second_scale
    is_too_tall = limits.BLOCK_SIDE < scheme.block.rows < WHOLE
    return scheme.can_be_encoded and not (is_stacked or is_too_tall or packing_objection(layer, scheme))


def _misfit(layer: Layer, wanted: list[Piece], pieces: tuple[Piece, ...]) -> Fault | None:
    if layer.scheme is None and len(layer.shape) == 2:
        return None  # an embedding may have gained tokens
    if [(piece.rows, piece.layer.cols) for piece in pieces] == [(piece.rows, layer.cols) for piece in wanted]:
        return None
    shape = show_shape((pieces[0].rows, pieces[0].layer.cols))
    found = f"{len(pieces)} x {shape}" if len(wanted) > 1 else shape
    message = f"{layer.name} is {show_shape(layer.shape)} in the reference, but {found} in the source"
    return Fault(Code.LIKE_MISMATCH, layer.name, message, _SAME_MODEL)


def _jobs(layer: Layer, pieces: tuple[Piece, ...], name: str, source_dtype: Element, factors: Factors) -> list[Job]:
    origin = pieces[0].layer
    shape = layer.shape if len(layer.shape) > 2 else (pieces[0].rows, origin.cols)
    if origin.shape == shape:
        pieces = (origin.whole(),)
    if any(piece.name in factors for piece in pieces):
        pieces = smoothed(pieces, factors)
    if layer.scheme is None:
        arranged = layouts.Arranged(layer._replace(shape=shape, chunks=1), pieces, layer.weight.name)
        return [float_job(arranged, unquantized_element(origin, source_dtype, layer.element))]
    target = _with_planned_parts(layer, "weight", "scale", "second_scale", "zero_point", "scale_bias")
    copies = [TensorJob.unchanged(tensor) for part, tensor in layer.parts.items() if part not in target.parts]
    scales = ScalePolicy(ScalesFrom.REFERENCE, layer)
    if layer.parts["scale"].numel == 1 and not layer.scheme.packing:  # for a whole stack, perhaps
        scales = scales._replace(shared_by=pieces, shared_in_reference=(layer.whole(),))
    return [LayerJob(target, pieces, name, scales), *copies]
