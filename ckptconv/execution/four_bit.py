"""Quantizing some rows of one matrix to 4 bits. Its scales are searched for, or are a reference's where those fit."""

from __future__ import annotations

from contextlib import closing

import numpy as np

from ckptconv.checkpoint.bands import BandReader, Segment, band_shape, tiles
from ckptconv.checkpoint.damage import bad_scale
from ckptconv.execution.encoding import Encoding
from ckptconv.execution.scale_choice import band_peaks, still_fit
from ckptconv.formats.layer import Matrix
from ckptconv.kernels.cpu import Cpu
from ckptconv.kernels.group_scales import searched_scales, second_level_for
from ckptconv.kernels.interface import DeviceArray, HostArray
from ckptconv.kernels.scales import SecondLevel
from ckptconv.schemes import E4M3, FP4, SMALLEST_SCALE, Element, SecondScale


class FourBitEncoding(Encoding):
    def _encode(self) -> None:
        effect = self._scheme.second_scale
        self._second = self._output.second_level = self._second_level(effect) if effect else None
        shape = band_shape(self._matrices, self._scheme.unit, self._band_elements)
        for rows, cols in tiles(self._rows, self._target.cols, shape):
            values, element = self._reader.values(self._segments, rows, cols)
            if reference := self._policy.reference:
                scales = self._reused(reference.matrix(self._index), rows, cols, values, element)
            else:
                scales = self._searched(values, element)
            self._put_codes(rows, cols, values, element, scales)
            self._output.put_scales(rows, cols, scales)

    def _searched(self, values: DeviceArray, element: Element) -> HostArray:
        return searched_scales(self._device, values, element, self._scheme, self._second, signed=self._policy.signed)

    def _second_level(self, effect: SecondScale) -> SecondLevel:
        """The same for every matrix of its fused group."""
        policy = self._policy
        peak = self._shared.of_pieces(self._reader, policy.second_scale_spans, signed=False).item()
        priors = [self._prior_level(piece.layer.matrix(0)) for piece in policy.shared_in_reference]
        if not priors:
            return second_level_for(peak, effect)
        second = max(priors, key=lambda it: it.multiplier).stored_as(effect)
        while peak > FP4.overflow_value * E4M3.max_value * second.multiplier:
            second = second.doubled()  # which leaves the reference's scales storable
        return second

    def _prior_level(self, prior: Matrix) -> SecondLevel:
        second = self._reader.second_level(prior)
        assert second and prior.second_scale
        if not SMALLEST_SCALE <= second.multiplier < np.inf:
            raise bad_scale(prior.second_scale.tensor.name, float(second.value))
        return second

    def _reused(self, prior: Matrix, rows: range, cols: range, values: DeviceArray, element: Element) -> HostArray:
        scales, block = self._reader.grid(prior, rows, cols).scales, self._target.block
        if self._second:
            scales = self._second.nearest_storable(scales)
        peaks, sizes = band_peaks(self._reader, values, element, block, signed=self._is_signed), scales
        if self._is_signed and scales.min() < 0:  # under those, it is the negative weights that get positive codes
            below = self._device.download(self._device.peaks(values, element, block, side=-1))
            peaks[1], sizes = np.where(scales < 0, below, peaks[1]), np.abs(scales)

        def prior_peaks() -> HostArray:
            with closing(BandReader(Cpu())) as reader:  # this thread's own buffers are in use
                decoded = reader.values([Segment(prior, 0, prior.rows)], rows, cols)
                return band_peaks(reader, *decoded, block, signed=False)

        is_kept = still_fit(peaks, sizes, self._target.element, prior_peaks)
        return scales if is_kept.all() else np.where(is_kept, scales, self._searched(values, element))
