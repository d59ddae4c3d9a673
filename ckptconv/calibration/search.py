"""Choosing smoothing factors and static ranges for one input, and measuring the error that remains.

The search scores a candidate without multiplying matrices: rounding noise is uniform and independent across channels,
so its effect on the output follows from the weight's column norms. Ranges are fitted on one half of the tokens and
scored on the other, so what clips on new text counts against them.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from ckptconv.calibration.sites import Site
from ckptconv.formats.calibration_file import InputRange
from ckptconv.schemes import E4M3

# factor = activation peak ** alpha / weight peak ** beta
_EXPONENTS = ((0.0, 0.0), (0.3, 0.3), (0.4, 0.6), (0.5, 0.0), (0.5, 0.5), (0.6, 0.4), (0.7, 0.0), (0.7, 0.4), (0.8, 0.2), (0.9, 0.3), (1.0, 0.0))
_RANGE_SHARES = (0.7, 0.85, 1.0, 1.2)
_SAMPLE_TOKENS, _SAMPLE_ROWS = 384, 256
_UNIFORM_NOISE = 1 / 12  # the mean square of a rounding error, in steps
_TINY = 1e-20


class _Scored(NamedTuple):
    error: float  # mean squared, relative
    share: float


def _spread(rows: torch.Tensor, most: int) -> torch.Tensor:
    return rows[:: len(rows) // most | 1]  # an odd stride does not keep landing on one position in the sequences


class Input:
    """The tokens that reached some linears, `[tokens, channels]`, and a sample of those linears' rows."""

    def __init__(self, tokens: torch.Tensor, weights: list[torch.Tensor], sequence_length: int) -> None:
        self._rows = torch.cat([_spread(weight, _SAMPLE_ROWS // len(weights)) * 1.0 for weight in weights])
        self._weight_peaks = torch.stack([weight.abs().amax(0) for weight in weights]).amax(0).clamp_min(_TINY)
        self._gains = self._rows.square().sum(0)
        self._sample = _spread(tokens, _SAMPLE_TOKENS)
        self._output_norms = (self._sample @ self._rows.T).norm(dim=1).clamp_min(_TINY**0.5)
        fitted, scored = tokens[: len(tokens) // 2], tokens[len(tokens) // 2 :]
        self._fitted = fitted.amin(0).clamp_max(0), fitted.amax(0).clamp_min(0)
        self.lows, self.highs = torch.minimum(self._fitted[0], scored.amin(0)), torch.maximum(self._fitted[1], scored.amax(0))
        # Models lean on the huge activations of a sequence's first token, so those are never clipped.
        firsts = tokens[::sequence_length]
        self._firsts = firsts.amin(0), firsts.amax(0)
        least = min(_RANGE_SHARES)
        at, self._clip_channels = ((scored < least * self._fitted[0]) | (scored > least * self._fitted[1])).nonzero().T
        self._clip_values = scored[at, self._clip_channels]
        # Rare, large tokens are missing from the sample, so estimate their output norms from the gains.
        sizes = (scored.square() @ self._gains).clamp_min(_TINY)
        estimate = (self._output_norms.square() / (self._sample.square() @ self._gains).clamp_min(_TINY)).median()
        self._clip_costs = self._gains[self._clip_channels] / (sizes[at] * estimate.clamp_min(_TINY) * len(scored))
        self._sensitivity = self._output_norms.pow(-2)
        self._energy = self._sensitivity @ self._sample.square() / len(self._sample)

    def _range(self, bounds: tuple[torch.Tensor, torch.Tensor], factors: torch.Tensor, share: float, *, symmetric: bool) -> tuple[float, float]:
        low = float(torch.minimum(share * (bounds[0] / factors).min(), (self._firsts[0] / factors).min()))
        high = float(torch.maximum(share * (bounds[1] / factors).max(), (self._firsts[1] / factors).max()))
        return (-max(-low, high), max(-low, high)) if symmetric else (low, high)

    def _static(self, factors: torch.Tensor, *, symmetric: bool = False) -> _Scored:
        own = factors[self._clip_channels]
        values, costs = self._clip_values / own, self._clip_costs * own.square()
        noise = float(factors.square() @ self._gains * self._sensitivity.mean()) * _UNIFORM_NOISE
        scores = []
        for share in _RANGE_SHARES:
            low, high = self._range(self._fitted, factors, share, symmetric=symmetric)
            clipping = float((values - values.clamp(low, high)).square() @ costs)
            scores.append(_Scored(noise * ((high - low) / 255) ** 2 + clipping, share))
        return min(scores)

    def _dynamic(self, factors: torch.Tensor) -> float:
        steps = (self._sample / factors).abs().amax(1) / 127
        return float(factors.square() @ self._gains * (steps.square() * self._sensitivity).mean()) * _UNIFORM_NOISE

    def _weights(self, factors: torch.Tensor) -> float:
        steps = (self._rows * factors).abs().amax(1) / 127.5
        return float(steps.square().sum() * (self._energy / factors.square()).sum()) * _UNIFORM_NOISE

    def best_factors(self, site: Site, limit: float, max_static_error: float) -> torch.Tensor:
        """The producer's factors, within `1 / limit` to `limit`: best for a static scale if one can work at all."""
        peaks = site.for_producer(torch.maximum(-self.lows, self.highs))
        fitted = site.for_producer(torch.maximum(-self._fitted[0], self._fitted[1]))
        weight_peaks = site.for_producer(self._weight_peaks)

        def factors(from_peaks: torch.Tensor, alpha: float, beta: float) -> torch.Tensor:
            # A channel that was all but silent may not stay so: trust it only so far.
            floors = from_peaks.median() / 8 + _TINY, weight_peaks.median() / 8
            raw = from_peaks.clamp_min(floors[0]) ** alpha / weight_peaks.clamp_min(floors[1]) ** beta
            return (raw / raw.median()).clamp(1 / limit, limit)

        static, dynamic = {}, {}
        for exponents in _EXPONENTS:
            candidate = site.for_consumers(factors(fitted, *exponents))
            weights = self._weights(candidate)
            static[exponents], dynamic[exponents] = self._static(candidate).error + weights, self._dynamic(candidate) + weights
        scores = static if min(static.values()) < (_HOPELESS * max_static_error) ** 2 else dynamic
        return factors(peaks, *min(scores, key=scores.__getitem__))

    def ranges(self, factors: torch.Tensor) -> dict[str, InputRange]:
        """For each quantizer, its range for the inputs divided by `factors`, and the error measured with it."""
        smoothed, rows = self._sample / factors, self._rows * factors

        def measured(low: float, high: float, rounded: torch.Tensor) -> InputRange:
            errors = ((rounded - smoothed) @ rows.T).norm(dim=1) / self._output_norms
            return InputRange(low, high, float(errors.mean()))

        found = {}
        for name, symmetric in (("int8-asymmetric", False), ("int8", True)):
            share = self._static(factors, symmetric=symmetric).share
            low, high = self._range((self.lows, self.highs), factors, share, symmetric=symmetric)
            step = max((high - low) / 255, _TINY)
            found[name] = measured(low, high, (smoothed.clamp(low, high) / step).round() * step)
        # Floats lose nothing to a wider range, so leave room for new text.
        low, high = self._range((self.lows, self.highs), factors, 2, symmetric=True)
        step = max(high / E4M3.max_value, _TINY)
        return found | {"fp8": measured(low, high, (smoothed / step).to(torch.float8_e4m3fn).float() * step)}


_HOPELESS = 1.5
