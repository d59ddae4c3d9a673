"""Scale policies: when a layer can keep the codes and scales that it has, and when several share one scale."""

from __future__ import annotations

from ckptconv.formats.layer import Layer, Piece
from ckptconv.kernels.scales import widen
from ckptconv.model.groups import fused_name
from ckptconv.planning.plan import COPIED, Job, LayerJob
from ckptconv.schemes import PER_TENSOR, Block, Scheme
from ckptconv.storage.windows import Reader


def share_scales(jobs: list[Job], fused_names: set[str]) -> list[Job]:
    """The jobs, with one scale throughout each of those fused matrices, unless its codes are only copied."""
    groups: dict[str, dict[int, LayerJob]] = {}
    for at, job in enumerate(jobs if fused_names else ()):
        if isinstance(job, LayerJob) and job.scales != COPIED and (name := fused_name(job.target.name)) in fused_names:
            groups.setdefault(name, {})[at] = job
    shared = list(jobs)
    for members in groups.values():
        policies = {at: job.scales for at, job in members.items() if job.scales}
        pieces = tuple(piece for at in policies for piece in members[at].pieces)
        references = tuple(policy.reference.whole() for policy in policies.values() if policy.reference)
        for at, policy in policies.items():
            shared[at] = members[at]._replace(scales=policy._replace(shared_by=pieces, shared_in_reference=references))
    return shared


def has_codes_for(layer: Layer, scheme: Scheme, pieces: tuple[Piece, ...]) -> bool:
    """Whether the source's codes and scales already are the target's, block for block."""
    top = 0
    for piece in pieces:
        if not (_is_in_scheme(piece, scheme) and _grids_coincide(piece, top, layer, scheme.block, len(pieces))):
            return False
        top += piece.rows
    return True


def _is_in_scheme(piece: Piece, scheme: Scheme) -> bool:
    own = piece.layer.scheme
    if own is None or piece.transforms or (own.element, own.block) != (scheme.element, scheme.block):
        return False
    return (own.power_of_two or not scheme.power_of_two) and not (own.zero_point and _has_zero_points(piece.layer))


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
