"""Fitting a staged checkpoint in place, one decoder layer after another, and carrying on after an interruption.

The work folder holds each finished layer's outcomes, and the outputs of the last one on both streams.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ckptconv.calibration.architecture import WITHOUT_RUNNING
from ckptconv.calibration.emulation import Emulation
from ckptconv.calibration.evaluate import score_sums
from ckptconv.calibration.streamed import StreamedModel, plain_linear
from ckptconv.checkpoint.bands import BandReader
from ckptconv.checkpoint.opening import open_checkpoint
from ckptconv.compensation.blocks import HELD_BACK, Block, Routed, Stream
from ckptconv.compensation.experts import FEW_TOKENS, Experts, RunTasks
from ckptconv.compensation.layers import LayerCalls
from ckptconv.compensation.outcomes import Fallback, Outcomes
from ckptconv.compensation.spill import Spill
from ckptconv.compensation.stage import Batches, Settled, StageFitter, add_outcomes
from ckptconv.compensation.targets import Targets
from ckptconv.errors import Code, refusal
from ckptconv.execution.given import write_codes
from ckptconv.execution.run import Work
from ckptconv.execution.scale_choice import SharedPeaks
from ckptconv.execution.summary import Rounding
from ckptconv.kernels.cpu import Cpu
from ckptconv.planning.plan import LayerJob
from ckptconv.storage.staging import sync, write_whole

_TOLERANCE = 0.01  # between a layer's outputs in one run of the model and in ours; a tie may be routed either way


class LayerResult(NamedTuple):
    outcomes: Outcomes
    experts: Counter[str]  # that were to be fitted, by whether they saw "enough" tokens, "few" or "none"

    @classmethod
    def from_json(cls, outcomes: dict[str, str | None], experts: dict[str, int]) -> LayerResult:
        return cls({name: Fallback(it) if it else None for name, it in outcomes.items()}, Counter(experts))


class Fit:
    """`works` are the staged shards in `folder`, which hold plain codes wherever none have been fitted yet."""

    def __init__(
        self, model: StreamedModel, batches: list[torch.Tensor], works: list[Work], folder: Path, scratch: Path
    ) -> None:
        self._model, self._batches, self._works, self._folder = model, batches, works, folder
        self._spill = Spill(scratch, model.device)
        self._calls = LayerCalls(model, batches, self._spill)
        self._targets = Targets.of(job for work in works for job in work.shard.jobs)
        self._homes = {
            it.target.name: (work, it) for work in works for it in work.shard.jobs if isinstance(it, LayerJob)
        }
        self._sizes: list[torch.Tensor] = []  # of each layer's output for the held-back tokens
        self.outcomes: Outcomes = dict.fromkeys(self._targets.rounded, Fallback.NOT_RUN)

    def run(self, run_tasks: RunTasks, progress: Callable[[int, int], None] | None) -> Rounding:
        layers, experts = list(self._model.layers), Counter[str]()
        first = next((at for at in range(len(layers)) if not self._spill.has(f"layer-{at}.json")), len(layers))
        if progress:
            progress(first, len(layers))
        reference = self._model.hidden_states(self._batches[HELD_BACK], plain_linear, self._note_size)
        plain_kl = self._once("plain-kl", partial(self._divergence, reference))
        for number, layer in enumerate(layers):
            result = LayerResult.from_json(
                *self._once(f"layer-{number}", partial(self._layer, number, layer, run_tasks))
            )
            self._calls.outputs(number - 1).clear()
            self.outcomes |= result.outcomes
            experts += result.experts
            if progress and number >= first:
                progress(number + 1, len(layers))
        kl = self._once("kl", partial(self._divergence, reference))
        if kl > plain_kl:
            self.outcomes = {name: fallback or Fallback.MODEL_LOST for name, fallback in self.outcomes.items()}
        fallbacks: dict[str, list[str]] = {}
        for name, fallback in self.outcomes.items():
            if fallback:
                fallbacks.setdefault(fallback.value, []).append(name)
        held_back, *rest = (batch.numel() for batch in self._batches)
        fitted = len(self.outcomes) - sum(map(len, fallbacks.values()))
        counts = experts.total(), experts["few"], experts["none"]
        return Rounding(sum(rest), held_back, min(kl, plain_kl), plain_kl, fitted, fallbacks, *counts)

    def _once(self, name: str, work: Callable[[], Any]) -> Any:
        """Its result, from this run or an earlier one."""
        path = self._spill.folder / f"{name}.json"
        if not path.exists():
            result = work()
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, json.dumps(result).encode())
            sync(path.parent)
        return json.loads(path.read_bytes())

    def _note_size(self, _: Any, run: Callable[[], Any]) -> Any:
        output = run()
        self._sizes.append(_sizes_of(output))
        return output

    def _divergence(self, reference: Any) -> float:
        """Of what the staged files hold, as `eval` measures it."""
        tokens, staged = self._batches[HELD_BACK], StreamedModel(open_checkpoint(self._folder), self._model.device_name)
        emulation = Emulation(staged, decode=False)
        found = staged.hidden_states(tokens, emulation)
        with self._model.running(plain_linear, head_only=True):
            sums = score_sums(tokens, (self._model, reference), (staged, found), emulation)
        if not sums.isfinite().all():
            location = self._model.checkpoint.folder.location
            message = f"the logits of {location} or of its conversion are not finite"
            raise refusal(Code.NON_FINITE, location, message, "check it with `ckptconv verify`")
        return max(float(sums[2]) / tokens[:, 1:].numel(), 0.0)

    def _layer(self, number: int, layer: str, run_tasks: RunTasks) -> LayerResult:
        model, result, count = self._model, LayerResult({}, Counter()), len(self._batches)
        spill, routed, written = self._spill.within("experts"), model.expert_modules(layer), set[Path]()
        spill.clear()
        parts = {name: it for name, it in model.layers[layer].named_children() if any(True for _ in it.children())}
        kept = self._spill.within("kept")
        block = Block(model, self._targets, kept, partial(self._calls.call, number), parts, list(routed))
        with model.outer_modules(), model.holding(layer), closing(BandReader(Cpu())) as reader:

            def write(matrices: Iterable[Settled]) -> None:
                for settled in matrices:
                    work, job = self._homes[settled.layer]
                    write_codes(reader, work, job, settled.index, settled.codes)
                    written.add(work.path)
                    add_outcomes(result.outcomes, settled)

            fitter = StageFitter(self._targets, reader, SharedPeaks())
            for stage in block.stages():
                if isinstance(stage, Routed):
                    experts = Experts(block, stage, count, spill.within(stage.module))
                    tasks = experts.tasks(self._targets, routed[stage.module])
                    for task in (task for task in tasks if task.targets.rounded):
                        tokens = task.own_tokens
                        result.experts["enough" if tokens >= FEW_TOKENS else "few" if tokens else "none"] += 1
                        result.outcomes.update(
                            {} if tokens else dict.fromkeys(task.targets.rounded, Fallback.NO_TOKENS)
                        )
                    for matrices in run_tasks([task for task in tasks if len(task.tokens.numbers)]):
                        write(matrices)
                    block.routed[stage.module] = experts.output
                else:
                    write(fitter.settle(block, stage, Batches(count)))
            self._keep_outputs(block, number, layer)
            reader.files.confirm()
        for path in written:
            sync(path)
        spill.clear()
        return result

    def _keep_outputs(self, block: Block, number: int, layer: str) -> None:
        outputs = self._calls.outputs(number)
        for batch in range(len(self._batches)):
            for stream in Stream:
                remembered = block.output(stream, batch)
                if batch == HELD_BACK and stream is Stream.EXACT:
                    self._check_same(number, layer, _sizes_of(remembered.output))
                outputs.save(self._calls.name_of(stream, batch), tuple(remembered))
        outputs.flush()

    def _check_same(self, number: int, layer: str, sizes: torch.Tensor) -> None:
        """Layers may pass more than their outputs on to each other, or be run twice."""
        wanted = self._sizes[number]
        is_same = len(self._sizes) == len(self._model.layers) and sizes.shape == wanted.shape
        if not (is_same and ((sizes - wanted).abs() <= _TOLERANCE * wanted).float().mean() > 0.9):
            message = f"{layer} gives other outputs when it is run by itself, so --text cannot fit this model"
            raise refusal(Code.CANNOT_RUN, layer, message, f"leave --text out, or {WITHOUT_RUNNING}")


def _sizes_of(output: Any) -> torch.Tensor:
    hidden = output if isinstance(output, torch.Tensor) else output[0]
    return hidden.norm(dim=-1)  # type: ignore[no-any-return]
