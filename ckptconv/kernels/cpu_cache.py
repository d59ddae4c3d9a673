"""Calling the CPU's loops, whose machine code is kept on disk.

Numba's own cache would do, but importing Numba and loading from it doubles the start-up time and memory of a
conversion. So Numba is imported only to compile, and a later run links the object file with llvmlite alone.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ckptconv.kernels.interface import HostArray
from ckptconv.storage.staging import write_whole

_SOURCES = ("cpu_compiler", "cpu_elements", "cpu_loops", "cpu_rounding", "cpu_tiles", "interface", "../schemes")
_ENTRY = "entry"
_BRIEF_ELEMENTS = 1 << 15  # a loop over fewer ends sooner than the GIL can change hands
_DIGEST_BYTES = 32

Variant = tuple[object, ...]  # the name of a factory in `cpu_loops` or `cpu_rounding`, and its arguments


class _Loop(NamedTuple):
    holding_gil: Callable[[bytes], int]
    releasing_gil: Callable[[bytes], int]
    library: object  # which unloads the code when it is dropped


_linking = threading.Lock()
_linked: dict[tuple[Variant, str], _Loop] = {}


def run(variant: Variant, data: HostArray, *others: HostArray | int) -> int:
    """Call a loop on contiguous 2-D arrays and integers."""
    words, kinds = [], ""
    for argument in (data, *others):
        if isinstance(argument, int):
            words.append(argument)
            kinds += "."
        else:
            assert argument.flags.c_contiguous and argument.ndim == 2
            words += (argument.ctypes.data, *argument.shape)
            kinds += argument.dtype.char
    key = variant, kinds
    loop = _linked.get(key)
    if loop is None:
        with _linking:
            loop = _linked[key] = _linked.get(key) or _link(*key)
    call = loop.holding_gil if data.size < _BRIEF_ELEMENTS else loop.releasing_gil
    return call(struct.pack(f"{len(words)}q", *words))


def _link(variant: Variant, kinds: str) -> _Loop:
    from llvmlite import binding

    name = hashlib.sha256(_toolchain() + repr((variant, kinds)).encode()).hexdigest()
    path = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ckptconv", "kernels", name)
    code = cached = _load(path)
    if code is None:
        from ckptconv.kernels.cpu_compiler import compile_loop

        code = compile_loop(variant, kinds, _ENTRY)
    builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(_ENTRY)
    library = builder.link(_linker(), name)
    if cached is None:
        with suppress(OSError):  # with nowhere to keep it, the next run compiles again
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, hashlib.sha256(code).digest() + code)
    signature, address = (ctypes.c_int64, ctypes.c_char_p), library[_ENTRY]
    return _Loop(ctypes.PYFUNCTYPE(*signature)(address), ctypes.CFUNCTYPE(*signature)(address), library)


def _load(path: Path) -> bytes | None:
    """A damaged file counts as absent: running it could give wrong weights."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return code if hashlib.sha256(code).digest() == digest else None


@functools.cache
def _toolchain() -> bytes:
    """All that the machine code depends on. Machines with different CPUs may share one home folder."""
    import llvmlite
    from llvmlite import binding

    cpu = binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    overrides = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_CPU_"))
    sources = b"".join((Path(__file__).parent / f"{name}.py").read_bytes() for name in _SOURCES)
    return hashlib.sha256(sources + repr((llvmlite.__version__, cpu, overrides)).encode()).digest()


@functools.cache
def _linker() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler()
