"""Sample text, as users save it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator

from ckptconv import limits
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.storage.files import Location, io_failure, local_path

# A record's fields, by what they hold. Its text is all of these, in this order.
_QUESTIONS = (
    *("system", "system_prompt", "instruction", "context", "input", "inputs", "inputs_pretokenized"),
    *("prompt", "question", "query", "problem"),
)
_WHOLE_TEXTS = (
    "reasoning_content",
    "thinking",
    "text",
    "content",
    "value",
    "messages",
    "conversations",
    "conversation",
    "parts",
)
_ANSWERS = (
    *("output", "response", "completion", "solution", "answer", "chosen", "target", "targets", "targets_pretokenized"),
    *("tool_calls", "function_call"),
)
_KNOWN = (*_QUESTIONS, *_WHOLE_TEXTS, *_ANSWERS)
_CALLS = ("tool_calls", "function_call")
_ABOUT_THE_RECORD = re.compile(r"(\w+_)?(id|name|type|source|url|path|date|label|category|meta(data)?)|rejected")
_PROSE = re.compile(r"[^\W\d]\S*\s+\S*[^\W\d]|[^\x00-\x7f]")  # two words, or a script that has no spaces
_LEADING_SPACE = 4096  # characters
_JSON_START = re.compile(r'\{ ?"')
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_AS_EXPECTED = 'give plain UTF-8 text, or JSON Lines of {"text": ...} or {"messages": [{"content": ...}]}'


def _bad_text(label: str, cause: str) -> CkptconvError:
    return refusal(Code.BAD_TEXT, label, f"{label} {cause}", _AS_EXPECTED)


def read_text(path: Location, characters: int) -> str:
    """About that many characters from the start of the file, with records joined by blank lines."""
    label = os.fspath(path)
    try:
        with local_path(path).open(encoding="utf-8-sig") as file:
            start = _without_nul(label, file.read(characters + _LEADING_SPACE)).lstrip()
            if not (label.lower().endswith(_JSON_SUFFIXES) or _JSON_START.match(start)):
                return start.rstrip()[:characters]
            raw = _without_nul(label, start + file.read(max(limits.TEXT_CHARACTERS - len(start), 0)))
    except UnicodeDecodeError as error:
        raise _bad_text(label, f"is not UTF-8: {error.reason}") from None
    except OSError as error:
        raise io_failure("read", label, error).with_hint("give --text the path of a text file") from error
    lines = [raw] if raw.startswith("[") else raw.split("\n")[: -1 if len(raw) == limits.TEXT_CHARACTERS else None]
    records, size = [], 0
    for number, line in enumerate(lines, 1):
        if line.strip() and size < characters:
            try:
                parsed = json.loads(line)
                records.append(_joined(map(_text_of_record, parsed if isinstance(parsed, list) else [parsed])))
            except (ValueError, RecursionError) as error:
                raise _bad_text(label, f"line {number}: {error}") from None
            size += len(records[-1])
    return _joined(records)[:characters]


def _without_nul(label: str, text: str) -> str:
    if "\0" in text:
        raise _bad_text(label, "holds NUL characters, as UTF-16 and binary files do")
    return text


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _fields(value: object) -> dict[str, object]:
    return {key.strip().lower(): item for key, item in value.items()} if isinstance(value, dict) else {}


def _text_of_record(record: object) -> str:
    fields = _fields(record)
    if not (isinstance(record, str | list) or fields.keys() & set(_KNOWN)):
        raise ValueError(f"it has no `text` or `messages`, only {', '.join(list(fields)[:5]) or 'a bare value'}")
    texts = [_text_of(record)]
    for key, value in fields.items():  # an answer may have any name
        if key not in _KNOWN and not _ABOUT_THE_RECORD.fullmatch(key) and _PROSE.search(text := _text_of(value)):
            texts += [text] if text not in texts[0] else []
    return _joined(texts).encode().decode()  # raises on half a surrogate pair


def _text_of(value: object) -> str:
    """A chat template is the checkpoint's code, so messages are only joined. Images and sounds have no text."""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return _joined(map(_text_of, value))
    fields = _fields(value)
    if fields.get("type") == "tool_use":
        return json.dumps(value, ensure_ascii=False)
    texts = dict(_texts(fields))
    # Data sets often give the prompt once more, beside the messages or the text that it is a part of.
    whole = max((texts.get(key, "") for key in (*_WHOLE_TEXTS, "chosen")), key=len)
    return _joined(text for text in dict.fromkeys(texts.values()) if text == whole or text not in whole)


def _texts(fields: dict[str, object]) -> Iterator[tuple[str, str]]:
    for key in _KNOWN:
        if value := fields.get(key):
            yield key, json.dumps(value, ensure_ascii=False) if key in _CALLS else _text_of(value)
