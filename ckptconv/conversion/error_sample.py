"""The error of a conversion, from a fixed sample of rows taken as they pass."""

from __future__ import annotations

import numpy as np

from ckptconv.formats.layer import Matrix
from ckptconv.kernels import cpu
from ckptconv.kernels.interface import Device, DeviceArray, Grid, HostArray
from ckptconv.kernels.rounding import Survival, added
from ckptconv.schemes import Element

_ROWS = 16  # of each matrix
_SMALLEST_STRIDE = 8
_WIDEST = 16384
_RUINOUS_ERROR = 0.15  # FP8 has 3% wherever its range reaches
_NEGLIGIBLE = 2.0**-23  # the weights of a dead expert


class ErrorSample:
    def __init__(self, device: Device, target: Matrix) -> None:
        self._device, self._target = device, target
        self._stride = max(target.rows // _ROWS, _SMALLEST_STRIDE)
        self._squares = np.zeros(2)
        self._survival = Survival()

    @property
    def sums(self) -> HostArray:
        """Those of the squared errors, of the squared weights, and of a `Survival`."""
        return np.array([*self._squares, *self._survival])

    @property
    def is_ruined(self) -> bool:
        errors, weights = self._squares
        return bool(errors > _RUINOUS_ERROR**2 * weights and weights > _NEGLIGIBLE**2 * _ROWS * self._target.cols)

    def add_survival(self, survival: Survival) -> None:
        self._survival = added(self._survival, survival)

    def add(self, rows: range, values: DeviceArray, element: Element, codes: HostArray, scales: HostArray) -> None:
        if picked := range(-rows.start % self._stride, len(rows), self._stride):
            sampled = np.ascontiguousarray(self._device.download(values[picked.start :: picked.step, :_WIDEST]))
            grid = Grid(scales, self._target.block)
            cpu.add_squares(sampled, element, codes, self._target.element, grid, picked, self._squares)
