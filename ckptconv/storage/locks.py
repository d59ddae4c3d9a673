"""Keeping two runs out of one work folder, with whatever kind of lock the file system has."""

from __future__ import annotations

import errno
import fcntl
import os
import socket
from contextlib import suppress
from pathlib import Path

from ckptconv.errors import Code, refusal

_NO_LOCKS = (errno.ENOSYS, errno.ENOTSUP, errno.ENOLCK, errno.EINVAL)


def take_lock(path: Path, output: Path) -> int:
    """A descriptor, which holds the lock until it is closed."""
    lock, hint = os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "wait for it to end, or name another output"
    try:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            hint = f"wait for it to end; this file system has no locks, so if it has ended, delete {path}"
            _sign(lock)
        # The run that held it may have finished and removed this very file.
        if os.path.samestat(os.fstat(lock), os.stat(path)):
            return lock
    except (BlockingIOError, FileNotFoundError):
        pass
    except BaseException:
        os.close(lock)
        raise
    os.close(lock)
    raise refusal(Code.OUTPUT_BUSY, output, f"another ckptconv is writing {output}", hint)


def release_lock(lock: int) -> None:
    with suppress(OSError):
        os.ftruncate(lock, 0)
    os.close(lock)


def _sign(lock: int) -> None:
    """Each run adds its name, and the first that may still be alive has the lock."""
    host = f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    before = os.pread(lock, 1 << 16, 0)
    if any(_may_be_alive(line, host) for line in before.decode(errors="replace").splitlines()):
        raise BlockingIOError
    own = f"{host} {os.getpid()}\n".encode()
    fcntl.fcntl(lock, fcntl.F_SETFL, os.O_APPEND)
    os.write(lock, own)
    os.fsync(lock)
    if os.pread(lock, len(own), len(before)) != own:
        raise BlockingIOError


def _may_be_alive(line: str, host: str) -> bool:
    """Of a process on another machine, nothing is known."""
    where, _, number = line.rpartition(" ")
    return where != host or Path("/proc", number).exists()
