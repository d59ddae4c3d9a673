"""`quantize` on torch tensors, with the converter's own kernels."""

from __future__ import annotations

import torch

from ckptconv.checkpoint.bands import grid_span
from ckptconv.checkpoint.damage import not_finite
from ckptconv.errors import Code, refusal
from ckptconv.formats.catalog import FORMATS, WRITERS, format_name
from ckptconv.formats.dialect import packing_objection
from ckptconv.formats.layer import NO_PARTS, Layer
from ckptconv.kernels.cpu import choose_scales
from ckptconv.kernels.interface import Device, DeviceArray, Grid, HostArray
from ckptconv.kernels.rounding import Dither, Survey
from ckptconv.schemes import EXPONENT_DTYPES, PER_TENSOR, Element, Scheme
from ckptconv.tensors.four_bit import quantize_packed
from ckptconv.tensors.placement import DeviceName, Placement, check_matrix, matrix_count
from ckptconv.tensors.torch_types import TORCH_DTYPES, empty, float_element
from ckptconv.units import parse_block


def quantize(
    weight: torch.Tensor,
    format: str = "fp8-block",
    *,
    block: tuple[int, int] | None = None,
    device: DeviceName = None,
    name: str = "weight",
    signed_scales: bool = False,
) -> tuple[torch.Tensor, ...]:
    """The codes and scales that `convert` would write for a `[..., out, in]` weight. Scales are `[..., rows, cols]`.

    4-bit codes come packed as their format's usual dialect stores them. NVFP4 gives a third tensor, each matrix's
    global scale. A light fine-tune is rounded by chance, as `convert` rounds it, and the tensor's `name` seeds that.
    """
    check_matrix("weight", weight)
    source, format = float_element(weight.dtype), format_name(format)
    scheme = _scheme(format, source, block, weight.shape[-1])
    if signed_scales and not FORMATS[format].groups:
        raise refusal(Code.BAD_OPTION, format, f"{format} has no signed scales", "leave `signed_scales` out")
    placement, layer = Placement(device, weight), Layer(name.removesuffix(".weight"), NO_PARTS, tuple(weight.shape))
    if scheme.packing:
        matrix, writer = layer._replace(shape=layer.shape[-2:]), WRITERS[FORMATS[format].dialects[0].name]
        if objection := packing_objection(matrix, scheme):
            raise refusal(Code.BAD_OPTION, name, f"{name} cannot be {format}: {objection}", "pad it, or use 8 bits")
        parts, layer = writer.parts(matrix, scheme, source), layer._replace(scheme=scheme)
        return quantize_packed(placement, layer, parts, placement.bits(weight), source, signed=signed_scales)
    codes = empty(layer.shape, TORCH_DTYPES[scheme.element.dtype], placement.device)
    values, out, count = placement.bits(weight), placement.bits(codes), matrix_count(layer, scheme.block)
    rows = layer.rows // count
    grids = [
        _encode(placement, values[top : top + rows], source, scheme, out[top : top + rows])
        for top in range(0, layer.rows, rows)
    ]
    scales = (grids[0] if count == 1 else torch.cat(grids)).view(layer.grid_shape(scheme.block))
    _keep_updates(placement, layer._replace(scheme=scheme), values, source, scales, out)
    if scheme.scale_dtype in EXPONENT_DTYPES:
        return codes, scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    return codes, scales.to(TORCH_DTYPES[scheme.scale_dtype])


def _scheme(name: str, source: Element, block: tuple[int, int] | None, cols: int) -> Scheme:
    if name not in FORMATS:
        raise refusal(Code.BAD_OPTION, name, f"{name} is not a quantized format", "use `weight.to(dtype)`")
    format = FORMATS[name]
    scheme = format.scheme_for(source)
    if block and not format.takes(parse_block(block)):
        hint = f"use one of {', '.join(map(str, format.groups))}" if format.groups else "leave `block` out"
        raise refusal(Code.BAD_OPTION, name, f"{name} has no {'such' if format.groups else 'choice of'} block", hint)
    fitting = [group for group in format.groups if cols % group.cols == 0] or [*format.groups[-1:], scheme.block]
    return scheme._replace(block=parse_block(block) if block else fitting[0])


def _encode(
    placement: Placement, values: DeviceArray, source: Element, scheme: Scheme, out: DeviceArray
) -> torch.Tensor:
    found: dict[int, DeviceArray] = {}
    measures_first = placement.is_cpu and scheme.block == PER_TENSOR

    def work(kernels: Device, band: range) -> None:
        at = slice(band.start, band.stop)
        found[band.start] = (
            kernels.peaks(values[at], source, PER_TENSOR)
            if measures_first
            else kernels.quantize(values[at], source, scheme, out[at])
        )

    if not placement.in_bands(work, len(values), values.shape[1], scheme.block.rows):
        raise not_finite("weight")
    grids = [torch.as_tensor(found[top]) for top in sorted(found)]
    scales = grids[0] if len(grids) == 1 else torch.cat(grids)
    if not measures_first:
        return scales
    grid = Grid(choose_scales(scales.max().reshape(1, 1).numpy(), scheme), PER_TENSOR)

    def encode(kernels: Device, band: range) -> None:
        at = slice(band.start, band.stop)
        kernels.encode(values[at], source, grid, out[at], scheme.element)

    placement.in_bands(encode, len(values), values.shape[1], 1)
    return torch.from_numpy(grid.scales)


def _keep_updates(
    placement: Placement, layer: Layer, values: DeviceArray, source: Element, scales: torch.Tensor, codes: DeviceArray
) -> None:
    """Round again each band that lies near its grid."""
    assert layer.scheme
    block, target, height = layer.scheme.block, layer.scheme.element, layer.matrix_rows
    grids = scales.cpu().numpy().reshape(-1, *block.grid(height, layer.cols))
    for index in range(layer.stack):
        own, grid = slice(index * height, (index + 1) * height), Grid(grids[index % len(grids)], block)
        # A look at each band would cost a GPU more than its encoding does, so one look at the whole comes first.
        if not Survey(placement.kernels(), values[own], source, grid, target).may_be_uneven:
            continue
        weights, result = (torch.as_tensor(array[own]).cpu() for array in (values, codes))
        matrix = weights.numpy(), result.numpy(), grid, layer.dither(index)

        def work(cpu: Device, band: range, matrix: tuple[HostArray, HostArray, Grid, Dither] = matrix) -> None:
            bits, out, grid, dither = matrix
            span, at = grid_span(band, block.rows), slice(band.start, band.stop)
            survey = Survey(cpu, bits[at], source, Grid(grid.scales[span.start : span.stop], block), target)
            if update := survey.update(is_own_grid=False):
                update.round_without_bias(bits[at], dither.at(band.start), out[at])

        Placement("cpu", weights).in_bands(work, height, layer.cols, block.rows)
        if not placement.is_cpu:
            codes[own] = result
