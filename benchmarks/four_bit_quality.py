"""`make bench-four-bit`: the KL divergence of 4-bit conversions that saw no data, beside the peers'."""

import argparse
import tempfile
from pathlib import Path

from benchmarks.peers import MSE, peer_command
from benchmarks.real_model import FORTUNES, MODEL, SCORED_TOKENS, Bench
from benchmarks.timing import heading, row

FORMATS = ("int4", "nvfp4a16", "mxfp4", "ascend-w4a8")


def runs(bench, target, peers):
    """Each converter's label and timing, with its output in place while the caller looks."""
    group = ("--block", "1x32") if target == "int4" else ()
    every_linear = "--rule", f"*={target}"
    yield "ckptconv", bench.convert(target, *every_linear, *group)
    if target == "int4":
        yield "ckptconv --signed-scales", bench.convert(target, *every_linear, *group, "--signed-scales")
    if target == "ascend-w4a8":
        for method in ("minmax", "ssz") if peers.msmodelslim else ():
            settings = {"dtype": "int4", "method": method, "scope": "per_token", "symmetric": "true"}
            yield f"msmodelslim, {method}", bench.modelslim(peers.msmodelslim, ["Hello."], **settings)
    elif peers.llm_compressor:
        for label, observer in {"plain": {}, **({} if peers.no_mse or target == "mxfp4" else {"MSE": MSE})}.items():
            weights = observer | ({"group_size": 32} if group else {})
            command = peer_command(bench.source, bench.output, "bf16", target, peers.llm_compressor, **weights)
            yield f"llm-compressor, {label}", bench.run(command)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llm-compressor", metavar="PYTHON", help="a Python that has llm-compressor")
    parser.add_argument("--msmodelslim", metavar="EXECUTABLE", help="the msmodelslim command")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--no-mse", action="store_true", help="leave out the slowest peer")
    arguments = parser.parse_args()
    if not FORTUNES.exists():
        parser.error("one text comes from Debian's fortunes package: apt-get install fortunes")
    with tempfile.TemporaryDirectory() as work:
        bench = Bench(Path(work).resolve(), arguments.model)
        bench.split_experts()
        heading(f"{arguments.model}, on {SCORED_TOKENS} tokens of each of two texts", "format", "converter", "KL", "s")
        for target in arguments.formats:
            for label, timing in runs(bench, target, arguments):
                row(target, label, f"{bench.kl():.3f}", timing.seconds)


if __name__ == "__main__":
    main()
