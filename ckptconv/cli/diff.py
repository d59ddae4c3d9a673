"""`diff`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument

from ckptconv.cli import FOUND_FAULT, options
from ckptconv.cli.boundary import progress_bar, reporting
from ckptconv.cli.text import count, print_json, say, table
from ckptconv.errors import show_shape

if TYPE_CHECKING:
    from ckptconv.inspection.diff import Diff, TensorChange

_MOST_SETTINGS = 30


def diff(
    a: Annotated[str, Argument(metavar="A", help="The checkpoint that changes are measured from.")],
    b: Annotated[str, Argument(metavar="B", help="The other checkpoint, in any format.")],
    expert_grid: options.ExpertGrid = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare two checkpoints; exit 1 if they differ.

    \b
    Example:
      ckptconv diff model/ tuned/
    """
    with reporting(as_json=as_json):
        from ckptconv.inspection.diff import diff

        with progress_bar("Comparing", in_bytes=False) as progress:
            result = diff(
                a,
                b,
                expert_grid=expert_grid,
                threads=threads,
                progress=lambda done, total: progress(100 * done // total, 100),
            )
    (print_json if as_json else _show)(result)
    if not result.same:
        raise typer.Exit(FOUND_FAULT)


def _show(result: "Diff") -> None:
    from ckptconv.model.folding import fold

    if result.same:
        say(f"{count(result.compared, 'tensor')}, the settings and the side files.", "The same:", "bold green")
        return
    if result.changed:
        # Those that cannot be measured come first, as they do in the result.
        places = {change.name: at for at, change in enumerate(result.changed)}
        groups = fold(result.changed, lambda it: it.name, lambda it: (it.formats, it.shapes, it.change is None))
        groups.sort(key=lambda group: places[group[1][0].name])
        headings = "tensor", "count", "change", "median", "most in", "format"
        rows = [_row(label, members) for label, members in groups]
        if len({row[-1] for row in rows}) == 1:  # said once, it leaves room for the names
            table(headings[:-1], (row[:-1] for row in rows), right=headings[1:4])
            say(f"{rows[0][-1]}, for all of these.", "Format:")
        else:
            table(headings, rows, right=headings[1:4])
        say()
    for label, names in (("added:", result.added), ("lost:", result.lost)):
        for folded, _ in fold(names, str, lambda _: None):
            say(folded, label)
    for setting in result.settings[:_MOST_SETTINGS]:
        say(f"{setting.key} was {_shown(setting.a)}, and is {_shown(setting.b)}", "setting:")
    if len(result.settings) > _MOST_SETTINGS:
        say(f"and {len(result.settings) - _MOST_SETTINGS:,} more; --json lists them all", "setting:")
    for file in result.files:
        say(f"{file.name} is {file.change}", "file:")
    tensors = f"{len(result.changed):,} of {count(result.compared, 'tensor')} changed"
    tensors += f", {len(result.added):,} added, {len(result.lost):,} lost"
    say(
        f"{tensors}; {count(len(result.settings), 'setting')}; {count(len(result.files), 'file')}.",
        "They differ:",
        "bold yellow",
    )


def _row(label: str, members: list["TensorChange"]) -> tuple[object, ...]:
    from ckptconv.model.roles import INDEX

    first, middle = members[0], members[len(members) // 2]
    formats = " to ".join(dict.fromkeys(first.formats))
    if first.shapes[0] != first.shapes[1]:
        formats += ", " + " to ".join(map(show_shape, first.shapes))
    place = ".".join(INDEX.findall(first.name)) if len(members) > 1 and first.change else ""
    return label, len(members), _percent(first.change), _percent(middle.change), place, formats


def _percent(change: float | None) -> str:
    return "?" if change is None else f"{100 * change:.3g}%"


def _shown(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return "absent" if value is None else text if len(text) <= 60 else f"{text[:57]}..."
