"""The errors that ckptconv raises for bad input, as opposed to its own bugs."""

from __future__ import annotations

import difflib
import importlib.util
from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

SHOWN_FAULTS = 20


class Code(StrEnum):
    """The kind of a fault. Scripts rely on these spellings."""

    # What `verify` reports, as `verification/findings.py` explains. Most can also stop a conversion.
    NO_WEIGHTS = "no-weights"
    PICKLE = "pickle"
    PAST_LIMIT = "past-limit"
    BAD_JSON = "bad-json"
    BAD_CONFIG = "bad-config"
    BAD_HEADER = "bad-header"
    TRUNCATED = "truncated"
    LFS_POINTER = "lfs-pointer"
    MISSING_SHARD = "missing-shard"
    INDEX_MISMATCH = "index-mismatch"
    INDEX_ESCAPES = "index-escapes"
    NO_INDEX = "no-index"
    INDEX_SIZE = "index-size"
    RIVAL_WEIGHTS = "rival-weights"
    TRAINER_PREFIX = "trainer-prefix"
    ADAPTER = "adapter"
    MISSING_FILE = "missing-file"
    DUPLICATE_TENSOR = "duplicate-tensor"
    NO_CONFIG = "no-config"
    UNSUPPORTED = "unsupported"
    NOT_CONVERTIBLE = "not-convertible"
    AMBIGUOUS_GRID = "ambiguous-grid"
    MISSING_SCALE = "missing-scale"
    ORPHAN_SCALE = "orphan-scale"
    RIVAL_SCALES = "rival-scales"
    SCALE_SHAPE = "scale-shape"
    MISSING_ZERO_POINT = "missing-zero-point"
    MISSING_PART = "missing-part"
    CONFIG_MISMATCH = "config-mismatch"
    SKIP_LIST = "skip-list"
    SKIP_LIST_OPTIONAL = "skip-list-optional"
    DESCRIPTION_MISMATCH = "description-mismatch"
    MIXED_GROUP = "mixed-group"
    MISSING_LAYER = "missing-layer"
    EXTRA_LAYER = "extra-layer"
    MISSING_EXPERT = "missing-expert"
    MISSING_TENSOR = "missing-tensor"
    MISSING_MTP = "missing-mtp"
    SHAPE_MISMATCH = "shape-mismatch"
    DEQ_SCALE_DTYPE = "deq-scale-dtype"
    F16_SCALE = "f16-scale"
    NON_FINITE = "non-finite"
    BAD_SCALE = "bad-scale"
    UNSCALED_CODES = "unscaled-codes"
    IMPLAUSIBLE_SIZE = "implausible-size"
    ZEROED = "zeroed"
    IDLE_LAYER = "idle-layer"
    ZERO_SCALE = "zero-scale"
    UNSCALED_CACHE = "unscaled-cache"
    NOT_POWER_OF_TWO = "not-power-of-two"
    DEQ_SCALE = "deq-scale"
    QUANT_BIAS = "quant-bias"
    SCALE_BIAS = "scale-bias"
    IGNORED_OFFSET = "ignored-offset"
    ASYMMETRIC_W8A16 = "asymmetric-w8a16"
    UNEQUAL_GLOBAL_SCALES = "unequal-global-scales"
    UNEQUAL_INPUT_SCALES = "unequal-input-scales"
    UNEQUAL_SCALES = "unequal-scales"
    VALUE_MISMATCH = "value-mismatch"
    FAR_ROW = "far-row"
    UPDATE_ERASED = "update-erased"
    CONFIG_DIFFERS = "config-differs"
    CONFIG_TUNED = "config-tuned"
    FILE_DIFFERS = "file-differs"
    FILE_TUNED = "file-tuned"
    ADDED_MTP = "added-mtp"
    EXTRA_TENSOR = "extra-tensor"
    NOT_COMPARABLE = "not-comparable"
    BAD_CALIBRATION = "bad-calibration"
    ENGINE_FORMAT = "engine-format"
    ENGINE_CAVEAT = "engine-caveat"
    ENGINE_FALLBACK = "engine-fallback"
    ENGINE_UNKNOWN = "engine-unknown"
    ENGINE_PARALLEL = "engine-parallel"
    SPLIT_CUTS_BLOCK = "split-cuts-block"
    SPLIT_REFINES_BLOCK = "split-refines-block"
    KV_DTYPE = "kv-dtype"
    KV_REPLICATED = "kv-replicated"
    NO_ROOM = "no-room"
    LITTLE_ROOM = "little-room"

    # Why a command could not run.
    BAD_LAYOUT = "bad-layout"
    BAD_MIX = "bad-mix"
    BAD_OPTION = "bad-option"
    BAD_RECIPE = "bad-recipe"
    BAD_RULE = "bad-rule"
    BAD_TEXT = "bad-text"
    CANNOT_RUN = "cannot-run"
    CLUSTER = "cluster"
    FILE_CHANGED = "file-changed"
    HUB_ERROR = "hub-error"
    STORE_ERROR = "store-error"
    IO_ERROR = "io-error"
    LIKE_MISMATCH = "like-mismatch"
    MISSING_EXTRA = "missing-extra"
    NEEDS_CALIBRATION = "needs-calibration"
    NO_GPU = "no-gpu"
    NO_SPACE = "no-space"
    NO_TOKENIZER = "no-tokenizer"
    NOT_FOUND = "not-found"
    NOTHING_TO_DO = "nothing-to-do"
    OUTPUT_BUSY = "output-busy"
    OUTPUT_EXISTS = "output-exists"
    OUTPUT_OVERLAPS = "output-overlaps"
    OVERFLOW = "overflow"
    SPLIT_GROUP = "split-group"
    UNKNOWN_MODEL = "unknown-model"
    WIPED_OUT = "wiped-out"
    WRONG_CALIBRATION = "wrong-calibration"


class Fault(NamedTuple):
    """One thing that is wrong. The message names the tensor or file; the hint gives the way out."""

    code: Code
    subject: str
    message: str
    hint: str


class CkptconvError(Exception):
    """The job cannot be done as asked. `faults` lists every cause that was found."""

    def __init__(self, *faults: Fault) -> None:
        super().__init__(*faults)
        self.faults = faults

    def with_hint(self, hint: str) -> CkptconvError:
        """The same faults, from a caller that knows a better way out."""
        return CkptconvError(*(fault._replace(hint=hint) for fault in self.faults))

    def __str__(self) -> str:
        lines = [f"{fault.message}\nhint: {fault.hint}" for fault in self.faults[:SHOWN_FAULTS]]
        if len(self.faults) > SHOWN_FAULTS:
            lines.append(f"... and {len(self.faults) - SHOWN_FAULTS} more")
        return "\n".join(lines)


def refusal(code: Code, subject: object, message: str, hint: str) -> CkptconvError:
    """An error with a single cause."""
    return CkptconvError(Fault(code, str(subject), message, hint))


def raise_if_any(faults: Iterable[Fault]) -> None:
    if found := tuple(faults):
        raise CkptconvError(*found)


def require_extra(feature: str, extra: str, *packages: str) -> None:
    """Unless they are named, an extra's packages are the one of its own name."""
    if missing := [name for name in packages or [extra] if importlib.util.find_spec(name) is None]:
        hint = f"run `pip install {' '.join(missing)}`, or install ckptconv with its `[{extra}]` extra"
        raise refusal(Code.MISSING_EXTRA, extra, f"{feature} needs {missing[0]}, which is not installed", hint)


def unknown_name(kind: str, name: str, known: Iterable[str]) -> CkptconvError:
    """A mistyped choice, with the nearest right one."""
    choices = list(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    opening = f"did you mean {nearest[0]}? Choose" if nearest else "choose"
    return refusal(Code.BAD_OPTION, name, f"unknown {kind} {name!r}", f"{opening} from: {', '.join(choices)}")


def show_shape(shape: Iterable[object]) -> str:
    return "x".join(map(str, shape)) or "a scalar"
