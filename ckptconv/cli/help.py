"""The layout of a command's `--help`. Typer's own panels need rich, whose import would slow it."""

from typing import Any

from typer.core import TyperArgument, TyperCommand

_OPTIONS_COLUMN = 22
_HEADINGS = {
    "convert": {
        "What to write": ("--to", "--size", "--like", "--recipe", "--save-recipe", "--kv-dtype"),
        "Which layers": ("--keep", "--rule"),
        "Where it will be served": ("--engine", "--gpu", "--tp", "--ep"),
        "Using sample text": (
            *("--text", "--max-tokens", "--rotate"),
            *("--calibration", "--no-smooth", "--max-static-error"),
        ),
        "Details of the format": ("--dialect", "--block", "--experts", "--signed-scales", "--input-scale"),
        "Reading the source": ("--adapter", "--partial", "--expert-grid"),
        "Writing the output": ("--dry-run", "--overwrite", "--max-shard-size", "--work-dir"),
        "Running the job": ("--device", "--threads", "--ray", "--json", "--help"),
    }
}


class Command(TyperCommand):
    """`ctx` and `formatter` are click's, which some releases of typer import and others keep a private copy of."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(name for name, _ in self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        options = {
            max(option.opts, key=len): record
            for option in self.get_params(ctx)
            if not isinstance(option, TyperArgument) and (record := option.get_help_record(ctx))
        }
        sections = {"Arguments": self._arguments()}
        for heading, names in _HEADINGS.get(self.name or "", {}).items():
            # Padded, so that the descriptions of all sections start in one column.
            sections[heading] = [(name.ljust(_OPTIONS_COLUMN), text) for name, text in map(options.pop, names)]
        sections["Options"] = list(options.values())
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows, col_max=_OPTIONS_COLUMN)

    def _arguments(self) -> list[tuple[str, str]]:
        return [(it.metavar or "", it.help or "") for it in self.params if isinstance(it, TyperArgument)]
