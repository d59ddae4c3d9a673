"""`--like`: a plan that quantizes a fine-tune as its original was."""

from __future__ import annotations

from ckptconv import limits
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.conversion import layouts
from ckptconv.conversion.jobs import (
    cast_dtype,
    float_element,
    float_job,
    in_source_order,
    without_stale_input_scales,
)
from ckptconv.conversion.notes import examples, notes_on
from ckptconv.conversion.plan import Draft, Job, LayerJob, Outcome, TensorJob
from ckptconv.conversion.shared_scales import share_scales
from ckptconv.errors import Fault, raise_if_any, refusal, show_shape
from ckptconv.formats.catalog import format_of
from ckptconv.formats.layer import Layer, Piece
from ckptconv.formats.misplaced import have_one_scale, misplaced_groups
from ckptconv.formats.modelslim import ModelSlim
from ckptconv.model.config import CONFIG_NAME
from ckptconv.schemes import E4M3, FLOATS, WHOLE, Element
from ckptconv.storage.headers import Tensor

_SAME_MODEL = "give --like the quantized release that this model was tuned from"


def draft_like(source: Checkpoint, reference: Checkpoint) -> Draft:
    _check_writable(reference)
    draft = Draft(dialect=reference.dialect.name)
    faults: list[Fault] = []
    unused, absent = dict(source.linears), []
    for layer in reference.layers.values():
        wanted = layer.linears()
        pieces = tuple(unused.pop(piece.name) for piece in wanted if piece.name in unused)
        if not pieces:
            absent.append(layer.name)
        elif fault := _misfit(layer, wanted, pieces):
            faults.append(fault)
        else:
            name = format_of(layer, reference.dialect.name)
            draft.jobs += _jobs(layer, pieces, name, source.dtype)
            origin = format_of(pieces[0].layer, source.dialect.name)
            draft.outcomes.append(Outcome(layer.name, origin, name, "as in the reference"))
    for layer in {piece.layer.name: piece.layer for piece in unused.values()}.values():
        if source.role(layer.name).kind in ("linear", "unknown") or len(layer.shape) > 2:
            faults.append(
                Fault("like-mismatch", layer.name, f"{layer.name} is not in {reference.folder.location}", _SAME_MODEL)
            )
        draft.jobs.append(float_job(layouts.as_it_is(layer), float_element(layer, source.dtype, reference.dtype)))
    raise_if_any(faults)

    quantized = [job.target for job in draft.jobs if isinstance(job, LayerJob) and job.target.scheme]
    if not quantized:
        message = f"{source.folder.location} has none of the layers that {reference.folder.location} quantizes"
        raise refusal("like-mismatch", reference.folder.location, message, _SAME_MODEL)
    for tensor in without_stale_input_scales(source.others, quantized):
        theirs = reference.tensors.get(tensor.name)
        dtype = cast_dtype(
            tensor, source.dtype, FLOATS.get(theirs.dtype, reference.dtype) if theirs else reference.dtype
        )
        draft.jobs.append(TensorJob(Tensor(tensor.name, dtype, tensor.shape), tensor))
    taken = {tensor.name for tensor in source.others}
    draft.jobs += [TensorJob.unchanged(tensor) for tensor in reference.cache_scales if tensor.name not in taken]
    draft.jobs = in_source_order(share_scales(draft.jobs, _groups_with_one_scale(reference)))

    config = source.config if source.config.exists else reference.config
    if config.exists:
        draft.documents[CONFIG_NAME] = config.rewritten_like(reference.config, reference.dtype)
    draft.extra_files = {
        name: file for name, file in reference.folder.files.items() if name in reference.dialect.sidecars
    }
    draft.notes = notes_on(source, draft)
    if absent:
        draft.notes.append(
            f"{len(absent)} of the reference's layers are not in the source, nor in the output: {examples(absent)}."
        )
    if any("input_scale" in layer.parts for layer in quantized):
        draft.notes.append(
            "Static input scales are the reference's. If tuning moved the activations, calibrate afresh."
        )
    return draft


def _groups_with_one_scale(reference: Checkpoint) -> set[str]:
    """Rescaling only some of their blocks would make loaders misread them."""
    quantized = [layer for layer in reference.layers.values() if layer.scheme]
    groups = misplaced_groups(quantized, reference.dialect.name, reference.config)
    return {name for name, members in groups.items() if have_one_scale(members)}


def _check_writable(reference: Checkpoint) -> None:
    location = reference.folder.location
    hint = "choose a format with --to"
    if not reference.is_quantized:
        raise refusal("like-mismatch", location, f"{location} is not quantized", f"{_SAME_MODEL}, or {hint}")
    if reference.dialect.name == ModelSlim.name:
        raise refusal("unsupported", location, f"--like does not take a ModelSlim checkpoint, as {location} is", hint)
    for layer in reference.layers.values():
        if (scheme := layer.scheme) and (
            scheme.packing
            or scheme.zero_point
            or scheme.scale_dtype == E4M3.dtype
            or layer.matrix(0).second_scale
            or limits.BLOCK_SIDE < scheme.block.rows < WHOLE
        ):
            message = f"{layer.name} of {location} is 4-bit, asymmetric or oddly scaled, which is read but not written"
            raise refusal("unsupported", layer.name, message, hint)


def _misfit(layer: Layer, wanted: list[Piece], pieces: tuple[Piece, ...]) -> Fault | None:
    if layer.scheme is None and len(layer.shape) == 2:
        return None  # an embedding may have gained tokens
    if [(piece.rows, piece.layer.cols) for piece in pieces] == [(piece.rows, layer.cols) for piece in wanted]:
        return None
    shape = show_shape((pieces[0].rows, pieces[0].layer.cols))
    found = f"{len(pieces)} x {shape}" if len(wanted) > 1 else shape
    message = f"{layer.name} is {show_shape(layer.shape)} in the reference, but {found} in the source"
    return Fault("like-mismatch", layer.name, message, _SAME_MODEL)


def _jobs(layer: Layer, pieces: tuple[Piece, ...], name: str, source_dtype: Element) -> list[Job]:
    origin = pieces[0].layer
    shape = layer.shape if len(layer.shape) > 2 else (pieces[0].rows, origin.cols)
    if origin.shape == shape:
        pieces = (origin.whole(),)
    if layer.scheme is None:
        arranged = layouts.Arranged(layer._replace(shape=shape, chunks=1), pieces, layer.weight.name)
        return [float_job(arranged, float_element(origin, source_dtype, layer.element))]
    target = layer._replace(parts={part: Tensor(*layer.parts[part][:3]) for part in ("weight", "scale")})
    copies = [TensorJob.unchanged(tensor) for part, tensor in layer.parts.items() if part not in target.parts]
    job = LayerJob(target, pieces, "encode", name, prior=layer)
    if layer.parts["scale"].numel == 1:  # for a whole stack, perhaps
        job = job._replace(shares_scale_with=pieces, shared_priors=(layer.whole(),))
    return [job, *copies]
