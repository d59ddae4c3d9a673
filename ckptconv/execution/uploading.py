"""Running a plan into an object store. Each shard is written to a local disk, sent while the next is, and deleted."""

from __future__ import annotations

import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from ckptconv import __version__
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.execution.run import (
    BAD_DATA,
    Done,
    Machines,
    Progress,
    Runner,
    Work,
    execute,
    run_locally,
    write_side_files,
)
from ckptconv.planning.plan import Plan
from ckptconv.storage.files import Location, io_failure, local_path
from ckptconv.storage.staging import Staging, create_shard
from ckptconv.storage.stopping import stopped_by
from ckptconv.storage.uploading import Store, Upload

_SHARDS_IN_FLIGHT = 2


def work_folder(store: Store, named: Location | None) -> Path:
    """Not the temporary folder, which may be in memory, and which a restart would empty of a half-done fit."""
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ckptconv", "uploads")
    home = local_path(usual if named is None else named).resolve()
    return home / f"ckptconv-{hashlib.sha256(os.fsencode(str(store))).hexdigest()[:16]}"


def bytes_in_flight(plan: Plan) -> int:
    """A fit needs all shards at once."""
    sizes = sorted(sum(tensor.nbytes for tensor in shard.tensors) for shard in plan.shards)
    return plan.output_bytes - (0 if plan.text else sum(sizes[:-_SHARDS_IN_FLIGHT]))


def upload_of(plan: Plan, store: Store, *, overwrite: bool) -> Upload:
    return Upload(store, plan.fingerprint(__version__), plan.incoming.files, overwrite=overwrite)


def execute_by_upload(
    plan: Plan,
    staging: Staging,
    upload: Upload,
    runner: Runner,
    machines: Machines,
    progress: Progress | None,
    refine: Callable[[list[Work]], None] | None,
) -> tuple[list[Done], int]:
    """As `execute`, with `staging` for the local work."""
    shards = {shard.name for shard in plan.shards}
    sent = upload.begin(keeps_shards=refine is None)  # a fit on another machine would give other bytes
    with _tidied(upload):
        if refine:
            return execute(plan, staging, runner, progress, refine, lambda: upload.finish(staging.folder, shards))
        done = [Done.from_journal(*entry) for entries in sent.values() for entry in entries]
        written = resumed = sum(task.nbytes for task in done)
        staging.start_afresh()
        works = [
            Work(it, staging.folder / it.name, {}, plan.dialect, set()) for it in plan.shards if it.name not in sent
        ]
        with closing(_on_ray(works, upload, machines) if machines.ray else _here(works, upload, runner)) as results:
            for task in results:
                done.append(task)
                written += task.nbytes
                if progress:
                    progress(written, plan.weight_bytes)
        write_side_files(plan, staging.folder)
        upload.finish(staging.folder, shards)
    staging.discard()
    return sorted(done), resumed


@contextmanager
def _tidied(upload: Upload) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if isinstance(error, CkptconvError) and error.faults[0].code in BAD_DATA:
            upload.abandon()
        else:
            upload.break_off()
        raise


def _created(work: Work) -> Work:
    header, offsets, size = work.shard.lay_out()
    create_shard(work.path, header, size)
    return work._replace(offsets=offsets)


def _here(works: list[Work], upload: Upload, runner: Runner) -> Generator[Done, None, None]:
    stopping, sending = threading.Event(), list[Future[None]]()

    def send(work: Work, results: list[Done]) -> None:
        with stopped_by(stopping):
            upload.send(work.shard.name, work.path, results)
        work.path.unlink()

    with ThreadPoolExecutor(_SHARDS_IN_FLIGHT) as pool:
        try:
            for work in works:
                if len(sending) == _SHARDS_IN_FLIGHT:
                    sending.pop(0).result()
                results = []
                with closing(runner([_created(work)])) as tasks:
                    for task in tasks:
                        results.append(task)
                        yield task
                sending.append(pool.submit(send, work, results))
            for future in sending:
                future.result()
        finally:
            stopping.set()


def _on_ray(works: list[Work], upload: Upload, machines: Machines) -> Generator[Done, None, None]:
    from ckptconv.execution.cluster import shared_among_workers

    if machines.ray and works:
        sender = partial(_write_and_send, upload)
        with shared_among_workers(sender, works, machines, shares_output=False) as run:
            for results in run(works):
                yield from results


def _write_and_send(upload: Upload, work: Work, device: str, threads: int) -> list[Done]:
    """On a machine of the cluster, which needs no folder in common with the others."""
    if not upload.is_begun:
        place, hint = str(upload.store), "give every node the same mount, or the same endpoint"
        raise refusal(Code.CLUSTER, place, f"a node of the cluster does not see this run's {place}", hint)
    try:
        with tempfile.TemporaryDirectory(prefix="ckptconv-") as folder:
            own = _created(work._replace(path=Path(folder, "shard")))
            results = list(run_locally([own], device=device, threads=threads))
            upload.send(work.shard.name, own.path, results)
    except OSError as error:
        raise io_failure("write", error.filename or work.shard.name, error) from error
    return results
