"""What a calibration file means for a plan: smoothing factors, and which layers can take a static input scale."""

from __future__ import annotations

import shlex
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ckptconv.checkpoint.fingerprint import fingerprint
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.smoothing import misfit
from ckptconv.engines.misplaced import fused_groups
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.formats.calibration_file import Calibration, Factors, InputRange, quantizer_name, read_calibration
from ckptconv.formats.dialect import InputScale, Writer
from ckptconv.formats.layer import Layer
from ckptconv.kernels.cpu import choose_scales
from ckptconv.kernels.scales import widen
from ckptconv.model.groups import fused_name, input_group
from ckptconv.planning.draft import Reason, Why
from ckptconv.schemes import E4M3, F32, Scheme, SecondScale
from ckptconv.storage.files import LocalFile, Location, io_failure, local_path
from ckptconv.storage.windows import Reader

DEFAULT_MAX_STATIC_ERROR = 0.05


class Calibrated(NamedTuple):
    """A calibration, and how to use it."""

    calibration: Calibration | None  # None while it is still to be measured: any input is then taken to suit
    smooth: bool
    max_error: float
    is_for_inputs: bool = True  # if not, it was made only for the KV cache, and must change no layer

    @property
    def factors(self) -> Factors:
        return self.calibration.factors if self.calibration and self.smooth else {}

    def range_of(self, layer: Layer, quantizer: str) -> InputRange | None:
        if self.calibration is None:
            return InputRange(-1, 1, 0)
        states = self.calibration.inputs.get(input_group(layer.name), {})
        return states.get("smoothed" if self.smooth else "plain", {}).get(quantizer)


def calibrate_hint(source: Checkpoint) -> str:
    if source.merged:
        return "with an adapter, pass --text FILE and no --calibration"
    command = f"ckptconv calibrate {shlex.quote(source.folder.location)} calibration.safetensors --text FILE"
    return f"pass --text FILE, or run `{command}` and pass --calibration calibration.safetensors"


def load_calibration(path: Location, source: Checkpoint) -> Calibration:
    try:
        file = LocalFile.at(local_path(path))
    except OSError as error:
        raise io_failure("read", path, error).with_hint("give the file that `ckptconv calibrate` wrote") from error
    calibration = read_calibration(file)
    if calibration.fingerprint != fingerprint(source):
        message = f"{file.label} was made from other weights than {source.folder.location}"
        raise refusal(Code.WRONG_CALIBRATION, file.label, message, calibrate_hint(source))
    if name := misfit(calibration.factors, source):
        message = f"the smoothing factors for {name} in {file.label} do not fit {source.folder.location}"
        raise refusal(Code.WRONG_CALIBRATION, file.label, message, calibrate_hint(source))
    return calibration


def input_scale(low: float, high: float, scheme: Scheme, *, asymmetric: bool) -> InputScale:
    """The stored scale and zero point that cover a range."""
    peak = (high - low) / 2 if asymmetric else max(-low, high)
    stored = Scheme(scheme.inputs_as, scheme.block, F32.dtype if scheme.second_scale else scheme.scale_dtype)
    peak /= E4M3.max_value if scheme.second_scale else 1  # each group of inputs gets an e4m3 scale under this one
    scale = float(choose_scales(np.array([peak], np.float32), stored)[0])
    return InputScale(scale, min(round(-low / scale) - 128, 127) if asymmetric else 0)


def stored_input_scale(layer: Layer) -> InputScale:
    stored = layer.parts["input_scale"], layer.parts.get("input_zero_point")
    with Reader(sequential=False) as reader:
        scale, zero = (float(widen(reader.bits(t), t.dtype).max()) if t else 0.0 for t in stored)
    is_inverted = scale and layer.scheme and layer.scheme.second_scale is SecondScale.DIVIDES
    return InputScale(1 / scale if is_inverted else scale, int(zero) if np.isfinite(zero) else 0)


class StaticInputs:
    def __init__(self, source: Checkpoint, writer: Writer, calibrated: Calibrated | None, fixed: float | None) -> None:
        """`fixed` is the input scale of every 4-bit layer that has one, if the user gave it."""
        self._source, self._writer, self._calibrated, self._fixed = source, writer, calibrated, fixed
        schemes = {layer.scheme for layer in source.layers.values()}
        self._static_elements = {found.inputs_as for found in schemes if found and found.is_static}
        self._carried: dict[str, InputScale] = {}

    @cached_property
    def _fused(self) -> dict[str, list[Layer]]:
        return fused_groups(self._source.layers.values())

    def can_give(self, scheme: Scheme) -> bool:
        return bool(self._calibrated or (self._fixed and scheme.packing)) or scheme.inputs_as in self._static_elements

    def scale_of(self, layer: Layer, format: str, scheme: Scheme, *, at_any_error: bool) -> InputScale | Why:
        """The layer's input scale, or why it can have none."""
        calibrated, asymmetric, own = self._calibrated, self._writer.asymmetric_inputs, layer.scheme
        if self._fixed and scheme.packing:
            return InputScale(self._fixed)
        if calibrated is None:
            if not (own and self.can_give(scheme)):
                raise self._needs_calibration(format, scheme)
            if own.is_static and own.inputs_as == scheme.inputs_as and "input_scale" in layer.parts:
                return self._carry_over(layer, own)
            return Reason.NO_STATIC_SCALE.told()
        found = calibrated.range_of(layer, quantizer_name(scheme.inputs_as, asymmetric=asymmetric))
        if found is None:
            return Reason.NO_TOKENS.told()
        if found.error > calibrated.max_error and not (at_any_error or scheme.packing):
            return Reason.STATIC_ERROR.told(limit=calibrated.max_error)
        return input_scale(found.low, found.high, scheme, asymmetric=asymmetric)

    def _needs_calibration(self, name: str, scheme: Scheme) -> CkptconvError:
        message = f"{name} has static input scales, which come from running the model on sample text"
        others = "; or fix them with --input-scale 1, or use --to nvfp4a16, which has none" if scheme.packing else ""
        return refusal(Code.NEEDS_CALIBRATION, name, message, calibrate_hint(self._source) + others)

    def _carry_over(self, layer: Layer, scheme: Scheme) -> InputScale:
        """A static source's own input scale, so that a change of dialect needs no calibration."""
        found = stored_input_scale(layer)
        if scheme.second_scale:  # engines keep one for a fused group, so it must cover the inputs of each member
            found = max(
                stored_input_scale(it) for it in self._fused[fused_name(layer.name)] if "input_scale" in it.parts
            )
        scale, zero = found
        is_shared = (
            not self._writer.asymmetric_inputs or self._carried.setdefault(input_group(layer.name), found) == found
        )
        if not (0 < scale < np.inf and is_shared) or (zero and not self._writer.asymmetric_inputs):
            message = (
                f"the input scale of {layer.name} cannot be carried over to the {self._writer.dialect.name} dialect"
            )
            raise refusal(Code.NEEDS_CALIBRATION, layer.name, message, calibrate_hint(self._source))
        return found
