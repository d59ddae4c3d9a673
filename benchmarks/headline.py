"""`make bench`: the main conversions beside their peers and the floor, then start-up, headers and verify."""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

from benchmarks import checkpoints
from benchmarks.peers import MSE, peer_command
from benchmarks.timing import ckptconv, floor, heading, python, row, shard_sizes, timed

SECTIONS = ("four-bit", "conversions", "start-up")
FLOORS = ("floor.py", "plain_floor.py")
BESIDE_THE_PEER = (("fp8", "int4"), ("bf16", "int4"), ("bf16", "nvfp4a16"))
FROM_PYTHON = "import sys, ckptconv; ckptconv.convert(*sys.argv[1:], 'bf16')"


class Bench:
    def __init__(self, work, repeats, peers):
        self.work, self.repeats, self.peers, self.output = work, repeats, peers, work / "out"
        self.tiny = {fp8: checkpoints.repeated(work / f"tiny-{fp8}", (256, 2048), 1, fp8=fp8) for fp8 in (True, False)}
        self.start_up = self.best(ckptconv("fp8-to-bf16", self.tiny[True], self.output), 5).seconds
        self.floor_start_up = self.best(floor([self.tiny[True]]), 5).seconds
        print(f"Start-up, taken off each ratio to the floor: {self.start_up:.2f} s")

    def best(self, command, repeats=None, **settings):
        return min(timed(command, output=self.output, **settings) for _ in range(repeats or self.repeats))

    def compare(self, name, source, *options, pair=None, cold=False, threads=None, weights=None):
        """One row: the best of alternating runs of ours and both floors, and one run of any peer for `pair`."""
        ours, floors, settings = [], [], {"output": self.output, "sources": [source], "cold": cold}
        command = ckptconv("convert", source, self.output, *options, *(("--threads", threads) if threads else ()))
        timed(command, **settings)  # compiles its kernels
        sizes = shard_sizes(self.output)
        settings["needs"] = sum(sizes)
        for _ in range(self.repeats):
            ours.append(timed(command, **settings))
            floors += [timed(floor([source], self.output, sizes, threads, script), **settings) for script in FLOORS]
        best, least = min(ours), min(floors).seconds - self.floor_start_up
        cells = [""] * 3
        if theirs := pair and peer_command(source, self.output, *pair, self.peers, **weights or {}):
            peer = timed(theirs, **settings | {"needs": 2 * sum(sizes) + sum(shard_sizes(source))})
            cells = [peer.seconds, round(peer.megabytes), f"{peer.seconds / best.seconds:.1f}x"]
        shutil.rmtree(self.output)
        row(name, best.seconds, round(best.megabytes), least, f"{(best.seconds - self.start_up) / least:.2f}x", *cells)
        return best.seconds

    def compare_reading(self, name, arguments, folders, *, cold=False, exits=(0,)):
        """One row: a command that only reads, less its own time on a tiny model, beside reading every byte."""
        small = dict.fromkeys(folders, self.tiny[True])
        start_up = self.best(ckptconv(*(small.get(argument, argument) for argument in arguments))).seconds
        commands = ckptconv(*arguments), floor(folders)
        runs = [
            [timed(command, sources=folders, cold=cold, exits=exits) for command in commands]
            for _ in range(self.repeats)
        ]
        ours, least = map(min, zip(*runs, strict=True))
        reading = least.seconds - self.floor_start_up
        row(name, ours.seconds, round(ours.megabytes), start_up, reading, f"{(ours.seconds - start_up) / reading:.2f}x")


def conversion_heading(title):
    heading(title, "conversion", "ours, s", "MB", "floor, s", "over floor", "peer, s", "MB", "faster than peer")


def reading_heading(title):
    heading(title, "command", "ours, s", "MB", "start-up, s", "reading, s", "over reading")


def sources(bench):
    checkpoints.deepseek(bench.work / "fp8", fp8=True)
    checkpoints.deepseek(bench.work / "bf16", fp8=False, moe_layers=1, experts=28)


def conversions(bench):
    conversion_heading("Conversions of 4 GB")
    for kind, target in (("fp8", "bf16"), ("fp8", "w8a8"), ("bf16", "fp8-block"), ("bf16", "w8a8")):
        bench.compare(f"{kind} to {target}", bench.work / kind, "--to", target, pair=(kind, target))


def four_bit(bench):
    """A rule gives every linear 4 bits, as the peer does. Its MSE observer is too slow for more than a small source."""
    conversion_heading("To 4 bits, with the search on, beside the peer's plain rounding")
    eight_bit = bench.compare("fp8 to w8a8", bench.work / "fp8", "--to", "w8a8")
    times = {}
    for kind, target in (*BESIDE_THE_PEER, ("fp8", "nvfp4a16"), ("fp8", "mxfp4")):
        options = "--to", target, "--rule", f"*={target}"
        pair = (kind, target) if (kind, target) in BESIDE_THE_PEER else None
        times[kind, target] = bench.compare(f"{kind} to {target}", bench.work / kind, *options, pair=pair)
    for target in ("w4afp8", "ascend-w4a8"):
        times["fp8", target] = bench.compare(f"fp8 to {target}", bench.work / "fp8", "--to", target)
    ratios = (f"{target} {seconds / eight_bit:.1f}x" for (kind, target), seconds in times.items() if kind == "fp8")
    print(f"\nOver fp8 to w8a8: {', '.join(ratios)}")
    small = checkpoints.repeated(bench.work / "small", (2048, 7168), 4, fp8=False, shard_bytes=1 << 26)
    conversion_heading("0.1 GB, beside the peer's MSE observer")
    for target in ("int4", "nvfp4a16"):
        bench.compare(f"bf16 to {target}", small, "--to", target, pair=("bf16", target), weights=MSE)


def verification(bench):
    source, converted = bench.work / "bf16", bench.work / "converted"
    subprocess.run(ckptconv("convert", source, converted, "--to", "fp8-block"), check=True, capture_output=True)
    reading_heading("From a cold cache")
    bench.compare_reading("verify", ["verify", converted], [converted], cold=True)
    bench.compare_reading(
        "verify --against", ["verify", converted, "--against", source], [converted, source], cold=True
    )


def start_up(bench):
    large, output = checkpoints.full_deepseek_headers(bench.work / "headers"), bench.output
    heading("Start-up, and headers of 90,000 tensors in 163 shards", "command", "s", "MB")
    commands = {
        "--help": ["--help"],
        "fp8-to-bf16 of a 1 MB model": ["fp8-to-bf16", bench.tiny[True], output],
        "inspect": ["inspect", large],
        "fp8-to-bf16 --dry-run": ["fp8-to-bf16", large, output, "--dry-run"],
        "convert --to w8a8 --dry-run": ["convert", large, output, "--to", "w8a8", "--dry-run"],
        "plan --gpu h100 --cards 8": ["plan", large, "--gpu", "h100", "--cards", 8],
        "convert --size 400GB --dry-run": ["convert", large, output, "--size", "400GB", "--dry-run"],
        "verify --headers-only": ["verify", large, "--headers-only"],
    }
    for name, arguments in commands.items():
        best = bench.best(ckptconv(*arguments), 5)
        row(name, best.seconds, round(best.megabytes))
    for name, command in {
        "ckptconv.convert of that 1 MB model": python(FROM_PYTHON, bench.tiny[True], output),
        "compressed-tensors on it": peer_command(bench.tiny[True], output, "fp8", "bf16", None),
    }.items():
        best = bench.best(command)
        row(name, best.seconds, round(best.megabytes))
    for target in ("bf16", "w8a8"):
        with tempfile.TemporaryDirectory() as cache:
            command = ckptconv("convert", bench.tiny[True], output, "--to", target)
            first = bench.best(command, 1, environment={"XDG_CACHE_HOME": cache})
        row(f"first run, no kernel cache, --to {target}", first.seconds, round(first.megabytes))


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--folder", help="where to work, and so which disk to time; it needs 20 GB")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", help="a Python that has llm-compressor")
    parser.add_argument("--only", nargs="*", help="run only these sections")
    return parser


def main():
    parser = arguments(__doc__)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as work:
        bench, wanted = Bench(Path(work), options.repeats, options.peers), options.only or SECTIONS
        if set(wanted) != {"start-up"}:
            sources(bench)
        if "four-bit" in wanted:
            four_bit(bench)
        if "conversions" in wanted:
            conversions(bench)
            verification(bench)
        if "start-up" in wanted:
            start_up(bench)


if __name__ == "__main__":
    main()
