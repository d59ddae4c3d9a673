"""Sample text, as users save it."""

from __future__ import annotations

import json
import os
from pathlib import Path

from ckptconv import limits
from ckptconv.errors import CkptconvError, refusal
from ckptconv.storage.files import Location, io_failure

_TEXT_KEYS = ("text", "content", "prompt", "inputs_pretokenized")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_AS_EXPECTED = 'give plain UTF-8 text, or JSON Lines of {"text": ...} or {"messages": [{"content": ...}]}'


def _bad_text(label: str, cause: str) -> CkptconvError:
    return refusal("bad-text", label, f"{label} {cause}", _AS_EXPECTED)


def read_text(path: Location, characters: int) -> str:
    """About that many characters from the start of the file, with records joined by blank lines."""
    label = os.fspath(path)
    try:
        with Path(os.path.expanduser(path)).open(encoding="utf-8-sig") as file:
            raw = file.read(limits.TEXT_CHARACTERS)
    except UnicodeDecodeError as error:
        raise _bad_text(label, f"is not UTF-8: {error.reason}") from None
    except OSError as error:
        raise io_failure("read", label, error) from error
    if "\0" in raw:
        raise _bad_text(label, "holds NUL characters, as UTF-16 and binary files do")
    lines = raw.split("\n")[: -1 if len(raw) == limits.TEXT_CHARACTERS else None]
    if not (label.lower().endswith(_JSON_SUFFIXES) or raw.lstrip().startswith(('{"', '{ "'))):
        return raw.strip()[:characters]
    records, size = [], 0
    for number, line in enumerate([raw] if raw.lstrip().startswith("[") else lines, 1):
        if line.strip() and size < characters:
            try:
                records.append(_text_of(json.loads(line)))
            except (ValueError, RecursionError) as error:
                raise _bad_text(label, f"line {number}: {error}") from None
            size += len(records[-1])
    return "\n\n".join(records)[:characters]


def _text_of(record: object) -> str:
    if isinstance(record, str):
        return record.encode().decode()  # raises on half a surrogate pair
    if isinstance(record, list):
        return "\n\n".join(map(_text_of, record))
    fields = {key.strip().lower(): value for key, value in record.items()} if isinstance(record, dict) else {}
    for key in (*_TEXT_KEYS, "messages"):
        if key in fields:  # a chat template is the checkpoint's code, so messages are only joined
            return _text_of(fields[key] or "")
    raise ValueError(f"it has no `text` or `messages`, only {', '.join(list(fields)[:5]) or 'a bare value'}")
