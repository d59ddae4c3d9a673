"""The sections of `make bench-all` on what one core does, and on how much of that other cores must wait for."""

import shutil
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import ckptconv as library
from benchmarks.timing import ckptconv, heading, row, timed
from ckptconv.formats.catalog import FORMATS
from ckptconv.kernels.cpu import Cpu
from ckptconv.kernels.interface import Grid, Scaled
from ckptconv.schemes import BF16, DEFAULT_BLOCK, E4M3

BAND, ROUNDS = (128, 7168), 200
PROFILED = (("fp8", "w8a8"), ("fp8", "bf16"), ("bf16", "w8a8"), ("bf16", "fp8-block"), ("fp8", "int4"))


def rate(call):
    times = []
    for _ in range(ROUNDS):
        start = time.thread_time()
        call()
        times.append(time.thread_time() - start)
    return np.prod(BAND) / np.median(times) / 1e9


def kernels(_):
    heading("Quantizing one band on one core, G weights a second", "target", "from block FP8", "from BF16")
    weight = torch.randn(BAND, generator=torch.Generator().manual_seed(0)).bfloat16()
    codes, scale = library.quantize(weight, "fp8-block")
    bands = [
        (codes.view(torch.int8).numpy(), Scaled(E4M3, Grid(scale.numpy(), DEFAULT_BLOCK))),
        (weight.view(torch.int16).numpy(), BF16),
    ]
    device, out = Cpu(), np.empty(BAND, np.int8)
    for name in ("w8a8", "fp8-channel", "fp8-block-ue8m0", "mxfp8"):
        row(name, *(rate(partial(device.quantize, *band, FORMATS[name].scheme_for(BF16), out)) for band in bands))


def gil(bench, sources):
    """On one thread, so that none waits. Start-up and planning are left out."""

    def samples(command, *options):
        shutil.rmtree(bench.output, ignore_errors=True)
        profiler = Path(sys.executable).with_name("py-spy"), "record", "--nonblocking", "-r", "500", "-f", "raw"
        stacks = bench.work / "stacks"
        # Its status is not checked: it fails if its child has ended when it looks.
        subprocess.run([*profiler, *options, "-o", stacks, "--", *command], capture_output=True)
        lines = stacks.read_text(errors="replace").splitlines()
        stacks.unlink()
        return sum(int(line.split()[-1]) for line in lines if "_run_task" in line and "_link " not in line)

    heading("Time under the GIL, by py-spy", "conversion", "share of the tasks' time")
    for kind, target in PROFILED:
        command = ckptconv("convert", sources[kind], bench.output, "--to", target, "--threads", "1")
        timed(command, output=bench.output)
        row(f"{kind} to {target}", f"{samples(command, '--gil') / samples(command):.1%}")
