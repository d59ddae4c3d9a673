"""`make bench`: the main conversions beside their peers and the floor, then start-up, headers and verify."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import checkpoints
from benchmarks.timing import ckptconv, floor, heading, python, row, shard_sizes, timed

_IGNORED = '["lm_head", "re:.*embed.*", r"re:.*\\.gate$"]'
COMPRESSED_TENSORS = """
import sys
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer, convert_checkpoint
converter = FP8BlockDequantizer(targets=["re:.*_proj(_with_mqa)?$"])
convert_checkpoint(sys.argv[1], sys.argv[2], converter=converter, max_workers=int(sys.argv[3]))
"""
LLM_COMPRESSOR = f"""
import sys
from compressed_tensors.entrypoints.convert import FP8BlockDequantizer
from llmcompressor import model_free_ptq
converter = FP8BlockDequantizer(targets=["re:.*_proj(_with_mqa)?$"]) if sys.argv[5] == "fp8" else None
options = dict(ignore={_IGNORED}, max_workers=int(sys.argv[3]), device="cpu", converter=converter)
model_free_ptq(sys.argv[1], sys.argv[2], sys.argv[4], **options)
"""
PEER_WORKERS = 2


class Bench:
    def __init__(self, work, repeats):
        self.work, self.repeats, self.output = work, repeats, work / "out"
        self.tiny = {fp8: checkpoints.repeated(work / f"tiny-{fp8}", (256, 2048), 1, fp8=fp8) for fp8 in (True, False)}

    def start_up(self, fp8, *options):
        return min(
            timed(ckptconv("convert", self.tiny[fp8], self.output, *options), output=self.output) for _ in range(4)
        ).seconds

    def beside_floor(self, source, *options, cold=False):
        """The best of alternating runs of ours and the floor, whose own start-up is taken off."""
        ours, floors, settings = [], [], {"output": self.output, "sources": [source], "cold": cold}
        for _ in range(self.repeats):
            ours.append(timed(ckptconv("convert", source, self.output, *options), **settings))
            floors.append(timed(floor([source], self.output, shard_sizes(self.output)), **settings))
        shutil.rmtree(self.output)
        return min(ours), min(floors).seconds - self.floor_start_up()

    def floor_start_up(self):
        return min(timed(floor([self.tiny[True]])) for _ in range(2)).seconds


def conversions(bench, peers):
    work = bench.work
    heading(
        "Conversions",
        "conversion",
        "ours, s",
        "MB",
        "floor, s",
        "over floor",
        "peer, s",
        "MB",
        "faster than peer",
        "floor faster than peer",
    )
    cases = [
        ("fp8", "bf16", None),
        ("fp8", "w8a8", "W8A8"),
        ("bf16", "fp8-block", "FP8_BLOCK"),
        ("bf16", "w8a8", "W8A8"),
    ]
    for kind, target, preset in cases:
        source = work / kind
        if not source.exists():
            checkpoints.deepseek(
                source, fp8=kind == "fp8", **({} if kind == "fp8" else {"moe_layers": 1, "experts": 28})
            )
        start_up = bench.start_up(kind == "fp8", "--to", target)
        ours, least = bench.beside_floor(source, "--to", target)
        cells = ["not installed", "", "", ""]
        if preset is None or peers:
            code, interpreter = (LLM_COMPRESSOR, peers) if preset else (COMPRESSED_TENSORS, sys.executable)
            command = python(code, source, bench.output, PEER_WORKERS, preset, kind, interpreter=interpreter)
            peer = timed(command, output=bench.output, sources=[source])
            cells = [
                peer.seconds,
                round(peer.megabytes),
                f"{peer.seconds / ours.seconds:.1f}x",
                f"{peer.seconds / least:.1f}x",
            ]
        row(
            f"{kind} to {target}",
            ours.seconds,
            round(ours.megabytes),
            least,
            f"{(ours.seconds - start_up) / least:.2f}x",
            *cells,
        )


def verification(bench):
    source, converted = bench.work / "bf16", bench.work / "converted"
    subprocess.run(ckptconv("convert", source, converted, "--to", "fp8-block"), check=True, capture_output=True)
    heading("verify, from a cold cache", "pass", "ours, s", "MB", "reading, s", "over reading")
    for name, folders, options in (
        ("values", [converted], ()),
        ("--against", [converted, source], ("--against", source)),
    ):
        runs = [
            [
                timed(command, sources=folders, cold=True)
                for command in (ckptconv("verify", converted, *options), floor(folders))
            ]
            for _ in range(bench.repeats)
        ]
        ours, least = map(min, zip(*runs, strict=True))
        row(name, ours.seconds, round(ours.megabytes), least.seconds, f"{ours.seconds / least.seconds:.2f}x")


def start_up(bench):
    large, output = checkpoints.full_deepseek_headers(bench.work / "headers"), bench.output
    heading("Start-up, and headers of 90,000 tensors in 163 shards", "command", "s", "MB")
    commands = {
        "--help": ["--help"],
        "fp8-to-bf16 of a 1 MB model": ["fp8-to-bf16", bench.tiny[True], output],
        "inspect": ["inspect", large],
        "fp8-to-bf16 --dry-run": ["fp8-to-bf16", large, output, "--dry-run"],
        "convert --to w8a8 --dry-run": ["convert", large, output, "--to", "w8a8", "--dry-run"],
        "verify --headers-only": ["verify", large, "--headers-only"],
    }
    for name, arguments in commands.items():
        best = min(timed(ckptconv(*arguments), output=output) for _ in range(5))
        row(name, best.seconds, round(best.megabytes))
    for target in ("bf16", "w8a8"):
        with tempfile.TemporaryDirectory() as cache:
            first = timed(
                ckptconv("convert", bench.tiny[True], output, "--to", target),
                output=output,
                environment={"XDG_CACHE_HOME": cache},
            )
        row(f"first run, no kernel cache, --to {target}", first.seconds, round(first.megabytes))


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--folder", help="where to work, and so which disk to time; it needs 20 GB")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="*", help="run only these sections")
    return parser


def main():
    parser = arguments(__doc__)
    parser.add_argument("--peers", help="a Python that has llm-compressor")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as work:
        bench, wanted = Bench(Path(work), options.repeats), options.only or ("conversions", "start-up")
        if "conversions" in wanted:
            conversions(bench, options.peers)
            verification(bench)
        if "start-up" in wanted:
            start_up(bench)


if __name__ == "__main__":
    main()
