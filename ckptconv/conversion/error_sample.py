"""The error of a conversion, from a fixed sample of rows taken as they pass."""

from __future__ import annotations

import numpy as np

from ckptconv.formats.layer import Matrix
from ckptconv.kernels import cpu
from ckptconv.kernels.interface import Device, DeviceArray, Grid, HostArray
from ckptconv.schemes import Element

_ROWS = 16  # of each matrix
_SMALLEST_STRIDE = 8
_WIDEST = 16384


class ErrorSample:
    def __init__(self, device: Device, target: Matrix) -> None:
        self._device, self._target = device, target
        self._stride = max(target.rows // _ROWS, _SMALLEST_STRIDE)
        self.squares = np.zeros(2)  # the sums of the squared errors and of the squared weights

    def add(self, rows: range, values: DeviceArray, element: Element, codes: HostArray, scales: HostArray) -> None:
        if picked := range(-rows.start % self._stride, len(rows), self._stride):
            sampled = np.ascontiguousarray(self._device.download(values[picked.start :: picked.step, :_WIDEST]))
            grid = Grid(scales, self._target.block)
            cpu.add_squares(sampled, element, codes, self._target.element, grid, picked, self.squares)
