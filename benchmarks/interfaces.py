"""The section of `make bench-all` that times each command beside its Python function, on a small and a large MoE."""

import json
import shutil
import subprocess

from benchmarks.hub import small_experts
from benchmarks.timing import ckptconv, floor, heading, python, row, shard_sizes, timed

# It prints the seconds of a second call, when imports and kernels are loaded.
CALL = """
import json, shutil, sys, time, ckptconv
function, paths, options, output = json.loads(sys.argv[1])
for _ in range(2):
    shutil.rmtree(output, ignore_errors=True)
    start = time.perf_counter()
    getattr(ckptconv, function)(*paths, **options)
print(time.perf_counter() - start)
"""


def _calls(source, eight_bit, four_bit, output):
    """Each label's function, its paths and its options, and the checkpoints whose weights it reads."""
    conversions = {to: {"to": to} for to in ("w8a8", "int4", "nvfp4a16", "w4afp8", "ascend-w4a8")}
    conversions["a size"] = {"size": sum(shard_sizes(source)) * 4 // 10}
    return {
        **{f"convert to {to}": ("convert", [source, output], options, [source]) for to, options in conversions.items()},
        "convert like int4": ("convert", [source, output], {"like": four_bit}, [source]),
        "convert int4 to bf16": ("convert", [four_bit, output], {"to": "bf16"}, [four_bit]),
        "plan": ("plan", [source], {"gpu": "h100"}, []),
        "inspect for a card": ("inspect", [four_bit], {"gpu": "h100", "tp": 2}, []),
        "verify for an engine": ("verify", [four_bit], {"engine": "vllm", "gpu": "h100"}, [four_bit]),
        "verify w8a8 against": ("verify", [eight_bit], {"against": source}, [eight_bit, source]),
        "verify int4 against": ("verify", [four_bit], {"against": source}, [four_bit, source]),
        "diff": ("diff", [source, four_bit], {}, [source, four_bit]),
    }


def _seconds(bench, function, paths, options, read):
    command = ckptconv(function, *paths, *(word for name, value in options.items() for word in (f"--{name}", value)))
    exits = (0, 1) if function == "diff" else (0,)
    by_command = bench.best(command, exits=exits).seconds
    sizes = shard_sizes(bench.output)
    call = json.dumps([function, paths, options, bench.output], default=str)
    by_function = float(subprocess.check_output(python(CALL, call)))
    if not read:
        return by_command, by_function, ""
    return (
        by_command,
        by_function,
        max(bench.best(floor(read, bench.output, sizes)).seconds - bench.floor_start_up, 0.0),
    )


def interfaces(bench):
    for layers in (1, 10):
        source, eight_bit, four_bit = folders = [bench.work / name for name in ("moe", "moe-w8a8", "moe-int4")]
        small_experts(source, layers)
        for folder, to in ((eight_bit, "w8a8"), (four_bit, "int4")):
            timed(ckptconv("convert", source, folder, "--to", to))
        title = f"A MoE of {sum(shard_sizes(source)) / 1e9:.1f} GB, seconds"
        heading(title, "job", "command", "Python, once started", "floor")
        for label, call in _calls(*folders, bench.output).items():
            row(label, *_seconds(bench, *call))
        for folder in folders:
            shutil.rmtree(folder)
