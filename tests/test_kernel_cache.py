"""Compiled kernels are kept, and whatever happens to them the weights are right."""

import os
import subprocess
import sys

import pytest
from build import FP8, P, base, read, tiles, write
from oracle import assert_same_bits


def converts_by_compiling(source, out, cache):
    command = [sys.executable, "-X", "importtime", "-m", "ckptconv", "fp8-to-bf16", source, out, "--overwrite"]
    variables = os.environ | {"XDG_CACHE_HOME": str(cache)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert_same_bits(read(out)[f"{P}.weight"], tiles())
    return " numba\n" in done.stderr


def test_a_kernel_is_compiled_once_and_again_if_damaged(source, out, tmp_path):
    write(source, base(), quantization=FP8)
    assert [converts_by_compiling(source, out, tmp_path / "cache") for _ in range(2)] == [True, False]
    (kernel,) = (tmp_path / "cache/ckptconv/kernels").iterdir()
    stored = bytearray(kernel.read_bytes())
    stored[200] ^= 1
    kernel.write_bytes(stored)
    assert [converts_by_compiling(source, out, tmp_path / "cache") for _ in range(2)] == [True, False]


def test_it_runs_with_nowhere_to_keep_kernels(source, out):
    assert converts_by_compiling(write(source, base(), quantization=FP8), out, os.devnull)


IN_A_CROWDED_ADDRESS_SPACE = """
import ctypes, mmap, numpy as np
from ckptconv.kernels import cpu, cpu_cache
from ckptconv.schemes import INT8, PER_ROW, Scheme, F32
libc, address, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
libc.mmap.restype, libc.munmap.argtypes = address, [address, size]
def reserve(length):
    return libc.mmap(None, size(length), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, ctypes.c_long(0))
values, codes = np.full((1, 64), -3, np.float32), np.zeros((1, 64), np.int8)
cpu_cache._linker()
base = reserve(60 << 30)
for length in 1 << 20, mmap.PAGESIZE:
    while reserve(length) > base: pass
for number in range(1, 20):
    libc.munmap(base + number * (3 << 30), 2 * mmap.PAGESIZE)
cpu.Cpu().quantize(values.view(np.int32), F32, Scheme(INT8, PER_ROW, power_of_two=True), codes)
print(*set(codes[0]))
"""


def test_a_kernel_runs_with_its_code_and_constants_gigabytes_apart():
    for _ in ("perhaps compiled", "cached"):
        assert subprocess.check_output([sys.executable, "-c", IN_A_CROWDED_ADDRESS_SPACE], text=True) == "-96\n"


@pytest.mark.parametrize(
    "setting", [{"NUMBA_BOUNDSCHECK": "1"}, {"NUMBA_OPT": "0"}, {"NUMBA_DISABLE_JIT": "1"}], ids=str
)
def test_numba_set_up_for_debugging_is_named_and_spoils_nothing(source, out, tmp_path, setting):
    command = [sys.executable, "-m", "ckptconv", "fp8-to-bf16", write(source, base(), quantization=FP8), out]
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")} | setting
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert (done.returncode, "hint: unset NUMBA" in done.stderr, (tmp_path / "cache").exists()) == (2, True, False)
