"""The jobs and choices of dtype that every kind of plan has in common."""

from __future__ import annotations

from collections.abc import Iterable

from ckptconv.formats.calibration_file import UNSMOOTHED, Factors
from ckptconv.formats.catalog import FLOAT_NAMES
from ckptconv.formats.layer import FrozenParts, Layer, Piece
from ckptconv.planning.layouts import Arranged
from ckptconv.planning.plan import Job, LayerJob, TensorJob
from ckptconv.schemes import F32, FLOATS, Element
from ckptconv.storage.headers import Tensor

_INPUT_SUFFIXES = ("input_scale", "input_zero_point", "input_offset", "activation_scale")


def float_job(arranged: Arranged, element: Element) -> Job:
    layer, pieces, name = arranged
    source = pieces[0].layer
    target = Tensor(name, element.dtype, layer.oriented(*layer.shape[-2:]))
    is_whole = source.shape == layer.shape and source.transposed == layer.transposed
    if is_whole and source.scheme is None and all(piece.is_as_stored for piece in pieces):
        return TensorJob(target, source.weight)
    layer = Layer(layer.name, FrozenParts({"weight": target}), layer.shape, None, layer.transposed)
    return LayerJob(layer, pieces, FLOAT_NAMES[element])


def cast_dtype(tensor: Tensor, source: Element, target: Element) -> str:
    """Only tensors of the model's own dtype follow it. The router's bias is F32 in every model, to break its ties."""
    follows = tensor.dtype == source.dtype and not (source == F32 and tensor.name.endswith("e_score_correction_bias"))
    return target.dtype if follows else tensor.dtype


def unquantized_element(layer: Layer, source: Element, target: Element) -> Element:
    """The type of a layer written unquantized: the target, unless its model set it apart, as it may an F32 router."""
    return target if layer.scheme else FLOATS[cast_dtype(layer.weight, source, target)]


def without_stale_input_scales(others: list[Tensor], quantized: list[Layer]) -> list[Tensor]:
    """Other tools' dequantizers leave these behind. Beside new codes, an engine would take them for the layer's own."""
    names = {layer.name for layer in quantized}

    def is_stale(tensor: Tensor) -> bool:
        module, _, suffix = tensor.name.rpartition(".")
        return module in names and suffix in _INPUT_SUFFIXES

    return [tensor for tensor in others if not is_stale(tensor)]


def linears_of(pieces: tuple[Piece, ...]) -> list[Piece]:
    """The same rows, with a piece for each linear."""
    is_whole = pieces[0].rows == pieces[0].layer.rows
    return [linear for piece in pieces for linear in piece.layer.linears()] if is_whole else list(pieces)


def smoothed(pieces: tuple[Piece, ...], factors: Factors) -> tuple[Piece, ...]:
    """The same rows, with each linear's factors."""
    if not factors:
        return pieces
    return tuple(it._replace(transforms=factors.get(it.name, UNSMOOTHED).transforms) for it in linears_of(pieces))


def tensor_job(tensor: Tensor, dtype: str, factors: Factors) -> TensorJob:
    return TensorJob(Tensor(tensor.name, dtype, tensor.shape), tensor, factors.get(tensor.name, UNSMOOTHED).rows)


def in_source_order(jobs: Iterable[Job]) -> list[Job]:
    def position(job: Job) -> tuple[str, int]:
        tensor = job.source if isinstance(job, TensorJob) else job.pieces[0].layer.weight
        return tensor.file.label if tensor.file else "", tensor.offset

    return sorted(jobs, key=position)
