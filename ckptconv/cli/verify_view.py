"""Findings for a terminal, for JUnit readers and for GitHub Actions."""

from __future__ import annotations

import re
import secrets
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from ckptconv.cli.text import count, plain, say
from ckptconv.model.folding import fold
from ckptconv.model.roles import INDEX
from ckptconv.verification.api import Verification
from ckptconv.verification.findings import Finding, Severity

_STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "bold yellow", Severity.INFO: "bold cyan"}
_SHOWN_OF_A_CODE = 12
UNFINISHED = """<testsuites><testsuite name="ckptconv verify" tests="1" failures="0" errors="1">
<testcase classname="ckptconv" name="verify"><error message="the check did not finish; see its log"/></testcase>
</testsuite></testsuites>
"""


def _kind(finding: Finding) -> tuple[str, str]:
    """Findings about numbered layers fold together if one hint serves them. Those about a file each say their own."""
    return finding.code, re.sub(r"\d+", "", finding.hint) if INDEX.search(finding.tensor or "") else finding.message


class _Folded(NamedTuple):
    """A run of findings that differ only in layer or expert."""

    name: str
    first: Finding
    message: str


def _folded(findings: list[Finding]) -> list[_Folded]:
    folded = []
    for name, (first, *rest) in fold(findings, lambda finding: finding.tensor or "", _kind):
        message = f"{first.message} (and {len(rest):,} more in {name})" if rest else first.message
        folded.append(_Folded(name, first, message))
    return sorted(folded, key=lambda group: (group.first.severity.rank, group.first.code))


def show(result: Verification) -> None:
    seen: Counter[str] = Counter()
    groups = []
    for group in _folded(result.findings):
        seen[group.first.code] += 1
        if seen[group.first.code] <= _SHOWN_OF_A_CODE:
            groups.append(group)
    for at, (_, finding, message) in enumerate(groups):
        say(message, f"{finding.severity}[{finding.code}]", _STYLES[finding.severity])
        if finding.hint and (at + 1 == len(groups) or groups[at + 1].first.hint != finding.hint):
            say(finding.hint, "  hint:", "cyan")
    if hidden := sum(seen.values()) - len(groups):
        say(f"... and {hidden:,} more like these; --json lists them all")
    totals = Counter(finding.severity for finding in result.findings)
    manner = " strictly" if result.strict else ""
    summary = (
        f"{result.checkpoint}: {count(totals[Severity.ERROR], 'error')}, "
        f"{count(totals[Severity.WARNING], 'warning')}. Checked{manner}: {', '.join(result.checks)}."
    )
    say(summary, *(("Passed", "bold green") if result.ok else ("Failed", "bold red")))
    for note in result.notes:
        say(note, "note:", "bold")


def junit(result: Verification) -> str:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=f"ckptconv verify {plain(result.checkpoint)}")
    for check in result.checks:
        groups = _folded([finding for finding in result.findings if finding.check == check])
        if not any(finding.fails(result.strict) for _, finding, _ in groups):
            SubElement(suite, "testcase", classname=f"ckptconv.{check}", name=check)
        for name, finding, message in groups:
            case = SubElement(
                suite, "testcase", classname=f"ckptconv.{check}", name=plain(f"{finding.code} {name}".strip())
            )
            detail = (
                SubElement(case, "failure", type=finding.code, message=plain(message))
                if finding.fails(result.strict)
                else SubElement(case, "system-out")
            )
            detail.text = f"{finding.severity}: {plain(message)}\nhint: {plain(finding.hint)}"
    suite.attrib |= {"tests": str(len(suite)), "failures": str(len(suite.findall("testcase/failure"))), "errors": "0"}
    SubElement(suite, "system-out").text = "\n".join(result.notes)
    indent(root)
    return tostring(root, encoding="unicode", xml_declaration=True) + "\n"


@contextmanager
def annotating(result: Verification, *, active: bool, stderr: bool) -> Iterator[None]:
    """Print annotations, then keep the runner from taking anything in the report for a command."""
    if not active:
        yield
        return
    stream, token = sys.stderr if stderr else sys.stdout, secrets.token_hex(16)
    for _, finding, message in _folded(result.findings)[:50]:  # GitHub shows no more
        level = "notice" if finding.severity is Severity.INFO else finding.severity
        text = f"{plain(message)}\n{plain(finding.hint)}".replace("%", "%25").replace("\n", "%0A")
        print(f"::{level} title=ckptconv {finding.code}::{text}", file=stream)
    print(f"::stop-commands::{token}", file=stream, flush=True)
    try:
        yield
    finally:
        sys.stdout.flush()
        print(f"::{token}::", file=stream)
