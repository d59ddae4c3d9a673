"""Running a plan to a published output, and carrying on where an earlier run stopped."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, TypeVar

from ckptconv import __version__
from ckptconv.checkpoint.bands import steps
from ckptconv.checkpoint.plain import CHUNK_BYTES
from ckptconv.checkpoint.workers import Workers
from ckptconv.conversion.pipeline import Errors, ShardWriter
from ckptconv.conversion.plan import Plan, Shard
from ckptconv.conversion.scale_choice import SharedPeaks
from ckptconv.conversion.tasks import Step, tasks_of
from ckptconv.errors import CkptconvError
from ckptconv.formats.catalog import WRITERS
from ckptconv.storage.files import File, io_failure
from ckptconv.storage.journal import Journal
from ckptconv.storage.jsonfile import encode_json
from ckptconv.storage.staging import Staging

T = TypeVar("T")
Progress = Callable[[int, int], None]  # bytes written so far, and in all
_BAD_DATA = ("non-finite", "overflow", "not-power-of-two")  # running again cannot help, so the work is dropped


class Done(NamedTuple):
    """A finished task, as the journal keeps it."""

    shard: str
    task: int
    nbytes: int
    errors: Errors


# Runs the shards' tasks but those given as (shard, task), into a folder, and reports each as it ends.
Runner = Callable[[list[Shard], Collection[tuple[str, int]], Path, str | None], Generator[Done, None, None]]


def run_locally(
    shards: list[Shard],
    skipped: Collection[tuple[str, int]],
    folder: Path,
    dialect: str | None,
    *,
    device: str,
    threads: int | None,
) -> Generator[Done, None, None]:
    with Workers(device, threads) as workers:
        peaks = SharedPeaks()

        def pending(shard: Shard) -> Iterator[tuple[ShardWriter, str, int, list[Step]]]:
            writer = ShardWriter(
                folder / shard.name, shard.lay_out()[1], WRITERS.get(dialect or ""), peaks, workers.stopping
            )
            for number, task in enumerate(tasks_of(shard)):
                if (shard.name, number) not in skipped:
                    yield writer, shard.name, number, task

        # File systems let one thread at a time write to a file, so neighbouring tasks go to different shards.
        tasks = _interleaved(map(pending, shards), workers.count)
        yield from workers.map(
            lambda reader, t: Done(t[1], t[2], sum(s.nbytes for s in t[3]), t[0].run(reader, t[3])), tasks
        )


def _interleaved(streams: Iterator[Iterator[T]], width: int) -> Iterator[T]:
    active = deque(itertools.islice(streams, width))
    while active:
        stream = active.popleft()
        item = next(stream, None)
        if item is None:
            active.extend(itertools.islice(streams, 1))
        else:
            active.append(stream)
            yield item


def execute(plan: Plan, staging: Staging, runner: Runner, progress: Progress | None) -> tuple[list[Done], int]:
    """Every task's result, and how many bytes an earlier run had already written."""
    try:
        staging.acquire()
        return _execute(plan, staging, runner, progress)
    except CkptconvError as error:
        if error.faults[0].code in _BAD_DATA:
            staging.discard()
        raise
    except OSError as error:
        raise io_failure("write", error.filename or staging.output, error) from error
    finally:
        staging.release()


def _execute(plan: Plan, staging: Staging, runner: Runner, progress: Progress | None) -> tuple[list[Done], int]:
    layouts = {shard.name: shard.lay_out()[::2] for shard in plan.shards}
    entries, is_published = staging.resume(plan.fingerprint(__version__), {n: size for n, (_, size) in layouts.items()})
    done = [Done(*entry) for entry in entries]
    written = resumed = sum(task.nbytes for task in done)
    if not is_published:
        while layouts:
            name, (header, size) = layouts.popitem()
            staging.create(name, header, size)
        total = plan.weight_bytes
        skipped = {task[:2] for task in done}
        with (
            Journal(staging) as journal,
            closing(runner(plan.shards, skipped, staging.folder, plan.dialect)) as results,
        ):
            if progress:
                progress(written, total)
            for task in results:
                journal.add(task.shard, task)
                done.append(task)
                written += task.nbytes
                if progress:
                    progress(written, total)
        for name, file in plan.side_files.items():
            _copy_file(file, staging.folder / name)
        for name, document in plan.documents.items():
            (staging.folder / name).write_bytes(encode_json(document))
        staging.publish()
    staging.discard()
    return sorted(done), resumed


def _copy_file(file: File, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(file.open()) as handle, path.open("wb") as copy:
        for chunk in steps(range(file.size), handle.read_ahead or CHUNK_BYTES):
            data = bytearray(len(chunk))
            handle.read_into(chunk.start, data)
            copy.write(data)
