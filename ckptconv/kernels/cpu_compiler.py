"""From a Numba loop to a Python function, or to an object file whose one function takes 64-bit words."""

# mypy: disable-error-code="untyped-decorator"

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import binding
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from ckptconv.errors import Code, refusal
from ckptconv.kernels import cpu_loops, cpu_rounding, cpu_search
from ckptconv.kernels.cpu_elements import Loop
from ckptconv.kernels.cpu_relocations import reaches_everywhere

_FULL_OPTIMIZATION = 3


def _loop_of(variant: tuple[object, ...]) -> Loop:
    if numba.config.DISABLE_JIT:
        hint = "unset NUMBA_DISABLE_JIT for this run"
        raise refusal(Code.BAD_OPTION, "numba", "the kernels cannot run with Numba's compiler turned off", hint)
    factory, *arguments = variant
    loop: Loop = (vars(cpu_loops) | vars(cpu_rounding) | vars(cpu_search))[str(factory)](*arguments)
    return loop


def jit_loop(variant: tuple[object, ...]) -> Loop:
    """Through Numba's public API, which compiles it anew in each run."""
    loop = _loop_of(variant)
    jitted: Loop = numba.njit(nogil=True, error_model="numpy")(lambda *arguments: loop(*arguments))
    return jitted


def compile_loop(variant: tuple[object, ...], kinds: str, name: str) -> bytes:
    """`kinds` has a NumPy type character for each array, and a dot for each integer.

    An array's word is the address of its fields in NumPy's own object.
    """
    if numba.config.BOUNDSCHECK or int(numba.config.OPT) < _FULL_OPTIMIZATION:
        raise NotImplementedError("code that is compiled for debugging needs Numba's runtime, and is not worth keeping")
    loop = _loop_of(variant)
    types = [numba.int64 if kind == "." else numba.from_dtype(np.dtype(kind))[:, ::1] for kind in kinds]

    @intrinsic
    def unpacked(_: Any, words: Any) -> Any:
        return numba.types.Tuple(types)(words), _unpack

    # Without its runtime (`_nrt`), and with no exception to raise, the code needs nothing from Numba to run.
    signature = numba.int64(numba.types.CPointer(numba.int64))
    entry = numba.cfunc(signature, error_model="numpy", _nrt=False)(lambda words: loop(*unpacked(words)))
    module = binding.parse_assembly(entry.inspect_llvm())
    module.get_function(entry.native_name).name = name
    return _object_file(module)


def _object_file(module: Any) -> bytes:
    """The linker may put code and constants any distance apart, which only the large code model reaches across."""
    triple, *cpu = cpu_target.target_context.codegen().magic_tuple()  # the host, unless NUMBA_CPU_NAME names another
    is_arm = triple.startswith("aarch64")  # there, position-independent code reaches 4 GB in any model
    machine = binding.Target.from_triple(triple).create_target_machine(
        *cpu, opt=3, reloc="static" if is_arm else "pic", codemodel="large"
    )
    code: bytes = machine.emit_object(module)
    if is_arm and not reaches_everywhere(code):
        raise NotImplementedError("this LLVM emits references that may not reach their targets")
    return code


def _unpack(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    def words_at(pointer: Any) -> Iterator[Any]:
        return (builder.load(builder.gep(pointer, [context.get_constant(numba.intp, at)])) for at in itertools.count())

    def first_words(address: Any, count: int) -> list[Any]:
        return list(itertools.islice(words_at(builder.inttoptr(address, args[0].type)), count))

    words = words_at(args[0])

    def matrix(kind: Any) -> Any:
        address, _, shape = first_words(next(words), 3)
        rows, cols = first_words(shape, 2)
        array, itemsize = context.make_array(kind)(context, builder), cols.type(kind.dtype.bitwidth // 8)
        data = builder.inttoptr(address, array.data.type)
        strides = [builder.mul(cols, itemsize), itemsize]
        context.populate_array(array, data=data, shape=[rows, cols], strides=strides, itemsize=itemsize, meminfo=None)
        return array._getvalue()

    values = [next(words) if kind == numba.int64 else matrix(kind) for kind in signature.return_type]
    return context.make_tuple(builder, signature.return_type, values)
