"""The calibration file, and the record of its smoothing that a conversion keeps. Both are safetensors files.

Their tensors are float32 factors. The metadata holds `format`, `version` and `content`, a JSON object:

    fingerprint   of the model that was calibrated
    tokens        how many it saw
    factors       {linear or tensor: [its row factors' tensor or null, its column factors' tensor or null]}
    inputs        {group of linears: {"smoothed" or "plain": {quantizer: [low, high, error]}}}
    cache         {attention layer: {"smoothed" or "plain": [the peak of its cached keys, and of its values]}}
    text          a hash of the tokens, if a conversion measured them for its own use

The last two may be absent. The record has `factors` alone.
"""

from __future__ import annotations

import json
import math
from typing import Any, NamedTuple

from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.formats.layer import Scaling, Transform
from ckptconv.schemes import F32, Element
from ckptconv.storage.files import File
from ckptconv.storage.headers import Tensor, read_header
from ckptconv.storage.jsonfile import Json, check_value_count

# In a subfolder, because engines may load every top-level safetensors file as weights.
SMOOTHING_RECORD = "ckptconv/smoothing.safetensors"
CALIBRATION, SMOOTHING = "ckptconv-calibration", "ckptconv-smoothing"
VERSION = 1


class InputRange(NamedTuple):
    low: float
    high: float
    error: float  # the mean over tokens of the output's relative error, with this range and, for int8, rounded weights


class CachePeaks(NamedTuple):
    keys: float
    values: float


class FactorPair(NamedTuple):
    """What smoothing multiplies a linear by. A vector has only `rows`."""

    rows: Tensor | None = None
    cols: Tensor | None = None

    @property
    def transforms(self) -> tuple[Transform, ...]:
        by_row = (Scaling("rows", self.rows),) if self.rows else ()
        return (*by_row, Scaling("cols", self.cols)) if self.cols else by_row


UNSMOOTHED = FactorPair()
Factors = dict[str, FactorPair]


class Calibration(NamedTuple):
    fingerprint: str
    tokens: int
    factors: Factors
    inputs: dict[str, dict[str, dict[str, InputRange]]]
    cache: dict[str, dict[str, CachePeaks]] | None = None  # None if the file is older than these
    text: str | None = None


def quantizer_name(element: Element, *, asymmetric: bool) -> str:
    return ("int8-asymmetric" if asymmetric else "int8") if element.is_integer else "fp8"


def metadata_for(kind: str, content: Json) -> dict[str, str]:
    return {"format": kind, "version": str(VERSION), "content": json.dumps(content, separators=(",", ":"))}


def record_metadata(factors: Factors) -> dict[str, str]:
    named = {target: [tensor and tensor.name for tensor in pair] for target, pair in factors.items()}
    return metadata_for(SMOOTHING, {"factors": named})


def _damaged(file: File, cause: str) -> CkptconvError:
    return refusal(Code.BAD_CALIBRATION, file.label, f"{file.label} {cause}", "make it again with `ckptconv calibrate`")


def read_calibration(file: File, kind: str = CALIBRATION) -> Calibration:
    tensors, metadata = read_header(file)
    if metadata.get("format") != kind:
        raise _damaged(file, f"is not a {kind} file")
    if metadata.get("version") != str(VERSION):
        message = f"{file.label} has format version {metadata.get('version')}, and this ckptconv reads {VERSION}"
        raise refusal(Code.BAD_CALIBRATION, file.label, message, "upgrade ckptconv")
    by_name: dict[Any, Tensor | None] = {t.name: t for t in tensors if t.dtype == "F32" and len(t.shape) == 1}
    by_name[None] = None
    try:
        check_value_count(file.label, metadata["content"].encode())
        content = json.loads(metadata["content"])
        factors = {
            target: FactorPair(by_name[rows], by_name[cols]) for target, (rows, cols) in content["factors"].items()
        }
        inputs = {
            group: {state: {name: _range(found) for name, found in ranges.items()} for state, ranges in states.items()}
            for group, states in content.get("inputs", {}).items()
        }
        cache = {
            attention: {state: _peaks(states[state]) for state in ("plain", "smoothed")}
            for attention, states in content.get("cache", {}).items()
        }
        fingerprint, tokens = str(content.get("fingerprint")), int(content.get("tokens", 0))
        return Calibration(
            fingerprint, tokens, factors, inputs, cache if "cache" in content else None, content.get("text")
        )
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError, RecursionError):
        raise _damaged(file, "is damaged") from None


def _peaks(values: list[Any]) -> CachePeaks:
    found = CachePeaks(*map(float, values))
    if not all(0 <= peak <= F32.max_value for peak in found):
        raise ValueError
    return found


def _range(values: list[Any]) -> InputRange:
    found = InputRange(*map(float, values))
    if not (all(map(math.isfinite, found)) and found.low <= 0 <= found.high):
        raise ValueError
    return found
