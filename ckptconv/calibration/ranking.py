"""What each fused group's quantization costs: in a converted checkpoint, or in formats that it may yet get."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from ckptconv.calibration.architecture import model_failures
from ckptconv.calibration.emulation import Emulation, rounded_inputs
from ckptconv.calibration.sensitivity import layer_costs
from ckptconv.calibration.streamed import StreamedModel
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.rotation import rotated_like
from ckptconv.checkpoint.smoothing import smoothing_between
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.formats.catalog import FORMATS
from ckptconv.formats.layer import Piece
from ckptconv.formats.rounding_record import is_smoothed_by_another_tool
from ckptconv.model.groups import scheme_group
from ckptconv.planning.static import input_scale
from ckptconv.schemes import WHOLE, Scheme
from ckptconv.storage.computed import stored_bytes
from ckptconv.tensors.dequantizing import dequantize
from ckptconv.tensors.quantizing import quantize
from ckptconv.tensors.torch_types import TORCH_DTYPES

Progress = Callable[[int, int], None]
_MOST_ERROR = 0.6  # of a matrix, relative. Rounding to 4 bits with a scale for each row stays under half of that.
_MOST_OVERSHOOT = 5  # of the costs' sum over the whole model's KL. A fit makes errors that partly cancel.


@dataclass(frozen=True)
class GroupCost:
    name: str  # as engines name the fused matrix, or the module that holds a layer's routed experts
    format: str
    bytes: int
    kl: float | None  # if it alone were quantized. None if the text does not run it as a linear


def ranked_groups(
    converted: StreamedModel, source: Checkpoint, tokens: torch.Tensor, whole_kl: float, progress: Progress | None
) -> list[GroupCost]:
    """The quantized groups of a checkpoint, the costliest first."""
    checkpoint = converted.checkpoint
    source = rotated_like(source, checkpoint.folder)
    is_smoothed = [is_smoothed_by_another_tool(it.folder, it.dialect.settings) for it in (checkpoint, source)]
    if bool(checkpoint.rotation) != bool(source.rotation) or is_smoothed == [True, False]:
        raise _not_a_rounding(checkpoint, "another tool has rotated or smoothed it")
    stored, emulation = checkpoint.linears_named_as(source), Emulation(converted, decode=True)
    groups: dict[str, str] = {}

    def as_converted(
        piece: Piece, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> dict[str, torch.Tensor]:
        own = stored.get(piece.name)
        if not (own and own.layer.scheme):
            return {}
        rounded = converted.weight_of([own])
        if rounded.shape != weight.shape or (rounded - weight).norm() > _MOST_ERROR * weight.norm():
            raise _not_a_rounding(checkpoint, f"{own.name} is far from the source's")
        groups[piece.layer.name] = scheme_group(own.layer.name)
        return {"": emulation([own], inputs, rounded, bias)}

    with model_failures(source):
        model = StreamedModel(source, converted.device_name, smoothing_between(source, checkpoint))
        costs = layer_costs(model, tokens, as_converted, progress)
    kl, sizes, formats = dict[str, float](), Counter[str](), dict[str, str]()
    for (name, _), cost in costs.items():
        kl[groups[name]] = kl.get(groups[name], 0) + cost
    if sum(kl.values()) > _MOST_OVERSHOOT * whole_kl + 0.01:
        raise _not_a_rounding(checkpoint, "their costs add up to far more than the whole model's, as after smoothing")
    for name, layer in checkpoint.layers.items():
        if layer.scheme:
            sizes[scheme_group(name)] += sum(map(stored_bytes, layer.parts.values()))
            formats[scheme_group(name)] = checkpoint.format_of(layer)
    found = (GroupCost(name, formats[name], size, kl.get(name)) for name, size in sizes.items())
    return sorted(found, key=lambda group: 1 if group.kl is None else -group.kl)


def _not_a_rounding(checkpoint: Checkpoint, why: str) -> CkptconvError:
    location = checkpoint.folder.location
    message = f"the layers of {location} cannot be ranked one by one, because {why}"
    return refusal(Code.NOT_COMPARABLE, location, message, "leave --layers out, or check what --against names")


def costs_in_formats(
    source: Checkpoint,
    schemes: Mapping[str, Mapping[str, Scheme]],
    tokens: torch.Tensor,
    device: str,
    progress: Progress | None,
) -> dict[tuple[str, str], float]:
    """The KL of each layer in each of its formats in `schemes`, rounded plainly in memory."""
    dtype = TORCH_DTYPES[source.dtype.dtype]

    def in_each_format(
        piece: Piece, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> dict[str, torch.Tensor]:
        outputs = {}
        for format, scheme in schemes.get(piece.layer.name, {}).items():
            is_copied = source.format_of(piece.layer) == format
            rounded = weight if is_copied else _rounded(weight.to(dtype), format, scheme)
            static = input_scale(0, float(inputs.abs().max()), scheme, asymmetric=False) if scheme.is_static else None
            outputs[format] = torch.nn.functional.linear(rounded_inputs(inputs, scheme, static), rounded, bias)
        return outputs

    with model_failures(source):
        return layer_costs(StreamedModel(source, device), tokens, in_each_format, progress)


def _rounded(weight: torch.Tensor, format: str, scheme: Scheme) -> torch.Tensor:
    block = None if WHOLE in scheme.block else (scheme.block.rows, scheme.block.cols)
    codes, scale, *overall = quantize(weight, format, block=block if FORMATS[format].takes(scheme.block) else None)
    second = overall[0] if overall else None
    return dequantize(codes, scale, block, dtype=torch.float32, format=format, global_scale=second)
