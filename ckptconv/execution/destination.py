"""Where a conversion is asked to write, and whether it may."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from ckptconv.checkpoint.opening import Checkpoint, Merged
from ckptconv.checkpoint.side_files import real_paths
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.execution.run import Done, Machines, Progress, Runner, Work, execute
from ckptconv.execution.uploading import bytes_in_flight, execute_by_upload, upload_of, work_folder
from ckptconv.planning.notes import file_list
from ckptconv.planning.plan import Plan
from ckptconv.storage.buckets import Prefix
from ckptconv.storage.files import STORE_PREFIXES, Folder, Location, io_failure, local_path
from ckptconv.storage.mounts import MountedFolder, is_object_mount
from ckptconv.storage.staging import Staging
from ckptconv.storage.uploading import Store, holds_finished_files
from ckptconv.units import show_size

_LONGEST_NAME = 230  # leaves the work folder's name within the usual 255
_BYTES_PER_NAME = 400  # in a header, the index and a description


class Destination:
    """Where a conversion goes: a folder, or else an object store, by way of a local work folder."""

    def __init__(
        self,
        output: Location,
        work_dir: Location | None,
        checkpoints: list[Checkpoint],
        other_inputs: list[Location],
        merged: Merged | None,
        *,
        overwrite: bool,
    ) -> None:
        folders = [*(it.folder for it in checkpoints), *([merged.folder] if merged else [])]
        self._overwrite = overwrite
        self._store: Store | None = _store_at(output, folders)
        if self._store is None:
            self._path = _real_path(output, folders, other_inputs)
            self._store = _mounted_store(self._path)
        if self._store is not None:
            self._path = _real_path(work_folder(self._store, work_dir), folders, other_inputs)

    def prepared(self, plan: Plan, *, dry_run: bool) -> tuple[Staging, int | None, list[str]]:
        """The work folder, the free bytes where the output goes, and notes. Raises unless it may be written."""
        staging = Staging(self._path, plan.incoming, overwrite=self._overwrite)
        if self._store is None:
            return staging, *_check_disk(staging, plan, plan.output_bytes, dry_run=dry_run)
        try:
            upload_of(plan, self._store, overwrite=self._overwrite).check(may_change=bool(plan.text))
        except OSError as error:
            raise io_failure("write", self._store, error) from error
        try:
            return staging, None, _check_disk(staging, plan, bytes_in_flight(plan), dry_run=dry_run)[1]
        except CkptconvError as error:
            hint = "shards wait there to be uploaded; name another folder for that with --work-dir"
            raise CkptconvError(error.faults[0]._replace(hint=hint)) from None

    def execute(
        self,
        plan: Plan,
        staging: Staging,
        runner: Runner,
        machines: Machines,
        progress: Progress | None,
        refine: Callable[[list[Work]], None] | None,
    ) -> tuple[list[Done], int]:
        if self._store is None:
            return execute(plan, staging, runner, progress, refine)
        upload = upload_of(plan, self._store, overwrite=self._overwrite)
        return execute_by_upload(plan, staging, upload, runner, machines, progress, refine)


def _real_path(output: Location, folders: list[Folder], other_inputs: list[Location]) -> Path:
    """The output's real path, known to be clear of every input."""
    text = os.fspath(output)
    if not text:
        raise refusal(Code.BAD_OPTION, text, "the output has no name", "name a local folder for the output")
    destination = Path(os.path.realpath(local_path(text)))
    if len(os.fsencode(destination.name)) > _LONGEST_NAME:
        raise refusal(Code.BAD_OPTION, text, f"the name of {text} is too long", f"keep it to {_LONGEST_NAME} bytes")
    inputs = [local_path(path).resolve() for path in other_inputs]
    for folder in folders:
        root = folder.root
        inputs += [*real_paths(folder), root.resolve()] if root else []
        if root and not folder.only and is_within(destination, root):
            message = f"{text} is, or lies inside, the source {folder.location}"
            raise refusal(Code.OUTPUT_OVERLAPS, text, message, "name a folder outside it")
    for path in inputs if destination.exists() else ():
        if is_within(path, destination):
            raise refusal(
                Code.OUTPUT_OVERLAPS, text, f"{text} contains the input {path}", "name a folder apart from it"
            )
    return destination


def _store_at(output: Location, sources: list[Folder]) -> Store | None:
    """The place in an object store that the output names, known to be clear of every input."""
    if not os.fspath(output).startswith(STORE_PREFIXES):
        return None
    prefix = Prefix.at(os.fspath(output))
    for folder in sources:
        if folder.location.startswith(STORE_PREFIXES) and Prefix.at(folder.location).holds(prefix):
            message = f"{prefix} is, or lies inside, the source {folder.location}"
            raise refusal(Code.OUTPUT_OVERLAPS, str(prefix), message, "name a prefix outside it")
    return prefix


def _mounted_store(destination: Path) -> MountedFolder | None:
    """A checkpoint that is already there can be replaced safely only by renaming, so that is then tried."""
    store = MountedFolder(destination)
    is_mount = is_object_mount(destination) and not destination.is_file()
    return store if is_mount and not holds_finished_files(store) else None


def is_within(path: Path, folder: Path) -> bool:
    """By identity, not by name: a bind mount or a case-blind disk gives one folder two names."""
    if not folder.exists():
        return path.is_relative_to(folder)
    return any(ancestor.exists() and ancestor.samefile(folder) for ancestor in (path, *path.parents))


def _check_disk(staging: Staging, plan: Plan, held: int, *, dry_run: bool) -> tuple[int | None, list[str]]:
    """The free bytes on the output's disk, and notes. With too few, a dry run gets a note and a real one is refused."""
    needed = held + plan.tensor_count * _BYTES_PER_NAME
    try:
        free = staging.free_bytes()
        # A run that was stopped while publishing is finished first, and the folder is judged after that.
        notes = [] if staging.is_publishing else list(_occupant_notes(staging, dry_run=dry_run))
    except OSError as error:
        raise io_failure("write", staging.output, error) from error
    if free is not None and needed > free and not staging.is_publishing:
        message = f"{staging.output} needs {show_size(needed)}, and its disk has {show_size(free)} free"
        if not dry_run:
            raise refusal(
                Code.NO_SPACE,
                staging.output,
                message,
                "free some space, or name an output on another disk",
            )
        notes.append(f"This would be refused: {message}.")
    return free, notes


def _occupant_notes(staging: Staging, *, dry_run: bool) -> Iterator[str]:
    found = staging.occupants()
    if dry_run and found.replaced:
        yield f"These would be replaced in {staging.output}, and nothing else: {file_list(found.replaced)}."
    if found.differing:
        yield f"Already in {staging.output}, and kept in place of the source's: {file_list(found.differing)}."
