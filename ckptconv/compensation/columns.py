"""Rounding a matrix one column at a time, so that later columns make up for the errors of earlier ones.

With the costs factored as `H = U D U^T`, where `U` is upper triangular with a diagonal of ones, an error `e` costs the
sum over columns of `D[j] (e U)[j]^2`. Each term needs only the columns up to its own, and is made as small as can be.

Everything here is transposed: a column of the matrix is a row of a tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from ckptconv.schemes import E4M3, EXPONENT_DTYPES, F32, PER_ROW, SMALLEST_SCALE, Element, Scheme

Nearest = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # writes the values of the nearest codes into its second
_RUNS = (256, 16)  # columns whose errors are passed on together, in one product
_REVISED_TOGETHER = 32
_WORKING_ELEMENTS = 1 << 23
_WORKING_ELEMENTS_ON_A_GPU = 1 << 29  # there a step costs its launch, however many rows it takes
_EXPONENT_BITS = 0x7F800000


class Scales(NamedTuple):
    """For each row: its groups' scales; or, if they are to be searched for, what a second scale multiplies them by."""

    values: torch.Tensor
    searched: bool = False
    signed: bool = False


def _nearest(element: Element) -> Nearest:
    if element.is_integer:
        return lambda values, out: torch.round(values, out=out).clamp_(-element.max_code - 1, element.max_code)
    top, smallest_normal = element.max_value, element.min_value * 2**element.mantissa_bits
    # Added to a value, this many of its powers of two leave one step as the last bit.
    anchor = 1.5 * 2 ** (F32.mantissa_bits - element.mantissa_bits)

    def nearest(values: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        torch.clamp(values, -top, top, out=out)
        power = (out.view(torch.int32) & _EXPONENT_BITS).view(torch.float32).clamp_min_(smallest_normal)
        return out.add_(power, alpha=anchor).sub_(power, alpha=anchor)

    return nearest


def _divisors(scheme: Scheme) -> torch.Tensor:
    """A group tries the scales that send its peak to each of these."""
    if scheme.scale_dtype in EXPONENT_DTYPES:
        return torch.tensor([4.0, 8.0])
    if scheme.scale_dtype == E4M3.dtype:
        return 6 * torch.exp2(torch.arange(2, -7, -1) / 8)
    return torch.linspace(6.5, 13, 12) if scheme.block == PER_ROW else torch.linspace(6.6, 9.4, 15)


def _storable(wanted: torch.Tensor, scheme: Scheme) -> torch.Tensor:
    """The nearest scales that the format can hold, to positive ones."""
    dropped, step = scheme.scale_rounding
    stored = ((wanted.view(torch.int32) + (1 << dropped >> 1)) & -(1 << dropped)).view(torch.float32)
    if step:
        stored = (stored / step).round_() * step
    return stored.clamp_(step or SMALLEST_SCALE, E4M3.max_value if scheme.second_scale else None)


def _trial_scales(values: torch.Tensor, scheme: Scheme, scales: Scales, divisors: torch.Tensor) -> torch.Tensor:
    """`[trials, rows]`."""
    lowest, highest, multipliers = values.amin(0), values.amax(0), scales.values[:, 0]
    stored = _storable(torch.maximum(highest, -lowest) / (divisors[:, None] * multipliers), scheme)
    return stored * (torch.where(highest > -lowest, -multipliers, multipliers) if scales.signed else multipliers)


def _round_in_turn(
    weights: torch.Tensor,
    values: torch.Tensor,
    feedback: torch.Tensor,
    codes: torch.Tensor,
    nearest: Nearest,
    runs: tuple[int, ...] = _RUNS,
) -> None:
    """In place, in units of the scale: `weights` become their errors, and `values` gain those of earlier columns."""
    if not runs:
        for at, (weight, value, code) in enumerate(zip(weights.unbind(), values.unbind(), codes.unbind(), strict=True)):
            if at:
                value.addmv_(weights[:at].T, feedback[:at, at])
            weight.sub_(nearest(value, code))
        return
    for first in range(0, len(weights), runs[0]):
        own = slice(first, first + runs[0])
        if first:
            values[own].addmm_(feedback[:first, own].T, weights[:first])
        _round_in_turn(weights[own], values[own], feedback[own, own], codes[own], nearest, runs[1:])


class _Order:
    """Costly columns go first, while there are many left to make up for them. A group's columns stay together."""

    def __init__(self, costs: torch.Tensor, width: int) -> None:
        groups = torch.split(costs.diagonal(), width)
        self.groups = torch.stack([group.mean() for group in groups]).argsort(descending=True, stable=True).tolist()
        self.columns = torch.cat([groups[at].argsort(descending=True, stable=True) + at * width for at in self.groups])
        self.sizes = [len(groups[at]) for at in self.groups]
        self.costs = costs[self.columns[:, None], self.columns]
        factor = torch.linalg.cholesky(self.costs.flip(0, 1)).flip(0, 1)
        self.prices = factor.diagonal().square()
        self.feedback = factor.div_(factor.diagonal().clone())
        self.own_costs = self.costs.diagonal().clone()[:, None]
        self.costs /= self.own_costs


def rounded_columns(
    aim: torch.Tensor, costs: torch.Tensor, scheme: Scheme, scales: Scales
) -> tuple[torch.Tensor, torch.Tensor]:
    """The values of the codes for `[out, in]` weights, and each row's scales."""
    order = _Order(costs, min(scheme.block.cols, len(costs)))
    trials = len(_divisors(scheme)) if scales.searched else 1
    room = _WORKING_ELEMENTS_ON_A_GPU if aim.is_cuda else _WORKING_ELEMENTS
    height = max(room // max(trials * max(order.sizes), len(costs)), 1)
    codes, chosen = torch.empty_like(aim), aim.new_empty(len(aim), len(order.groups))
    for top in range(0, len(aim), height):
        rows = slice(top, top + height)
        own = _rounded_rows(
            aim[rows, order.columns].T.contiguous(), order, scheme, scales._replace(values=scales.values[rows])
        )
        codes[rows, order.columns], chosen[rows, order.groups] = own[0].T, own[1].T
    return codes, chosen


def _rounded_rows(
    weights: torch.Tensor, order: _Order, scheme: Scheme, scales: Scales
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group is rounded under every trial scale, and each row keeps the one that cost it least."""
    nearest, divisors, rows = _nearest(scheme.element), _divisors(scheme).to(weights.device), weights.shape[1]
    codes, errors, chosen, first = torch.empty_like(weights), torch.empty_like(weights), [], 0
    for group, size in zip(order.groups, order.sizes, strict=True):
        own = slice(first, first + size)
        values = torch.addmm(weights[own], order.feedback[:first, own].T, errors[:first])
        trials = _trial_scales(values, scheme, scales, divisors) if scales.searched else scales.values[None, :, group]
        scaled, values = ((it[:, None] / trials).view(size, -1) for it in (weights[own], values))
        tried = torch.empty_like(values)
        _round_in_turn(scaled, values, order.feedback[own, own], tried, nearest)
        relative = trials / trials[0]  # the square of a tiny scale would be zero
        best = ((order.prices[own] @ values.sub_(tried).square_()).view(-1, rows) * relative.square()).argmin(0)
        chosen.append(trials.gather(0, best[None])[0])
        codes[own] = tried.view(size, -1, rows).gather(1, best.expand(size, 1, rows))[:, 0]
        torch.addcmul(weights[own], codes[own], chosen[-1], value=-1, out=errors[own])
        first += size
    steps = [scale for scale, size in zip(chosen, order.sizes, strict=True) for _ in range(size)]
    _revise(codes, errors, steps, order.costs, nearest)
    if scales.searched:
        _refit(chosen, codes, errors, order, scheme, scales.values[:, 0])
    return codes, torch.stack(chosen)


def _refit(
    chosen: list[torch.Tensor],
    codes: torch.Tensor,
    errors: torch.Tensor,
    order: _Order,
    scheme: Scheme,
    multipliers: torch.Tensor,
) -> None:
    """Give each group in turn the scale that is best for its codes, by least squares."""
    first = 0
    for scale, size in zip(chosen, order.sizes, strict=True):
        own = slice(first, first := first + size)
        weighted = codes[own] * order.own_costs[own]
        slope = (weighted * (order.costs[own] @ errors)).sum(0)
        curvature = (weighted * (order.costs[own, own] @ codes[own])).sum(0)
        ratio = (1 + slope / curvature / scale).nan_to_num_(1).clamp_(0.5, 2)
        better = (_storable(scale.abs() * ratio / multipliers, scheme) * multipliers).copysign_(scale)
        errors[own].addcmul_(codes[own], scale - better)
        scale.copy_(better)


def _revise(
    codes: torch.Tensor, errors: torch.Tensor, steps: list[torch.Tensor], costs: torch.Tensor, nearest: Nearest
) -> None:
    """Give each column in turn its best codes, now that all the others are known. `costs` have a diagonal of ones."""
    for first in range(0, len(codes), _REVISED_TOGETHER):
        own = slice(first, first + _REVISED_TOGETHER)
        slopes, changes, old = costs[own] @ errors, torch.empty_like(errors[own]), codes[own].clone()
        columns = zip(slopes.unbind(), old.unbind(), codes[own].unbind(), changes.unbind(), steps[own], strict=True)
        for at, (slope, before, code, change, step) in enumerate(columns):
            if at:
                slope.addmv_(changes[:at].T, costs[first + at, first : first + at])
            torch.sub(before, nearest(torch.addcdiv(before, slope, step), code), out=change).mul_(step)
        errors[own] += changes
