"""JSON files, within the limits."""

from __future__ import annotations

import json
from typing import Any

from ckptconv import limits
from ckptconv.errors import Code, refusal
from ckptconv.storage.files import File, read_bytes

Json = dict[str, Any]
LFS_POINTER = b"version https://git-lfs"


def check_size(label: str, size: int, limit: int) -> None:
    if size > limit:
        message = f"{label} is {size:,} bytes, over the limit of {limit:,}"
        raise refusal(Code.PAST_LIMIT, label, message, "check that it is the right file")


def check_value_count(label: str, raw: bytes | bytearray) -> None:
    """Parsed JSON takes up to 30 times its size, so count its values before building them."""
    if raw.count(b"[") + raw.count(b"{") > 3 * limits.TENSORS + 2 or raw.count(b",") > 8 * limits.TENSORS:
        message = f"{label} holds more values than {limits.TENSORS:,} tensors need"
        raise refusal(Code.PAST_LIMIT, label, message, "check that it is the right file")


def check_depth(value: object) -> None:
    level = [value]
    for _ in range(limits.JSON_DEPTH + 1):
        groups = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, (dict, list))]
        level = [child for group in groups for child in group]
        if not groups:
            return
    raise RecursionError


def read_json(file: File, limit: int = limits.JSON_BYTES) -> Json:
    check_size(file.label, file.size, limit)
    raw = read_bytes(file)
    check_value_count(file.label, raw)
    try:
        value = json.loads(raw)
        check_depth(value)
    except RecursionError:
        cause = f"it nests deeper than {limits.JSON_DEPTH} levels"
    except ValueError as error:
        cause = "it is a Git LFS pointer; run `git lfs pull`" if raw.startswith(LFS_POINTER) else str(error)
    else:
        if isinstance(value, dict):
            return value
        cause = "it does not hold an object"
    raise refusal(Code.BAD_JSON, file.label, f"{file.label} is not valid: {cause}", "repair it or download it again")


def encode_json(value: Json) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"
