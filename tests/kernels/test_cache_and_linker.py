"""Compiled kernels are kept, and whatever happens to them the weights are right."""

import importlib.metadata
import os
import platform
import subprocess
import sys
import time

import build
import four_bit
import pytest
from build import FP8, P, base, fill, read, tiles, write
from oracle import assert_same_bits

from ckptconv import convert, verify
from ckptconv.kernels import cpu_cache, cpu_linker


def converts_by_compiling(source, out, cache, before="", **variables):
    program = f"{before}\nfrom ckptconv.__main__ import main\nmain()"
    command = [sys.executable, "-X", "importtime", "-c", program, "fp8-to-bf16", source, out, "--overwrite"]
    variables = os.environ | variables | {"XDG_CACHE_HOME": str(cache)}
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


def test_a_kernel_that_others_could_have_written_is_not_loaded(source, out, tmp_path):
    write(source, base(), quantization=FP8)
    assert converts_by_compiling(source, out, tmp_path, "import os; os.umask(0)")
    assert not converts_by_compiling(source, out, tmp_path)
    (kernel,) = (tmp_path / "ckptconv/kernels").iterdir()
    kernel.chmod(0o664)
    assert converts_by_compiling(source, out, tmp_path)
    assert converts_by_compiling(source, out, tmp_path, f"import os; os.geteuid = lambda: {os.geteuid() + 1}")


def test_another_numba_compiles_anew_and_old_kernels_are_pruned(source, out, tmp_path):
    folder = fill(tmp_path / "ckptconv/kernels", ["a" * 64, "b" * 64, "mine.txt"])
    for name in ("a" * 64, "mine.txt"):
        os.utime(folder / name, (time.time() - 40 * 86400,) * 2)
    assert converts_by_compiling(write(source, base(), quantization=FP8), out, tmp_path)
    assert [(folder / name).exists() for name in ("a" * 64, "b" * 64, "mine.txt")] == [False, True, True]
    assert cpu_cache._numba_release() == [f"numba-{importlib.metadata.version('numba')}.dist-info"]
    upgrade = "from ckptconv.kernels import cpu_cache; cpu_cache._numba_release = lambda: ['numba-99']"
    assert converts_by_compiling(source, out, tmp_path, upgrade)


@pytest.mark.parametrize(
    "change",
    [
        "from llvmlite import binding; del binding.JITLibraryBuilder",
        "import numba; del numba.cfunc",
        "from numba.core.cpu import CPUTargetOptions as known\n"
        "for each in known.__mro__: '_nrt' in vars(each) and delattr(each, '_nrt')",
        "import platform; platform.machine = lambda: 'riscv64'",
    ],
)
def test_it_runs_where_the_linker_cannot(source, out, tmp_path, change):
    assert converts_by_compiling(write(source, base(), quantization=FP8), out, tmp_path / "cache", change)
    assert not (tmp_path / "cache").exists()


def test_it_runs_with_nowhere_to_keep_kernels(source, out):
    assert converts_by_compiling(write(source, base(), quantization=FP8), out, os.devnull)


IN_A_CROWDED_ADDRESS_SPACE = """
import ctypes, mmap, numpy as np
from ckptconv.kernels import cpu, cpu_linker
from ckptconv.schemes import INT8, PER_ROW, Scheme, F32
libc, address, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
libc.mmap.restype, libc.munmap.argtypes = address, [address, size]
def reserve(length):
    return libc.mmap(None, size(length), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, ctypes.c_long(0))
values, codes = np.full((1, 64), -3, np.float32), np.zeros((1, 64), np.int8)
cpu_linker._linker()
base = reserve(60 << 30)
for length in 1 << 20, mmap.PAGESIZE:
    while reserve(length) > base: pass
for number in range(1, 20):
    libc.munmap(base + number * (3 << 30), 2 * mmap.PAGESIZE)
cpu.Cpu().quantize(values.view(np.int32), F32, Scheme(INT8, PER_ROW, power_of_two=True), codes)
print(*set(codes[0]))
"""


@pytest.mark.skipif("QEMU_CPU" in os.environ, reason="qemu hands out addresses in another order than the kernel")
def test_a_kernel_runs_with_its_code_and_constants_gigabytes_apart():
    for _ in ("perhaps compiled", "cached"):
        assert subprocess.check_output([sys.executable, "-c", IN_A_CROWDED_ADDRESS_SPACE], text=True) == "-96\n"


AS_POSITION_INDEPENDENT = """
import numpy as np
from llvmlite.binding import Target
from ckptconv.kernels import cpu
from ckptconv.schemes import INT8, PER_ROW, Scheme, F32
create = Target.create_target_machine
Target.create_target_machine = lambda *a, **k: create(*a, **k | {"reloc": "pic"} if "large" in k.values() else k)
values, codes = np.full((1, 64), -3, np.float32), np.zeros((1, 64), np.int8)
cpu.Cpu().quantize(values.view(np.int32), F32, Scheme(INT8, PER_ROW, power_of_two=True), codes)
print(*set(codes[0]))
"""


@pytest.mark.skipif(platform.machine() != "aarch64", reason="only there does the large code model fall short")
def test_code_that_reaches_only_4_gb_is_never_linked(tmp_path):
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    assert subprocess.check_output([sys.executable, "-c", AS_POSITION_INDEPENDENT], env=variables) == b"-96\n"
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("setting", [{"NUMBA_BOUNDSCHECK": "1"}, {"NUMBA_OPT": "0"}], ids=str)
def test_numba_set_up_for_debugging_spoils_nothing(source, out, tmp_path, setting):
    assert converts_by_compiling(write(source, base(), quantization=FP8), out, tmp_path / "cache", **setting)
    assert not (tmp_path / "cache").exists()


def test_numba_turned_off_is_named(source, out, tmp_path):
    command = [sys.executable, "-m", "ckptconv", "fp8-to-bf16", write(source, base(), quantization=FP8), out]
    variables = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "NUMBA_DISABLE_JIT": "1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    assert (done.returncode, "hint: unset NUMBA_DISABLE_JIT" in done.stderr) == (2, True)


def test_every_kind_of_loop_gives_the_same_bytes_through_the_public_api(source, out, tmp_path, monkeypatch):
    tensors, config = build.model(layers=1)
    release = write(
        tmp_path / "release", build.as_fp8(tensors), config, quantization=FP8 | {"ignored_layers": ["lm_head"]}
    )
    tuned = {name: (t + build.random(*t.shape) / 200) for name, t in build.as_float(read(release)).items()}
    write(source, tuned, config)
    four_bit.build(tmp_path / "packed", four_bit.NAMES[0])

    def outputs():
        found = []
        for start, options in (
            (source, {"like": release}),
            (release, {"to": "w8a8"}),
            (tmp_path / "packed", {"to": "bf16"}),
        ):
            convert(start, out, overwrite=True, **options)
            found.append((build.files(out), verify(out, against=start).findings))
        return found

    linked = outputs()
    monkeypatch.setattr(cpu_linker, "_loops", {})
    monkeypatch.setattr(cpu_linker, "_LINKED_MACHINES", ())
    assert outputs() == linked
