"""What a calibration file means for a plan: smoothing factors, and which layers can take a static input scale."""

from __future__ import annotations

import shlex
from typing import NamedTuple

import numpy as np

from ckptconv.checkpoint.fingerprint import fingerprint
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.smoothing import misfit
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.formats.calibration_file import Calibration, Factors, InputRange, quantizer_name, read_calibration
from ckptconv.formats.dialect import InputScale, Writer
from ckptconv.formats.layer import Layer
from ckptconv.kernels.cpu import choose_scales
from ckptconv.kernels.scales import widen
from ckptconv.model.groups import input_group
from ckptconv.planning.draft import Reason, Why
from ckptconv.schemes import Scheme
from ckptconv.storage.files import LocalFile, Location, io_failure, local_path
from ckptconv.storage.windows import Reader

DEFAULT_MAX_STATIC_ERROR = 0.05


class Calibrated(NamedTuple):
    """A calibration, and how to use it."""

    calibration: Calibration
    smooth: bool
    max_error: float

    @property
    def factors(self) -> Factors:
        return self.calibration.factors if self.smooth else {}

    def range_of(self, layer: Layer, quantizer: str) -> InputRange | None:
        states = self.calibration.inputs.get(input_group(layer.name), {})
        return states.get("smoothed" if self.smooth else "plain", {}).get(quantizer)


def _calibrate_hint(source: Checkpoint) -> str:
    command = f"ckptconv calibrate {shlex.quote(source.folder.location)} calibration.safetensors --text FILE"
    return f"run `{command}`, then pass --calibration calibration.safetensors"


def load_calibration(path: Location, source: Checkpoint) -> Calibration:
    try:
        file = LocalFile.at(local_path(path))
    except OSError as error:
        raise io_failure("read", path, error) from error
    calibration = read_calibration(file)
    if calibration.fingerprint != fingerprint(source):
        message = f"{file.label} was made from other weights than {source.folder.location}"
        raise refusal(Code.WRONG_CALIBRATION, file.label, message, _calibrate_hint(source))
    if name := misfit(calibration.factors, source):
        message = f"the smoothing factors for {name} in {file.label} do not fit {source.folder.location}"
        raise refusal(Code.WRONG_CALIBRATION, file.label, message, _calibrate_hint(source))
    return calibration


def input_scale(low: float, high: float, scheme: Scheme, *, asymmetric: bool) -> InputScale:
    """The stored scale and zero point that cover a range."""
    peak = (high - low) / 2 if asymmetric else max(-low, high)
    scale = float(choose_scales(np.array([peak], np.float32), scheme._replace(power_of_two=False))[0])
    return InputScale(scale, min(round(-low / scale) - 128, 127) if asymmetric else 0)


class StaticInputs:
    def __init__(self, source: Checkpoint, writer: Writer, calibrated: Calibrated | None) -> None:
        self._source, self._writer, self._calibrated = source, writer, calibrated
        schemes = {layer.scheme for layer in source.layers.values()}
        self._static_elements = {found.element for found in schemes if found and found.is_static}
        self._carried: dict[str, InputScale] = {}

    def scale_of(self, layer: Layer, format: str, scheme: Scheme, *, at_any_error: bool) -> InputScale | Why:
        """The layer's input scale, or why it can have none."""
        calibrated, asymmetric = self._calibrated, self._writer.asymmetric_inputs
        if calibrated is None:
            if not (layer.scheme and scheme.element in self._static_elements):
                raise self._needs_calibration(format)
            if layer.scheme.is_static and layer.scheme.element == scheme.element and "input_scale" in layer.parts:
                return self._carry_over(layer)
            return Reason.NO_STATIC_SCALE.told()
        found = calibrated.range_of(layer, quantizer_name(scheme.element, asymmetric=asymmetric))
        if found is None:
            return Reason.NO_TOKENS.told()
        if found.error > calibrated.max_error and not at_any_error:
            return Reason.STATIC_ERROR.told(limit=calibrated.max_error)
        return input_scale(found.low, found.high, scheme, asymmetric=asymmetric)

    def _needs_calibration(self, name: str) -> CkptconvError:
        message = f"{name} has static input scales, which come from running the model on sample text"
        return refusal(Code.NEEDS_CALIBRATION, name, message, _calibrate_hint(self._source))

    def _carry_over(self, layer: Layer) -> InputScale:
        """A static source's own input scale, so that a change of dialect needs no calibration."""
        stored = layer.parts["input_scale"], layer.parts.get("input_zero_point")
        with Reader(sequential=False) as reader:
            scale, zero = (float(widen(reader.bits(t), t.dtype).max()) if t else 0.0 for t in stored)
        found = InputScale(scale, int(zero) if np.isfinite(zero) else 0)
        is_shared = (
            not self._writer.asymmetric_inputs or self._carried.setdefault(input_group(layer.name), found) == found
        )
        if not (0 < scale < np.inf and is_shared) or (zero and not self._writer.asymmetric_inputs):
            message = (
                f"the input scale of {layer.name} cannot be carried over to the {self._writer.dialect.name} dialect"
            )
            raise refusal(Code.NEEDS_CALIBRATION, layer.name, message, _calibrate_hint(self._source))
        return found
