"""`make bench-formats`: KL divergence against size for ckptconv and llm-compressor, as a table and a picture."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, NullFormatter
from safetensors.torch import load_file, save_file

from benchmarks.calibrated import prepare, run_peer
from benchmarks.peers import peer_command
from benchmarks.quality import SCORED_TOKENS
from benchmarks.real_model import FORTUNES, MODEL, Bench
from benchmarks.timing import ROOT, heading, row, shard_sizes

OURS, PEER = "ckptconv", "llm-compressor"
NO_TEXT, FITTED = "no text", "fitted"
FITTED_TOKENS = 4096
# Each is a format and its size of group. Without one, both tools have the same by default.
FORMATS = (("fp8-channel", None), ("w8a8", None), ("nvfp4a16", None), ("mxfp4", None), ("int4", 64), ("int4", 32))
MIXED, SMALL, LARGE = "--size", "nvfp4a16", "fp8-channel"  # `--size` mixes these two, halfway between their sizes
FITS = {OURS: "--text", PEER: "GPTQ"}
COLOURS = {OURS: "#0060a8", PEER: "#d55e00"}
MARKERS = {
    "fp8-channel": "s",
    "w8a8": "D",
    "nvfp4a16": "^",
    "mxfp4": "v",
    "int4 1x64": "p",
    "int4 1x32": "o",
    MIXED: "X",
}


class Point(NamedTuple):
    format: str
    converter: str
    method: str
    megabytes: float
    kl: float


def narrow_floats(folder: Path) -> None:
    """On some CPUs the peer fits in float32, and saves so too. Its size should be that of a run in BF16."""
    for path in folder.glob("*.safetensors"):
        tensors = {name: it.bfloat16() if it.dtype == torch.float32 else it for name, it in load_file(path).items()}
        save_file(tensors, narrowed := path.with_suffix(".narrowed"), {"format": "pt"})
        narrowed.replace(path)


def conversions(bench: Bench, peer: str, fitted_tokens: int) -> Iterator[tuple[str, str, str]]:
    """Each format, converter and method, with its output in place while the caller looks."""
    text, tokens = prepare(bench, fitted_tokens)
    sizes = {}
    for target, group in FORMATS:
        label = f"{target} 1x{group}" if group else target
        bench.convert(target, "--threads", 1, *(("--block", f"1x{group}") if group else ()))
        sizes[target] = sum(path.stat().st_size for path in bench.output.rglob("*") if path.is_file())
        yield label, OURS, NO_TEXT
        weights = {"group_size": group} if group else {}
        bench.run(peer_command(bench.source, bench.output, "bf16", target, peer, observer=None, **weights))
        yield label, PEER, NO_TEXT
    bench.convert(SMALL, "--threads", 1, "--size", (sizes[SMALL] + sizes[LARGE]) // 2)
    yield MIXED, OURS, NO_TEXT
    bench.convert("int4", "--block", "1x32", *text)
    yield "int4 1x32", OURS, FITTED
    run_peer(bench, peer, "gptq", "int4", tokens)
    narrow_floats(bench.output)
    yield "int4 1x32", PEER, FITTED


def draw(points: list[Point], title: str, path: Path) -> None:
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    axes = figure.subplots()
    ours = {point.format: point for point in points if (point.converter, point.method) == (OURS, NO_TEXT)}
    mixes = [ours[SMALL], *(point for point in points if point.format == MIXED), ours[LARGE]]
    axes.plot([it.megabytes for it in mixes], [it.kl for it in mixes], ":", color=COLOURS[OURS])
    for point in points:
        colour, place = COLOURS[point.converter], (point.megabytes, point.kl)
        # The peer's marks are larger and hollow, so that both show where the two tools tie.
        style = {"markersize": 7} if point.converter == OURS else {"markersize": 11, "fillstyle": "none"}
        axes.plot(*place, MARKERS[point.format], color=colour, **style)
        if point.method == FITTED:
            label = f"{point.format}, {FITS[point.converter]}"
            axes.annotate(label, place, (-10, 0), textcoords="offset points", color=colour, ha="right", va="center")
    tools = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    shapes = [Line2D([], [], marker=marker, ls="", color="dimgray", label=name) for name, marker in MARKERS.items()]
    axes.legend(handles=[*tools, *shapes], loc="upper right")
    axes.set(title=title, xlabel="size of the weights, MB", ylabel="KL from the source (lower is better)", yscale="log")
    axes.margins(x=0.1)
    axes.set_xlim(left=axes.get_xlim()[0] * 0.93)  # room for the labels
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5)))
    axes.yaxis.set(major_formatter="{x:g}", minor_formatter=NullFormatter())
    axes.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llm-compressor", metavar="PYTHON", required=True, help="a Python that has llm-compressor")
    parser.add_argument("--model", default=MODEL, help="a dense model: its name on the hub, or a folder")
    parser.add_argument("--fitted-tokens", type=int, default=FITTED_TOKENS, help="for --text and for GPTQ")
    parser.add_argument("--picture", type=Path, default=ROOT / "docs" / "quality-by-size.png")
    arguments = parser.parse_args()
    if not FORTUNES.exists():
        parser.error("the texts come from Debian's fortunes package: apt-get install fortunes")
    points = []
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(Path(work).resolve(), arguments.model)
        name = f"{Path(arguments.model).name}, {sum(shard_sizes(bench.source)) / 1e6:.0f} MB unquantized"
        tokens = f"fitted on {arguments.fitted_tokens:,} tokens, scored on {SCORED_TOKENS:,} of each of two other texts"
        heading(f"{name}; {tokens}", "format", "converter", "method", "MB", "KL")
        for labels in conversions(bench, arguments.llm_compressor, arguments.fitted_tokens):
            point = Point(*labels, sum(shard_sizes(bench.output)) / 1e6, bench.kl(tokens=SCORED_TOKENS))
            row(*labels, f"{point.megabytes:.1f}", f"{point.kl:.4f}")
            points.append(point)
    draw(points, name, arguments.picture)


if __name__ == "__main__":
    main()
