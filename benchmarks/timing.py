"""Timing whole processes."""

import mmap
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from ckptconv.checkpoint.workers import thread_count

ROOT = Path(__file__).resolve().parent.parent
# A child's peak memory starts from its parent's, so a small process stands between this one and what is timed.
_TIMER = """
import os, sys, time
start = time.perf_counter()
child = os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ)
_, status, usage = os.wait4(child, 0)
os.sync()
figures = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6, usage.ru_utime + usage.ru_stime
open(sys.argv[1], "w").write(" ".join(map(str, figures)))
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Timing(NamedTuple):
    seconds: float
    megabytes: float
    cpu_seconds: float = 0.0


def ckptconv(*arguments):
    return [sys.executable, "-m", "ckptconv", *arguments]


def python(code, *arguments, interpreter=sys.executable):
    return [interpreter, "-c", code, *arguments]


def set_cache(folders, *, cold):
    for path in (path for folder in folders for path in Path(folder).glob("*.safetensors")):
        with open(path, "rb", buffering=0) as file:
            if cold:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            else:
                piece = bytearray(1 << 22)
                while file.readinto(piece):
                    pass


def touch_free_memory(size):
    """A VM may hand idle pages back to its host. Whichever run met them next would pay for faulting them in."""
    size = min(size * 3 // 2 + (1 << 30), os.sysconf("SC_AVPHYS_PAGES") * mmap.PAGESIZE * 3 // 4)
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(-(-size // mmap.PAGESIZE))


def timed(command, *, output=None, sources=(), cold=False, needs=0, environment=None, exits=(0,)):
    """Wall time until the output is on disk, and peak resident memory. `needs` is the bytes that it will write."""
    if output:
        shutil.rmtree(output, ignore_errors=True)
    set_cache(sources, cold=cold)
    os.sync()
    if needs:
        touch_free_memory(needs)
    with tempfile.NamedTemporaryFile("r") as result:
        variables = os.environ | {"PYTHONPATH": str(ROOT)} | (environment or {})
        done = subprocess.run(
            [sys.executable, "-S", "-c", _TIMER, result.name, *map(str, command)],
            capture_output=True,
            text=True,
            env=variables,
        )
        if done.returncode not in exits:
            raise RuntimeError(f"{command} failed:\n{done.stdout[-1000:]}{done.stderr[-2000:]}")
        return Timing(*map(float, result.read().split()))


def shard_sizes(folder):
    return [path.stat().st_size for path in sorted(Path(folder).glob("*.safetensors"))]


def floor(sources, output=None, sizes=(), threads=None, script="floor.py"):
    script, folders = ROOT / "benchmarks" / script, ",".join(map(str, sources))
    return [sys.executable, script, thread_count(threads), folders, *([output, *sizes] if sizes else [])]


def row(*cells):
    print(
        "| " + " | ".join(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def heading(title, *columns):
    print(f"\n{title}\n")
    row(*columns)
    row(*["---"] * len(columns))
