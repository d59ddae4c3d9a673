"""Fitting the linears of one stage, and keeping each fit only if it beats plain rounding."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from ckptconv.checkpoint.bands import BandReader
from ckptconv.compensation.blocks import HELD_BACK, Block, Stage, Stream
from ckptconv.compensation.columns import Scales, rounded_columns
from ckptconv.compensation.outcomes import Fallback, Outcomes
from ckptconv.compensation.statistics import Sample, Statistics
from ckptconv.compensation.targets import Target, Targets
from ckptconv.execution.given import Codes, plain_codes
from ckptconv.execution.scale_choice import SharedPeaks
from ckptconv.kernels.drift import Drift
from ckptconv.kernels.interface import Grid
from ckptconv.planning.plan import ScalesFrom

_MARGIN = 0.95  # of the bound that `verify` holds the result to


class Settled(NamedTuple):
    """The codes to write for one matrix."""

    layer: str  # as the plan names it
    index: int  # type: ignore[assignment]
    codes: Codes
    linears: list[str]  # the source's, that it holds rows of
    fallback: Fallback | None


def add_outcomes(outcomes: Outcomes, settled: Settled) -> None:
    """A linear of several matrices counts as fitted if any of them is."""
    for name in settled.linears:
        if outcomes.get(name, Fallback.NOT_RUN) is not None:
            outcomes[name] = settled.fallback


class Batches(NamedTuple):
    count: int  # type: ignore[assignment]
    shares: Callable[[int], torch.Tensor] | None = None  # how much each token of a batch counts, as a column


class StageFitter(NamedTuple):
    targets: Targets
    reader: BandReader
    peaks: SharedPeaks

    def settle(self, block: Block, stage: Stage, batches: Batches) -> list[Settled]:
        """The block's rounded stream has these codes from now on."""
        pieces = [piece for call in stage.calls for piece in call.pieces]
        weights, matrices = torch.cat([call.weight for call in stage.calls]), self.targets.matrices(pieces)

        def sample(batch: int) -> Sample:
            exact, rounded = (block.inputs_of(stage, stream, batch) for stream in Stream)
            return Sample.of(exact, rounded, batches.shares(batch) if batches.shares else None)

        plain = [plain_codes(self.reader, it.job, it.index, self.peaks) for it in matrices]
        statistics = Statistics(weights, joins_a_sum=stage.joins_a_sum)
        for batch in range(HELD_BACK + 1, batches.count):
            statistics.add(sample(batch))
        fits = _fits(statistics, matrices, [codes for codes, _ in plain])
        del statistics
        held_back, settled = sample(HELD_BACK), []
        for target, (codes, sums), fit in zip(matrices, plain, fits, strict=True):
            linears = dict(_rows_of_linears(stage, target.rows))
            exact = weights[target.rows]
            fit = Fallback.FINE_TUNE if sums.whole else fit
            fallback = fit if isinstance(fit, Fallback) else _objection(target, linears, exact, codes, fit, held_back)
            chosen = codes if fallback or isinstance(fit, Fallback) else fit
            exact.copy_(torch.from_numpy(chosen.weights(target.scheme)))
            settled.append(Settled(target.job.target.name, target.index, chosen, list(linears), fallback))
        for call, own in zip(stage.calls, torch.split(weights, [len(it.weight) for it in stage.calls]), strict=True):
            block.rounded[call.name] = own
        return settled


def _rows_of_linears(stage: Stage, rows: slice) -> Iterator[tuple[str, slice]]:
    """The linears that have some of those rows of the stage, and which of the rows."""
    top = -rows.start
    for piece in (piece for call in stage.calls for piece in call.pieces):
        if top < rows.stop - rows.start and top + piece.rows > 0:
            yield piece.name, slice(max(top, 0), top + piece.rows)
        top += piece.rows


def _fits(statistics: Statistics, matrices: Sequence[Target], plain: Sequence[Codes]) -> list[Codes | Fallback]:
    if not statistics.are_finite:
        return [Fallback.NOT_FINITE] * len(matrices)
    fits: dict[int, Codes] = {}
    try:
        aim, costs = statistics.solved()
        for scheme in dict.fromkeys(it.scheme for it in matrices):  # many rows at once take fewer steps
            own = {at: it for at, it in enumerate(matrices) if it.scheme == scheme}
            rows = torch.cat([aim[it.rows] for it in own.values()])
            scales = [_scales_of(it, plain[at], aim.device) for at, it in own.items()]
            wanted = scales[0]._replace(values=torch.cat([it.values for it in scales]))
            values, found = (it.cpu().numpy() for it in rounded_columns(rows, costs, scheme, wanted))
            top = 0
            for at in own:
                place = slice(top, top := top + len(plain[at].bits))
                fits[at] = plain[at].replaced(
                    values[place], found[place] if wanted.searched else plain[at].scales, scheme
                )
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return [Fallback.SINGULAR] * len(matrices)
    return [fits[at] for at in range(len(matrices))]


def _scales_of(target: Target, plain: Codes, device: torch.device) -> Scales:
    """8-bit scales stay as they are: they may be shared, or have a bias to suit, and a search gains next to nothing."""
    policy, rows = target.job.scales, len(plain.bits)
    assert policy
    if policy.origin is ScalesFrom.SEARCH:
        multiplier = plain.second_level.multiplier if plain.second_level else 1.0
        return Scales(torch.full((rows, 1), multiplier, device=device), searched=True, signed=policy.signed)
    return Scales(torch.from_numpy(plain.scales[np.arange(rows) // target.scheme.block.rows]).to(device))


def _objection(
    target: Target, linears: dict[str, slice], exact: torch.Tensor, plain: Codes, fit: Codes, held_back: Sample
) -> Fallback | None:
    scheme, source = target.scheme, exact.cpu().numpy()
    before, after = plain.weights(scheme), fit.weights(scheme)
    if np.array_equal(before, source):
        return Fallback.EXACT
    drift = Drift.of(after, source, Grid(fit.scales, scheme.block), scheme.element)
    if any(Drift(drift.sums[:, rows]).excess(_MARGIN) for rows in linears.values()):
        return Fallback.STRAYED
    losses = held_back.losses(exact, (torch.from_numpy(it).to(exact.device) for it in (after, before)), target.rows)
    return None if losses[0] < losses[1] else Fallback.LOST
