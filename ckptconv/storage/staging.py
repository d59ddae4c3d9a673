"""Output that appears whole or not at all, and work that survives a kill.

A new output is written in a hidden work folder beside it, and published by one rename. An output folder that exists is
filled instead, from a work folder inside it, so that its files inherit its group, ACLs and striping. The work folder
holds:

    lock      held by the one run that may use the folder
    journal   the plan's fingerprint, then a checksum and a JSON value for each task whose bytes are on disk
    new/      the checkpoint being written
    scratch/  what `--text` has measured, and in `refinement/`, how far it has fitted `new/`
    old/      the files that `--overwrite` replaces, moved here only once `new/` is whole
    cleared   says that the output holds none of those any more
"""

from __future__ import annotations

import errno
import json
import os
import shutil
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ckptconv.errors import Code, refusal
from ckptconv.storage.files import write_at
from ckptconv.storage.locks import release_lock, take_lock
from ckptconv.storage.occupants import Incoming, Occupants, check_writable, holds_checkpoint, is_vacant, occupants_of

WORK_SUFFIX = ".ckptconv-partial"
CONFIGS = ("config.json", "params.json")
_NOT_OFFERED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK, errno.EBADF, errno.EPERM, errno.EACCES)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if not (error.errno in _NOT_OFFERED and path.is_dir()):
            raise
    finally:
        os.close(descriptor)


def write_whole(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Replace a small file in one step."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{WORK_SUFFIX}")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def create_shard(path: Path, header: bytes, size: int) -> None:
    """At its full size, keeping what an earlier try wrote."""
    path.parent.mkdir(exist_ok=True)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        write_at(descriptor, 0, header)
        os.ftruncate(descriptor, size)
    finally:
        os.close(descriptor)


class Staging:
    def __init__(self, output: Path, incoming: Incoming, *, overwrite: bool) -> None:
        self.output = output
        self.incoming, self._overwrite = incoming, overwrite
        beside = output.parent / f".{output.name}{WORK_SUFFIX}"
        self._work = output / WORK_SUFFIX if os.path.isdir(output) and not os.path.exists(beside) else beside
        self.folder = self._work / "new"
        self.scratch = self._work / "scratch"
        self.refinement = self.scratch / "refinement"
        self._old = self._work / "old"
        self._journal = self._work / "journal"
        self._cleared = self._work / "cleared"
        self._lock: int | None = None

    @property
    def is_publishing(self) -> bool:
        """Whether an earlier run had written everything, and was killed while moving it into place."""
        return self._cleared.exists() or self._old.exists()

    def occupants(self) -> Occupants:
        """What publishing would replace and keep. Raises if it may not, or could not, be done."""
        if self.output.exists() and not self.output.is_dir():
            raise refusal(Code.OUTPUT_EXISTS, self.output, f"{self.output} is a file", "name a folder for the output")
        check_writable(self.output)
        if not is_vacant(self.output):
            if not (self.is_publishing or holds_checkpoint(self.output)):
                message = f"{self.output} is not empty, and holds no checkpoint for --overwrite to replace"
                raise refusal(Code.OUTPUT_EXISTS, self.output, message, "name a new or empty folder")
            if not self._overwrite:
                hint = "name a new folder, or pass --overwrite to replace the checkpoint in this one"
                raise refusal(Code.OUTPUT_EXISTS, self.output, f"{self.output} is not empty", hint)
        return occupants_of(self.output, self.incoming)

    def free_bytes(self) -> int | None:
        """The room on the output's disk, counting what an earlier try already holds. Some file systems do not say."""
        existing = next(path for path in (self._work, *self._work.parents) if path.exists())
        held = sum(path.stat().st_blocks * 512 for folder in (self.folder, self.scratch) for path in folder.rglob("*"))
        free = shutil.disk_usage(existing).free
        return free + held if free else None  # a disk that is really full refuses the first write

    def acquire(self) -> None:
        self._work.mkdir(parents=True, exist_ok=True)
        self._lock = take_lock(self._work / "lock", self.output)
        self._rehearse_publishing()

    def _rehearse_publishing(self) -> None:
        """Some file systems take every write, and then refuse the rename that would end hours of work."""
        probe = self._work / "probe"
        probe.write_bytes(b"")
        try:
            probe.rename((self.output if self.output.is_dir() else self._work) / f".probe{WORK_SUFFIX}").unlink()
        except OSError as error:
            message = f"cannot move files into {self.output}: {error.strerror}"
            hint = "name a folder on another file system, or the object store behind this one, as s3://bucket/folder"
            raise refusal(Code.IO_ERROR, self.output, message, hint) from error
        sync(self._work)

    def release(self) -> None:
        if self._lock is not None:
            # A journal of one line has no finished task, so nothing is worth keeping.
            if not (self.is_publishing or (self._journal.exists() and self._journal.read_bytes().count(b"\n") > 1)):
                self.discard()
            release_lock(self._lock)
            self._lock = None

    def resume(self, fingerprint: str, sizes: dict[str, int]) -> tuple[list[Any], bool]:
        """The journal's entries for this very plan, and whether its output is already published."""
        lines = self._journal.read_bytes().split(b"\n")[:-1] if self._journal.exists() else []
        same_plan = lines[:1] == [fingerprint.encode()]
        entries = []
        for line in lines[1:] if same_plan else ():
            checksum, _, text = line.partition(b" ")
            if checksum == _checksum(text):  # else a power failure or another program wrote it, so do that task again
                entries.append(json.loads(text))
        if self.is_publishing:
            self._move_into_place()
            if same_plan and _has_sizes(self.output, sizes):
                return entries, True
            self._empty()
        self.occupants()
        if not (same_plan and _has_sizes(self.folder, sizes)):
            self._empty()
            entries = []
        self.folder.mkdir(exist_ok=True)
        write_whole(self._journal, fingerprint.encode() + b"\n" + _lines(entries))
        return entries, False

    def start_afresh(self) -> None:
        self._empty()
        self.folder.mkdir()

    def forget_refinement(self) -> None:
        """Before a task is run again, since that writes plain codes over any fitted ones."""
        if self.refinement.exists():
            forgotten = self.scratch / "forgotten"
            shutil.rmtree(forgotten, ignore_errors=True)
            self.refinement.rename(forgotten)  # all at once, or a kill could leave a part to carry on from
            sync(self.scratch)
            shutil.rmtree(forgotten)

    def record(self, entries: list[Any], written: Iterable[str]) -> None:
        """Journal finished tasks, once the files that they wrote are on disk."""
        for name in written:
            sync(self.folder / name)
        with open(self._journal, "ab") as journal:
            journal.write(_lines(entries))
        sync(self._journal)

    def publish(self) -> None:
        for path in (*self.folder.rglob("*"), self.folder):
            sync(path)
        self.occupants()
        self._old.mkdir()
        sync(self._work)
        self._move_into_place()

    def _move_into_place(self) -> None:
        """Each step can be repeated, so a later run finishes what a killed one began."""
        if not self._cleared.exists():
            self._clear()
        if self.folder.exists() and not self.output.exists():
            with suppress(OSError):  # some file systems rename only files
                self.folder.rename(self.output)
            if not self.folder.exists():
                sync(self.output.parent)
                return
        # config.json comes last: without it nothing loads the folder.
        names = sorted(_files_under(self.folder), key=lambda name: name in CONFIGS)
        if taken := [self.output / name for name in names if os.path.lexists(self.output / name)]:
            message = f"{taken[0]} appeared while a stopped run was moving its output into place"
            raise refusal(Code.OUTPUT_EXISTS, taken[0], message, f"move it away, or delete {self._work} to give up")
        _move(names, self.folder, self.output)

    def _clear(self) -> None:
        found = self.occupants()
        try:
            _move(found.replaced, self.output, self._old)
        except OSError:  # the old checkpoint goes back, and the new one waits for the next run
            _move(sorted(_files_under(self._old), key=lambda name: name in CONFIGS), self._old, self.output)
            shutil.rmtree(self._old)
            raise
        for parent in {(self.output / name).parent for name in _files_under(self._old)} - {self.output}:
            with suppress(OSError):  # it stays if anything else is in it
                parent.rmdir()
        for name in found.kept:
            (self.folder / name).unlink(missing_ok=True)
        self._cleared.write_bytes(b"")
        sync(self._work)

    def _empty(self) -> None:
        # The journal outlives the slow removals, so a kill during them still resumes to "done".
        for folder in (self._old, self.folder):
            if folder.exists():
                shutil.rmtree(folder)
        self._journal.unlink(missing_ok=True)
        self._cleared.unlink(missing_ok=True)

    def discard(self) -> None:
        if self._work.exists():
            self._empty()
            shutil.rmtree(self._work, ignore_errors=True)  # NFS keeps an open lock file until it is closed


def _has_sizes(folder: Path, sizes: dict[str, int]) -> bool:
    return all((folder / name).is_file() and (folder / name).stat().st_size == size for name, size in sizes.items())


def _files_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()]


def _move(names: list[str], origin: Path, destination: Path) -> None:
    for name in names:
        (destination / name).parent.mkdir(parents=True, exist_ok=True)
        (origin / name).rename(destination / name)
    for folder in {destination / parent for name in names for parent in Path(name).parents}:
        sync(folder)


def _checksum(text: bytes) -> bytes:
    return b"%08x" % zlib.crc32(text)


def _lines(entries: list[Any]) -> bytes:
    texts = (json.dumps(entry).encode() for entry in entries)
    return b"".join(b"%s %s\n" % (_checksum(text), text) for text in texts)
