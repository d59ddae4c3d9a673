"""Stored numbers that are finite, and still cannot be a model's. `convert` stops on what `verify` fails here."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.kernels import cpu
from ckptconv.kernels.interface import Grid, HostArray
from ckptconv.kernels.scales import widen
from ckptconv.schemes import E4M3, EXPONENT_DTYPES, F32, FLOATS, SMALLEST_SCALE, Element, Scheme

_SOUND_COPY = "the tensor is damaged: get a sound copy"
CODE_SAMPLE = 384  # weights at the start of a matrix
_SMALLEST_PEAK_EXPONENT, _SMALLEST_MEDIAN_CODE, _FEWEST_CODES = 5, 3, 16


def not_finite(name: str) -> CkptconvError:
    return refusal(Code.NON_FINITE, name, f"{name} holds NaN or infinity", _SOUND_COPY)


def overflow(name: str, target: Element) -> CkptconvError:
    message = f"{name} has values that overflow {target.name}, whose largest is {target.max_value:.6g}"
    hint = "convert to bf16 or fp32, which have the range" if target.name == "float16" else _SOUND_COPY
    return refusal(Code.OVERFLOW, name, message, hint)


def bad_scale(name: str, value: float) -> CkptconvError:
    held = f"{value:.3g}" if value else "a zero, which wipes out weights"
    return refusal(Code.BAD_SCALE, name, f"{name} holds {held}", _SOUND_COPY)


def check_scales(name: str, scheme: Scheme, grid: Grid, codes: Callable[[], HostArray]) -> None:
    """Refuse scales that would wipe weights out or turn them over. `codes` reads those under the grid."""
    scales = grid.scales
    if not scales.min() < SMALLEST_SCALE:
        return
    if (scales < 0).any() and not _may_be_signed(scheme, scales):
        raise bad_scale(name, scales.min())
    is_zero = scales == 0 if scheme.scale_dtype not in EXPONENT_DTYPES else scales < SMALLEST_SCALE
    # A one-byte scale bottoms out under a few tiny blocks by itself, but not under all of them.
    if is_zero.any() if scheme.scale_dtype in FLOATS else is_zero.all() and is_zero.size >= _FEWEST_CODES:
        stored = codes()
        lost = np.empty(stored.shape, np.int32)
        cpu.Cpu().decode(stored, scheme.element, grid._replace(scales=is_zero.astype(np.float32)), lost, F32)
        if lost.view(np.float32).any():
            raise bad_scale(name, 0)


def _may_be_signed(scheme: Scheme, scales: HostArray) -> bool:
    """Integers reach further below zero than above, so AutoRound sends each block's largest weight to that side."""
    if not scheme.element.is_integer:
        return False
    return bool(scheme.packing) or scheme.activations == "float" or bool(0.2 < (scales < 0).mean() < 0.8)


def _are_whole(numbers: HostArray) -> bool:
    """Training may have moved them a little."""
    return bool((np.abs(numbers - numbers.round()) < 0.1).mean() > 0.9)


def check_not_codes(name: str, bits: HostArray, element: Element) -> None:
    """A loader that drops a release's scales casts its codes to floats, and a trainer saves those as the weights."""
    if bits.max() < (element.bias + _SMALLEST_PEAK_EXPONENT) << element.mantissa_bits:
        return
    sizes = np.abs(widen(bits, element.dtype))
    if not sizes.max() <= E4M3.overflow_value:
        return
    is_fp8, is_int8 = _are_whole(np.frexp(sizes)[0] * 16), _are_whole(sizes) and sizes.max() <= 128
    if (is_fp8 or is_int8) and np.median(sizes) >= _SMALLEST_MEDIAN_CODE and len(np.unique(sizes)) >= _FEWEST_CODES:
        message = f"{name} holds {'FP8' if is_fp8 else 'INT8'} codes as {element.name}, without their scales"
        hint = "what saved it had dropped the scales: start again from the quantized release, with `--to bf16`"
        raise refusal(Code.UNSCALED_CODES, name, message, hint)
