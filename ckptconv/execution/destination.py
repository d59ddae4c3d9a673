"""Whether a conversion may write where it is asked to."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.side_files import real_paths
from ckptconv.errors import Code, refusal
from ckptconv.planning.notes import file_list
from ckptconv.planning.plan import Plan
from ckptconv.storage.files import Folder, Location, io_failure, local_path
from ckptconv.storage.staging import Staging
from ckptconv.units import show_size

_LONGEST_NAME = 230  # leaves the work folder's name within the usual 255
_BYTES_PER_NAME = 400  # in a header, the index and a description


def destination_of(
    output: Location, checkpoints: list[Checkpoint], other_inputs: list[Location], adapter: Folder | None = None
) -> Path:
    """The output's real path, known to be clear of every input."""
    text = os.fspath(output)
    if not text:
        raise refusal(Code.BAD_OPTION, text, "the output has no name", "name a local folder for the output")
    destination = Path(os.path.realpath(local_path(text)))
    if len(os.fsencode(destination.name)) > _LONGEST_NAME:
        raise refusal(Code.BAD_OPTION, text, f"the name of {text} is too long", f"keep it to {_LONGEST_NAME} bytes")
    inputs = [local_path(path).resolve() for path in other_inputs]
    for folder in filter(None, (*(checkpoint.folder for checkpoint in checkpoints), adapter)):
        root = folder.root
        inputs += [*real_paths(folder), root.resolve()] if root else []
        if root and not folder.only and _is_within(destination, root):
            message = f"{text} is, or lies inside, the source {folder.location}"
            raise refusal(Code.OUTPUT_OVERLAPS, text, message, "name a folder outside it")
    for path in inputs if destination.exists() else ():
        if _is_within(path, destination):
            raise refusal(
                Code.OUTPUT_OVERLAPS, text, f"{text} contains the input {path}", "name a folder apart from it"
            )
    return destination


def _is_within(path: Path, folder: Path) -> bool:
    """By identity, not by name: a bind mount or a case-blind disk gives one folder two names."""
    return any(ancestor.exists() and ancestor.samefile(folder) for ancestor in (path, *path.parents))


def check_destination(staging: Staging, plan: Plan, *, dry_run: bool) -> tuple[int, list[str]]:
    """The free bytes on the output's disk, and notes. With too few, a dry run gets a note and a real one is refused."""
    needed = plan.output_bytes + plan.tensor_count * _BYTES_PER_NAME
    try:
        free = staging.free_bytes()
        # A run that was stopped while publishing is finished first, and the folder is judged after that.
        notes = [] if staging.is_publishing else list(_occupant_notes(staging, dry_run=dry_run))
    except OSError as error:
        raise io_failure("write", staging.output, error) from error
    if needed > free and not staging.is_publishing:
        message = f"{staging.output} needs {show_size(needed)}, and its disk has {show_size(free)} free"
        if not dry_run:
            raise refusal(Code.NO_SPACE, staging.output, message, "free some space, or name an output on another disk")
        notes.append(f"This would be refused: {message}.")
    return free, notes


def _occupant_notes(staging: Staging, *, dry_run: bool) -> Iterator[str]:
    found = staging.occupants()
    if dry_run and found.replaced:
        yield f"These would be replaced in {staging.output}, and nothing else: {file_list(found.replaced)}."
    if found.differing:
        yield f"Already in {staging.output}, and kept in place of the source's: {file_list(found.differing)}."
