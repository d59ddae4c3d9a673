"""Scale policies: when a layer can keep the codes and scales that it has, and when several share one scale."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal

from ckptconv.formats.layer import Layer, Piece
from ckptconv.kernels.scales import widen
from ckptconv.model.groups import fused_name
from ckptconv.planning.plan import COPIED, FROM_PEAKS, Job, LayerJob, ScalePolicy, ScalesFrom
from ckptconv.schemes import INT4, OFFSET_COLUMN_PAIRS, PER_TENSOR, Block, Scheme
from ckptconv.storage.windows import Reader

_SAMPLED_SCALES = 64


def share_scales(jobs: list[Job], fused_names: set[str]) -> list[Job]:
    """The jobs, with one scale throughout each of those fused matrices, unless its codes are only copied."""
    groups: dict[str, dict[int, LayerJob]] = {}
    for at, job in enumerate(jobs if fused_names else ()):
        if isinstance(job, LayerJob) and job.scales != COPIED and (name := fused_name(job.target.name)) in fused_names:
            groups.setdefault(name, {})[at] = job
    return _sharing(jobs, groups.values(), "shared_by")


def share_second_scales(jobs: list[Job], group_of: Callable[[LayerJob], object]) -> list[Job]:
    """The jobs, with one second scale for each group. Engines keep only one, and do not rescale the other members."""
    groups: dict[object, dict[int, LayerJob]] = {}
    for at, job in enumerate(jobs):
        if isinstance(job, LayerJob) and job.scales != COPIED and job.target.scheme and job.target.scheme.second_scale:
            groups.setdefault(group_of(job), {})[at] = job
    return _sharing(jobs, groups.values(), "second_scale_spans")


def _sharing(
    jobs: list[Job], groups: Iterable[dict[int, LayerJob]], field: Literal["shared_by", "second_scale_spans"]
) -> list[Job]:
    shared = list(jobs)
    for members in groups:
        policies = {at: job.scales for at, job in members.items() if job.scales}
        pieces = tuple(piece for at in policies for piece in members[at].pieces)
        references = tuple(policy.reference.whole() for policy in policies.values() if policy.reference)
        for at, policy in policies.items():
            spanning: dict[str, Any] = {field: pieces, "shared_in_reference": references}
            shared[at] = members[at]._replace(scales=policy._replace(**spanning))
    return shared


def policy_for(layer: Layer, scheme: Scheme, pieces: tuple[Piece, ...], *, signed: bool) -> ScalePolicy:
    """Weights that already have the target's codes keep them."""
    # A second scale may differ within a fused group, and an update needs new codes. Both only reuse the scales.
    if scheme.second_scale or (scheme.packing and pieces[0].layer.updates):
        own = pieces[0].layer._replace(updates=())
        if own.shape == layer.shape and _is_in_scheme(pieces[0]._replace(layer=own), scheme._replace(zero_point=False)):
            assert own.scheme
            theirs, ours = ((it.block, it.scale_dtype, bool(it.second_scale)) for it in (own.scheme, scheme))
            if theirs == ours:
                return ScalePolicy(ScalesFrom.REFERENCE, own)
    elif _has_codes_for(layer, scheme, pieces):
        return COPIED
    return ScalePolicy(ScalesFrom.SEARCH, signed=signed) if scheme.packing else FROM_PEAKS


def _has_codes_for(layer: Layer, scheme: Scheme, pieces: tuple[Piece, ...]) -> bool:
    """Whether the source's codes and scales already are the target's, block for block."""
    top = 0
    for piece in pieces:
        if not (_is_in_scheme(piece, scheme) and _grids_coincide(piece, top, layer, scheme.block, len(pieces))):
            return False
        top += piece.rows
    return True


def _is_in_scheme(piece: Piece, scheme: Scheme) -> bool:
    own = piece.layer.scheme
    if own is None or not piece.is_as_stored or own.element != scheme.element:
        return False
    if own.element == INT4:  # the parts of a group can all take its scale
        divides = own.block.rows == 1 and min(own.block.cols, piece.layer.cols) % scheme.block.cols == 0
        if not (own.block == scheme.block or divides):
            return False
        if scheme.activations != "float" and own.activations == "float" and _has_negative_scales(piece.layer):
            return False  # only the weight-only kernels are known to take them
    elif own.block != scheme.block:
        return False
    if scheme.power_of_two and not own.power_of_two:
        return False
    takes_zero_points = scheme.zero_point and scheme.packing == OFFSET_COLUMN_PAIRS
    return not own.zero_point or takes_zero_points or not _has_zero_points(piece.layer)


def needs_zero_points(layer: Layer, target: Scheme | None) -> bool:
    """Whether it is INT4 that can keep its codes in the target, but only with its zero points."""
    if not (target and layer.scheme and layer.scheme.zero_point and target.element == INT4):
        return False
    return _is_in_scheme(layer.whole(), target._replace(zero_point=True)) and _has_zero_points(layer)


def _grids_coincide(piece: Piece, top: int, target: Layer, block: Block, piece_count: int) -> bool:
    """Whether the piece's blocks stay whole with its first row at `top` of the target."""
    theirs, ours, side = piece.layer.matrix_rows, target.matrix_rows, block.rows
    if block == PER_TENSOR:
        return piece_count == 1 and ours <= theirs
    restart_together = theirs == ours or (ours % side == 0 and (theirs % side == 0 or ours < theirs))
    return restart_together and piece.start % theirs % side == top % ours % side == 0


def _has_zero_points(layer: Layer) -> bool:
    """ModelSlim stores offsets for symmetric layers too, so only their values tell."""
    tensor = layer.parts["zero_point"]
    with Reader(sequential=False) as reader:
        return bool(widen(reader.bits(tensor), tensor.dtype).any())


def _has_negative_scales(layer: Layer) -> bool:
    """A tool that writes any writes about as many as positive ones, so a sample tells."""
    tensor = layer.parts["scale"]
    with Reader(sequential=False) as reader:
        return bool((reader.bits(tensor, 0, min(tensor.numel, _SAMPLED_SCALES)) < 0).any())
