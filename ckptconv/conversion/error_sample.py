"""The error of a conversion, from a fixed sample of rows taken as they pass."""

from __future__ import annotations

import numpy as np

from ckptconv.kernels.cpu import Cpu
from ckptconv.kernels.interface import Device, DeviceArray, Grid, HostArray
from ckptconv.kernels.scales import widen
from ckptconv.schemes import F32, Block, Element

_ROWS = 16  # of each matrix
_SMALLEST_STRIDE = 8
_WIDEST = 16384


class ErrorSample:
    def __init__(self, device: Device, matrix_rows: int, block: Block, target: Element) -> None:
        self._device, self._block, self._target = device, block, target
        self._stride = max(matrix_rows // _ROWS, _SMALLEST_STRIDE)
        self._values: list[HostArray] = []
        self._codes: list[HostArray] = []
        self._scales: list[HostArray] = []

    def add(self, rows: range, values: DeviceArray, element: Element, codes: HostArray, scales: HostArray) -> None:
        first = -rows.start % self._stride
        if first < len(rows):
            picked = np.s_[first :: self._stride, :_WIDEST]
            self._values.append(widen(self._device.download(values[picked]), element.dtype))
            self._codes.append(codes[picked].copy())
            grid_rows = np.arange(first, len(rows), self._stride) // self._block.rows
            self._scales.append(scales[grid_rows, : -(-_WIDEST // self._block.cols)])

    def squares(self) -> tuple[float, float]:
        """The sums of the squared errors and of the squared weights."""
        if not self._values:
            return 0.0, 0.0
        values, codes, scales = (np.concatenate(part) for part in (self._values, self._codes, self._scales))
        stored = np.empty(codes.shape, np.int32)
        Cpu().decode(codes, self._target, Grid(scales, Block(1, self._block.cols)), stored, F32)
        errors = stored.view(np.float32) - values
        return _sum_of_squares(errors), _sum_of_squares(values)


def _sum_of_squares(values: HostArray) -> float:
    return float(np.einsum("ij,ij->", values, values, dtype=np.float64))
