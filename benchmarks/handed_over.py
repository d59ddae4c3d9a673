"""The sections of `make bench-all` on adapters, streams, training output, other tools' formats and `diff`."""

import json
import shutil
import subprocess
import time

import torch

import ckptconv as library
from benchmarks import checkpoints
from benchmarks.headline import conversion_heading, reading_heading
from benchmarks.timing import ckptconv, heading, python, row, timed
from ckptconv.storage.headers import Tensor

SHAPE, COUNT, GROUP = (4864, 4608), 40, 128
LINEARS = [f"model.layers.{number}.mlp.down_proj" for number in range(COUNT)]
SAVE = """
import sys, torch, ckptconv, torch.distributed.checkpoint as dcp
tensors = dict(ckptconv.iter_tensors(sys.argv[1]))
dcp.save(tensors, checkpoint_id=sys.argv[2]) if sys.argv[3] == "DCP" else torch.save(tensors, sys.argv[2] + "/model.pt")
"""


def adapter(folder, rank, *, dora=False):
    rows, cols = SHAPE
    shapes = {"lora_A.weight": (rank, cols), "lora_B.weight": (rows, rank)} | (
        {"lora_magnitude_vector": (rows,)} if dora else {}
    )
    tensors = [
        Tensor(f"base_model.model.{name}.{part}", "BF16", shape) for name in LINEARS for part, shape in shapes.items()
    ]
    checkpoints.write(folder, tensors, {})
    next(folder.glob("*.safetensors")).rename(folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank / 8, "use_dora": dora}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


def adapters(bench, sources):
    heading(
        "Merging a LoRA into every linear, 0.9 G weights", "conversion", "adapter", "s", "MB", "without it, s", "ratio"
    )
    fp8, kinds = sources["fp8"], {"rank 16": (16, False), "rank 128": (128, False), "DoRA, rank 16": (16, True)}
    folders = {label: adapter(bench.work / label, rank, dora=dora) for label, (rank, dora) in kinds.items()}
    for name, source, options, labels in (
        ("fp8, --like itself", fp8, ("--like", fp8), kinds),
        ("fp8 to w8a8", fp8, ("--to", "w8a8"), ["rank 16"]),
        ("bf16 to bf16", sources["bf16"], ("--to", "bf16"), ["rank 16"]),
    ):
        command = ckptconv("convert", source, bench.output, *options)

        def best(*more, command=command):
            return min(timed([*command, *more], output=bench.output) for _ in range(bench.repeats))

        plain = best().seconds
        for label in labels:
            found = best("--adapter", folders[label])
            row(name, label, found.seconds, round(found.megabytes), plain, f"{found.seconds / plain:.2f}x")


def eager(weights):
    for name, weight in weights.items():
        blocks = weight.float().unflatten(0, (-1, 128)).unflatten(2, (-1, 128))
        scale = blocks.abs().amax((1, 3), keepdim=True).clamp_min(1e-30) / 448
        yield name, (blocks / scale).to(torch.float8_e4m3fn).view(weight.shape)
        yield f"{name}_scale_inv", scale[:, 0, :, 0]


def stream(bench, sources):
    def seconds(run):
        start = time.perf_counter()
        for _ in run():
            pass
        return time.perf_counter() - start

    heading(
        "quantize_stream to block FP8 on the CPU, 0.9 G weights", "weights", "s", "eager torch, s", "faster than it"
    )
    library.convert(sources["bf16"], release := bench.work / "release", "fp8-block")
    library.convert(release, tuned := bench.work / "tuned", "bf16")
    checkpoints.tune_lightly(tuned)
    for label, folder in (("ordinary", sources["bf16"]), ("lightly tuned from the release", tuned)):
        weights = dict(library.iter_tensors(folder))
        ours = min(seconds(lambda it=weights: library.quantize_stream(it, like=release)) for _ in range(bench.repeats))
        theirs = min(seconds(lambda it=weights: eager(it)) for _ in range(2))
        row(label, ours, theirs, f"{theirs / ours:.1f}x")
    for folder in (release, tuned):
        shutil.rmtree(folder)


def other_sources(bench, sources):
    conversion_heading("Other sources, 0.9 G weights")
    (rows, cols), folder = SHAPE, bench.work / "other"
    for method, packed in (("awq", (cols, rows // 8)), ("gptq", (cols // 8, rows))):
        parts = {
            "qweight": ("I32", packed),
            "qzeros": ("I32", (cols // GROUP, rows // 8)),
            "scales": ("BF16", (cols // GROUP, rows)),
        }
        settings = {"quant_method": method, "bits": 4, "group_size": GROUP, "sym": False}
        tensors = [Tensor(f"{name}.{part}", *form) for name in LINEARS for part, form in parts.items()]
        checkpoints.write(folder, tensors, {"quantization_config": settings})
        for target in ("bf16", "int4"):
            bench.compare(f"{method} to {target}", folder, "--to", target)
        shutil.rmtree(folder)
    heading("Training output to w8a8, 0.9 G weights", "source", "s", "MB")
    for kind in ("safetensors", "pickle", "DCP"):
        folder.mkdir()
        if kind != "safetensors":
            subprocess.run(python(SAVE, sources["bf16"], folder, kind), check=True, capture_output=True)
        command = ckptconv(
            "convert", sources["bf16"] if kind == "safetensors" else folder, bench.output, "--to", "w8a8"
        )
        found = min(timed(command, output=bench.output) for _ in range(bench.repeats))
        row(kind, found.seconds, round(found.megabytes))
        shutil.rmtree(folder)


def differences(bench, sources):
    reading_heading("diff, 0.9 G weights in each")
    checkpoints.tune_lightly(tuned := shutil.copytree(sources["bf16"], bench.work / "tuned"))
    same = shutil.copytree(sources["fp8"], bench.work / "same")
    for label, pair in (
        ("fp8 and its copy", (sources["fp8"], same)),
        ("bf16 and a fine-tune", (sources["bf16"], tuned)),
        ("bf16 and fp8", (sources["bf16"], sources["fp8"])),
    ):
        bench.compare_reading(label, ["diff", *pair], pair, exits=(0, 1))
    for folder in (tuned, same):
        shutil.rmtree(folder)
