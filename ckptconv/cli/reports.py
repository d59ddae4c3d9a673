"""Writing a report file that the user named."""

from __future__ import annotations

from ckptconv.errors import Code, refusal
from ckptconv.storage.files import io_failure, local_path


def check_report_path(name: str) -> None:
    """A slip such as `--html model/config.json` must not cost a checkpoint's file."""
    path = local_path(name)
    if path.is_dir() or (
        path.is_file() and path.stat().st_size and path.suffix.lower() not in (".html", ".htm", ".xml")
    ):
        raise refusal(Code.OUTPUT_EXISTS, name, f"{name} exists, and is not a report", "name a new .html or .xml file")


def write_report(name: str, text: str) -> None:
    path = local_path(name)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise io_failure("write", name, error).with_hint("name a file that you can write") from error
