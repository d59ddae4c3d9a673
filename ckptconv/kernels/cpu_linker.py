"""Calling the CPU's loops.

Numba's own cache would do, but importing Numba and loading from it doubles the start-up time and memory of a
conversion. So Numba is imported only to compile, and a later run links the object file with llvmlite alone. That
leans on Numba's internals, so wherever it fails, the same loops run through Numba's public API.
"""

from __future__ import annotations

import ctypes
import functools
import platform
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ckptconv.kernels import cpu_cache
from ckptconv.kernels.interface import HostArray

_ENTRY = "entry"
_OBJECT_HEADER = object.__basicsize__
_BRIEF_ELEMENTS = 1 << 15  # a loop over fewer ends sooner than the GIL can change hands
# Elsewhere, as on macOS's "arm64", LLVM may abort on the code model, which cannot be caught.
_LINKED_MACHINES = ("x86_64", "AMD64", "aarch64")

Variant = tuple[object, ...]  # the name of a factory in `cpu_loops`, `cpu_rounding` or `cpu_search`, and its arguments


class _Linked(NamedTuple):
    holding_gil: Callable[[bytes], int]
    releasing_gil: Callable[[bytes], int]
    library: object  # which unloads the code when it is dropped


_loading = threading.Lock()
_loops: dict[tuple[Variant, str], _Linked | Callable[..., int]] = {}


def run(variant: Variant, data: HostArray, *others: HostArray | int) -> int:
    """Call a loop on contiguous 2-D arrays and integers."""
    words, kinds = [], ""
    for argument in (data, *others):
        if isinstance(argument, int):
            words.append(argument)
            kinds += "."
        else:
            assert type(argument) is np.ndarray and argument.flags.c_contiguous and argument.ndim == 2
            words.append(id(argument) + _OBJECT_HEADER)  # NumPy takes longer to give an address than a short loop runs
            kinds += argument.dtype.char
    key = variant, kinds
    loop = _loops.get(key)
    if loop is None:
        with _loading:
            loop = _loops[key] = _loops.get(key) or _load(variant, kinds)
    if not isinstance(loop, _Linked):
        return int(loop(data, *others))
    call = loop.holding_gil if data.size < _BRIEF_ELEMENTS else loop.releasing_gil
    return call(struct.pack(f"{len(words)}q", *words))


def _load(variant: Variant, kinds: str) -> _Linked | Callable[..., int]:
    if platform.machine() in _LINKED_MACHINES and _has_known_layout():
        with suppress(Exception):  # a fault of the loop itself is raised again below
            return _link(variant, kinds)
    from ckptconv.kernels.cpu_compiler import jit_loop

    return jit_loop(variant)


def _has_known_layout() -> bool:
    """Whether an array's fields start as NumPy's C interface says: its data, its rank, and then its shape."""
    probe = np.empty((3, 5))
    data, _, shape = (ctypes.c_size_t * 3).from_address(id(probe) + _OBJECT_HEADER)
    return data == probe.ctypes.data and tuple((ctypes.c_size_t * 2).from_address(shape)) == probe.shape


def _link(variant: Variant, kinds: str) -> _Linked:
    from llvmlite import binding

    path = cpu_cache.path_of((variant, kinds))
    code = cached = cpu_cache.load(path)
    if code is None:
        from ckptconv.kernels.cpu_compiler import compile_loop

        code = compile_loop(variant, kinds, _ENTRY)
    builder = binding.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(_ENTRY)
    library = builder.link(_linker(), path.name)
    if cached is None:
        cpu_cache.keep(path, code)
    signature, address = (ctypes.c_int64, ctypes.c_char_p), library[_ENTRY]
    return _Linked(ctypes.PYFUNCTYPE(*signature)(address), ctypes.CFUNCTYPE(*signature)(address), library)


@functools.cache
def _linker() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler()
