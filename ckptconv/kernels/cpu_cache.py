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
from typing import Any

from ckptconv.kernels.interface import HostArray
from ckptconv.storage.staging import write_whole

_SOURCES = ("cpu_compiler.py", "cpu_elements.py", "cpu_loops.py", "cpu_tiles.py", "../schemes.py")
_ENTRY = "entry"
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)  # a call releases the GIL
_DIGEST_BYTES = 32

Variant = tuple[object, ...]  # the name of a factory in `cpu_loops`, and its arguments
_linking = threading.Lock()
_linked: dict[tuple[Variant, str], Callable[[bytes], int]] = {}


def run(variant: Variant, *arguments: HostArray | int) -> int:
    """Call a loop on integers and contiguous 2-D arrays."""
    words, kinds = [], ""
    for argument in arguments:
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
    return loop(struct.pack(f"{len(words)}q", *words))


def _link(variant: Variant, kinds: str) -> Callable[[bytes], int]:
    from llvmlite import binding

    name = hashlib.sha256(_toolchain() + repr((variant, kinds)).encode()).hexdigest()
    path = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ckptconv", "kernels", name)
    code = _load(path)
    if code is None:
        from ckptconv.kernels.cpu_compiler import compile_loop

        code = compile_loop(variant, kinds, _ENTRY)
        with suppress(OSError):  # with nowhere to keep it, the next run compiles again
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, hashlib.sha256(code).digest() + code)
    builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(_ENTRY)
    library = builder.link(_linker(), name)
    loop: Any = _SIGNATURE(library[_ENTRY])
    loop.library = library  # which unloads the code when it is dropped
    return loop  # type: ignore[no-any-return]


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
    sources = b"".join((Path(__file__).parent / name).read_bytes() for name in _SOURCES)
    return hashlib.sha256(sources + repr((llvmlite.__version__, cpu, overrides)).encode()).digest()


@functools.cache
def _linker() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler()
