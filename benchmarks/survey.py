"""`make bench-all`: every streaming path beside its floor, on shapes that nothing was tuned to; then growth."""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks import checkpoints, cores, handed_over
from benchmarks.headline import Bench, arguments, conversion_heading, reading_heading
from benchmarks.interfaces import interfaces
from benchmarks.timing import ckptconv, heading, python, row, shard_sizes, timed, touch_free_memory
from ckptconv.formats.catalog import FORMATS

SHAPE, COUNT = (4864, 4608), 40  # 0.9 G weights
STACK = {"leaf": "mlp.experts.gate_up_proj"}
TRANSPOSED = STACK | {"config": {"model_type": "qwen3_vl_moe"}}
SHAPES = {
    "odd widths, 3001x5003": ((3001, 5003), 60, {}),
    "very narrow, 2,000,000x48": ((2_000_000, 48), 9, {}),
    "wide, 8192x28672": ((8192, 28672), 4, {}),
    "very wide, 200x1,500,000": ((200, 1_500_000), 3, {}),
    "860 small experts, 512x2048": ((512, 2048), 860, {}),
    "9,000 tiny, 256x384": ((256, 384), 9000, {}),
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
def convert(folder):
    return [ckptconv.convert(folder, sys.argv[2], "bf16", overwrite=True)]
ways = {"iter_tensors": ckptconv.iter_tensors, "dequantize_stream": stream}
ways |= {"convert": convert, "eager": eager, "copies": copies}
for folder in sys.argv[3:]:
    start = time.perf_counter()
    for _ in ways[sys.argv[1]](folder): pass
print(time.perf_counter() - start)
"""


def formats(bench, sources):
    conversion_heading("Formats, 0.9 G weights")
    dynamic = [name for name, found in FORMATS.items() if not found.dynamic and name != "w4afp8"]  # that needs experts
    from_fp8 = ("bf16", "fp16", "fp32", *(name for name in dynamic if name not in ("ascend-w8a16", "ascend-mxfp8")))
    for kind, targets in {"bf16": ("fp16", *dynamic), "fp8": from_fp8}.items():
        for target in targets:
            bench.compare(f"{kind} to {target}", sources[kind], "--to", target, pair=(kind, target))
    bench.compare("bf16, --like fp8", sources["bf16"], "--like", sources["fp8"])
    bench.compare("fp8 to bf16, one thread", sources["fp8"], "--to", "bf16", threads=1)
    other = bench.work / "other"
    subprocess.run(ckptconv("fp8-to-bf16", sources["fp8"], other), check=True, capture_output=True)
    for label in ("decoded fp8", "lightly tuned fp8"):
        bench.compare(f"{label}, --like fp8", other, "--like", sources["fp8"])
        bench.compare(f"{label} to fp8-block", other, "--to", "fp8-block")
        checkpoints.tune_lightly(other)
    shutil.rmtree(other)
    for kind in ("w8a8", "mxfp8", "ascend-w8a8-dynamic", "mxfp4", "nvfp4a16", "int4"):
        subprocess.run(ckptconv("convert", sources["bf16"], other, "--to", kind), check=True, capture_output=True)
        bench.compare(f"{kind} to bf16", other, "--to", "bf16", pair=(kind, "bf16"))
        shutil.rmtree(other)


def cold(bench, sources):
    conversion_heading("From a cold cache, 0.9 G weights")
    for kind, target in (("fp8", "bf16"), ("fp8", "w8a8"), ("fp8", "fp8-tensor"), ("bf16", "mxfp8")):
        bench.compare(f"{kind} to {target}", sources[kind], "--to", target, cold=True)


def shapes(bench):
    conversion_heading("Shapes, 0.9 G weights")
    for name, (shape, count, options) in SHAPES.items():
        for kind, targets in {"fp8": ["bf16"], "bf16": ["fp8-block", "w8a8"]}.items():
            source = checkpoints.repeated(bench.work / "shaped", shape, count, fp8=kind == "fp8", **options)
            for target in targets:
                pair = (kind, target) if "small experts" in name else None
                bench.compare(f"{name}: to {target}", source, "--to", target, pair=pair)
            shutil.rmtree(source)


def reading(bench, sources):
    source, converted = sources["fp8"], bench.work / "converted"
    subprocess.run(ckptconv("convert", sources["bf16"], converted, "--to", "w8a8"), check=True, capture_output=True)
    reading_heading("Reading, 0.9 G weights")
    bench.compare_reading("inspect --scales", ["inspect", source, "--scales"], [source])
    bench.compare_reading("inspect --html", ["inspect", source, "--html", bench.work / "page.html"], [source])
    bench.compare_reading("verify", ["verify", source], [source])
    against = ["verify", converted, "--against", sources["bf16"]]
    bench.compare_reading("verify --against", against, [converted, sources["bf16"]])
    shutil.rmtree(converted)
    heading("From Python, once started, 0.9 G FP8 weights to BF16", "function", "s")
    labels = {"copies": "floor: copying as many bytes into new arrays", "eager": "torch eager"}
    for way in ("convert", "iter_tensors", "dequantize_stream", "copies", "eager"):
        times = []
        for _ in range(bench.repeats):
            shutil.rmtree(bench.output, ignore_errors=True)
            touch_free_memory(2 * sum(shard_sizes(source)))
            times.append(float(subprocess.check_output(python(API, way, bench.output, bench.tiny[True], source))))
        row(labels.get(way, way), min(times))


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
    heading("Peak memory of calibrate, one small layer", "tokens", "peak, MB")
    source = build.write(bench.work / "model", *build.model(layers=1))
    text = build.with_tokenizer(source)
    text.write_text(text.read_text() * 1500)
    for tokens in (8192, 1_000_000):
        command = ckptconv("calibrate", source, bench.work / "calibration", "--text", text, "--max-tokens", tokens)
        row(f"{tokens:,}", round(timed(command).megabytes))


def fitting_memory(bench):
    import build

    heading("convert --to int4 --text, with a hidden size of 512", "model", "layers", "tokens", "s", "peak, MB")
    for kind, options in {"dense": {"size": 1024}, "MoE": {"size": 256, "experts": 8}}.items():
        for layers, tokens in ((2, 8192), (20, 8192), (2, 81920)):
            source = build.write(bench.work / "model", *build.model(hidden=512, layers=layers, **options))
            text = "--text", build.with_tokenizer(source, tokens), "--max-tokens", tokens
            found = timed(ckptconv("convert", source, bench.output, "--to", "int4", *text), output=bench.output)
            row(kind, layers, f"{tokens:,}", found.seconds, round(found.megabytes))
            shutil.rmtree(source)


def main():
    options = arguments(__doc__).parse_args()
    with_sources = {"formats": formats, "cold": cold, "reading": reading, "gil": cores.gil}
    with_sources |= {
        name: getattr(handed_over, name) for name in ("adapters", "stream", "other_sources", "differences")
    }
    others = {
        "kernels": cores.kernels,
        "interfaces": interfaces,
        "shapes": shapes,
        "growth": growth,
        "cluster": cluster,
        "calibration": calibration_memory,
        "fitting": fitting_memory,
    }
    wanted = options.only or [*with_sources, *others]
    with tempfile.TemporaryDirectory(dir=options.folder) as work:
        bench = Bench(Path(work), options.repeats, options.peers)
        kinds = ("fp8", "bf16") if with_sources.keys() & wanted else ()
        sources = {kind: checkpoints.repeated(bench.work / kind, SHAPE, COUNT, fp8=kind == "fp8") for kind in kinds}
        for name in wanted:
            if name in with_sources:
                with_sources[name](bench, sources)
            else:
                others[name](bench)


if __name__ == "__main__":
    main()
