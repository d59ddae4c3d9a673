"""One rank's experts, laid out as engines hold them in memory."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch

from ckptconv.checkpoint.bands import BandReader, Segment, band_shape, segments_of, spans
from ckptconv.checkpoint.opening import Checkpoint, open_checkpoint
from ckptconv.checkpoint.workers import Workers
from ckptconv.errors import Code, refusal
from ckptconv.formats.layer import Piece
from ckptconv.kernels.interface import HostArray
from ckptconv.kernels.scales import all_finite
from ckptconv.model.groups import decoder_layer, expert_of
from ckptconv.model.parallel import Parallel
from ckptconv.schemes import F32, FP8, WHOLE, Scheme
from ckptconv.storage.files import Location
from ckptconv.tensors.torch_types import TORCH_DTYPES, empty


class _Linears(NamedTuple):
    """Those of one expert."""

    gate: Piece
    up: Piece
    down: Piece


class FusedExperts(NamedTuple):
    """E experts of this rank, each cut to I intermediate channels, in `bn x bk` blocks. Gate rows come first."""

    w13: torch.Tensor  # [E, 2 * I, H], FP8
    w13_scale: torch.Tensor  # [E, 2 * ceil(I / bn), ceil(H / bk)], float32
    w2: torch.Tensor  # [E, H, I], FP8
    w2_scale: torch.Tensor  # [E, ceil(H / bn), ceil(I / bk)], float32


def fused_experts(
    path: Location, layer: int, *, tp: int = 1, rank: int = 0, ep: int = 1, expert_grid: str | None = None
) -> FusedExperts:
    """The routed experts of a decoder layer in a block-FP8 checkpoint, for one rank. Codes and scales are unchanged.

    As in the engines, there are `tp` ranks in `ep` groups. Each group takes its run of the experts, and splits every
    one `tp / ep` ways. A split that would cut a block is refused.
    """
    parallel = Parallel.checked(tp, ep)
    experts, scheme = _experts(open_checkpoint(path, expert_grid), layer)
    size, hidden, block, ways = experts[0].gate.rows, experts[0].gate.layer.cols, scheme.block, parallel.expert_tp
    if not (parallel.is_even and len(experts) % ep == 0 and 0 <= rank < ways * ep):
        message = f"{len(experts)} experts have no rank {rank} under tp={tp}, ep={ep}"
        raise refusal(Code.BAD_OPTION, "rank", message, "ep must divide tp and the experts, and ranks count from 0")
    if ways > 1 and (size % (ways * block.rows) or size % (ways * block.cols)):
        message = f"splitting the experts' {size} channels {ways} ways cuts their {block} blocks"
        raise refusal(Code.SPLIT_CUTS_BLOCK, f"layer {layer}", message, f"keep experts whole with ep={tp}, or lower tp")
    count, own = len(experts) // ep, size // ways
    channels = range(rank % ways * own, (rank % ways + 1) * own)
    dtype, host = TORCH_DTYPES[scheme.element.dtype], torch.device("cpu")
    w13, w2 = empty((count, 2, own, hidden), dtype, host), empty((count, hidden, own), dtype, host)
    w13_scale, w2_scale = torch.empty(count, 2, *block.grid(own, hidden)), torch.empty(count, *block.grid(hidden, own))

    def read(reader: BandReader, at: int) -> None:
        gate, up, down = experts[rank // ways * count + at]
        for half, piece in enumerate((gate, up)):
            w13_scale.numpy()[at, half] = _copy(
                reader, piece, channels, range(hidden), w13[at, half].view(torch.int8).numpy()
            )
        w2_scale.numpy()[at] = _copy(reader, down, range(hidden), channels, w2[at].view(torch.int8).numpy())

    with Workers() as workers:
        list(workers.map(read, range(count)))
    return FusedExperts(w13.flatten(1, 2), w13_scale.flatten(1, 2), w2, w2_scale)


def _experts(checkpoint: Checkpoint, layer: int) -> tuple[list[_Linears], Scheme]:
    found: dict[tuple[int | None, str | None], Piece] = {}
    for name, piece in checkpoint.linears.items():
        place = decoder_layer(name)
        if place and place.number == layer and not name.startswith("mtp.") and (expert := expert_of(name)):
            found[expert.number, expert.part] = piece
    count = checkpoint.config.expert_count or len(found) // 3
    if not found or found.keys() != {(number, part) for number in range(count) for part in _Linears._fields}:
        message = f"layer {layer} does not hold a gate, up and down for each of {count or 'its'} routed experts"
        raise refusal(Code.MISSING_EXPERT, f"layer {layer}", message, "`ckptconv inspect` shows which layers do")
    first = found[0, "gate"]
    scheme, shape = first.layer.scheme, (first.rows, first.layer.cols)
    for (_, part), piece in found.items():
        own = piece.layer.scheme
        if not (own and scheme) or (own.element, own.block) != (scheme.element, scheme.block) or not _is_block_fp8(own):
            message = f"{piece.name} is not block FP8"
            raise refusal(Code.UNSUPPORTED, piece.name, message, "convert it --to fp8-block first")
        if (piece.rows, piece.layer.cols) != (shape[::-1] if part == "down" else shape):
            message = f"{piece.name} differs in size from {first.name}"
            raise refusal(Code.SHAPE_MISMATCH, piece.name, message, "run `ckptconv verify`")
    assert scheme
    return [_Linears(*(found[number, part] for part in _Linears._fields)) for number in range(count)], scheme


def _is_block_fp8(scheme: Scheme) -> bool:
    return scheme.element.dtype in FP8 and WHOLE not in scheme.block


def _copy(reader: BandReader, piece: Piece, rows: range, cols: range, out: HostArray) -> HostArray:
    """Copy a rectangle's codes, and return its scales."""
    segment = segments_of([piece], rows.start, rows.stop)[0]
    matrix, start = segment.matrix, segment.start
    if start % matrix.block.rows:
        message = f"{matrix.name} has blocks that span its gate and up halves"
        raise refusal(Code.SPLIT_CUTS_BLOCK, matrix.name, message, "convert it --to fp8-block --experts split first")
    scales: HostArray = reader.sound_grid(matrix, range(start, start + len(rows)), cols).scales
    for band in spans(range(len(rows)), band_shape([matrix], None, reader.device.band_elements)[0]):
        own = range(start + band.start, start + band.stop)
        # One read of whole rows beats a read for each row's part.
        wide = cols if matrix.weight.transposed else range(matrix.cols)
        codes = reader.stored(matrix.weight, own, wide, matrix.element)
        out[band.start : band.stop] = codes[:, cols.start - wide.start :][:, : len(cols)]
        if not (all_finite(out[band.start : band.stop], matrix.element) and np.isfinite(scales).all()):
            raise reader.non_finite([Segment(matrix, 0, matrix.rows)], own, cols, F32)
    return scales
