"""The bound on weights that calibrated rounding has moved on purpose, which no bound on single weights can hold."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ckptconv.kernels.interface import Grid, HostArray
from ckptconv.schemes import Element

_MOVE, _NOISES = 0.35, 3.0  # a row's error may be this share of its norm, plus this many times what rounding adds
_ROW_GAIN, _GAIN = 0.5, 0.12  # how far a row, and a whole matrix, may have shrunk or grown
_NEGLIGIBLE = 0.02  # of the largest row's norm
_ROWS_AT_ONCE = 256


class Drift(NamedTuple):
    """For each row: the squares of its errors, weights and rounding noise, and its errors times its weights."""

    sums: HostArray

    @classmethod
    def of(cls, found: HostArray, wanted: HostArray, grid: Grid, element: Element) -> Drift:
        """`found` and `wanted` are float32, and hold whole rows."""
        rows, cols = found.shape
        sums, (scales, block, first_row, _) = np.empty((4, rows)), grid
        widths = np.diff(np.minimum(np.arange(scales.shape[1] + 1) * min(block.cols, cols), cols))
        steps = np.square(scales * element.min_value, dtype=np.float64) @ widths
        for top in range(0, rows, _ROWS_AT_ONCE):
            own = slice(top, top + _ROWS_AT_ONCE)
            exact = wanted[own].astype(np.float64)
            errors = found[own] - exact
            for at, pair in ((0, (errors, errors)), (1, (exact, exact)), (3, (errors, exact))):
                sums[at, own] = np.einsum("ij,ij->i", *pair)
        relative_steps = 0 if element.is_integer else sums[1] * 4.0**-element.mantissa_bits / 2
        sums[2] = (steps[(first_row + np.arange(rows)) // block.rows] + relative_steps) / 12
        return cls(sums)

    def excess(self, margin: float = 1, far_rows: int = 0) -> str | None:
        """How it passes `margin` times the bound, if it does: the end of a sentence about the matrix.

        As many as `far_rows` may be at any distance, if they have neither shrunk nor grown.
        """
        errors, weights, noise = np.sqrt(self.sums[:3])
        along, floor = self.sums[3], _NEGLIGIBLE * weights.max()
        is_near = errors <= margin * (_MOVE * weights + _NOISES * noise + floor)
        is_sound = np.abs(along) <= margin * (_ROW_GAIN * weights + floor) * weights
        if np.count_nonzero(~is_near) > far_rows:
            is_sound &= is_near
        if not is_sound.all():
            row = int(np.argmin(is_sound))
            return f"differs from the source's by {errors[row]:.3g} in row {row}, whose norm is {weights[row]:.3g}"
        if abs(along.sum()) > margin * _GAIN * self.sums[1].sum():
            return f"is {1 + along.sum() / self.sums[1].sum():.2f} times the source's"
        return None
