"""The CPU's compiled loops, kept on disk."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import re
import stat
import time
from contextlib import suppress
from pathlib import Path

from ckptconv.storage.staging import write_whole

_LOOPS = ("cpu_elements", "cpu_loops", "cpu_rounding", "cpu_search", "cpu_tiles")
_SOURCES = (*_LOOPS, "cpu_compiler", "interface", "search", "../schemes")
_NAME = re.compile("[0-9a-f]{64}")
_DIGEST_BYTES = 32
_UNUSED_SECONDS = 30 * 24 * 3600


def path_of(key: object) -> Path:
    name = hashlib.sha256(_toolchain() + repr(key).encode()).hexdigest()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ckptconv", "kernels", name)


def load(path: Path) -> bytes | None:
    """The file is code that will run, so one that is damaged, or that another user could have written, is absent."""
    try:
        with path.open("rb") as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
                return None
            digest, code = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    return code if _digest(path, code) == digest else None


def keep(path: Path, code: bytes) -> None:
    with suppress(OSError):  # with nowhere to keep it, the next run compiles again
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_whole(path, _digest(path, code) + code, mode=0o600)
        _prune(path.parent)


def _digest(path: Path, code: bytes) -> bytes:
    """It covers the name, so that one loop cannot stand in for another."""
    return hashlib.sha256(path.name.encode() + code).digest()


@functools.cache  # once a run is enough
def _prune(folder: Path) -> None:
    """Each upgrade leaves a set of loops that nothing will load again."""
    for path in folder.iterdir():
        status = path.lstat()
        is_ours = _NAME.fullmatch(path.name) and stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
        if is_ours and max(status.st_atime, status.st_mtime) < time.time() - _UNUSED_SECONDS:
            path.unlink(missing_ok=True)


@functools.cache
def _toolchain() -> bytes:
    """All that the machine code depends on. Machines with different CPUs may share one home folder."""
    import llvmlite
    from llvmlite import binding

    cpu = binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    overrides = sorted((name, value) for name, value in os.environ.items() if name.startswith("NUMBA_CPU_"))
    sources = b"".join((Path(__file__).parent / f"{name}.py").read_bytes() for name in _SOURCES)
    return hashlib.sha256(sources + repr((_numba_release(), llvmlite.__version__, cpu, overrides)).encode()).digest()


def _numba_release() -> list[str]:
    """The name of its installer's record, which holds its version. `importlib.metadata` would add to each start-up."""
    spec = importlib.util.find_spec("numba")
    packages = Path(spec.origin).parent.parent if spec and spec.origin else None
    return sorted(record.name for record in packages.glob("numba-*-info")) if packages else []
