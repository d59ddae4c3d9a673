"""What a stage's inputs say about the weights to aim at, and about the cost of each rounding error."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch

from ckptconv.compensation.blocks import Seen
from ckptconv.compensation.products import operand, product

# Other texts wake other channels, and do not repeat all of this one's correlations. So each channel's sum of squares
# gains these shares of a typical channel's, and of its own. The mean would let a few huge channels drown the rest.
_DAMPING, _SHRINKAGE = 0.2, 0.04
_REPAIRED = 0.6  # of the error of earlier layers
_LARGEST_MOVE = 0.25  # of a row's norm
_TINY = 1e-20


class Sample(NamedTuple):
    """Tokens on both streams, each multiplied by how much it counts."""

    inputs: torch.Tensor  # on the rounded stream
    # The exact stream's inputs; or, if the stage joins a sum, the outputs that would make that exact.
    wanted: torch.Tensor
    joins_a_sum: bool

    @classmethod
    def of(cls, exact: Seen, rounded: Seen, shares: torch.Tensor | None) -> Sample:
        if exact.total is None or rounded.total is None:
            if shares is None:
                return cls(rounded.inputs, exact.inputs, joins_a_sum=False)
            return cls(rounded.inputs * shares, exact.inputs * shares, joins_a_sum=False)
        # A norm comes next, so an error counts against the size of its token's sum.
        shares = 1 / exact.total.norm(dim=1, keepdim=True).clamp_min(_TINY**0.5)
        return cls(rounded.inputs * shares, (exact.total - rounded.total) * shares, joins_a_sum=True)

    def losses(self, exact: torch.Tensor, candidates: Iterable[torch.Tensor], rows: slice) -> list[float]:
        """The squared error of some rows' outputs, with each of those weights."""
        if self.joins_a_sum:
            inherited = self.wanted[:, rows] - product(self.inputs, exact.T)
        else:
            inherited = product(self.wanted - self.inputs, exact.T).float()
        return [float((inherited - product(self.inputs, (it - exact).T)).square().sum()) for it in candidates]


def _add_gram(gram: torch.Tensor, inputs: torch.Tensor) -> None:
    """To the upper triangle, in strips, which saves nearly half of the work."""
    width = max(len(gram) // 8, 128)
    for left in range(0, len(gram), width):
        gram[left : left + width, left:] += inputs[:, left : left + width].T @ inputs[:, left:]


class Statistics:
    """Sums over tokens, for weights `[out, in]`."""

    def __init__(self, weights: torch.Tensor, *, joins_a_sum: bool) -> None:
        self._weights, self._joins_a_sum = weights, joins_a_sum
        rows, cols = weights.shape
        self._gram = weights.new_zeros(cols, cols)
        # What the inputs say of the output's error; or of their own, which is cheaper to sum if they are the narrower.
        self._is_of_outputs = joins_a_sum or 2 * rows < cols
        self._cross = weights.new_zeros(cols, rows if self._is_of_outputs else cols)

    def add(self, sample: Sample) -> None:
        inputs = operand(sample.inputs)
        _add_gram(self._gram, inputs)
        if self._joins_a_sum:
            errors = sample.wanted - product(inputs, self._weights.T)
        else:
            errors = sample.wanted - sample.inputs
            errors = product(errors, self._weights.T) if self._is_of_outputs else errors
        self._cross += product(inputs.T, errors)

    @property
    def are_finite(self) -> bool:
        return bool(self._gram.isfinite().all() and self._cross.isfinite().all())

    def solved(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The weights to aim at, and `H` such that an error `e` from a row of them costs `e H e`. It uses up the sums.

        Raises `LinAlgError` if they are singular.
        """
        gram, weights = self._gram.triu_(), self._weights
        gram += gram.triu(1).T
        diagonal = gram.diagonal()
        typical = diagonal[diagonal > 0].median().nan_to_num()
        diagonal += _DAMPING * typical + _SHRINKAGE * diagonal
        cross = self._cross if self._is_of_outputs else self._cross @ weights.T
        move = _REPAIRED * torch.cholesky_solve(cross, torch.linalg.cholesky(gram)).T
        room = _LARGEST_MOVE * weights.norm(dim=1) / move.norm(dim=1).clamp_min(_TINY)
        return weights + move * room.clamp_max(1)[:, None], gram.div_(diagonal.mean())
