"""`dequantize` and `quantize` on torch tensors, with the converter's own kernels."""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import nullcontext

import torch

from ckptconv.checkpoint.bands import grid_span, steps
from ckptconv.checkpoint.damage import not_finite, overflow
from ckptconv.checkpoint.pairing import scale_fits, scale_misfit
from ckptconv.checkpoint.torch_types import TORCH_BITS, TORCH_DTYPES, describe, empty, float_element
from ckptconv.checkpoint.workers import Workers, core_count
from ckptconv.errors import refusal, show_shape
from ckptconv.formats.catalog import FORMATS, format_name
from ckptconv.formats.dialect import code_element, config_block, evident_block, unsupported
from ckptconv.formats.layer import Layer
from ckptconv.kernels import devices
from ckptconv.kernels.cpu import Cpu, choose_scales
from ckptconv.kernels.interface import Device, DeviceArray, Grid, HostArray
from ckptconv.kernels.rounding import Dither, Survey
from ckptconv.schemes import DEFAULT_BLOCK, EXPONENT_DTYPES, PER_TENSOR, WHOLE, Block, Element, Scheme
from ckptconv.units import parse_block

DeviceName = str | torch.device | None
_THREAD_ELEMENTS = 2 << 20  # less than this is done before a thread has started
_gpus = threading.local()


class _Runner:
    """Runs a function over a matrix's rows: all at once on a GPU, in bands and threads on the CPU."""

    def __init__(self, device: DeviceName, tensor: torch.Tensor) -> None:
        asked = tensor.device if device is None else device
        self.is_cpu = str(asked).strip().lower() in ("cpu", "auto")
        self.device = (
            tensor.device if device is None and tensor.is_cuda else devices.torch_device(devices.resolve(asked))
        )

    def array(self, tensor: torch.Tensor) -> DeviceArray:
        return tensor.numpy() if self.is_cpu else tensor

    def bits(self, tensor: torch.Tensor) -> DeviceArray:
        """The tensor's bits on the device, with all its rows in one dimension."""
        moved = tensor.detach().to(self.device).contiguous()
        return self.array(moved.view(TORCH_BITS[tensor.itemsize]).view(-1, tensor.shape[-1]))

    def floats(self, scales: torch.Tensor) -> torch.Tensor:
        scales = scales.detach().to(self.device)
        return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()

    def kernels(self) -> Device:
        if self.is_cpu:
            return Cpu()
        from ckptconv.kernels.gpu import Gpu

        key = str(self.device)
        return vars(_gpus).get(key) or vars(_gpus).setdefault(key, Gpu(self.device))  # type: ignore[no-any-return]

    def run(self, work: Callable[[Device, range], object], rows: int, cols: int, side: int) -> bool:
        """Whether everything stayed finite."""
        if not self.is_cpu:
            gpu = self.kernels()
            with torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
                work(gpu, range(rows))
                return bool(gpu.stayed_finite())
        side = side if side < WHOLE else 1
        height = max(Cpu.band_elements // cols // side, 1) * side

        def share(span: range) -> bool:
            cpu = Cpu()
            for band in steps(span, height):
                work(cpu, band)
            return cpu.stayed_finite()

        shares = list(steps(range(rows), max(_THREAD_ELEMENTS // cols // height, 1) * height))
        if len(shares) == 1:
            return share(shares[0])
        with Workers(threads=min(core_count(), len(shares))) as workers:
            return all(list(workers.map(lambda _, span: share(span), shares)))


def _matrices(layer: Layer, block: Block) -> int:
    """A stack whose grids line up is one tall matrix."""
    return 1 if layer.matrix_rows % block.rows == 0 else layer.stack * layer.chunks


def decode_layer(
    layer: Layer,
    codes: torch.Tensor,
    scale: torch.Tensor,
    zero_point: torch.Tensor | None,
    target: Element,
    device: DeviceName,
) -> torch.Tensor:
    """Dequantize tensors that are known to fit the layer."""
    assert layer.scheme
    if layer.transposed:
        scale = scale.mT if scale.ndim == codes.ndim else scale
        return decode_layer(layer._replace(transposed=False), codes.mT, scale, None, target, device).mT.contiguous()
    runner, scheme, block = _Runner(device, codes), layer.scheme, layer.scheme.block
    out = empty(layer.shape, TORCH_DTYPES[target.dtype], runner.device)
    count = 1 if scale.numel() == 1 else _matrices(layer, block)
    rows = layer.rows // count
    grid_shape = (count, *block.grid(rows, layer.cols))
    scales, zeros = (
        t if t is None else runner.array(runner.floats(t).reshape(grid_shape).contiguous()) for t in (scale, zero_point)
    )
    assert scales is not None
    data, result = runner.bits(codes), runner.bits(out)

    for index in range(count):

        def work(kernels: Device, band: range, index: int = index) -> None:
            span, at = grid_span(band, block.rows), slice(index * rows + band.start, index * rows + band.stop)
            own = index, slice(span.start, span.stop)
            source = data[at]
            if scheme.packing:
                source = kernels.buffer("unpacked", (len(band), layer.cols), scheme.element)
                kernels.unpack(data[at], scheme.packing, source)
            kernels.decode(
                source,
                scheme.element,
                Grid(scales[own], block, 0, None if zeros is None else zeros[own]),
                result[at],
                target,
            )

        if not runner.run(work, rows, layer.cols, block.rows):
            if not runner.floats(scale).isfinite().all():
                raise not_finite(layer.parts["scale"].name)
            raise (
                overflow(layer.weight.name, target) if codes.float().isfinite().all() else not_finite(layer.weight.name)
            )
    return out


def dequantize(
    codes: torch.Tensor,
    scale: torch.Tensor,
    block: tuple[int, int] | None = None,
    *,
    dtype: torch.dtype = torch.bfloat16,
    zero_point: torch.Tensor | None = None,
    device: DeviceName = None,
) -> torch.Tensor:
    """`(codes - zero_point) * scale`, multiplied in float32 and rounded once to `dtype`.

    `codes` is FP8 or int8, `[..., out, in]`. With no `block`, the scale's shape says whether it is per tensor or per
    row, and anything else is taken as 128x128: 576x7168 codes need a 5x56 scale. A uint8 scale holds exponents.
    The work is done, and the result stays, on `device`, by default that of `codes`.
    """
    weight, stored = describe("codes", codes), describe("scale", scale)
    _check_matrix("codes", codes)
    asked = block and config_block({"block": block}, "block")
    shape = asked or evident_block(weight, stored) or DEFAULT_BLOCK
    layer = Layer("codes", {"weight": weight, "scale": stored}, weight.shape, Scheme(code_element(weight), shape))
    if not (scale.is_floating_point() or stored.dtype in EXPONENT_DTYPES):
        raise unsupported("scale", f"stored as {stored.dtype}")
    if not scale_fits(layer, shape, stored):
        raise scale_misfit(layer, shape, stored)
    if zero_point is not None and zero_point.shape != scale.shape:
        message = f"zero_point is {show_shape(zero_point.shape)}, but the scale is {show_shape(scale.shape)}"
        raise refusal("scale-shape", "zero_point", message, "give one zero point for each scale")
    return decode_layer(
        layer, codes, scale, None if zero_point is None else zero_point.float(), float_element(dtype), device
    )


def quantize(
    weight: torch.Tensor,
    format: str = "fp8-block",
    *,
    block: tuple[int, int] | None = None,
    device: DeviceName = None,
    name: str = "weight",
) -> tuple[torch.Tensor, torch.Tensor]:
    """The codes and scales that `convert` would write for a `[..., out, in]` weight. Scales are `[..., rows, cols]`.

    A light fine-tune is rounded by chance, as `convert` rounds it, and the tensor's `name` seeds that.
    """
    _check_matrix("weight", weight)
    source, format = float_element(weight.dtype), format_name(format)
    if format not in FORMATS:
        raise refusal("bad-option", format, f"{format} is not a quantized format", "use `weight.to(dtype)`")
    scheme = FORMATS[format].scheme_for(source)
    if block:
        if scheme.block != DEFAULT_BLOCK:
            raise refusal("bad-option", format, f"{format} has no choice of block", "leave `block` out")
        scheme = scheme._replace(block=parse_block(block))
    runner, layer = _Runner(device, weight), Layer(name.removesuffix(".weight"), {}, tuple(weight.shape))
    codes = empty(layer.shape, TORCH_DTYPES[scheme.element.dtype], runner.device)
    values, out, count = runner.bits(weight), runner.bits(codes), _matrices(layer, scheme.block)
    rows = layer.rows // count
    grids = [
        _encode(runner, values[top : top + rows], source, scheme, out[top : top + rows])
        for top in range(0, layer.rows, rows)
    ]
    scales = (grids[0] if count == 1 else torch.cat(grids)).view(layer.grid_shape(scheme.block))
    _keep_updates(runner, layer._replace(scheme=scheme), values, source, scales, out)
    if scheme.scale_dtype in EXPONENT_DTYPES:
        return codes, scales.to(torch.float8_e8m0fnu).view(torch.uint8)
    return codes, scales.to(TORCH_DTYPES[scheme.scale_dtype])


def _encode(runner: _Runner, values: DeviceArray, source: Element, scheme: Scheme, out: DeviceArray) -> torch.Tensor:
    found: dict[int, DeviceArray] = {}
    measures_first = runner.is_cpu and scheme.block == PER_TENSOR

    def work(kernels: Device, band: range) -> None:
        at = slice(band.start, band.stop)
        found[band.start] = (
            kernels.peaks(values[at], source, PER_TENSOR)
            if measures_first
            else kernels.quantize(values[at], source, scheme, out[at])
        )

    if not runner.run(work, len(values), values.shape[1], scheme.block.rows):
        raise not_finite("weight")
    grids = [torch.as_tensor(found[top]) for top in sorted(found)]
    scales = grids[0] if len(grids) == 1 else torch.cat(grids)
    if not measures_first:
        return scales
    grid = Grid(choose_scales(scales.max().reshape(1, 1).numpy(), scheme), PER_TENSOR)

    def encode(kernels: Device, band: range) -> None:
        at = slice(band.start, band.stop)
        kernels.encode(values[at], source, grid, out[at], scheme.element)

    runner.run(encode, len(values), values.shape[1], 1)
    return torch.from_numpy(grid.scales)


def _keep_updates(
    runner: _Runner, layer: Layer, values: DeviceArray, source: Element, scales: torch.Tensor, codes: DeviceArray
) -> None:
    """Round again each band that lies near its grid."""
    assert layer.scheme
    block, target, height = layer.scheme.block, layer.scheme.element, layer.matrix_rows
    grids = scales.cpu().numpy().reshape(-1, *block.grid(height, layer.cols))
    for index in range(layer.stack):
        own, grid = slice(index * height, (index + 1) * height), Grid(grids[index % len(grids)], block)
        # A look at each band would cost a GPU more than its encoding does, so one look at the whole comes first.
        if not Survey(runner.kernels(), values[own], source, grid, target).may_be_uneven:
            continue
        weights, result = (torch.as_tensor(array[own]).cpu() for array in (values, codes))
        matrix = weights.numpy(), result.numpy(), grid, layer.dither(index)

        def work(cpu: Device, band: range, matrix: tuple[HostArray, HostArray, Grid, Dither] = matrix) -> None:
            bits, out, grid, dither = matrix
            span, at = grid_span(band, block.rows), slice(band.start, band.stop)
            survey = Survey(cpu, bits[at], source, Grid(grid.scales[span.start : span.stop], block), target)
            if update := survey.update(is_own_grid=False):
                update.round_without_bias(bits[at], dither.at(band.start), out[at])

        _Runner("cpu", weights).run(work, height, layer.cols, block.rows)
        if not runner.is_cpu:
            codes[own] = result


def _check_matrix(name: str, tensor: torch.Tensor) -> None:
    if tensor.ndim < 2 or not tensor.numel():
        raise refusal("bad-option", name, f"{name} is {show_shape(tensor.shape)}", "give a matrix or a stack of them")
