"""Comparing every element with the source's, across formats and expert layouts."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from ckptconv.checkpoint.bands import BandReader, Segment, band_shape, runs_along_rows, segments_of, steps
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.plain import CHUNK_BYTES, read_plain
from ckptconv.conversion.static import check_factors
from ckptconv.errors import CkptconvError, Fault, show_shape
from ckptconv.formats.calibration_file import SMOOTHING, SMOOTHING_RECORD, Factors, read_calibration
from ckptconv.formats.layer import Layer, Piece
from ckptconv.formats.modelslim import ModelSlim
from ckptconv.kernels import cpu
from ckptconv.kernels.interface import LARGEST_BAND, Grid, HostArray
from ckptconv.kernels.scales import widen
from ckptconv.schemes import F32, FLOATS, FP4, INT8, PER_TENSOR, Block
from ckptconv.storage.files import read_bytes
from ckptconv.storage.headers import Tensor
from ckptconv.storage.windows import Reader
from ckptconv.verification.passes import UNIT_BYTES, Unit

_SAME_MODEL = "CKPT is the conversion, and --against what it was made from; if so, convert it again"
_NOT_ROUNDED = (
    f"{_SAME_MODEL}. GPTQ, AWQ and other tools' smoothing move weights on purpose: judge those with `ckptconv eval`"
)
_BF16_SLACK = 2.0**-7  # tools that divide in BF16 round twice
_OFFSET_STEPS = 1.25  # with a zero point, those roundings are of the code, which is large where the value is not
_TINY = 2.0**-23  # tools floor their scales about here, which flushes smaller blocks to zero


class Bound(NamedTuple):
    """An element may be `of_scale * scale + relative * |source|` from its source."""

    of_scale: float
    relative: float
    headroom: float = np.inf  # a scale counts for at most this many times the source's peak, or any could hide a block


def bound_of(layer: Layer, source: Layer, dialect: str) -> Bound:
    scheme, element = layer.scheme, layer.element
    if scheme is None:  # equal; or, from another type, within a rounding of the value and one of its scale
        is_same = source.scheme is None and (source.element == element or element == F32)
        relative = 2.0 ** -(element.mantissa_bits + (source.scheme is None)) if element != F32 else 2.0**-22
        return Bound(0, 0) if is_same else Bound(element.min_value / 2, relative * 1.01)
    if scheme.packing == FP4:
        return Bound(0.25 * 1.02, 0.25 + _BF16_SLACK, 1)
    if element.is_integer:
        largest = 7.5 if scheme.packing else element.max_value
        # A scale recovered from deq_scale is itself up to 0.6% off.
        return Bound(0.5 * 1.02, _BF16_SLACK * (1 if "scale" in layer.parts else 2), 4 / largest)
    clips = dialect == ModelSlim.name  # its MXFP8 rounds scales down, so up to 512 becomes 448
    return Bound(
        element.min_value / 2 * 1.02,
        2.0 ** -(element.mantissa_bits + 1 - clips) + _BF16_SLACK,
        2**-5 / element.min_value,
    )


def comparison(
    checkpoint: Checkpoint, source: Checkpoint, *, reads_values: bool
) -> tuple[list[Fault], dict[str, list[Unit]]]:
    """What the headers show, and the checks of the values, by the checkpoint's layer or tensor."""
    location = checkpoint.folder.location
    if bool(checkpoint.rotation) != bool(source.rotation) or (
        reads_values and _has_unit_norms(checkpoint) and not _has_unit_norms(source)
    ):
        message = f"one of {location} and its source is rotated (QuaRot), so their weights cannot be compared"
        return [Fault("not-comparable", location, message, "judge it with `ckptconv eval`")], {}
    if checkpoint.obstacles:
        return [fault._replace(code="not-comparable") for fault in checkpoint.obstacles], {}
    try:
        factors = _smoothing(checkpoint, source)
    except CkptconvError as error:
        return [fault._replace(code="not-comparable") for fault in error.faults], {}
    faults: list[Fault] = []
    units: dict[str, list[Unit]] = {}
    ours, theirs = dict(checkpoint.linears), dict(source.linears)
    for name in (name for name in ours.keys() ^ theirs.keys() if name.endswith("lm_head") and source.config.ties_head):
        embeddings = [piece for piece in theirs.values() if piece.name.endswith("embed_tokens")]
        if name in ours and embeddings:  # ModelSlim stores a copy of a tied head
            theirs[name] = embeddings[0]
        elif checkpoint.config.ties_head:
            theirs.pop(name, None)
    for name, wanted in theirs.items():
        found = ours.pop(name, None)
        if found is None:
            faults.append(_absent(checkpoint, name, wanted.layer.weight.name))
        elif (found.rows, found.layer.cols) != (wanted.rows, wanted.layer.cols):
            faults.append(_misshapen(name, (found.rows, found.layer.cols), (wanted.rows, wanted.layer.cols)))
        else:
            wanted = Piece(*wanted[:4], *factors.get(name, ()))
            units.setdefault(found.layer.name, []).extend(_linear_units(found, wanted, checkpoint.dialect.name))
    others = {tensor.name: tensor for tensor in checkpoint.others}
    for tensor in source.others:
        own = others.pop(tensor.name, None)
        if own is None:
            faults.append(_absent(checkpoint, tensor.name, tensor.name))
        elif own.shape != tensor.shape or (
            own.dtype != tensor.dtype and not {own.dtype, tensor.dtype} <= FLOATS.keys()
        ):
            faults.append(_misshapen(tensor.name, (own.dtype, *own.shape), (tensor.dtype, *tensor.shape)))
        elif tensor.dtype == F32.dtype != own.dtype and source.dtype != F32 and not _is_linear_bias(source, tensor):
            message = f"{tensor.name} was F32 in a {source.dtype.name} model, and is narrowed to {own.dtype}"
            faults.append(Fault("value-mismatch", tensor.name, message, _SAME_MODEL))
        else:
            compare = partial(_compare_plain, own, tensor, factors.get(tensor.name, (None,))[0])
            units[own.name] = [
                Unit("against", 2 * len(span), partial(compare, span)) for span in steps(range(own.nbytes), UNIT_BYTES)
            ]
    faults += [
        Fault("extra-tensor", name, f"{name} is not in the source", "check that it is meant to be there")
        for name in (*ours, *others)
    ]
    return faults, units if reads_values else {}


def _is_linear_bias(source: Checkpoint, tensor: Tensor) -> bool:
    """ModelSlim widens these, so narrowing them back loses nothing."""
    layer = source.layers.get(tensor.name.removesuffix(".bias"))
    return bool(layer and layer.scheme)


def _absent(checkpoint: Checkpoint, name: str, tensor: str) -> Fault:
    if tensor in checkpoint.tensors or tensor in checkpoint.shards.unreadable:
        return Fault(
            "not-comparable",
            name,
            f"{name} cannot be read, so it was not compared",
            "fix the other findings on it first",
        )
    return Fault("missing-tensor", name, f"{name} is in the source, but was dropped", _SAME_MODEL)


def _misshapen(name: str, found: tuple[object, ...], wanted: tuple[object, ...]) -> Fault:
    return Fault(
        "shape-mismatch", name, f"{name} is {show_shape(found)}, but {show_shape(wanted)} in the source", _SAME_MODEL
    )


def _has_unit_norms(checkpoint: Checkpoint) -> bool:
    """The lasting sign of a rotation whose marker was left out: norm weights are folded into the linears."""
    norms = [t for t in checkpoint.others if t.name.endswith("input_layernorm.weight") and t.dtype in FLOATS][:4]
    with Reader(sequential=False) as reader:
        return bool(norms) and all((widen(reader.bits(norm), norm.dtype) == 1).all() for norm in norms)


def _smoothing(checkpoint: Checkpoint, source: Checkpoint) -> Factors:
    record, inherited = (found.folder.files.get(SMOOTHING_RECORD) for found in (checkpoint, source))
    if record is None or (inherited and inherited.size == record.size and read_bytes(inherited) == read_bytes(record)):
        return {}
    factors = read_calibration(record, SMOOTHING).factors
    check_factors(factors, source, record.label)
    return factors


def _compare_plain(
    found: Tensor, wanted: Tensor, factors: Tensor | None, span: range, reader: BandReader
) -> Iterator[Fault]:
    for chunk in steps(span, CHUNK_BYTES):
        ours, theirs = (reader.device.host_buffer(slot, (1, len(chunk)), INT8)[0] for slot in ("found", "wanted"))
        reader.files.read_flat(found, chunk.start, ours)
        read_plain(reader, wanted, found.dtype, chunk.start, theirs, factors)
        if not np.array_equal(ours, theirs):
            at = (chunk.start + int(np.flatnonzero(ours != theirs)[0])) // max(found.itemsize, 1)
            yield Fault(
                "value-mismatch",
                found.name,
                f"{found.name} differs from the source's, first at element {at}",
                _NOT_ROUNDED,
            )
            return


def _linear_units(found: Piece, wanted: Piece, dialect: str) -> Iterator[Unit]:
    ours, theirs = found.layer, wanted.layer
    is_plain = ours.scheme is None and theirs.scheme is None and len(ours.shape) == len(theirs.shape) == 2
    if is_plain and not wanted.is_smoothed:
        for span in steps(range(ours.weight.nbytes), UNIT_BYTES):
            yield Unit("against", 2 * len(span), partial(_compare_plain, ours.weight, theirs.weight, None, span))
        return
    bound = bound_of(ours, theirs, dialect)
    if wanted.is_smoothed and ours.scheme is None:
        bound = Bound(ours.element.min_value / 2, 2.0**-ours.element.mantissa_bits)
    row_bytes = ours.weight.nbytes // ours.rows + theirs.weight.nbytes // theirs.rows
    start = 0
    for segment in segments_of([found], 0, found.rows):
        side = segment.matrix.block.rows if segment.matrix.block.rows < segment.matrix.rows else 1
        height = segment.rows if ours.transposed else max(UNIT_BYTES // max(row_bytes, 1) // side, 1) * side
        for span in steps(range(segment.rows), height):
            yield Unit(
                "against", len(span) * row_bytes, partial(_compare, found.name, segment, wanted, start, span, bound)
            )
        start += segment.rows


def _compare(
    name: str, segment: Segment, wanted: Piece, start: int, span: range, bound: Bound, reader: BandReader
) -> Iterator[Fault]:
    sources, matrix = segments_of([wanted], start, start + segment.rows), segment.matrix
    source = sources[0].matrix
    is_flipped = segment.rows == matrix.rows == source.rows and all(
        m.weight.transposed and runs_along_rows(m) for m in (matrix, source)
    )
    if is_flipped and not wanted.is_smoothed:
        matrix, span = matrix.flipped(), range(matrix.cols)
        segment, sources = Segment(matrix, 0, matrix.rows), [Segment(source.flipped(), 0, matrix.rows)]
    block = matrix.block
    whole = (
        block if block.rows * min(block.cols, matrix.cols) <= LARGEST_BAND and segment.start % block.rows == 0 else None
    )
    height, width = band_shape([matrix, *(s.matrix for s in sources)], whole, reader.device.band_elements)
    energy = np.zeros(2)
    for rows in steps(span, height):
        for cols in steps(range(matrix.cols), width):
            found = reader.device.buffer("found", (len(rows), len(cols)), F32)
            reader.decode([segment], rows, cols, found, F32)
            if not reader.device.stayed_finite():
                raise reader.non_finite([segment], rows, cols, F32)
            grid = reader.grid(matrix, range(segment.start + rows.start, segment.start + rows.stop), cols)
            values, element = reader.values(sources, rows, cols)
            scales, inner = np.abs(grid.scales), block
            if grid.first_row or (whole is None and len(scales) > 1):  # the band starts inside a block
                scales, inner = scales[(grid.first_row + np.arange(len(rows))) // block.rows], Block(1, block.cols)
            elif whole and matrix.scale and (width == matrix.cols or block.cols <= width):
                scales = np.minimum(
                    scales, reader.device.peaks(values, element, block) * np.float32(bound.headroom) + np.float32(_TINY)
                )
            is_offset = grid.zero_points is not None and grid.zero_points.any()
            slack = Grid(scales * np.float32(_OFFSET_STEPS if is_offset else bound.of_scale), inner)
            misses = cpu.count_misses(found.view(np.float32), values, element, slack, bound.relative)
            if not reader.device.stayed_finite():
                raise reader.non_finite(sources, rows, cols, F32)
            if misses:
                corner = start + rows.start, cols.start
                yield _mismatch(
                    name,
                    found.view(np.float32),
                    widen(values, element.dtype),
                    slack,
                    bound,
                    corner,
                    is_flipped=matrix.cols != wanted.layer.cols,
                )
                return
            if block == PER_TENSOR and matrix.scale:
                energy += np.abs(found.view(np.float32)[0]).sum(), np.abs(widen(values[0], element.dtype)).sum()
    if energy[0] < energy[1] / 2 and energy[1] > _TINY * matrix.cols:  # one huge scale would excuse any loss
        yield Fault("value-mismatch", name, f"{name} has lost most of the source's magnitude", _NOT_ROUNDED)


def _mismatch(
    name: str,
    found: HostArray,
    wanted: HostArray,
    slack: Grid,
    bound: Bound,
    corner: tuple[int, int],
    *,
    is_flipped: bool,
) -> Fault:
    rows, cols = (np.arange(size) // side for size, side in zip(found.shape, slack.block, strict=True))
    allowed = slack.scales[rows][:, cols] + np.float32(bound.relative) * np.abs(wanted)
    at = np.unravel_index(np.argmax(np.abs(found - wanted) - allowed), found.shape)
    place = [corner[0] + int(at[0]), corner[1] + int(at[1])][:: -1 if is_flipped else 1]
    message = (
        f"{name}{place} is {found[at]:.4g}, but {wanted[at]:.4g} in the source; "
        f"its format allows a difference of {allowed[at]:.2g}"
    )
    return Fault("value-mismatch", name, message, _NOT_ROUNDED)
