"""Sizes and block shapes, as people type and read them."""

from __future__ import annotations

import re

from ckptconv import limits
from ckptconv.errors import Code, refusal
from ckptconv.schemes import Block

_PREFIXES = ("", "K", "M", "G", "T")


def parse_size(size: int | str) -> int:
    """Bytes from `5GB`, `1.5 GiB` or a plain number."""
    match = re.fullmatch(r"(\d{1,15}(?:\.\d{1,9})?) *(?:([KMGT])(I)?)?B?", str(size).strip().upper(), re.ASCII)
    count = int(float(match[1]) * (1024 if match[3] else 1000) ** _PREFIXES.index(match[2] or "")) if match else 0
    if count < 1:
        raise refusal(Code.BAD_OPTION, size, f"{size!r} is not a size", "write it like 5GB, 500MB or 4GiB")
    return count


def parse_tokens(tokens: int | str) -> int:
    """A count from `32768`, `32,768` or `32k`, where k is 1,024, as in the names of models."""
    match = re.fullmatch(r"(\d{1,9}|\d{1,3}(?:[,_]\d{3}){1,2}) *([KM])?", str(tokens).strip().upper(), re.ASCII)
    count = int(re.sub("[,_]", "", match[1])) * 1024 ** _PREFIXES.index(match[2] or "") if match else 0
    if count < 1:
        raise refusal(Code.BAD_OPTION, tokens, f"{tokens!r} is not a number of tokens", "write it like 32768 or 32k")
    return count


def show_size(count: float) -> str:
    power = next((power for power in range(4) if count < 999.5 * 1000**power), 4)
    return f"{count / 1000**power:.3g} {_PREFIXES[power]}B"


def parse_block(block: object) -> Block:
    """A block to write, from `128x128`, `128` or a pair."""
    text = "x".join(map(str, block)) if isinstance(block, list | tuple) else str(block)
    match = re.fullmatch(r"(\d{1,9})(?: *[x\u00d7,] *(\d{1,9}))?", text.strip().lower(), re.ASCII)
    sides = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if min(sides) < 1 or max(sides) > limits.BLOCK_SIDE:
        hint = f"write rows by columns, like 128x128, each from 1 to {limits.BLOCK_SIDE}"
        raise refusal(Code.BAD_OPTION, block, f"{text!r} is not a block shape", hint)
    return Block(*sides)
