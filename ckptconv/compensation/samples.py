"""All that `--text` adds to a conversion: the tokens, the input ranges that its plan needs, and the fit."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

import torch

from ckptconv.calibration.architecture import PASS_TOKENS, model_failures, token_batch
from ckptconv.calibration.calibrate import measure
from ckptconv.calibration.ranking import costs_in_formats
from ckptconv.calibration.streamed import StreamedModel, plain_linear
from ckptconv.checkpoint.bands import BandReader
from ckptconv.checkpoint.checksums import checksum_of
from ckptconv.checkpoint.opening import Checkpoint, open_checkpoint
from ckptconv.checkpoint.rotation import cannot_rotate, rotated
from ckptconv.checkpoint.workers import Workers
from ckptconv.compensation.blocks import HELD_BACK
from ckptconv.compensation.experts import ExpertTask, RunTasks, run_expert
from ckptconv.compensation.outcomes import Fallback
from ckptconv.compensation.run import Fit
from ckptconv.compensation.stage import Settled
from ckptconv.compensation.targets import Targets
from ckptconv.errors import Code, refusal
from ckptconv.execution.run import Machines, Runner, Work
from ckptconv.execution.summary import Rounding
from ckptconv.formats.calibration_file import Factors
from ckptconv.formats.rounding_record import ROUNDING_RECORD, encode_record
from ckptconv.kernels import devices
from ckptconv.model.groups import expert_of
from ckptconv.planning.plan import Plan
from ckptconv.schemes import F32, Scheme
from ckptconv.storage.files import Location
from ckptconv.storage.staging import Staging, write_whole

_BATCH_TOKENS = 2048
_RANKING_TOKENS = 4096
_HELD_BACK_SHARE = 16  # one sequence in this many, and at most a batch
_FEWEST_TOKENS = 64
_ENOUGH_TOKENS = 8000
_REPEAT_TOKENS = 16
_PROBE_TOKENS, _ROTATION_TOLERANCE = 64, 2e-4
Steps = Callable[[str, int, int], None]  # what is being done, and how many of how many layers are


class Samples:
    """The text's tokens in batches, of which the first is held back."""

    def __init__(self, source: Checkpoint, text: Location, max_tokens: int, machines: Machines) -> None:
        self._source, self._machines = source, machines
        self._device = _own_device(machines)
        with model_failures(source):
            tokens = token_batch(source, text, max_tokens)
            StreamedModel(source, self._device)  # it refuses a model that cannot be run
        if tokens.numel() < _FEWEST_TOKENS:
            message = f"only {tokens.numel()} tokens were read from {text}, which are too few to fit on"
            raise refusal(Code.BAD_TEXT, text, message, "give some thousands of words, and leave --max-tokens out")
        if len(tokens) == 1:
            tokens = tokens[0, : tokens.shape[1] // 2 * 2].view(2, -1)
        size = max(_BATCH_TOKENS // tokens.shape[1], 1)
        count = min(max(len(tokens) // _HELD_BACK_SHARE, 1), size)
        is_held_back = torch.zeros(len(tokens), dtype=torch.bool)
        is_held_back[(2 * torch.arange(count) + 1) * len(tokens) // (2 * count)] = True
        self._fitted_on = tokens[~is_held_back]
        self._batches = [tokens[is_held_back], *torch.split(self._fitted_on, size)]
        self.digest = hashlib.sha256(repr(tokens.shape).encode() + tokens.numpy().tobytes()).hexdigest()
        self.rounding: Rounding | None = None
        self._why_no_fit: str | None = None

    @property
    def notes(self) -> list[str]:
        count = self._fitted_on.numel()
        advice = "Give 16,000 tokens or more of varied text, like that which the model will see."
        if self._why_no_fit:
            return [f"Nothing was fitted, because {self._why_no_fit}."]
        if self._repeated_share() > 0.5:
            return [f"The text repeats itself, so the KL on its held-back tokens is too good. {advice}"]
        return [f"Only {count:,} tokens were fitted on. {advice}"] if count < _ENOUGH_TOKENS else []

    def _repeated_share(self) -> float:
        """Of the held-back runs of tokens, those that were also fitted on."""
        held_back, fitted_on = (
            it.flatten().unfold(0, _REPEAT_TOKENS, 1) for it in (self._batches[HELD_BACK], self._fitted_on)
        )
        runs = [run.tobytes() for run in held_back.numpy()]
        seen = set(runs).intersection(run.tobytes() for run in fitted_on.numpy())
        return sum(run in seen for run in runs) / len(runs)

    def check_model(self, original: Checkpoint) -> None:
        """Before anything is written: it must run, and if it is rotated, give the logits of the original."""
        tokens = self._batches[HELD_BACK][:1]
        with model_failures(original):
            if original is self._source:
                self._logits(original, tokens[:, :2])  # so that few experts are read
                return
            logits = [self._logits(it, tokens[:, :_PROBE_TOKENS]) for it in (original, rotated(original, F32))]
        errors = (logits[1] - logits[0]).norm(dim=1) / logits[0].norm(dim=1)
        if not errors.median() <= _ROTATION_TOLERANCE:  # a tie may be routed either way
            raise cannot_rotate(original, "it would predict otherwise, as it does unless its norms are plain RMS norms")

    def _logits(self, checkpoint: Checkpoint, tokens: torch.Tensor) -> torch.Tensor:
        model = StreamedModel(checkpoint, self._device)
        hidden = model.hidden_states(tokens, plain_linear)
        with model.running(plain_linear, head_only=True):
            return model.logits(tokens, hidden, 0)

    def calibration(self, staging: Staging, key: str, steps: Steps | None) -> Path:
        """A calibration file in the work folder, from as many tokens as `calibrate` takes in one pass."""
        path = staging.scratch / f"{key}.safetensors"
        if not path.exists():
            staging.scratch.mkdir(exist_ok=True)
            spread = self._fitted_on[:: -(-self._fitted_on.numel() // PASS_TOKENS)]
            with _torch_threads(self._machines.threads):
                measure(self._source, spread, path, self._device, steps and partial(steps, "Measuring"), self.digest)
        return path

    def costs(
        self, schemes: dict[str, dict[str, Scheme]], staging: Staging | None, key: str, steps: Steps | None
    ) -> dict[tuple[str, str], float]:
        """The KL of each layer in each of its formats, which the work folder keeps for a later run."""
        path = staging.scratch / f"{key}.json" if staging else None
        if path and path.exists():
            return {(layer, format): cost for layer, format, cost in json.loads(path.read_bytes())}
        spread = self._fitted_on[:: -(-self._fitted_on.numel() // _RANKING_TOKENS)]
        with _torch_threads(self._machines.threads):
            found = costs_in_formats(self._source, schemes, spread, self._device, steps and partial(steps, "Ranking"))
        if path:
            path.parent.mkdir(exist_ok=True)
            write_whole(path, json.dumps([(*key, cost) for key, cost in found.items()]).encode())
        return found

    def refine(self, plan: Plan, staging: Staging, runner: Runner, steps: Steps | None, works: list[Work]) -> None:
        """Fit the staged output, and record which linears were."""
        self._why_no_fit = _why_no_fit(self._source, works)
        if self._why_no_fit:
            return
        with model_failures(self._source), _torch_threads(self._machines.threads), ExitStack() as stack:
            model = StreamedModel(self._source, self._device, dict(plan.factors))
            fit = Fit(model, self._batches, works, staging.folder, staging.refinement)
            self.rounding = fit.run(self._task_runner(model, plan, works, stack), steps and partial(steps, "Fitting"))
        if Fallback.MODEL_LOST.value in self.rounding.fallbacks:
            with closing(runner([work._replace(finished=set()) for work in works])) as tasks:
                list(tasks)
        fitted = [name for name, fallback in fit.outcomes.items() if fallback is None]
        record = encode_record(self.rounding.tokens, self._checksums(staging.folder, fitted))
        (staging.folder / ROUNDING_RECORD).parent.mkdir(exist_ok=True)
        (staging.folder / ROUNDING_RECORD).write_bytes(record)

    def _task_runner(self, model: StreamedModel, plan: Plan, works: list[Work], stack: ExitStack) -> RunTasks:
        if not (self._machines.ray and any(map(model.expert_modules, model.layers))):
            return partial(map, partial(run_expert, model))
        from ckptconv.execution.cluster import shared_among_workers

        worker = _Worker(self._source, dict(plan.factors))
        return stack.enter_context(shared_among_workers(worker, works, self._machines))

    def _checksums(self, folder: Path, fitted: list[str]) -> dict[str, int]:
        linears = open_checkpoint(folder).linears_named_as(self._source)

        def checksum(reader: BandReader, name: str) -> tuple[str, int]:
            return linears[name].name, checksum_of(reader, linears[name])

        with Workers(threads=self._machines.threads) as workers:
            return dict(workers.map(checksum, fitted))


class _Worker:
    """Runs experts on a machine of the cluster, where it builds the model once."""

    def __init__(self, source: Checkpoint, factors: Factors) -> None:
        self._source, self._factors = source, factors
        self._model: StreamedModel | None = None

    def __call__(self, task: ExpertTask, device: str, threads: int) -> list[Settled]:
        with model_failures(self._source), _torch_threads(threads):
            self._model = self._model or StreamedModel(self._source, device, self._factors)
            return run_expert(self._model, task)


def _why_no_fit(source: Checkpoint, works: list[Work]) -> str | None:
    rounded = Targets.of(job for work in works for job in work.shard.jobs).rounded
    if not rounded:
        return "every quantized linear keeps the codes that it has in the source"
    if source.config.family.batched_experts and all(map(expert_of, rounded)):
        return "only routed experts are rounded, and this model's code runs them all in one product"
    return None


def _own_device(machines: Machines) -> str:
    """The machine that drives a cluster need not have the GPU that its workers do."""
    is_elsewhere = machines.ray and machines.device.startswith("cuda") and not torch.cuda.is_available()
    return "cpu" if is_elsewhere else devices.resolve(machines.device)


@contextmanager
def _torch_threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)
