"""Checks of the stored values that need no source."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from ckptconv.checkpoint.bands import BandReader, band_shape, spans, tiles
from ckptconv.checkpoint.damage import bad_scale, not_finite
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.plain import CHUNK_BYTES, read_plain
from ckptconv.errors import Code, Fault
from ckptconv.formats.dialect import CONVERT_AGAIN
from ckptconv.formats.layer import Layer, Matrix, Part
from ckptconv.kernels import cpu
from ckptconv.kernels.interface import LARGEST_BAND, HostArray
from ckptconv.kernels.scales import all_finite, is_power_of_two
from ckptconv.model.groups import fused_name
from ckptconv.model.roles import is_learned
from ckptconv.schemes import F32, FLOATS, INT8, PER_TENSOR
from ckptconv.storage.headers import Tensor
from ckptconv.verification.ascend_values import check_scale_bias, check_static
from ckptconv.verification.passes import UNIT_BYTES, Unit
from ckptconv.verification.plausibility import Plausibility


def value_units(checkpoint: Checkpoint, seen: Plausibility) -> dict[str, list[Unit]]:
    """The checks of each layer, tensor or group, by its name."""

    def scans(tensor: Tensor, layer: Layer | None) -> list[Unit]:
        runs = spans(range(tensor.nbytes), UNIT_BYTES)
        return [Unit("values", len(span), partial(_scan, tensor, layer, span, seen)) for span in runs]

    units = {t.name: scans(t, None) for t in checkpoint.others if t.dtype in FLOATS and is_learned(t.name)}
    groups: dict[str, list[Layer]] = {}
    for name, layer in checkpoint.layers.items():
        units[name] = scans(layer.weight, layer)
        if layer.scheme:
            count = layer.stack * layer.chunks
            # Only a static Ascend layer has its codes read again, for their sums.
            reread = layer.weight.nbytes // count if "quant_bias" in layer.parts else 0
            units[name] += [
                Unit("values", reread, partial(_quantized, checkpoint, layer, at, seen)) for at in range(count)
            ]
            if "input_scale" in layer.parts or "second_scale" in layer.parts or layer.scheme.block == PER_TENSOR:
                groups.setdefault(fused_name(name), []).append(layer)
    for group, members in groups.items():
        units.setdefault(members[-1].name, []).append(Unit("values", 0, partial(_shared, checkpoint, group, members)))
    for tensor in checkpoint.cache_scales:
        if tensor.dtype in FLOATS and tensor.name.endswith("scale"):
            units[tensor.name] = [Unit("values", tensor.nbytes, partial(_positive, tensor))]
    return units


def _scan(tensor: Tensor, layer: Layer | None, span: range, seen: Plausibility, reader: BandReader) -> list[Fault]:
    """Read stored bytes as they lie."""
    scheme = layer and layer.scheme
    for chunk in spans(span, CHUNK_BYTES):
        data = reader.device.host_buffer("out", (1, len(chunk)), INT8)[0]
        read_plain(reader, tensor, tensor.dtype, chunk.start, data)
        if scheme and not scheme.packing and not all_finite(data, scheme.element):
            raise not_finite(tensor.name)
        seen.see_bytes(tensor, chunk.start, data)
        if layer and chunk.start == span.start:
            seen.see_weights(layer, data)
    return []


def _positive(tensor: Tensor, reader: BandReader) -> Iterator[Fault]:
    values = reader.floats(tensor)
    if not np.isfinite(values).all():
        yield from not_finite(tensor.name).faults
    elif not (values > 0).all():
        yield Fault(Code.BAD_SCALE, tensor.name, f"{tensor.name} is zero or negative", CONVERT_AGAIN)


def _quantized(
    checkpoint: Checkpoint, layer: Layer, index: int, seen: Plausibility, reader: BandReader
) -> Iterator[Fault]:
    """One matrix's scales and zero points, and what is derived from its codes."""
    matrix = layer.matrix(index)
    if matrix.weight.transposed:  # order is of no account here, so read it as it lies
        matrix = matrix.flipped()
    needs_sums = "quant_bias" in layer.parts
    span, sums = range(matrix.rows), np.zeros(matrix.rows if needs_sums else 0, np.int32)
    for rows, cols in tiles(span, matrix.cols, band_shape([matrix], None, LARGEST_BAND)):
        grid = reader.sound_grid(matrix, rows, cols)
        if needs_sums:
            cpu.add_row_sums(reader.codes(matrix, rows, cols), sums[rows.start :])
        yield from _scales(layer, matrix, grid.scales)
        seen.see_scales(layer, grid.scales)
        if grid.zero_points is not None:
            yield from _zero_points(layer, grid.zero_points, is_for_npu=checkpoint.dialect.is_for_npu)
    if checkpoint.dialect.is_for_npu and "scale_bias" in layer.parts:
        yield from check_scale_bias(layer, reader)
    if "deq_scale" in layer.parts and "input_scale" in layer.parts:
        yield from check_static(checkpoint, layer, span, sums, reader)


def _scales(layer: Layer, matrix: Matrix, scales: HostArray) -> Iterator[Fault]:
    assert matrix.scale and layer.scheme
    name, sizes = matrix.scale.tensor.name, np.abs(scales)
    if not (largest := float(sizes.max())) < np.inf:
        raise not_finite(name)
    if largest * matrix.element.max_value > F32.max_value:
        raise bad_scale(name, largest)
    if not sizes.all():
        yield Fault(Code.ZERO_SCALE, name, f"{name} holds a zero", "harmless, unless an engine requantizes the layer")
    if layer.scheme.power_of_two and layer.scheme.scale_dtype in FLOATS and (odd := ~is_power_of_two(scales)).any():
        message = f"the config claims ue8m0, but {name} holds {scales[odd][0]:.4g}, which is no power of two"
        yield Fault(
            Code.NOT_POWER_OF_TWO, name, message, "remove `scale_fmt`, or convert the source --to fp8-block-ue8m0"
        )


def _zero_points(layer: Layer, values: HostArray, *, is_for_npu: bool) -> Iterator[Fault]:
    assert layer.scheme
    name = layer.parts["zero_point"].name
    if not np.isfinite(values).all():
        yield from not_finite(name).faults
    elif is_for_npu and values.any():
        if layer.scheme.activations == "float":
            message = f"{name} is not zero: the file means to subtract it, and the NPU's operator adds it"
            yield Fault(Code.ASYMMETRIC_W8A16, name, message, "convert it --to ascend-w8a16, which is symmetric")
        else:
            yield Fault(
                Code.IGNORED_OFFSET, name, f"{name} is not zero, but the NPU's kernel ignores it", CONVERT_AGAIN
            )


def _shared(checkpoint: Checkpoint, group: str, members: list[Layer], reader: BandReader) -> Iterator[Fault]:
    """The scalars of linears that an engine fuses."""

    def differ(*parts: Part) -> bool:
        stored = ([layer.parts[part] for part in parts if part in layer.parts] for layer in members)
        return len({tuple(reader.floats(tensor).tobytes() for tensor in own) for own in stored}) > 1

    for layer in members:
        if "input_scale" in layer.parts:
            yield from _positive(layer.parts["input_scale"], reader)
        if (offset := layer.parts.get("input_zero_point")) and not (np.abs(reader.floats(offset) + 0.5) < 128).all():
            yield Fault(Code.BAD_SCALE, offset.name, f"{offset.name} is outside -128 to 127", CONVERT_AGAIN)
    if all(layer.scheme and layer.scheme.second_scale and layer.scheme.packing for layer in members) and differ(
        "second_scale", "input_scale"
    ):
        message = f"the linears of {group} have different global scales, and engines use one of them for all"
        yield Fault(Code.UNEQUAL_GLOBAL_SCALES, group, message, "convert it to its own format, which gives them one")
    elif checkpoint.dialect.is_for_npu and differ("input_scale", "input_zero_point"):
        message = f"the linears of {group} have different input scales, and the fused layer keeps only the last"
        yield Fault(Code.UNEQUAL_INPUT_SCALES, group, message, CONVERT_AGAIN)
    elif all(layer.scheme and layer.scheme.block == PER_TENSOR for layer in members) and differ("scale"):
        message = f"the linears of {group} have different scales, so engines round them again to the largest"
        yield Fault(Code.UNEQUAL_SCALES, group, message, "converting the float model --to fp8-tensor gives them one")
