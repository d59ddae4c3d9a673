"""Each format's forward math, from the stored tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from ckptconv.calibration.streamed import StreamedModel
from ckptconv.formats.dialect import InputScale
from ckptconv.formats.layer import Layer, Piece
from ckptconv.formats.modelslim import HARDWARE_DROPS
from ckptconv.model.groups import expert_of
from ckptconv.planning.plan import TensorJob
from ckptconv.planning.static import stored_input_scale
from ckptconv.schemes import E4M3, FP4, INT8, PER_TENSOR, SMALLEST_SCALE, Scheme
from ckptconv.tensors.torch_types import TORCH_DTYPES

_EXACT_COLUMNS = 1024  # float32 adds this many products of two int8s exactly


def quantizes_inputs(scheme: Scheme) -> bool:
    """As on the newest hardware. Older GPUs leave the inputs of FP4 layers in float."""
    return scheme.activations != "float"


def rounded_inputs(inputs: torch.Tensor, scheme: Scheme, static: InputScale | None) -> torch.Tensor:
    """What a layer's weights are multiplied by, once its inputs have been quantized."""
    if not quantizes_inputs(scheme):
        return inputs
    if scheme.inputs_as == FP4:
        return _to_fp4(inputs, scheme.block.cols, static.scale if static else None)
    return _static(inputs, scheme, static) if static else _dynamic(inputs, scheme)


class Emulation:
    """A `Linear` for a streamed model. `decode` picks the static path of MIX layers, as a decode server does."""

    def __init__(self, model: StreamedModel, *, decode: bool) -> None:
        self._model, self._decode = model, decode
        self._dtype = TORCH_DTYPES[model.checkpoint.dtype.dtype]
        self.emulated: set[str] = set()

    def __call__(
        self, pieces: Sequence[Piece], inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        outputs, top = [], 0
        for piece in pieces:
            own = slice(top, top + piece.rows)
            outputs.append(self._linear(piece, inputs, weight[own], None if bias is None else bias[own]))
            self.emulated.add(piece.name)
            top += piece.rows
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def _stored(self, layer: Layer, *parts: str) -> dict[str, torch.Tensor]:
        wanted = {part: tensor for part, tensor in layer.parts.items() if part in parts}
        return dict(
            zip(wanted, self._model.read([TensorJob(tensor, tensor) for tensor in wanted.values()]), strict=True)
        )

    def _as_loaded(self, scale: torch.Tensor) -> torch.Tensor:
        return scale.to(self._dtype).float()

    def _linear(
        self, piece: Piece, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        layer, scheme = piece.layer, piece.layer.scheme
        if scheme is None:
            return torch.nn.functional.linear(inputs, weight, bias)
        is_static = scheme.activations == "static" or (
            scheme.activations == "mix" and self._decode and not expert_of(piece.name)
        )
        is_ascend = self._model.checkpoint.dialect.is_for_npu and scheme.element == INT8
        if is_ascend and is_static:
            return self._as_loaded(self._ascend_static(layer, inputs))  # its bias is inside quant_bias
        if is_ascend and quantizes_inputs(scheme):
            stored, (codes, step) = self._stored(layer, "weight", "scale"), _int8_per_token(inputs)
            output = (
                _integer_product(codes, stored["weight"]).float() * self._as_loaded(stored["scale"].flatten()) * step
            )
        else:
            output = rounded_inputs(inputs, scheme, stored_input_scale(layer) if is_static else None) @ weight.T
        return self._as_loaded(output if bias is None else output + bias)

    def _ascend_static(self, layer: Layer, inputs: torch.Tensor) -> torch.Tensor:
        stored = self._stored(layer, "weight", "input_scale", "input_zero_point", "quant_bias", "deq_scale")
        reciprocal = self._as_loaded(1 / self._as_loaded(stored["input_scale"]))
        codes = (inputs * reciprocal + stored["input_zero_point"].float()).round().clamp(-128, 127)
        scale = stored["deq_scale"]
        if scale.dtype == torch.int64:  # float32 bits, of which the hardware keeps 19
            scale = (scale.to(torch.int32) & ~HARDWARE_DROPS).view(torch.float32)
        return (_integer_product(codes, stored["weight"]) + stored["quant_bias"]).float() * scale


def _integer_product(codes: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    pairs = zip(torch.split(codes, _EXACT_COLUMNS, -1), torch.split(weight, _EXACT_COLUMNS, -1), strict=True)
    return sum((left @ right.float().T).to(torch.int32) for left, right in pairs)  # type: ignore[return-value]


def _int8_per_token(inputs: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    step = (inputs.abs().amax(-1, keepdim=True) / 127).clamp_min(SMALLEST_SCALE)
    return (inputs / step).round(), step


def _to_fp8(inputs: torch.Tensor, scale: torch.Tensor | float) -> torch.Tensor:
    return (inputs / scale).clamp(-E4M3.max_value, E4M3.max_value).to(torch.float8_e4m3fn).float() * scale


def _to_fp4(inputs: torch.Tensor, width: int, overall: float | None) -> torch.Tensor:
    """Each group's scale is an e4m3 times `overall`, or with none, a power of two."""
    groups = inputs.reshape(*inputs.shape[:-1], -1, width)
    wanted = groups.abs().amax(-1, keepdim=True) / FP4.max_value
    scales = (wanted.log2().ceil().exp2() if overall is None else _to_fp8(wanted, overall)).clamp_min(SMALLEST_SCALE)
    quotients = (groups / scales).clamp(-FP4.max_value, FP4.max_value)
    steps = quotients.abs().clamp_min(1).log2().floor().exp2() / 2
    return ((quotients / steps).round() * steps * scales).flatten(-2)


def _static(inputs: torch.Tensor, scheme: Scheme, static: InputScale) -> torch.Tensor:
    scale, zero = static
    if not scheme.inputs_as.is_integer:
        return _to_fp8(inputs, scale)
    return ((inputs / scale).round().add(zero).clamp(-128, 127) - zero) * scale


def _dynamic(inputs: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    if scheme.inputs_as.is_integer:
        return torch.mul(*_int8_per_token(inputs))
    cols = inputs.shape[-1]
    width = cols if scheme.element.is_integer else min(scheme.block.cols, cols)  # INT4 has FP8 inputs by the token
    groups = torch.nn.functional.pad(inputs, (0, -cols % width)).view(*inputs.shape[:-1], -1, width)
    peaks = groups.abs().amax() if scheme.block == PER_TENSOR else groups.abs().amax(-1, keepdim=True)
    scale = (peaks / E4M3.max_value).clamp_min(SMALLEST_SCALE)
    return _to_fp8(groups, scale.log2().ceil().exp2() if scheme.power_of_two else scale).flatten(-2)[..., :cols]
