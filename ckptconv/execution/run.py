"""Running a plan to a published output, and carrying on where an earlier run stopped."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from ckptconv import __version__
from ckptconv.checkpoint.bands import BandReader
from ckptconv.checkpoint.workers import Workers
from ckptconv.errors import CkptconvError, Code
from ckptconv.execution.encoding import ErrorSums
from ckptconv.execution.pipeline import Errors, ShardWriter
from ckptconv.execution.scale_choice import SharedPeaks
from ckptconv.execution.tasks import Step, sources_of, tasks_of
from ckptconv.formats.catalog import WRITERS
from ckptconv.planning.plan import Plan, Shard
from ckptconv.storage.files import File, LocalFile, io_failure, read_chunks, sha256
from ckptconv.storage.journal import Journal
from ckptconv.storage.jsonfile import encode_json
from ckptconv.storage.occupants import record_of_copies
from ckptconv.storage.staging import Staging, create_shard

Progress = Callable[[int, int], None]  # bytes written so far, and in all
# After these, no later run could use the work, so it is dropped.
BAD_DATA = (
    Code.NON_FINITE,
    Code.OVERFLOW,
    Code.NOT_POWER_OF_TWO,
    Code.BAD_SCALE,
    Code.UNSCALED_CODES,
    Code.WIPED_OUT,
    Code.FILE_CHANGED,
)


class Done(NamedTuple):
    """A finished task, as the journal keeps it."""

    shard: str
    task: int
    nbytes: int
    errors: Errors

    @classmethod
    def from_journal(cls, shard: str, task: int, nbytes: int, errors: dict[str, list[float]]) -> Done:
        return cls(shard, task, nbytes, {layer: ErrorSums(*sums) for layer, sums in errors.items()})


class Work(NamedTuple):
    """What is left to write of one shard."""

    shard: Shard
    path: Path
    offsets: dict[str, int]
    dialect: str | None
    finished: set[int]  # the tasks of an earlier run

    def unfinished(self) -> Iterator[tuple[int, list[Step]]]:
        return ((number, task) for number, task in enumerate(tasks_of(self.shard.jobs)) if number not in self.finished)


class Machines(NamedTuple):
    device: str  # as it was asked for
    threads: int | None
    ray: str | None
    locations: tuple[str, ...] = ()  # of the checkpoints that they read and write


Runner = Callable[[list[Work]], Generator[Done, None, None]]  # reports each task as it ends


def run_locally(works: list[Work], *, device: str, threads: int | None) -> Generator[Done, None, None]:
    jobs = (step.job for work in works for _, task in work.unfinished() for step in task)
    wanted = sources_of(next(same) for _, same in itertools.groupby(jobs, id))  # a stack has a step for each expert
    with Workers(device, threads, wanted=wanted) as workers:
        peaks = SharedPeaks()

        def pending(work: Work) -> Iterator[_Task]:
            writer = ShardWriter(work.path, work.offsets, WRITERS.get(work.dialect or ""), peaks, workers.stopping)
            return (_Task(writer, work.shard.name, number, task) for number, task in work.unfinished())

        # File systems let one thread at a time write to a file, so neighbouring tasks go to different shards.
        yield from workers.map(_run_task, _interleaved(map(pending, works), workers.count))


class _Task(NamedTuple):
    writer: ShardWriter
    shard: str
    number: int
    steps: list[Step]


def _run_task(reader: BandReader, task: _Task) -> Done:
    return Done(task.shard, task.number, sum(step.nbytes for step in task.steps), task.writer.run(reader, task.steps))


def _interleaved[T](streams: Iterator[Iterator[T]], width: int) -> Iterator[T]:
    active = deque(itertools.islice(streams, width))
    while active:
        stream = active.popleft()
        item = next(stream, None)
        if item is None:
            active.extend(itertools.islice(streams, 1))
        else:
            active.append(stream)
            yield item


@contextmanager
def locked(staging: Staging) -> Iterator[None]:
    """Around all that uses the work folder."""
    try:
        staging.acquire()
        yield
    except CkptconvError as error:
        if error.faults[0].code in BAD_DATA:
            staging.discard()
        raise
    except OSError as error:
        raise io_failure("write", error.filename or staging.output, error) from error
    finally:
        staging.release()


def execute(
    plan: Plan,
    staging: Staging,
    runner: Runner,
    progress: Progress | None,
    refine: Callable[[list[Work]], None] | None = None,
    publish: Callable[[], None] | None = None,
) -> tuple[list[Done], int]:
    """Every task's result, and how many bytes an earlier run had already written. Call it within `locked`.

    `refine` may change the staged shards, once all is written. `publish` then sends them on, in place of a move.
    """
    layouts = {shard.name: shard.lay_out() for shard in plan.shards}
    sizes = {name: layout.size for name, layout in layouts.items()}
    entries, is_published = staging.resume(plan.fingerprint(__version__), sizes)
    done = [Done.from_journal(*entry) for entry in entries]
    resumed = sum(task.nbytes for task in done)
    if not is_published:
        works = {}
        for shard in plan.shards:
            header, offsets, size = layouts.pop(shard.name)
            create_shard(staging.folder / shard.name, header, size)
            works[shard.name] = Work(shard, staging.folder / shard.name, offsets, plan.dialect, set())
        for task in done:
            works[task.shard].finished.add(task.task)
        if resumed < plan.weight_bytes:
            staging.forget_refinement()
        done += _journalled(runner(list(works.values())), staging, progress, resumed, plan.weight_bytes)
        write_side_files(plan, staging.folder)
        if refine:
            refine(list(works.values()))
        (publish or staging.publish)()
    staging.discard()
    return sorted(done), resumed


def write_side_files(plan: Plan, folder: Path) -> None:
    digests = {name: _copy_file(file, folder / name) for name, file in plan.copies}
    index = {"metadata": {"total_size": plan.data_bytes} | record_of_copies(digests), "weight_map": plan.weight_map}
    for name, content in ((plan.index_name, encode_json(index)), *plan.documents):
        (folder / name).write_bytes(content)


def _journalled(
    results: Generator[Done, None, None], staging: Staging, progress: Progress | None, written: int, total: int
) -> list[Done]:
    done = []
    with Journal(staging) as journal, closing(results):
        if progress:
            progress(written, total)
        for task in results:
            journal.add(task.shard, task)
            done.append(task)
            written += task.nbytes
            if progress:
                progress(written, total)
    return done


def _copy_file(file: File, path: Path) -> str:
    """Returns the copy's hash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as copy:
        copy.writelines(read_chunks(file))
    return sha256(LocalFile.at(path))
