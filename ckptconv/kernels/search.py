"""Choosing 4-bit scales with no data: each group tries a few scales, and keeps the one that costs least.

The cost is the group's squared error, with the part of it that lies along the weights counted several times over.
Trained weights point where their inputs do, so shrinking or stretching them harms a model more than noise of that size.

Every device must pick the same scale. So a group's weights are rounded to whole numbers up to `LEVELS`, which makes
their sums over `RUN` columns exact in any order, and those sums are added up from left to right.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from ckptconv.schemes import E4M3, EXPONENT_DTYPES, F32, PER_ROW, SMALLEST_SCALE, Element, Scheme

LEVELS, RUN = 1024.0, 16
SMALLEST_PEAK = 2.0**-110  # `LEVELS` over it is finite
# A weight may be this many times the value of the code that it is clipped to. `verify` holds other tools to it too.
MOST_CLIPPING = 2.0


class Trial(NamedTuple):
    """A scale to try: the storable one nearest to `peak / divisor`, and then `offset` storable ones further up."""

    divisor: float
    offset: int = 0


class Search(NamedTuple):
    """All that a kernel needs to know. Of trials that cost the same, the first wins."""

    element: Element
    trials: tuple[Trial, ...]
    emphasis: float  # how many more times the error along the weights counts
    dropped_bits: int  # these two are as in `Scheme.scale_rounding`
    step: float
    highest: float = F32.max_value

    @property
    def lowest(self) -> float:
        return self.step or SMALLEST_SCALE


@functools.cache
def search_for(scheme: Scheme) -> Search:
    """The trials include each scale that a group would have had if it was decoded from the same format."""
    rounding, element = scheme.scale_rounding, scheme.element
    if scheme.scale_dtype in EXPONENT_DTYPES:
        return Search(element, (Trial(4, -1), Trial(4)), 1, *rounding)
    if scheme.scale_dtype == E4M3.dtype:
        return Search(element, tuple(Trial(6, offset) for offset in range(-1, 7)), 3, *rounding, E4M3.max_value)
    if scheme.block == PER_ROW:
        return Search(element, tuple(Trial(halves / 2) for halves in range(14, 21)), 100, *rounding)
    return Search(element, tuple(Trial(quarters / 4) for quarters in range(27, 35)), scheme.block.cols / 8, *rounding)
