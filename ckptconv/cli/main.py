"""The commands. They import what they need when they run, which keeps `--help` and start-up fast."""

from collections.abc import Callable
from typing import Annotated

import typer

from ckptconv import __version__
from ckptconv.cli import calibrate, convert, diff, inspect, plan, verify
from ckptconv.cli.boundary import guarded
from ckptconv.cli.help import Command

app = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
COMMANDS: dict[str, Callable[..., None]] = {
    "plan": plan.plan,
    "fp8-to-bf16": convert.fp8_to_bf16,
    "convert": convert.convert,
    "inspect": inspect.inspect,
    "verify": verify.verify,
    "diff": diff.diff,
    "calibrate": calibrate.calibrate,
    "eval": calibrate.evaluate,
    "formats": convert.formats,
}
for _name, _command in COMMANDS.items():
    app.command(_name, cls=Command)(guarded(_command))


def _show_version(asked: bool) -> None:
    if asked:
        print(f"ckptconv {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Convert, inspect and verify LLM safetensors checkpoints.

    The exit code is 0 for success, and 2 if the command could not run. It is 1 if the answer is no: a check found a
    fault, two checkpoints differ, or nothing fits.

    \b
    Examples:
      ckptconv plan model/ --gpu h100 --cards 8
      ckptconv fp8-to-bf16 model/ out/
    """
