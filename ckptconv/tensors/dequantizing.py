"""`dequantize` on torch tensors, with the converter's own driver and kernels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch

from ckptconv.checkpoint.bands import Bands, Segment, grid_span
from ckptconv.checkpoint.damage import not_finite, overflow
from ckptconv.checkpoint.pairing import scale_fits, scale_misfit
from ckptconv.errors import CkptconvError, Code, refusal, show_shape
from ckptconv.formats.catalog import FORMATS, WRITERS, Format, format_name
from ckptconv.formats.dialect import code_element, config_block, evident_block, unpacked_shape, unsupported
from ckptconv.formats.layer import Layer, Matrix
from ckptconv.kernels.interface import Device, DeviceArray, Grid
from ckptconv.schemes import DEFAULT_BLOCK, E4M3, EXPONENT_DTYPES, F32, FLOATS, Element, Scheme
from ckptconv.storage.headers import Tensor
from ckptconv.storage.windows import Window
from ckptconv.tensors.placement import DeviceName, Placement, check_matrix, matrix_count
from ckptconv.tensors.torch_types import TORCH_DTYPES, describe, empty, float_element


class _BandsInMemory(Bands):
    """Whole rows of one matrix, whose codes and float32 scales are already on the device."""

    def __init__(self, device: Device, layer: Layer, codes: DeviceArray, grid: Grid) -> None:
        super().__init__(device)
        self._layer, self._codes, self._grid = layer, codes, grid

    def _bits(self, matrix: Matrix, rows: range, cols: range, element: Element) -> DeviceArray:
        return self._codes[rows.start : rows.stop]

    def _device_grid(self, matrix: Matrix, rows: range, cols: range) -> Grid:
        scales, block, _, zeros = self._grid
        span = grid_span(rows, block.rows)
        own = slice(span.start, span.stop)
        return Grid(scales[own], block, 0, None if zeros is None else zeros[own])

    def non_finite(self, segments: Sequence[Segment], rows: range, cols: range, target: Element) -> CkptconvError:
        layer = self._layer
        if not torch.as_tensor(self._grid.scales).isfinite().all():
            return not_finite(layer.parts["scale"].name)
        if layer.scheme and layer.scheme.packing:
            return overflow(layer.weight.name, target)
        codes = torch.as_tensor(self._codes).view(TORCH_DTYPES[layer.weight.dtype])
        return overflow(layer.weight.name, target) if codes.float().isfinite().all() else not_finite(layer.weight.name)


def decode_layer(
    layer: Layer,
    codes: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    target: Element,
    device: DeviceName,
) -> torch.Tensor:
    """Dequantize tensors that are known to fit the layer."""
    scheme, cols = layer.scheme, layer.cols
    assert scheme
    if layer.transposed:
        scale = scale.mT if scale.ndim == codes.ndim else scale
        return decode_layer(layer._replace(transposed=False), codes.mT, scale, None, target, device).mT.contiguous()
    placement, block = Placement(device, codes), scheme.block
    out = empty(layer.shape, TORCH_DTYPES[target.dtype], placement.device)
    count = 1 if scale.numel() == 1 else matrix_count(layer, block)
    rows = layer.rows // count
    matrix = Matrix(layer.name, rows, cols, scheme.element, Window(layer.weight, 0, 0), block, scheme=scheme)

    def grids(tensor: torch.Tensor) -> DeviceArray:
        return placement.array(placement.floats(tensor).reshape(count, *block.grid(rows, cols)).contiguous())

    scales, zeros = grids(scale), None if zero_point is None else grids(zero_point)
    stored, result = placement.bits(codes), placement.bits(out)

    def decode(index: int, kernels: Device, share: range, height: int) -> None:
        own = slice(index * rows, (index + 1) * rows)
        grid = Grid(scales[index], block, 0, None if zeros is None else zeros[index])
        bands, values = _BandsInMemory(kernels, layer, stored[own], grid), result[own]
        segments = [Segment(matrix, 0, rows)]
        for _ in bands.decoded(segments, share, (height, cols), target, lambda at, _: values[at.start : at.stop]):
            pass  # each band is already in its place

    for index in range(count):
        placement.in_shares(partial(decode, index), rows, cols, block.rows)
    return out


def _packed_layer(weight: Tensor, scale: Tensor, format: Format, block: tuple[int, int] | None) -> Layer:
    """A group's size is evident here, since 4-bit groups are always whole."""
    scheme = format.scheme
    layer = Layer("codes", {"weight": weight, "scale": scale}, unpacked_shape(weight, scheme), scheme)
    wanted = WRITERS[format.dialects[0].name].parts(layer._replace(shape=layer.shape[-2:]), scheme, F32)
    scale_dtypes = FLOATS if scheme.element.is_integer else EXPONENT_DTYPES if scheme.power_of_two else (E4M3.dtype,)
    if weight.dtype != wanted["weight"].dtype or scale.dtype not in scale_dtypes:
        message = f"{weight.dtype} codes with {scale.dtype} scales are not those of that format"
        raise refusal(Code.BAD_OPTION, "format", message, "give the format that they were quantized to")
    groups = [config_block({"block": block}, "block") or scheme.block] if block else format.groups or [scheme.block]
    for group in groups:
        if scale_fits(layer, group, scale):
            return layer._replace(scheme=scheme._replace(block=group))
    raise scale_misfit(layer, groups[0], scale)


def dequantize(
    codes: torch.Tensor,
    scale: torch.Tensor,
    block: tuple[int, int] | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
    zero_point: torch.Tensor | None = None,
    device: DeviceName = None,
    format: str | None = None,
    global_scale: torch.Tensor | float | None = None,
) -> torch.Tensor:
    """`(codes - zero_point) * scale`, multiplied in float32 and rounded once to `dtype`.

    `codes` is FP8 or int8, `[..., out, in]`. With no `block`, the scale's shape says whether it is per tensor or per
    row, and anything else is taken as 128x128: 576x7168 codes need a 5x56 scale. A uint8 scale holds exponents.
    The work is done, and the result stays, on `device`, by default that of `codes`.

    Packed 4-bit codes need their `format`, and NVFP4 its `global_scale`, all as `quantize` gives them.
    """
    weight, stored = describe("codes", codes), describe("scale", scale)
    check_matrix("codes", codes)
    named = FORMATS.get(format_name(format)) if format else None
    if (global_scale is not None) != bool(named and named.scheme.second_scale):
        message = "NVFP4 needs its `global_scale`, and no other format has one"
        raise refusal(Code.BAD_OPTION, "global_scale", message, "pass what `quantize` gave, and its `format`")
    if named and named.scheme.packing and zero_point is None:
        layer = _packed_layer(weight, stored, named, block)
        if global_scale is not None:
            overall = torch.as_tensor(global_scale, dtype=torch.float32, device=scale.device).reshape(-1, 1)
            if len(overall) not in (1, layer.stack):
                raise refusal(Code.SCALE_SHAPE, "global_scale", "global_scale does not fit", "give one for each matrix")
            scale = scale.float().reshape(layer.stack, -1) / overall
        return decode_layer(layer, codes.contiguous().view(torch.int8), scale, None, float_element(dtype), device)
    if weight.dtype in ("U8", "I32"):
        message = f"{weight.dtype} codes are packed, in a way that their type does not tell"
        raise refusal(Code.UNSUPPORTED, "codes", message, 'name their format, as in `format="int4"`')
    asked = block and config_block({"block": block}, "block")
    shape = asked or evident_block(weight, stored) or DEFAULT_BLOCK
    layer = Layer("codes", {"weight": weight, "scale": stored}, weight.shape, Scheme(code_element(weight), shape))
    if not (scale.is_floating_point() or stored.dtype in EXPONENT_DTYPES):
        raise unsupported("scale", f"stored as {stored.dtype}")
    if not scale_fits(layer, shape, stored):
        raise scale_misfit(layer, shape, stored)
    if zero_point is not None and zero_point.shape != scale.shape:
        message = f"zero_point is {show_shape(zero_point.shape)}, but the scale is {show_shape(scale.shape)}"
        raise refusal(Code.SCALE_SHAPE, "zero_point", message, "give one zero point for each scale")
    return decode_layer(
        layer, codes, scale, None if zero_point is None else zero_point.float(), float_element(dtype), device
    )
