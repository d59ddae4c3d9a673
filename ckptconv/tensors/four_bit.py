"""`quantize` to 4 bits: the converter's steps for a band, on tensors in memory."""

from __future__ import annotations

from functools import partial

import numpy as np
import torch

from ckptconv.checkpoint.bands import spans
from ckptconv.checkpoint.damage import not_finite
from ckptconv.formats.layer import Layer, Parts
from ckptconv.kernels import cpu
from ckptconv.kernels.group_scales import searched_scales, second_level_for
from ckptconv.kernels.interface import BITS, Device, DeviceArray, Grid
from ckptconv.kernels.rounding import Survey
from ckptconv.kernels.scales import SecondLevel, narrow
from ckptconv.schemes import INT8, PER_TENSOR, Element
from ckptconv.tensors.placement import Placement
from ckptconv.tensors.torch_types import TORCH_DTYPES


def quantize_packed(
    placement: Placement, layer: Layer, parts: Parts, values: DeviceArray, source: Element, *, signed: bool
) -> tuple[torch.Tensor, ...]:
    """Codes, scales and any second scale. `parts` are those of one of the layer's matrices."""
    scheme, height, cols = layer.scheme, layer.matrix_rows, layer.cols
    assert scheme and scheme.packing
    packing, unit = scheme.packing, scheme.unit.rows
    tensors = [parts[part] for part in ("weight", "scale", "second_scale") if part in parts]
    results = [np.empty((layer.stack, *it.shape), BITS[it.itemsize]) for it in tensors]
    packed, stored, *overall = results
    band_height = max(cpu.Cpu.band_elements // cols // unit, 1) * unit  # on any device, as the rounding follows it

    def encode(index: int, second: SecondLevel | None, device: Device, rows: range) -> None:
        for band in spans(rows, band_height):
            own = values[index * height + band.start : index * height + band.stop]
            scales = searched_scales(device, own, source, scheme, second, signed=signed)
            out = device.buffer("out", (len(band), cols), INT8)
            device.encode(own, source, Grid(device.upload(scales), scheme.block), out, scheme.element)
            codes = device.download(out, "out")
            if update := Survey(device, own, source, Grid(scales, scheme.block), scheme.element).update(
                is_own_grid=False
            ):
                update.round_without_bias(device.download(own, "values"), layer.dither(index).at(band.start), codes)
            cpu.pack(codes, packing, packed[index, band.start // unit : band.stop // unit].view(np.int8))
            stored[index, band.start : band.stop] = narrow(
                second.taken_off(scales) if second else scales, tensors[1].dtype
            )

    for index in range(layer.stack):
        second = None
        if scheme.second_scale:
            second = second_level_for(_peak(placement, values[index * height :][:height], source), scheme.second_scale)
            overall[0][index] = second.value.view(np.int32)
        if not placement.in_bands(partial(encode, index, second), height, cols, unit):
            raise not_finite("weight")
    return tuple(
        torch.from_numpy(bits).view(TORCH_DTYPES[it.dtype]).view(*layer.shape[:-2], *it.shape).to(placement.device)
        for bits, it in zip(results, tensors, strict=True)
    )


def _peak(placement: Placement, values: DeviceArray, source: Element) -> float:
    peaks: list[float] = []

    def measure(device: Device, band: range) -> None:
        peaks.append(float(device.peaks(values[band.start : band.stop], source, PER_TENSOR)[0, 0]))

    if not placement.in_bands(measure, len(values), values.shape[1], 1):
        raise not_finite("weight")
    return max(peaks)
