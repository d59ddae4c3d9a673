"""`convert`: open, plan, check, execute."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Iterable
from pathlib import Path

from ckptconv.checkpoint.opening import Checkpoint, open_checkpoint, without_collection
from ckptconv.checkpoint.side_files import real_paths, side_files
from ckptconv.checkpoint.workers import thread_count
from ckptconv.conversion.execution import Done, Progress, Runner, execute, run_locally
from ckptconv.conversion.like import draft_like
from ckptconv.conversion.notes import examples
from ckptconv.conversion.plan import Plan, cut_into_shards
from ckptconv.conversion.planner import Planner
from ckptconv.conversion.recipe import Recipe, Rules, read_recipe
from ckptconv.conversion.static import DEFAULT_MAX_STATIC_ERROR, load_calibration
from ckptconv.conversion.summary import Conversion, summarize_formats
from ckptconv.errors import refusal
from ckptconv.kernels import devices
from ckptconv.storage.files import HUB_PREFIX, Location, io_failure
from ckptconv.storage.shards import missing_numbers
from ckptconv.storage.staging import Staging
from ckptconv.units import parse_size, show_size

_LONGEST_NAME = 230  # leaves the work folder's name within the usual 255
_BYTES_PER_NAME = 400  # in a header, the index and a description


def convert(
    source: Location,
    output: Location,
    to: str | None = None,
    *,
    like: Location | None = None,
    recipe: Location | None = None,
    keep: Iterable[str] = (),
    rules: Rules = (),
    dialect: str | None = None,
    block: str | tuple[int, int] | None = None,
    experts: str | None = None,
    expert_grid: str | None = None,
    calibration: Location | None = None,
    smooth: bool = True,
    max_static_error: float = DEFAULT_MAX_STATIC_ERROR,
    device: str = "auto",
    threads: int | None = None,
    max_shard_size: int | str = "5GB",
    dry_run: bool = False,
    overwrite: bool = False,
    ray: str | None = None,
    progress: Progress | None = None,
) -> Conversion:
    """Convert the checkpoint at `source` into the folder `output`, which appears whole or not at all.

    Give a format (`to`), a checkpoint to imitate (`like`) or a TOML `recipe`. The other arguments are the options of
    `ckptconv convert`; `rules` maps globs to formats. `progress` is called with the bytes written and the total.
    Raises `CkptconvError` for bad input. After an interruption, the same call carries on.
    """
    started = time.perf_counter()
    wanted = (read_recipe(recipe) if recipe else Recipe()).extended(to, keep, rules, dialect, block, experts)
    if like is not None and (wanted != Recipe() or calibration):
        message = "--like takes every choice from its reference, so it cannot go with a format, rules or a calibration"
        raise refusal("bad-option", "--like", message, "give only one of them")
    if like is None and wanted.to is None:
        raise refusal(
            "bad-option",
            "--to",
            "no target format is given",
            "pass --to FORMAT, --like REF, or a recipe that sets `to`",
        )
    if not max_static_error >= 0:
        raise refusal(
            "bad-option", "--max-static-error", f"{max_static_error} is no error limit", "give a fraction, like 0.05"
        )
    shard_size = parse_size(max_shard_size)
    thread_count(threads)
    resolved = str(device) if ray else devices.resolve(device)  # a cluster's GPUs are on its workers

    checkpoint = open_checkpoint(source, expert_grid)
    reference = None if like is None else open_checkpoint(like, expert_grid)
    destination = _destination(
        output, [c for c in (checkpoint, reference) if c], [p for p in (recipe, calibration) if p]
    )
    with without_collection():
        if reference:
            draft = draft_like(checkpoint, reference)
        else:
            found = load_calibration(calibration, checkpoint) if calibration else None
            planner = Planner(
                checkpoint, wanted, found, smooth=smooth, max_static_error=max_static_error, expert_grid=expert_grid
            )
            draft = planner.draft()
        copied, left = side_files(checkpoint)
        plan = cut_into_shards(draft, copied, shard_size)
    if left:
        plan.notes.append(f"Not copied (other weights, or links that leave the checkpoint): {examples(left)}.")
    if not checkpoint.folder.only and (absent := missing_numbers(checkpoint.shards.files)):
        plan.notes.append(f"The source is only part of a model: it lacks {examples(absent, 2)}.")

    if checkpoint.folder.linked:
        plan.notes.append(f"Not copied (links to folders): {examples(list(checkpoint.folder.linked))}.")
    if dry_run and overwrite and destination.is_dir() and any(destination.iterdir()):
        plan.notes.append(f"All that is now in {output} would be replaced.")

    staging = Staging(destination, overwrite=overwrite)
    tensors = sum(len(job.outputs) for shard in plan.shards for job in shard.jobs)
    needed = plan.data_bytes + sum(file.size for file in plan.side_files.values())
    free = _check_room(staging, plan, needed + tensors * _BYTES_PER_NAME, dry_run=dry_run)
    done: list[Done] = []
    resumed = 0
    if not dry_run:
        count = thread_count(threads, mostly_waits=checkpoint.folder.is_remote)
        runner: Runner = functools.partial(run_locally, device=resolved, threads=count)
        if ray:
            from ckptconv.conversion.cluster import check_installed, run_on_ray

            check_installed()
            runner = functools.partial(run_on_ray, address=ray, device=resolved, threads=threads)
        done, resumed = execute(plan, staging, runner, progress)
    return Conversion(
        source=os.fspath(source),
        output=os.fspath(output),
        dry_run=dry_run,
        dialect=plan.dialect,
        device=resolved,
        tensors=tensors,
        shards=len(plan.shards) - len(draft.extra_shards),
        bytes_read=sum(checkpoint.folder.files[name].size for name in checkpoint.shards.files),
        bytes_written=needed,
        bytes_free=free,
        bytes_resumed=resumed,
        seconds=time.perf_counter() - started,
        formats=summarize_formats(plan, done),
        layers=plan.outcomes,
        notes=plan.notes,
    )


def _destination(output: Location, checkpoints: list[Checkpoint], other_inputs: list[Location]) -> Path:
    """The output's real path, known to be clear of every input."""
    text = os.fspath(output)
    if not text or text.startswith(HUB_PREFIX):
        raise refusal("bad-option", text, f"cannot write to {text!r}", "name a local folder for the output")
    destination = Path(os.path.realpath(os.path.expanduser(text)))
    if len(os.fsencode(destination.name)) > _LONGEST_NAME:
        raise refusal("bad-option", text, f"the name of {text} is too long", f"keep it to {_LONGEST_NAME} bytes")
    inputs = [Path(os.path.expanduser(path)).resolve() for path in other_inputs]
    for checkpoint in checkpoints:
        root = checkpoint.folder.root
        inputs += [*real_paths(checkpoint), root.resolve()] if root else []
        if root and not checkpoint.folder.only and _is_within(destination, root):
            message = f"{text} is, or lies inside, the source {checkpoint.folder.location}"
            raise refusal("output-overlaps", text, message, "name a folder outside it")
    for path in inputs if destination.exists() else ():
        if _is_within(path, destination):
            raise refusal("output-overlaps", text, f"{text} contains the input {path}", "name a folder apart from it")
    return destination


def _is_within(path: Path, folder: Path) -> bool:
    """By identity, not by name: a bind mount or a case-blind disk gives one folder two names."""
    return any(ancestor.exists() and ancestor.samefile(folder) for ancestor in (path, *path.parents))


def _check_room(staging: Staging, plan: Plan, needed: int, *, dry_run: bool) -> int:
    try:
        free = staging.free_bytes()
        if dry_run:
            staging.check_vacant()
    except OSError as error:
        raise io_failure("write", staging.output, error) from error
    if needed > free and not staging.is_publishing:
        message = f"{staging.output} needs {show_size(needed)}, and its disk has {show_size(free)} free"
        if not dry_run:
            raise refusal("no-space", staging.output, message, "free some space, or name an output on another disk")
        plan.notes.append(f"This would be refused: {message}.")
    return free
