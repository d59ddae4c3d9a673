"""Compiled kernels are kept, and whatever happens to them the weights are right."""

import os
import subprocess
import sys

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
