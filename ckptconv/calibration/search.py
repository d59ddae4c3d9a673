"""Choosing smoothing factors and static ranges for one input, and measuring the error that remains.

The search scores a candidate without multiplying matrices: rounding noise is uniform and independent across channels,
so its effect on the output follows from the weight's column norms. Ranges are fitted on one half of the tokens and
scored on the other, so what clips on new text counts against them.

Factors start from each channel's RMS and column norm, which carry over to new text as peaks do not. Peaks only decide
how much further the channels that would set the range are divided.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ckptconv.calibration.sites import Site
from ckptconv.formats.calibration_file import InputRange
from ckptconv.schemes import E4M3

_RMS_POWER, _NORM_POWER = 0.3, 0.2
# (quantile, power): a channel whose peak is over that quantile of the peaks is divided by its excess to that power.
_CEILINGS = ((1.0, 0.0), *((quantile, power) for quantile in (0.0, 0.5, 0.9) for power in (0.25, 0.5, 0.75, 1.0)))
_RANGE_SHARES = (1.0, 1.2, 1.5)
_CLIPPING_COST = 4  # against noise of the same energy, which is spread over all tokens and does less harm
_SAMPLE_TOKENS, _RMS_TOKENS, _SAMPLE_ROWS = 384, 2048, 256
_UNIFORM_NOISE = 1 / 12  # the mean square of a rounding error, in steps
_TINY = 1e-20

Bounds = tuple[torch.Tensor, torch.Tensor]


class _Scored(NamedTuple):
    error: float  # mean squared, relative
    share: float


def widened(bounds: Bounds | None, tokens: torch.Tensor) -> Bounds:
    """Each channel's lowest and highest value, with these tokens too. Zero is always between them."""
    lows, highs = bounds or (tokens.new_zeros(()), tokens.new_zeros(()))
    return torch.minimum(lows, tokens.amin(0)), torch.maximum(highs, tokens.amax(0))


def _spread(rows: torch.Tensor, most: int) -> torch.Tensor:
    return rows[:: len(rows) // most | 1]  # an odd stride does not keep landing on one position in the sequences


def _floored(sizes: torch.Tensor) -> torch.Tensor:
    """A channel that was all but silent may not stay so: trust it only so far."""
    return sizes.clamp_min(sizes.median() / 8 + _TINY**0.5)


def _range(bounds: Bounds, factors: torch.Tensor, *, symmetric: bool) -> tuple[float, float]:
    low, high = float((bounds[0] / factors).min()), float((bounds[1] / factors).max())
    return (-max(-low, high), max(-low, high)) if symmetric else (low, high)


class Input:
    """The tokens that reached some linears, `[tokens, channels]`, and a sample of those linears' rows.

    `earlier` are each channel's bounds over any other tokens.
    """

    def __init__(self, tokens: torch.Tensor, weights: list[torch.Tensor], earlier: Bounds | None = None) -> None:
        self._rows = torch.cat([_spread(weight, _SAMPLE_ROWS // len(weights)) for weight in weights])
        self._column_norms = torch.stack([weight.square().sum(0) for weight in weights]).sum(0).sqrt()
        self._rms = _spread(tokens, _RMS_TOKENS).square().mean(0).sqrt()
        self._gains = self._rows.square().sum(0)
        self._sample = _spread(tokens, _SAMPLE_TOKENS)
        self._outputs = self._sample @ self._rows.T
        self._output_norms = self._outputs.norm(dim=1).clamp_min(_TINY**0.5)
        self._sensitivity = self._output_norms.pow(-2)
        self._energy = self._sensitivity @ self._sample.square() / len(self._sample)

        fitted, scored = tokens[: len(tokens) // 2], tokens[len(tokens) // 2 :]
        lows, highs = self._fitted = widened(earlier, fitted)
        self._bounds = widened(self._fitted, scored)
        at, self._clip_channels = ((scored < lows) | (scored > highs)).nonzero().T
        self._clip_values = scored[at, self._clip_channels]
        # Rare, large tokens are missing from the sample, so estimate their output norms from the gains.
        sizes = (scored.square() @ self._gains).clamp_min(_TINY)
        ratio = (self._output_norms.square() / (self._sample.square() @ self._gains).clamp_min(_TINY)).median()
        self._clip_costs = self._gains[self._clip_channels] / (sizes[at] * ratio.clamp_min(_TINY) * len(scored))

    def _static(self, factors: torch.Tensor, *, symmetric: bool = False) -> _Scored:
        own = factors[self._clip_channels]
        values, costs = self._clip_values / own, self._clip_costs * own.square() * _CLIPPING_COST
        noise = float(factors.square() @ self._gains * self._sensitivity.mean()) * _UNIFORM_NOISE
        low, high = _range(self._fitted, factors, symmetric=symmetric)
        scores = []
        for share in _RANGE_SHARES:
            clipping = float((values - values.clamp(share * low, share * high)).square() @ costs)
            scores.append(_Scored(noise * (share * (high - low) / 255) ** 2 + clipping, share))
        return min(scores)

    def _dynamic(self, factors: torch.Tensor) -> float:
        steps = (self._sample / factors).abs().amax(1) / 127
        return float(factors.square() @ self._gains * (steps.square() * self._sensitivity).mean()) * _UNIFORM_NOISE

    def _weights(self, factors: torch.Tensor) -> float:
        steps = (self._rows * factors).abs().amax(1) / 127.5
        return float(steps.square().sum() * (self._energy / factors.square()).sum()) * _UNIFORM_NOISE

    def best_factors(self, site: Site, limit: float, max_static_error: float) -> torch.Tensor:
        """The producer's factors, within `1 / limit` to `limit`: best for a static scale if one is good enough."""
        rms, norms = _floored(site.for_producer(self._rms)), _floored(site.for_producer(self._column_norms))
        base = rms**_RMS_POWER / norms**_NORM_POWER

        def candidates(bounds: Bounds) -> torch.Tensor:
            peaks = _floored(site.for_producer(torch.maximum(-bounds[0], bounds[1]))) / base
            quantiles, powers = peaks.new_tensor(_CEILINGS).T
            raw: torch.Tensor = base * (peaks / peaks.quantile(quantiles)[:, None]).clamp_min(1) ** powers[:, None]
            return (raw / raw.median(1, keepdim=True).values).clamp(1 / limit, limit)

        tried, final = [site.for_consumers(factors) for factors in candidates(self._fitted)], candidates(self._bounds)
        weights = torch.tensor([self._weights(factors) for factors in tried])
        best = final[int((weights + torch.tensor([self._static(factors).error for factors in tried])).argmin())]
        if self._int8(site.for_consumers(best), symmetric=False).error <= max_static_error:
            return best
        return final[int((weights + torch.tensor([self._dynamic(factors) for factors in tried])).argmin())]

    def _measured(self, rounded: torch.Tensor, rows: torch.Tensor) -> float:
        return float(((rounded @ rows.T - self._outputs).norm(dim=1) / self._output_norms).mean())

    def _int8(self, factors: torch.Tensor, *, symmetric: bool) -> InputRange:
        share = self._static(factors, symmetric=symmetric).share
        low, high = (share * bound for bound in _range(self._bounds, factors, symmetric=symmetric))
        step = max((high - low) / 255, _TINY)
        # Smoothing moves error from INT8 inputs into INT8 weights, so the weights are rounded too.
        rows = self._rows * factors
        steps = (rows.abs().amax(1, keepdim=True) / 127.5).clamp_min(_TINY)
        rounded = (self._sample / (factors * step)).round() * step
        return InputRange(low, high, self._measured(rounded, (rows / steps).round().clamp_max(127) * steps))

    def _fp8(self, factors: torch.Tensor) -> InputRange:
        # Floats lose nothing to a wider range, so leave room for new text.
        high = 2 * _range(self._bounds, factors, symmetric=True)[1]
        step = max(high / E4M3.max_value, _TINY)
        rounded = (self._sample / (factors * step)).to(torch.float8_e4m3fn).float() * step
        return InputRange(-high, high, self._measured(rounded, self._rows * factors))

    def ranges(self, factors: torch.Tensor) -> dict[str, InputRange]:
        """For each quantizer, its range for the inputs divided by `factors`, and the error measured with it."""
        return {
            "int8-asymmetric": self._int8(factors, symmetric=False),
            "int8": self._int8(factors, symmetric=True),
            "fp8": self._fp8(factors),
        }
