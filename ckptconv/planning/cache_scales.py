"""Whether an output gets scales for an FP8 KV cache, and whether they are measured or the source's."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ckptconv.checkpoint.cache_scales import attention_layers, fp8_scales, lacking_scales, read_scale
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.engines.cache_scales import caches_a_latent, conduct_of, is_on_an_npu
from ckptconv.engines.case import Case
from ckptconv.engines.catalog import Engine
from ckptconv.engines.deployment import Deployment
from ckptconv.engines.rules import CACHE_RULES
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.formats.cache_forms import ALGORITHM_KEY, FP8_ALGORITHM, SIDES
from ckptconv.formats.calibration_file import CachePeaks
from ckptconv.formats.dialect import Writer
from ckptconv.kernels.interface import HostArray
from ckptconv.planning.plan import Job, TensorJob
from ckptconv.planning.recipe import Recipe
from ckptconv.planning.static import Calibrated, calibrate_hint
from ckptconv.schemes import E4M3, SMALLEST_SCALE
from ckptconv.storage.computed import Computed
from ckptconv.storage.headers import Tensor

# Later positions turn a key's channels into each other, and other texts reach higher peaks. In a floating-point code,
# room for that costs only the precision of values some 10,000 times smaller than the peak.
HEADROOM = 2.0
_CANNOT = "the output cannot have FP8 KV-cache scales: "
_LEAVE_OUT = "use --kv-dtype bf16"


@dataclass(frozen=True)
class _Measured:
    scale: float

    def __call__(self, _: range) -> HostArray:
        return np.array([self.scale], np.float32)


@dataclass(frozen=True)
class _Carried:
    """It is read as it is written, so that a plan needs only headers. The largest head's covers all heads."""

    source: Tensor
    is_of_a_latent: bool

    def __call__(self, rows: range) -> HostArray:
        scale = float(read_scale(self.source, f"{_LEAVE_OUT}, or --kv-dtype fp8 with --text FILE").max())
        peak = scale * E4M3.max_value
        return _Measured(_latent_scale(self.source.name, peak) if self.is_of_a_latent else scale)(rows)


_Scales = dict[str, dict[str, Callable[[range], HostArray]]]  # by attention layer and side


class CachePlan(NamedTuple):
    jobs: list[Job]
    notes: list[str]


def _latent_scale(name: str, peak: float) -> float:
    if peak > E4M3.max_value:
        message = f"by {name}, a latent reaches {peak:.4g}, and engines clip it at 448 in an FP8 cache"
        raise refusal(Code.UNSUPPORTED, name, message, _LEAVE_OUT)
    return 1.0


def _cannot(cause: str, hint: str = _LEAVE_OUT, code: Code = Code.UNSUPPORTED) -> CkptconvError:
    return refusal(code, "--kv-dtype", _CANNOT + cause, hint)


def plan_cache_scales(
    source: Checkpoint, recipe: Recipe, writer: Writer | None, calibrated: Calibrated | None
) -> CachePlan:
    """Unless they were asked for, what would be a refusal only drops the source's."""
    is_asked = recipe.kv_dtype == "fp8"
    if not (is_asked or (recipe.kv_dtype is None and writer and fp8_scales(source))):
        return CachePlan([], [])
    try:
        return _CachePlanner(source, recipe, _able(writer, recipe), calibrated).plan(is_asked=is_asked)
    except CkptconvError as error:
        if is_asked:
            raise
        return CachePlan(
            [], [f"The KV-cache scales are dropped because {error.faults[0].message.removeprefix(_CANNOT)}."]
        )


def _able(writer: Writer | None, recipe: Recipe) -> Writer:
    if writer is None:
        raise _cannot(
            "engines load them only beside quantized weights", f"quantize it, as with --to fp8-channel, or {_LEAVE_OUT}"
        )
    if writer.dialect.is_for_npu or is_on_an_npu(recipe.serving.engine, recipe.serving.card):
        hint = f"{_LEAVE_OUT}; msmodelslim makes their C8 and FAQuant scales"
        raise _cannot("an NPU's quantized caches have scales of other kinds, which ckptconv does not write", hint)
    if not writer.dialect.has_fp8_cache_scales:
        raise _cannot(f"the {writer.dialect.name} dialect has no form for them")
    return writer


class _CachePlanner:
    def __init__(self, source: Checkpoint, recipe: Recipe, writer: Writer, calibrated: Calibrated | None) -> None:
        self._source, self._serving, self._writer, self._calibrated = source, recipe.serving, writer, calibrated
        self._layers, self._is_latent = attention_layers(source), caches_a_latent(source.config)
        self._engines = self._serving.engines_for(writer.dialect)

    def plan(self, *, is_asked: bool) -> CachePlan:
        source, calibrated = self._source, self._calibrated
        if not self._layers:
            raise _cannot("no attention layer of this model is known to keep a usual KV cache")
        if not is_asked:
            self._check_harmless()
        change = "smoothing" if calibrated and calibrated.factors else "the adapter" if source.merged else None
        if calibrated and (is_asked or change):
            scales, origin = self._measured(calibrated), "measured"
        elif change:
            cause = f"{change} changes the keys and values that the source's were measured on"
            raise _cannot(cause, calibrate_hint(source), Code.NEEDS_CALIBRATION)
        else:
            scales, origin = self._carried(), "the source's"
        jobs = [self._job(module, side, make) for module, own in scales.items() for side, make in own.items()]
        return CachePlan(jobs, [self._note(scales, origin)])

    def _check_harmless(self) -> None:
        """No engine may fail for their sake. One that is named may not even be in doubt."""
        settings = {ALGORITHM_KEY: FP8_ALGORITHM}
        deployment = Deployment(
            self._source, self._writer.dialect, self._source.dtype, settings, card=self._serving.card
        )
        named: Engine | None = self._engines[0] if self._serving.is_named else None
        for rule in CACHE_RULES:
            for engine in (it for it in self._engines if it in rule.engines):
                counts = rule.code is Code.ENGINE_FORMAT or engine is named
                if counts and rule.applies(Case(deployment, next(iter(self._layers.values())), engine)):
                    raise _cannot(f"with them, for {engine.title}, {rule.reason}")

    def _measured(self, calibrated: Calibrated) -> _Scales:
        source, calibration = self._source, calibrated.calibration
        if source.config.number("num_kv_shared_layers"):
            raise _cannot("some of this model's layers read the cache of others, and would misread it")
        wanted = [module for module in self._layers if not source.is_mtp(module)]
        if calibration is None:  # until the text is measured
            return {module: self._from_peaks(module, CachePeaks(1, 1)) for module in wanted}
        if calibration.cache is None:
            hint = "make it again with `ckptconv calibrate`, or pass --text FILE in its place"
            raise _cannot(
                "the calibration file is from a ckptconv that did not measure them", hint, Code.NEEDS_CALIBRATION
            )
        if unseen := [module for module in wanted if module not in calibration.cache]:
            raise _cannot(f"the model's code keeps no usual KV cache for {unseen[0]}, so it could not be measured")
        state = "smoothed" if calibrated.factors else "plain"
        return {module: self._from_peaks(module, states[state]) for module, states in calibration.cache.items()}

    def _from_peaks(self, module: str, peaks: CachePeaks) -> dict[str, Callable[[range], HostArray]]:
        if self._is_latent:
            return dict.fromkeys(SIDES, _Measured(_latent_scale(f"the measure of {module}", max(peaks))))
        scales = (max(peak * HEADROOM / E4M3.max_value, SMALLEST_SCALE) if peak else 1.0 for peak in peaks)
        return dict(zip(SIDES, map(_Measured, scales), strict=True))

    def _carried(self) -> _Scales:
        source, stored = self._source, fp8_scales(self._source)
        if not stored:
            cause = "the source has none, and they come from running the model on sample text"
            raise _cannot(cause, calibrate_hint(source), Code.NEEDS_CALIBRATION)
        if lacking := lacking_scales(source):
            module, side = lacking[0]
            raise _cannot(
                f"the source has no {side}_scale for {module}", calibrate_hint(source), Code.NEEDS_CALIBRATION
            )
        return {
            module: {side: _Carried(own[side], self._is_latent) for side in SIDES}
            for module, own in stored.items()
            if len(own) == len(SIDES)
        }

    def _job(self, module: str, side: str, make: Callable[[range], HostArray]) -> Job:
        keys = self._layers.get(module) or next(iter(self._layers.values()))
        target = self._writer.cache_scale(module, keys.name.rpartition(".")[2], side)
        label, size = keys.weight.file.label if keys.weight.file else "", target.nbytes  # so it is written near them
        return TensorJob(target, target._replace(file=Computed(label, size, make, size, size), offset=0))

    def _note(self, scales: _Scales, origin: str) -> str:
        config, dialect = self._source.config, self._writer.dialect
        if self._is_latent:
            origin = "all 1, which is how engines cache a latent"
        sentences = [f"{len(scales)} attention layers have FP8 KV-cache scales, which are {origin}."]
        if self._layers.keys() - scales.keys():
            sentences.append("Draft (MTP) layers have none, and take 1.")
        return " ".join([*sentences, *filter(None, (conduct_of(engine, config, dialect) for engine in self._engines))])
