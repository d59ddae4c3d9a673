"""`make bench-gpu`: the Triton kernels beside a copy, torch and a plain Triton kernel; then whole conversions."""

import gc
import shutil
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import triton
import triton.language as tl
from triton.testing import do_bench_cudagraph

import ckptconv
from benchmarks import checkpoints, fitting, timing
from benchmarks.headline import arguments
from benchmarks.timing import heading, row
from ckptconv.formats.catalog import FORMATS
from ckptconv.kernels.gpu import Gpu
from ckptconv.kernels.interface import Grid
from ckptconv.schemes import BF16, COLUMN_PAIRS

SHAPES = {
    "large": (18432, 7168),
    "expert": (2048, 7168),
    "small": (512, 1024),
    "ragged": (18400, 7120),
    "odd": (18400, 7167),
}


def _blocks(matrix):
    rows, cols = matrix.shape
    padded = torch.nn.functional.pad(matrix, (0, -cols % 128, 0, -rows % 128)) if rows % 128 or cols % 128 else matrix
    return padded.view(padded.shape[0] // 128, 128, -1, 128)


def _unblocked(blocks, like):
    return blocks.flatten(2).flatten(0, 1)[: like.shape[0], : like.shape[1]].contiguous()


def torch_decode(codes, scale):
    return _unblocked((_blocks(codes.float()) * scale[:, None, :, None]).bfloat16(), codes)


def torch_encode(weight):
    blocks = _blocks(weight.float())
    scale = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-30) / 448
    return _unblocked((blocks / scale).to(torch.float8_e4m3fn), weight), scale


@triton.jit
def plain_kernel(wide_ptr, codes_ptr, scale_ptr, rows, cols, ENCODE: tl.constexpr):
    """One program for each block, with the GPU's own FP8 type and fast division, and no check for NaN."""
    down, across = (
        tl.program_id(1) * 128 + tl.arange(0, 128)[:, None],
        tl.program_id(0) * 128 + tl.arange(0, 128)[None, :],
    )
    at, mask = down * cols + across, (down < rows) & (across < cols)
    scale_ptr += tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    if ENCODE:
        values = tl.load(wide_ptr + at, mask, other=0).to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(values)), 1e-30) / 448
        tl.store(scale_ptr, scale)
        tl.store(codes_ptr + at, (values / scale).to(tl.float8e4nv), mask)
    else:
        tl.store(
            wide_ptr + at, (tl.load(codes_ptr + at, mask).to(tl.float32) * tl.load(scale_ptr)).to(tl.bfloat16), mask
        )


def microseconds(function):
    function()
    return 1000 * do_bench_cudagraph(function, rep=10, return_mode="median")


def copy_time(moved_bytes):
    source = torch.randint(0, 99, (int(moved_bytes) // 8192 * 4096,), dtype=torch.int8, device="cuda")
    return microseconds(partial(source.clone().copy_, source))


def call_time(function):
    for _ in range(3):
        function()
    start = time.perf_counter()
    for _ in range(30):
        function()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / 30 * 1e6


def kernels():
    gpu, scheme = Gpu(torch.device("cuda")), FORMATS["fp8-block"].scheme
    has_fp8 = torch.cuda.get_device_capability() >= (8, 9)
    heading(
        "128x128 blocks, microseconds",
        "kernel",
        "shape",
        "ours",
        "of copy's bandwidth",
        "eager",
        "torch.compile",
        "plain Triton",
        "our Python call",
    )
    for name, shape in SHAPES.items():
        weight = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        codes, scale = ckptconv.quantize(weight)
        out, copy = torch.empty_like(weight), copy_time(3 * weight.numel())
        bits, grid = codes.view(torch.int8), Grid(scale, scheme.block)
        cases = {
            "decode": (
                partial(gpu.decode, bits, scheme.element, grid, out.view(torch.int16), BF16),
                torch_decode,
                ckptconv.dequantize,
                (codes, scale),
            ),
            "encode": (
                partial(gpu.quantize, weight.view(torch.int16), BF16, scheme, bits),
                torch_encode,
                ckptconv.quantize,
                (weight,),
            ),
        }
        for kind, (ours, eager, call, inputs) in cases.items():
            torch.compiler.reset()
            plain = partial(
                plain_kernel[scale.shape[::-1]],
                weight if kind == "encode" else out,
                codes,
                scale,
                *shape,
                kind == "encode",
            )
            others = [
                partial(eager, *inputs),
                *([partial(torch.compile(eager, dynamic=False), *inputs), plain] if has_fp8 else []),
            ]
            own, times = (
                microseconds(ours),
                [f"{microseconds(other):.1f}" for other in others] + ["no e4m3"] * (3 - len(others)),
            )
            row(
                kind,
                f"{name} {shape[0]}x{shape[1]}",
                f"{own:.1f}",
                f"{copy / own:.0%}",
                *times,
                round(call_time(partial(call, *inputs))),
            )

    heading("Other schemes at 18432x7168, share of the copy's bandwidth", "format", "decode", "encode")
    weight = torch.randn(SHAPES["large"], device="cuda", dtype=torch.bfloat16).view(torch.int16)
    codes, out = torch.empty_like(weight, dtype=torch.int8), torch.empty_like(weight)
    for name in ("fp8-block-ue8m0", "fp8-channel", "w8a8", "mxfp8", "fp8-tensor"):
        scheme = FORMATS[name].scheme_for(BF16)
        encode = partial(gpu.quantize, weight, BF16, scheme, codes)
        scales = encode()
        decode = partial(gpu.decode, codes, scheme.element, Grid(scales, scheme.block), out, BF16)
        copy = copy_time(3 * weight.numel() + scales.nbytes)
        row(name, *(f"{copy / microseconds(function):.0%}" for function in (decode, encode)))
    packed = codes[:, : codes.shape[1] // 2].contiguous()
    row(
        "unpacking 4 bits",
        f"{copy_time(1.5 * codes.numel()) / microseconds(partial(gpu.unpack, packed, COLUMN_PAIRS, codes)):.0%}",
        "",
    )


def conversions(work, repeats):
    sources = {
        "fp8": checkpoints.deepseek(work / "fp8", fp8=True),
        "bf16": checkpoints.deepseek(work / "bf16", fp8=False, moe_layers=1, experts=28),
    }
    output = work / "out"
    heading(
        "Whole conversions of 4 GB, seconds",
        "conversion",
        "CPU, process",
        "GPU, process",
        "CPU, once started",
        "GPU, once started",
        "floor",
        "GPU MB",
    )
    for kind, target in (("fp8", "bf16"), ("bf16", "fp8-block"), ("fp8", "w8a8")):
        processes, calls = [], []
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        for device in ("cpu", "cuda"):
            runs = []
            for _ in range(repeats):
                shutil.rmtree(output, ignore_errors=True)
                gc.collect()
                runs.append(ckptconv.convert(sources[kind], output, target, device=device).seconds)
            command = timing.ckptconv("convert", sources[kind], output, "--to", target, "--device", device)
            processes.append(min(timing.timed(command, output=output) for _ in range(2)).seconds)
            calls.append(min(runs))
        least = timing.timed(timing.floor([sources[kind]], output, timing.shard_sizes(output)), output=output).seconds
        row(f"{kind} to {target}", *processes, *calls, least, round((torch.cuda.max_memory_allocated() - held) / 1e6))

    heading(
        "Loading the 4 GB FP8 checkpoint onto the GPU as BF16, seconds",
        "iter_tensors(device='cuda')",
        "iter_tensors, then .cuda()",
    )
    loaders = (
        lambda: (t for _, t in ckptconv.iter_tensors(sources["fp8"], device="cuda")),
        lambda: (t.cuda() for _, t in ckptconv.iter_tensors(sources["fp8"])),
    )
    row(*(min(_drain(loader) for _ in range(repeats)) for loader in loaders))


def _drain(loader):
    start = time.perf_counter()
    for _ in loader():
        pass
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main():
    options = arguments(__doc__).parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    wanted = options.only or ("kernels", "conversions", "fitting")
    if "kernels" in wanted:
        kernels()
    if "conversions" in wanted:
        with tempfile.TemporaryDirectory(dir=options.folder) as work:
            conversions(Path(work), options.repeats)
    if "fitting" in wanted:
        with tempfile.TemporaryDirectory(dir=options.folder) as work:
            torch.cuda.reset_peak_memory_stats()
            fitting.deepseek(Path(work), "cuda")


if __name__ == "__main__":
    main()
