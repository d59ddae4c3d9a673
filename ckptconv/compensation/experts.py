"""Routed experts, one at a time: each is fitted and run on its own tokens, here or on another machine.

Both streams follow the source's routing, so that an expert sees the same tokens on each.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import closing
from typing import NamedTuple

import torch

from ckptconv.calibration.streamed import StreamedModel
from ckptconv.checkpoint.bands import BandReader
from ckptconv.compensation.blocks import HELD_BACK, Block, Routed, Stage, Stream
from ckptconv.compensation.spill import Spill
from ckptconv.compensation.stage import Batches, Settled, StageFitter
from ckptconv.compensation.targets import Targets
from ckptconv.execution.scale_choice import SharedPeaks
from ckptconv.formats.layer import Piece
from ckptconv.kernels.cpu import Cpu
from ckptconv.model.groups import expert_of

FEW_TOKENS = 512  # an expert that has fewer borrows others of its layer's
_BORROWED_SHARE = 0.5  # how much one of those counts, beside one of its own
_FEWEST_HELD_BACK = 32
_BATCH_TOKENS = 2048


class Tokens(NamedTuple):
    numbers: torch.Tensor  # their rows in the layer's table, rising
    gates: torch.Tensor  # what the router multiplies the expert's output by

    def within(self, span: range) -> slice:
        return slice(*torch.searchsorted(self.numbers, torch.tensor([span.start, span.stop])).tolist())

    def at(self, place: slice) -> Tokens:
        return Tokens(self.numbers[place], self.gates[place])

    def topped_up(self, count: int, span: range, gate: float) -> Tokens:
        """With others that are spread over the span, if they are fewer than `count`."""
        missing = min(count - len(self.numbers), len(span))
        if missing <= 0:
            return self
        others = span.start + torch.arange(missing) * len(span) // missing
        return Tokens(torch.cat([self.numbers, others]), torch.cat([self.gates, torch.full((missing,), gate)]))


class ExpertTask(NamedTuple):
    module: str
    number: int
    tokens: Tokens
    held_back: range  # the rows of the layer's table that nothing is fitted on
    fitted_on: range
    width: int
    targets: Targets
    spill: Spill

    @property
    def own_tokens(self) -> int:
        return len(self.tokens.numbers[self.tokens.within(self.fitted_on)])


RunTasks = Callable[[list[ExpertTask]], Iterable[list[Settled]]]


class Experts:
    """One module's, once the block has been settled as far as them."""

    def __init__(self, block: Block, stage: Routed, batches: int, spill: Spill) -> None:
        self._module, self._spill, self._spans = stage.module, spill, list[range]()
        chosen, gates, top = [], [], 0
        for batch in range(batches):
            for stream in Stream:
                hidden, *routing = block.arguments_of(stage, stream, batch)[:3]
                self._width = hidden.shape[-1]
                spill.add_rows(stream, hidden.reshape(-1, self._width), anew=batch == 0)
                if stream is Stream.EXACT:
                    chosen.append(routing[0].flatten(0, -2).int().cpu())
                    gates.append(routing[1].flatten(0, -2).float().cpu())
            self._spans.append(range(top, top := top + len(chosen[-1])))
        experts, weights = torch.cat(chosen), torch.cat(gates)
        self._tokens = {}
        for number in experts.flatten().bincount().nonzero()[:, 0].tolist():
            is_chosen = experts == number
            self._tokens[number] = Tokens(is_chosen.nonzero()[:, 0].int(), weights[is_chosen])

    def tasks(self, targets: Targets, pieces: list[Piece]) -> list[ExpertTask]:
        """One for each expert, whether or not any token was routed to it."""
        held_back = self._spans[HELD_BACK]
        rest = held_back, range(held_back.stop, self._spans[-1].stop), self._width
        own: dict[int, list[Piece]] = {number: [] for number in self._tokens}  # some may have no weights
        for piece in pieces:
            expert = expert_of(piece.name)
            assert expert and expert.number is not None
            own.setdefault(expert.number, []).append(piece)
        none = Tokens(torch.empty(0, dtype=torch.int32), torch.empty(0))
        return [
            ExpertTask(self._module, number, self._tokens.get(number, none), *rest, targets.only(its), self._spill)
            for number, its in own.items()
        ]

    def output(self, stream: Stream, batch: int) -> torch.Tensor:
        """Once every task has run. The sum is in one order, wherever they ran."""
        span, spill = self._spans[batch], self._spill
        total = torch.zeros(len(span), self._width, device=spill.device)
        for number, tokens in self._tokens.items():
            place = tokens.within(span)
            if place.start < place.stop:
                rows = spill.rows(f"{stream}-{number}", torch.arange(place.start, place.stop), self._width)
                total.index_put_((tokens.numbers[place].to(spill.device) - span.start,), rows, accumulate=True)
        return total


def run_expert(model: StreamedModel, task: ExpertTask) -> list[Settled]:
    """Fit it, and leave its outputs on both streams in the spill."""
    tokens, spill = task.tokens, task.spill._replace(device=model.device)
    held_back, own = (tokens.at(tokens.within(span)) for span in (task.held_back, task.fitted_on))
    is_fitted = bool(len(own.numbers) and task.targets.rounded)
    gate = _BORROWED_SHARE * float(tokens.gates.square().mean().sqrt())
    fitted_on = own.topped_up(FEW_TOKENS if is_fitted else 0, task.fitted_on, gate)
    batches = [held_back.topped_up(_FEWEST_HELD_BACK, task.held_back, gate)]
    batches += [fitted_on.at(slice(at, at + _BATCH_TOKENS)) for at in range(0, len(fitted_on.numbers), _BATCH_TOKENS)]
    module = model.model.get_submodule(task.module)

    def gates(batch: int) -> torch.Tensor:
        return batches[batch].gates[:, None].to(model.device)

    def call(stream: Stream, batch: int) -> torch.Tensor:
        hidden = spill.rows(stream, batches[batch].numbers, task.width)
        return module(hidden, torch.full((len(hidden), 1), task.number, device=model.device), gates(batch))  # type: ignore[no-any-return]

    kept, settled = spill.within(str(task.number)), []
    block = Block(model, task.targets, kept, call)
    with model.holding(task.module), closing(BandReader(Cpu())) as reader:
        fitter = StageFitter(task.targets, reader, SharedPeaks())
        for stage in block.stages(is_expert=True) if is_fitted else ():
            assert isinstance(stage, Stage)
            settled += fitter.settle(block, stage, Batches(len(batches), gates))
        for stream in Stream:
            for batch in range(len(batches)):
                # Borrowed tokens come last, and their outputs are not wanted.
                wanted = (
                    len(held_back.numbers) if batch == HELD_BACK else len(own.numbers) - (batch - 1) * _BATCH_TOKENS
                )
                spill.add_rows(f"{stream}-{task.number}", block.output(stream, batch)[:wanted], anew=batch == 0)
        reader.files.confirm()
    kept.clear()
    return settled
