"""`calibrate`: run the model on sample text, and record what static scales, KV-cache scales and smoothing need."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from ckptconv.calibration.architecture import in_passes, model_failures, token_batch
from ckptconv.calibration.caching import CacheRecorder
from ckptconv.calibration.search import Bounds, Input, widened
from ckptconv.calibration.sites import Site, find_sites, structure
from ckptconv.calibration.streamed import StreamedModel, counting, plain_linear
from ckptconv.checkpoint.fingerprint import fingerprint
from ckptconv.checkpoint.opening import Checkpoint, open_checkpoint
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.formats.calibration_file import CALIBRATION, InputRange, metadata_for, read_calibration
from ckptconv.formats.layer import Piece
from ckptconv.kernels import devices
from ckptconv.model.groups import expert_of, input_group
from ckptconv.planning.static import DEFAULT_MAX_STATIC_ERROR
from ckptconv.schemes import F16
from ckptconv.storage.files import LocalFile, Location, io_failure, local_path
from ckptconv.storage.staging import write_whole
from ckptconv.tensors.torch_types import TORCH_DTYPES

_ENOUGH_TOKENS = 2000
_LARGEST_FACTOR, _LARGEST_F16_FACTOR = 1024.0, 16.0  # F16 has little range to move values about in


@dataclass(frozen=True)
class Calibrated:
    output: str
    tokens: int
    groups: int  # inputs that were measured: one for each fused group of linears
    smoothed: int  # of those
    seconds: float
    notes: list[str]


def calibrate(
    source: Location,
    output: Location,
    text: Location,
    *,
    max_tokens: int = 8192,
    device: str = "auto",
    progress: Callable[[int, int], None] | None = None,
) -> Calibrated:
    """Run the model on the file `text`, one decoder layer at a time, and write a calibration file for `convert`."""
    started, resolved = time.perf_counter(), devices.resolve(device)
    checkpoint = open_checkpoint(source)
    path = _destination(output, checkpoint)
    with model_failures(checkpoint):
        tokens = token_batch(checkpoint, text, max_tokens)
    groups, smoothed = measure(checkpoint, tokens, path, resolved, progress)
    notes = []
    if tokens.numel() < min(_ENOUGH_TOKENS, max_tokens // 2):
        notes.append(
            "So few tokens make ranges that real inputs will exceed. "
            "Give about 8,000, like those that the model will see."
        )
    return Calibrated(os.fspath(output), tokens.numel(), groups, smoothed, time.perf_counter() - started, notes)


def measure(
    checkpoint: Checkpoint,
    tokens: torch.Tensor,
    path: Path,
    device: str,
    progress: Callable[[int, int], None] | None,
    text: str | None = None,
) -> tuple[int, int]:
    """Write the calibration file. Returns how many inputs were measured, and how many of those are smoothed.

    `text` marks a file that a conversion makes for itself, as `Request.text` does.
    """
    with model_failures(checkpoint):
        model = StreamedModel(checkpoint, device)
        *earlier, last = in_passes(tokens)
        recorder, count = _Recorder(model, tokens), counting(progress, (len(earlier) + 1) * len(model.layers))
        with recorder.cache.recording():
            for batch in earlier:
                model.hidden_states(batch, recorder.widen_bounds, count)
            model.hidden_states(
                last, recorder.linear, lambda layer, run: count(layer, partial(recorder.around_layer, layer, run))
            )
    content = {
        "fingerprint": fingerprint(checkpoint),
        "tokens": tokens.numel(),
        "factors": recorder.factors,
        "inputs": recorder.inputs,
        "cache": recorder.cache.peaks(),
    } | ({"text": text} if text else {})
    try:
        write_whole(path, safetensors.torch.save(recorder.tensors, metadata_for(CALIBRATION, content)))
    except OSError as error:
        raise io_failure("write", path, error).with_hint("name a file that you can write") from error
    return len(recorder.inputs), recorder.smoothed


def _destination(output: Location, checkpoint: Checkpoint) -> Path:
    path, root = local_path(output).resolve(), checkpoint.folder.root
    if root and root.resolve() in path.parents:
        message = f"{output} lies inside the source, where engines would load it as weights"
        raise refusal(Code.OUTPUT_OVERLAPS, output, message, "name a file outside it")
    try:
        if path.exists():
            read_calibration(LocalFile.at(path))
        path.parent.mkdir(parents=True, exist_ok=True)
    except CkptconvError:
        message = f"{output} exists, and is not a calibration file"
        raise refusal(Code.OUTPUT_EXISTS, output, message, "name a new file") from None
    except OSError as error:
        raise io_failure("write", output, error).with_hint("name a file that you can write") from error
    return path


class _Recorder:
    """In the last pass, keeps a layer's inputs while it runs, then boils them down. Earlier ones give bounds."""

    def __init__(self, model: StreamedModel, tokens: torch.Tensor) -> None:
        self._model = model
        self._bounds: dict[str, Bounds] = {}
        self._sites = find_sites(model, tokens)
        self._seen: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._multipliers: list[tuple[torch.Tensor, torch.Tensor]] = []  # that smooth the latest layer's parameters
        self.cache = CacheRecorder(model)
        self.smoothed = 0
        self.tensors: dict[str, torch.Tensor] = {}
        self.factors: dict[str, list[str | None]] = {}
        self.inputs: dict[str, dict[str, dict[str, InputRange]]] = {}

    def widen_bounds(
        self, pieces: Sequence[Piece], inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        name = pieces[0].name
        if expert_of(name):
            self._widen_expert_range(input_group(name), inputs)
        elif inputs.numel():
            self._bounds[name] = widened(self._bounds.get(name), inputs.reshape(-1, inputs.shape[-1]))
            _finite_bounds(name, torch.cat(self._bounds[name]))
        return plain_linear(pieces, inputs, weight, bias)

    def linear(
        self, pieces: Sequence[Piece], inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        name = pieces[0].name
        if expert_of(name):
            self._widen_expert_range(input_group(name), inputs)
        else:
            self._seen[name] = inputs.reshape(-1, inputs.shape[-1]), weight
        return plain_linear(pieces, inputs, weight, bias)

    def _widen_expert_range(self, group: str, inputs: torch.Tensor) -> None:
        """Experts run dynamic. Their range is only for a rule that asks for more."""
        ranges = self.inputs.get(group, {}).get("plain", {}).get("int8", InputRange(0, 0, 0))
        if inputs.numel():
            low, high = _finite_bounds(group, inputs)
            ranges = InputRange(min(ranges.low, low), max(ranges.high, high), 0)
            self.inputs[group] = dict.fromkeys(
                ("plain", "smoothed"), dict.fromkeys(("int8", "int8-asymmetric", "fp8"), ranges)
            )

    def around_layer(self, layer: nn.Module, run: Callable[[], Any]) -> Any:
        self._seen.clear()
        self.cache.start_layer()
        output = run()
        applied: dict[str, torch.Tensor] = {}
        analysed: dict[tuple[str, ...], Input] = {}

        def analyse(names: tuple[str, ...]) -> Input:
            if names not in analysed:
                _finite_bounds(names[0], self._seen[names[0]][0])
                weights = [self._seen[name][1] for name in names]
                analysed[names] = Input(self._seen[names[0]][0], weights, self._bounds.get(names[0]))
            return analysed[names]

        for site in self._sites[structure(layer)]:
            consumers = tuple(self._model.stored_name(layer.get_parameter(f"{name}.weight")) for name in site.consumers)
            if all(name in self._seen for name in consumers):
                applied |= dict.fromkeys(consumers, self._smooth(layer, site, consumers, analyse(consumers)))
        groups: dict[str, tuple[str, ...]] = {}
        for name in self._seen:
            groups[input_group(name)] = (*groups.get(input_group(name), ()), name)
        for group, names in groups.items():
            tokens = self._seen[names[0]][0]
            # The members of a fused group must really share their input, and its smoothing.
            if len(tokens) > 1 and all(
                self._seen[n][0].data_ptr() == tokens.data_ptr() and applied.get(n) is applied.get(names[0])
                for n in names
            ):
                plain = analyse(names).ranges(torch.ones_like(tokens[0]))
                self.inputs[group] = {
                    "plain": plain,
                    "smoothed": analyse(names).ranges(applied[names[0]]) if names[0] in applied else plain,
                }
                self.smoothed += names[0] in applied
        self._see_smoothed_cache(run)
        self._seen.clear()
        return output

    def _see_smoothed_cache(self, run: Callable[[], Any]) -> None:
        """The layer's weights are dropped after this, so they can be smoothed in place."""
        if self._multipliers:
            for parameter, factors in self._multipliers:
                parameter.mul_(factors)
            self._multipliers.clear()
            self.cache.see_smoothed(run)

    def _smooth(self, layer: nn.Module, site: Site, consumers: tuple[str, ...], found: Input) -> torch.Tensor:
        """Choose and record a site's factors; return those of its consumers' inputs."""
        dtype = self._model.checkpoint.dtype
        factors = found.best_factors(
            site, _LARGEST_F16_FACTOR if dtype == F16 else _LARGEST_FACTOR, DEFAULT_MAX_STATIC_ERROR
        )
        producer = layer.get_submodule(site.producer)
        weight = producer.get_parameter("weight")
        name = self._model.stored_name(weight)
        if weight.ndim == 1:  # nudge the factors so that the norm's new weights are exact in its dtype
            stored = (weight / factors).to(TORCH_DTYPES[self._model.checkpoint.tensors[name].dtype]).float()
            factors = torch.where((stored != 0) & stored.isfinite(), weight / stored, 1)
        rows = torch.ones(len(weight), device=factors.device)
        rows[-site.channels :] = 1 / factors
        cols = site.for_consumers(factors)
        self.tensors |= {f"{name}:rows": rows.cpu(), f"{name}:cols": cols.cpu().clone()}
        for parameter in producer.parameters(recurse=False):
            self.factors.setdefault(self._model.stored_name(parameter), [None, None])[0] = f"{name}:rows"
            self._multipliers.append((parameter, rows if parameter.ndim == 1 else rows[:, None]))
        self._multipliers += [(layer.get_parameter(f"{consumer}.weight"), cols) for consumer in site.consumers]
        for consumer in consumers:
            self.factors.setdefault(consumer, [None, None])[1] = f"{name}:cols"
        return cols


def _finite_bounds(name: str, inputs: torch.Tensor) -> tuple[float, float]:
    low, high = map(float, inputs.aminmax())
    if not -torch.inf < low <= high < torch.inf:
        message = f"the input of {name} is not finite"
        raise refusal(Code.NON_FINITE, name, message, "check the model with `ckptconv verify`")
    return low, high
