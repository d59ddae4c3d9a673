"""What became of each linear."""

from __future__ import annotations

from enum import StrEnum


class Fallback(StrEnum):
    """Why a linear has the codes of plain rounding. Each value ends the summary's sentence."""

    NO_TOKENS = "no token was routed there"
    NOT_FINITE = "the inputs are not finite"
    SINGULAR = "the inputs are all zero, or too alike to fit on"
    LOST = "the fit did no better on the held-back tokens"
    STRAYED = "the fit moved the weights too far"
    FINE_TUNE = "the weights hold a light fine-tune, which a fit could erase"
    EXACT = "it is already exact"
    NOT_RUN = "the model's code makes no plain product with those weights on text"
    MODEL_LOST = "the model as a whole did no better on the held-back tokens"


Outcomes = dict[str, Fallback | None]  # by the source's linear; None for one that was fitted
