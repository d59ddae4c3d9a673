"""Where knowledge may live. `make lint` checks the direction of imports."""

import re
from pathlib import Path

import ckptconv

PACKAGE = Path(ckptconv.__file__).parent
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text() for path in PACKAGE.rglob("*.py")}


def files_with(pattern, outside):
    return sorted(name for name, text in SOURCES.items() if not name.startswith(outside) and re.search(pattern, text))


def test_few_files_outside_engines_name_an_engine():
    assert len(found := files_with("(?i)vllm|sglang|tokenspeed|transformers", ("engines/", "cli/"))) <= 5, found


def test_only_formats_compares_a_dialects_name():
    assert files_with(r"(?:dialect|writer)\.name (?:[!=]=|in|not in) |[!=]= [\w.]*dialect\.name", "formats/") == []
