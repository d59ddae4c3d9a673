"""Write the reference pages that come from the code."""

from pathlib import Path

from typer.testing import CliRunner

from ckptconv.cli.main import COMMANDS, app
from ckptconv.verification.findings import MEANINGS

INTRODUCTION = """# Commands

Exit 0 means done or verified, 1 that the answer is no (a fault, a difference, or a model that does not fit), and 2
that the command could not run. Results go to stdout, and progress and errors to stderr. With `--json`, stdout is one
JSON object; on exit 2 it has `errors`, unless the command line did not parse. `ckptconv --install-completion` sets up
shell completion.
"""


def help_of(command):
    return CliRunner().invoke(app, [command, "--help"], prog_name="ckptconv", terminal_width=100).stdout


def pages():
    rows = "".join(f"| `{code}` | {severity} | {meaning} |\n" for code, (severity, meaning) in MEANINGS.items())
    introduction = (
        "Each thing that [`verify`](verifying.md) reports has one of these codes. A code keeps its name in later\n"
        "releases, so a script can look for it."
    )
    return {
        "cli.md": INTRODUCTION + "".join(f"\n## {name}\n\n```text\n{help_of(name)}```\n" for name in COMMANDS),
        "findings.md": f"# Finding codes\n\n{introduction}\n\n| code | severity | meaning |\n|---|---|---|\n{rows}",
    }


if __name__ == "__main__":
    for name, text in pages().items():
        Path(__file__).with_name(name).write_text(text)
