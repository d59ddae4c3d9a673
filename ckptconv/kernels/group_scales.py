"""The scales of a band of 4-bit weights, on any device. `search.py` says how each is picked."""

from __future__ import annotations

import numpy as np

from ckptconv.kernels.cpu import choose_scales
from ckptconv.kernels.interface import Device, DeviceArray, Grid, HostArray
from ckptconv.kernels.rounding import Survey, settle_on_exact_scales
from ckptconv.kernels.scales import SecondLevel
from ckptconv.kernels.search import search_for
from ckptconv.schemes import E4M3, PER_TENSOR, Element, Scheme, SecondScale

_LOWEST_TOP_CODE = 4  # that the search may send a group's peak to
_SMALLEST_MULTIPLIER = 2.0**-100  # e4m3's smallest scale times this is still a normal float32
_DECODED = 0.9  # how close to their codes weights are that were decoded from them


def second_level_for(peak: float, effect: SecondScale) -> SecondLevel:
    """A power of two. So MXFP4's scales carry over exactly, both dialects' forms of it are exact, and so is BF16."""
    scheme = Scheme(E4M3, PER_TENSOR, power_of_two=True)
    multiplier = choose_scales(np.array([peak / _LOWEST_TOP_CODE], np.float32), scheme)[0]
    return SecondLevel(max(multiplier, np.float32(_SMALLEST_MULTIPLIER)), SecondScale.MULTIPLIES).stored_as(effect)


def searched_scales(
    device: Device, values: DeviceArray, source: Element, scheme: Scheme, second: SecondLevel | None, *, signed: bool
) -> HostArray:
    """What each group's codes are multiplied by. If `signed`, its largest weight goes to the side of -8."""
    block = scheme.block
    peaks = device.peaks(values, source, block)
    if signed:
        peaks *= 1 - 2 * (device.peaks(values, source, block, side=-1) < peaks)
    groups = values.reshape(-1, min(block.cols, values.shape[1]))
    device.search(groups, source, search_for(scheme), peaks, second.multiplier if second else 1.0)
    scales = device.download(peaks)
    if second:
        return second.applied_to(scales)
    if scheme.element.is_integer and closeness(device, values, source, scheme, scales) > _DECODED:
        settle_on_exact_scales(device.download(groups, "values"), source, scheme, scales)
    return scales


def closeness(device: Device, values: DeviceArray, source: Element, scheme: Scheme, scales: HostArray) -> float:
    """1 if the weights lie on their codes, and about 0 if they are spread evenly between them."""
    return Survey(device, values, source, Grid(scales, scheme.block), scheme.element).spread.closeness
