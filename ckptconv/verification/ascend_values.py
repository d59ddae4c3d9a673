"""Whether the tensors that ModelSlim derives for a layer agree with what they are derived from."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ckptconv.checkpoint.bands import BandReader, segments_of
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import Code, Fault
from ckptconv.formats.dialect import CONVERT_AGAIN
from ckptconv.formats.layer import Layer
from ckptconv.formats.modelslim import INPUT_SHIFT
from ckptconv.kernels.interface import HostArray
from ckptconv.schemes import F16, F32, FLOATS

_BF16_STEP = 2.0**-7  # msmodelslim computes in the model's dtype
_F32_SUM_ERROR = 2.0**-22
_SAMPLED_ROWS = 16


def check_static(checkpoint: Checkpoint, layer: Layer, rows: range, sums: HostArray, reader: BandReader) -> list[Fault]:
    """`sums` are those of each row's codes."""
    deq_scale = reader.floats(layer.parts["deq_scale"], rows.start, len(rows))
    faults: list[Fault] = []
    with np.errstate(all="ignore"):
        if "scale" in layer.parts:
            faults += _deq_scale(checkpoint, layer, rows, deq_scale, reader)
        if "quant_bias" in layer.parts and "input_zero_point" in layer.parts:
            faults += _quant_bias(checkpoint, layer, rows, deq_scale, sums, reader)
    return faults


def check_scale_bias(layer: Layer, reader: BandReader) -> Iterator[Fault]:
    """W4A8's kernel shifts its inputs, and adds this back: 8 times the sum of each row's weights."""
    stored, rows = layer.parts["scale_bias"], range(min(layer.rows, _SAMPLED_ROWS))
    slices = layer.row_slices
    if stored.dtype not in FLOATS or not slices or stored.numel % layer.rows:
        yield Fault(Code.SCALE_BIAS, stored.name, f"{stored.name} does not fit its weight", CONVERT_AGAIN)
        return
    bits = np.empty((len(rows), layer.cols), np.int32)
    reader.decode(segments_of([layer.whole()], 0, len(rows)), rows, range(layer.cols), bits, F32)
    weights = INPUT_SHIFT * bits.view(np.float32)
    found, expected = reader.floats(stored, 0, len(rows) * slices).reshape(-1, slices).sum(1), weights.sum(1)
    if (at := _first_miss(found, expected, np.linalg.norm(weights, axis=1) / 8)) is not None:
        message = f"{stored.name}[{at}] adds up to {found[at]:.4g}, but the weights give {expected[at]:.4g}"
        yield Fault(Code.SCALE_BIAS, stored.name, message, CONVERT_AGAIN)


def _first_miss(found: HostArray, expected: HostArray, slack: HostArray) -> int | None:
    is_within = np.abs(found - expected) <= slack  # which NaN is not
    return None if is_within.all() else int(is_within.argmin())


def _deq_scale(
    checkpoint: Checkpoint, layer: Layer, rows: range, found: HostArray, reader: BandReader
) -> Iterator[Fault]:
    parts, name = layer.parts, layer.parts["deq_scale"].name
    expected = reader.floats(parts["input_scale"]) * reader.floats(parts["scale"], rows.start, len(rows))
    subnormal_step = F16.min_value if checkpoint.dtype == F16 else 0.0
    if (at := _first_miss(found, expected, np.abs(expected) * _BF16_STEP + subnormal_step)) is not None:
        message = f"{name}[{rows[at]}] is {found[at]:.4g}, but input_scale * weight_scale is {expected[at]:.4g}"
        yield Fault(Code.DEQ_SCALE, name, message, CONVERT_AGAIN)


def _quant_bias(
    checkpoint: Checkpoint, layer: Layer, rows: range, deq_scale: HostArray, sums: HostArray, reader: BandReader
) -> Iterator[Fault]:
    stored, bias = layer.parts["quant_bias"], checkpoint.tensors.get(f"{layer.name}.bias")
    from_bias = np.zeros(len(rows))
    if bias and bias.numel == layer.rows and bias.dtype in FLOATS:
        from_bias = reader.floats(bias, rows.start, len(rows)).astype(np.float64) / deq_scale
    from_offset = reader.floats(layer.parts["input_zero_point"]).astype(np.float64) * sums
    found, expected = reader.files.bits(stored, rows.start, len(rows)), from_bias - from_offset
    slack = 1 + np.abs(from_bias) * _BF16_STEP + np.abs(from_offset) * _F32_SUM_ERROR
    if (at := _first_miss(found, expected, slack)) is not None:
        message = f"{stored.name}[{rows[at]}] is {found[at]}, but the weights and bias give {expected[at]:.0f}"
        yield Fault(Code.QUANT_BIAS, stored.name, message, CONVERT_AGAIN)
