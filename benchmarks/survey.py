"""`make bench-all`: every streaming path beside its floor, on shapes that nothing was tuned to; then growth."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks import checkpoints
from benchmarks.headline import Bench, arguments
from benchmarks.timing import ckptconv, floor, heading, python, row, timed
from ckptconv.formats.catalog import FORMATS
from ckptconv.storage.headers import Tensor

SHAPE, COUNT = (4864, 4608), 40  # 0.9 G weights
STACK = {"leaf": "mlp.experts.gate_up_proj"}
TRANSPOSED = STACK | {"config": {"model_type": "qwen3_vl_moe"}}
SHAPES = {
    "odd widths, 3001x5003": ((3001, 5003), 60, {}),
    "very narrow, 2,000,000x48": ((2_000_000, 48), 9, {}),
    "very wide, 200x1,500,000": ((200, 1_500_000), 3, {}),
    "9,000 small, 256x384": ((256, 384), 9000, {}),
    "stacked experts": ((48, 1536, 3072), 4, STACK),
    "transposed experts": ((48, 3072, 1536), 4, TRANSPOSED),
}
# Each prints the seconds that it took once imports and kernels were loaded.
API = """
import sys, time, pathlib, torch, ckptconv
from safetensors import safe_open
def pairs(folder):
    for shard in sorted(pathlib.Path(folder).glob("*.safetensors")):
        with safe_open(shard, "pt") as file:
            yield from ((name, file.get_tensor(name)) for name in file.offset_keys())
def eager(folder):
    scales = {}
    for name, tensor in pairs(folder):
        if name.endswith("_inv"):
            scales[name] = tensor
        else:
            scale = scales[name + "_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
            yield (tensor.float() * scale).bfloat16()
def copies(folder):
    import numpy
    return (numpy.concatenate([t.view(torch.int8).numpy()] * 2) for _, t in pairs(folder))
def stream(folder):
    return ckptconv.dequantize_stream(pairs(folder))
ways = {"iter_tensors": ckptconv.iter_tensors, "dequantize_stream": stream, "eager": eager, "copies": copies}
for folder in sys.argv[2:]:
    start = time.perf_counter()
    for _ in ways[sys.argv[1]](folder): pass
print(time.perf_counter() - start)
"""


def case(bench, name, source, *options, cold=False, start_up=0.0):
    ours, least = bench.beside_floor(source, *options, cold=cold)
    row(name, ours.seconds, round(ours.megabytes), least, f"{(ours.seconds - start_up) / least:.2f}x")


def four_bit(folder, kind):
    rows, cols = SHAPE
    group, packed, scale = {"mxfp4": (32, "U8", "U8"), "nvfp4": (16, "U8", "F8_E4M3"), "int4": (32, "I32", "BF16")}[
        kind
    ]
    parts = {
        "weight_packed": (packed, (rows, cols // (8 if packed == "I32" else 2))),
        "weight_scale": (scale, (rows, cols // group)),
    }
    parts |= {"weight_global_scale": ("F32", (1,))} if kind == "nvfp4" else {}
    tensors = [
        Tensor(f"model.layers.{n}.mlp.down_proj.{suffix}", *layout)
        for n in range(COUNT)
        for suffix, layout in parts.items()
    ]
    weights = {"num_bits": 4, "type": "int" if kind == "int4" else "float", "strategy": "group", "group_size": group}
    settings = {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
    }
    return checkpoints.write(folder, tensors, {"quantization_config": settings})


def formats(bench, sources, start_up):
    heading("Formats, 0.9 G weights", "conversion", "ours, s", "MB", "floor, s", "over floor")
    dynamic = [name for name, found in FORMATS.items() if not found.dynamic]
    pairs = [
        *(("bf16", name) for name in ("fp16", *dynamic)),
        *(("fp8", name) for name in ("bf16", "fp16", "fp32", *dynamic[:6])),
    ]
    for kind, target in pairs:
        case(bench, f"{kind} to {target}", sources[kind], "--to", target, start_up=start_up)
    case(bench, "bf16, --like fp8", sources["bf16"], "--like", sources["fp8"], start_up=start_up)
    case(bench, "fp8 to bf16, one thread", sources["fp8"], "--to", "bf16", "--threads", 1, start_up=start_up)
    case(bench, "fp8 to bf16, cold cache", sources["fp8"], "--to", "bf16", cold=True, start_up=start_up)
    other = bench.work / "other"
    for kind in ("w8a8", "mxfp8", "ascend-w8a8-dynamic", "mxfp4", "nvfp4", "int4"):
        if kind in FORMATS:
            subprocess.run(ckptconv("convert", sources["bf16"], other, "--to", kind), check=True, capture_output=True)
        else:
            four_bit(other, kind)
        case(bench, f"{kind} to bf16", other, "--to", "bf16", start_up=start_up)
        shutil.rmtree(other)


def shapes(bench, start_up):
    heading("Shapes, 0.9 G weights", "conversion", "ours, s", "MB", "floor, s", "over floor")
    for name, (shape, count, options) in SHAPES.items():
        for fp8, targets in ((True, ["bf16"]), (False, ["fp8-block", "w8a8"])):
            source = checkpoints.repeated(bench.work / "shaped", shape, count, fp8=fp8, **options)
            for target in targets:
                case(bench, f"{name}: to {target}", source, "--to", target, start_up=start_up)
            shutil.rmtree(source)


def reading(bench, sources):
    source = sources["fp8"]
    heading("Reading, 0.9 G FP8 weights", "path", "s", "MB")
    commands = {
        "inspect --scales": ckptconv("inspect", source, "--scales"),
        "inspect --html": ckptconv("inspect", source, "--html", bench.work / "page.html"),
        "verify": ckptconv("verify", source),
        "reading every byte": floor([source]),
    }
    for name, command in commands.items():
        best = min(timed(command, sources=[source]) for _ in range(bench.repeats))
        row(name, best.seconds, round(best.megabytes))
    labels = {"copies": "floor: copying as many bytes into new arrays", "eager": "torch eager"}
    for way in ("iter_tensors", "dequantize_stream", "copies", "eager"):
        command = python(API, way, bench.tiny[True], source)
        row(labels.get(way, way), min(float(subprocess.check_output(command)) for _ in range(bench.repeats)), "")


def growth(bench):
    heading("Growth, FP8 to w8a8", "source", "GB written", "s", "MB", "s for each GB")
    sources = {
        "the 4 GB benchmark": lambda folder: checkpoints.deepseek(folder, fp8=True),
        "ten times that": lambda folder: checkpoints.deepseek(
            folder, fp8=True, dense_layers=10, moe_layers=20, sparse=True
        ),
        "one 8 GB tensor": lambda folder: checkpoints.repeated(folder, (1 << 18, 1 << 15), 1, fp8=True, sparse=True),
        "20,000 small tensors": lambda folder: checkpoints.repeated(folder, (64, 64), 10_000, fp8=True),
        "200,000 small tensors": lambda folder: checkpoints.repeated(folder, (64, 64), 100_000, fp8=True),
    }
    for name, make in sources.items():
        source = make(bench.work / "grown")
        plan = json.loads(
            subprocess.check_output(
                ckptconv("convert", source, bench.work / "unused", "--to", "w8a8", "--dry-run", "--json")
            )
        )
        size = plan["bytes_written"] / 1e9
        if plan["bytes_written"] > plan["bytes_free"]:
            row(name, size, "no room", "", "")
        else:
            found = timed(ckptconv("convert", source, bench.output, "--to", "w8a8"), output=bench.output)
            row(name, size, found.seconds, round(found.megabytes), found.seconds / size)
            shutil.rmtree(bench.output)
        shutil.rmtree(source)


def cluster(bench):
    heading("Ray on this machine, with nothing to convert", "shards", "s")
    for count in (1, 401):
        source = checkpoints.repeated(bench.work / f"shards-{count}", (64, 64), count, fp8=True)
        command = ckptconv("fp8-to-bf16", source, bench.output, "--max-shard-size", 1, "--ray", "local")
        row(count, min(timed(command, output=bench.output) for _ in range(bench.repeats)).seconds)


def calibration_memory(bench):
    import build  # the tests' small models

    heading("Peak memory of calibrate, 512 tokens", "model", "layers", "checkpoint, MB", "peak, MB")
    for kind, options in {"dense": {"size": 8192}, "MoE": {"size": 1024, "experts": 8}}.items():
        for layers in (2, 12):
            source = build.write(bench.work / "model", *build.model(hidden=2048, layers=layers, **options))
            found = timed(
                ckptconv(
                    "calibrate",
                    source,
                    bench.work / "calibration",
                    "--text",
                    build.with_tokenizer(source),
                    "--max-tokens",
                    512,
                )
            )
            row(kind, layers, round((source / "model.safetensors").stat().st_size / 1e6), round(found.megabytes))
            shutil.rmtree(source)


def main():
    options = arguments(__doc__).parse_args()
    wanted = options.only or ("formats", "reading", "shapes", "growth", "cluster", "calibration")
    with tempfile.TemporaryDirectory(dir=options.folder) as work:
        bench = Bench(Path(work), options.repeats)
        start_up = bench.start_up(True, "--to", "bf16")
        print(f"Start-up, taken off each ratio: {start_up:.2f} s")
        if {"formats", "reading"} & set(wanted):
            sources = {
                kind: checkpoints.repeated(bench.work / kind, SHAPE, COUNT, fp8=kind == "fp8")
                for kind in ("fp8", "bf16")
            }
        sections = {
            "formats": lambda: formats(bench, sources, start_up),
            "reading": lambda: reading(bench, sources),
            "shapes": lambda: shapes(bench, start_up),
            "growth": lambda: growth(bench),
            "cluster": lambda: cluster(bench),
            "calibration": lambda: calibration_memory(bench),
        }
        for name in wanted:
            sections[name]()


if __name__ == "__main__":
    main()
