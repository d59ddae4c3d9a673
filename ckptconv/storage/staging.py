"""Output that appears whole or not at all, and work that survives a kill.

A run writes into a hidden work folder beside the output (inside it, if it is a mount point):

    lock      held by the one run that may use the folder
    journal   the plan's fingerprint, then a JSON line for each task whose bytes are on disk
    new/      the checkpoint being written
    old/      what `--overwrite` replaces, moved here only once `new/` is whole
    cleared   says that the output holds nothing old any more
"""

from __future__ import annotations

import fcntl
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ckptconv.errors import refusal
from ckptconv.storage.files import write_at

WORK_SUFFIX = ".ckptconv-partial"


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_whole(path: Path, data: bytes) -> None:
    """Replace a small file in one step."""
    partial = path.with_name(f".{path.name}.{os.getpid()}{WORK_SUFFIX}")
    try:
        partial.write_bytes(data)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _stays_in_place(output: Path) -> bool:
    """Whether the folder itself cannot, or should not, be renamed."""
    if not output.is_dir():
        return False
    with open("/proc/self/mounts" if os.path.exists("/proc/self/mounts") else os.devnull, "rb") as mounts:
        # `ismount` misses a bind mount from the same file system.
        bound = any(line.split()[1] == os.fsencode(output).replace(b" ", rb"\040") for line in mounts)
    return bound or os.path.ismount(output) or output == Path.cwd() or not os.access(output.parent, os.W_OK)


class Staging:
    def __init__(self, output: Path, *, overwrite: bool) -> None:
        self.output = output
        self._overwrite = overwrite
        self._in_place = (output / WORK_SUFFIX).exists() or _stays_in_place(output)
        self._work = output / WORK_SUFFIX if self._in_place else output.with_name(f".{output.name}{WORK_SUFFIX}")
        self.folder = self._work / "new"
        self._journal = self._work / "journal"
        self._cleared = self._work / "cleared"
        self._lock: int | None = None

    def _present(self) -> list[Path]:
        return [path for path in self.output.iterdir() if path != self._work] if self.output.is_dir() else []

    @property
    def is_publishing(self) -> bool:
        """Whether an earlier run had written everything, and was killed while moving it into place."""
        return self._cleared.exists() or (self._work / "old").exists()

    def check_vacant(self) -> None:
        if self.output.exists() and not self.output.is_dir():
            raise refusal("output-exists", self.output, f"{self.output} is a file", "name a folder for the output")
        if not self._overwrite and any(path.name != "lost+found" for path in self._present()):
            hint = "name a new folder, or pass --overwrite to replace this one"
            raise refusal("output-exists", self.output, f"{self.output} is not empty", hint)
        present = [path for path in self._present() if path.name != "lost+found"]
        is_checkpoint = self.is_publishing or any(path.suffix in (".safetensors", ".bin") for path in present)
        if not is_checkpoint and any(path.is_dir() for path in present):  # such as the folder of all one's models
            message = f"{self.output} holds folders and no checkpoint, so --overwrite will not delete it"
            raise refusal("output-exists", self.output, message, "name a folder inside it, or remove it yourself")

    def free_bytes(self) -> int:
        """The room on the output's disk, counting what an earlier try already holds."""
        existing = next(path for path in (self._work, *self._work.parents) if path.exists())
        held = sum(path.stat().st_blocks * 512 for path in self.folder.rglob("*")) if self.folder.is_dir() else 0
        return shutil.disk_usage(existing).free + held

    def acquire(self) -> None:
        if not self._work.exists():
            self.check_vacant()
        self._work.mkdir(parents=True, exist_ok=True)
        lock = os.open(self._work / "lock", os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The run that held it may have finished and removed this very file.
            ours = os.path.samestat(os.fstat(lock), os.stat(self._work / "lock"))
        except (BlockingIOError, FileNotFoundError):
            ours = False
        if not ours:
            os.close(lock)
            message = f"another ckptconv is writing {self.output}"
            raise refusal("output-busy", self.output, message, "wait for it to end, or name another output")
        self._lock = lock

    def release(self) -> None:
        if self._lock is not None:
            # A journal of one line has no finished task, so nothing is worth keeping.
            if not (self.is_publishing or (self._journal.exists() and self._journal.read_bytes().count(b"\n") > 1)):
                self.discard()
            os.close(self._lock)
            self._lock = None

    def resume(self, fingerprint: str, sizes: dict[str, int]) -> tuple[list[Any], bool]:
        """The journal's entries for this very plan, and whether its output is already published."""
        lines = self._journal.read_bytes().split(b"\n")[:-1] if self._journal.exists() else []
        same_plan = lines[:1] == [fingerprint.encode()]
        entries = []
        for line in lines[1:] if same_plan else ():
            try:
                entries.append(json.loads(line))
            except ValueError:  # cut short by a power failure
                break
        if self.is_publishing:
            self._move_into_place()
            if same_plan and _has_sizes(self.output, sizes):
                return entries, True
            self._empty()
        self.check_vacant()
        if not (same_plan and _has_sizes(self.folder, sizes)):
            self._empty()
            entries = []
        self.folder.mkdir(exist_ok=True)
        write_whole(self._journal, fingerprint.encode() + b"\n" + _lines(entries))
        return entries, False

    def create(self, name: str, header: bytes, size: int) -> None:
        """Make a shard at its full size, keeping what an earlier try wrote."""
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            write_at(descriptor, 0, header)
            os.ftruncate(descriptor, size)
        finally:
            os.close(descriptor)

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
        self.check_vacant()
        (self._work / "old").mkdir()
        sync(self._work)
        self._move_into_place()

    def _move_into_place(self) -> None:
        """Each step can be repeated, so a later run finishes what a killed one began."""
        old = self._work / "old"
        if not self._cleared.exists():
            self.check_vacant()
            if self._in_place:  # config.json goes first and comes last: without it nothing loads the folder
                for path in sorted(self._present(), key=lambda path: path.name != "config.json"):
                    if path.name != "lost+found":
                        path.rename(old / path.name)
            elif self.output.exists():
                shutil.copymode(self.output, self.folder)
                self.output.rename(old / "output")
            self._cleared.touch()
            sync(self._work)
        if self.folder.exists() and self._in_place:
            for path in sorted(self.folder.iterdir(), key=lambda path: path.name == "config.json"):
                path.rename(self.output / path.name)
        elif self.folder.exists():
            self.folder.rename(self.output)
        sync(self.output if self._in_place else self.output.parent)

    def _empty(self) -> None:
        # The journal outlives the slow removals, so a kill during them still resumes to "done".
        for folder in (self._work / "old", self.folder):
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


def _lines(entries: list[Any]) -> bytes:
    return b"".join(json.dumps(entry).encode() + b"\n" for entry in entries)
