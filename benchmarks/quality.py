"""`make bench-quality`: weight error, KL divergence and conversion time on a real model, beside the peers."""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks import calibrated as with_text
from benchmarks import sizes
from benchmarks.peers import PRESETS, peer_command
from benchmarks.real_model import CALIBRATION_TOKENS, FORTUNES, LICENCE, MODEL, Bench, fortunes
from benchmarks.timing import Timing, ckptconv, heading, python, row, timed
from ckptconv import evaluate, iter_tensors
from ckptconv.formats.catalog import FORMATS

SECTIONS = ("weights", "quality", "formats", "speed", "calibrated", "gains", "ranking", "sizes")
SCORED_TOKENS, SEQUENCE_TOKENS = 1024, 512
FORWARD = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).requires_grad_(False)
for tokens in torch.randint(1000, (int(sys.argv[2]) // 512, 1, 512)):
    (model if sys.argv[3] == "logits" else model.base_model)(tokens, use_cache=False)
"""


def weight_error(exact, folder):
    noise = energy = 0.0
    for name, tensor in iter_tensors(folder, dtype=torch.float32):
        if name in exact:
            noise += float((tensor - exact[name]).square().sum())
            energy += float(exact[name].square().sum())
    return f"{(noise / energy) ** 0.5:.4%}"


def weights(bench, peer):
    tensors = iter_tensors(bench.source, dtype=torch.float32)
    exact = {name: tensor for name, tensor in tensors if name.endswith("_proj.weight")}
    heading(f"Relative RMS error of the weights of {len(exact)} linears", "format", "ckptconv", "llm-compressor")
    for target in PRESETS:
        bench.convert(target)
        ours, theirs = weight_error(exact, bench.output), "not installed"
        if peer:
            bench.run(peer_command(bench.source, bench.output, "bf16", target, peer))
            theirs = weight_error(exact, bench.output)
        row(target, ours, theirs)


def static_share(folder):
    description = json.loads((folder / "quant_model_description.json").read_text())
    kinds = [kind for name, kind in description.items() if name.endswith("_proj.weight")]
    return f"{kinds.count('W8A8_MIX') / len(kinds):.1%}"


def quality(bench):
    literature = bench.work / "literature.txt"
    literature.write_text(fortunes("literature"))
    bench.calibrate()
    calibrated = "--calibration", bench.calibration
    cases = (
        ("ascend-w8a8-dynamic", "none", ()),
        ("ascend-w8a8-dynamic", "smoothed", calibrated),
        ("ascend-w8a8-mix", "default", calibrated),
        ("ascend-w8a8-mix", "unsmoothed, all static", (*calibrated, "--no-smooth", "--max-static-error", "inf")),
    )
    columns = (f"{text} {figure}" for text in ("literature", "licence") for figure in ("KL", "top-1"))
    title = f"Against the source, on {SCORED_TOKENS} tokens of each text"
    heading(title, "format", "calibration", "static linears", "path", *columns)
    for target, label, options in cases:
        bench.convert(target, *options)
        scores = [
            evaluate(bench.output, bench.source, text, max_tokens=SCORED_TOKENS, device="cpu").paths
            for text in (literature, LICENCE)
        ]
        for paths in zip(*scores, strict=True):
            cells = (cell for path in paths for cell in (f"{path.kl:.4f}", f"{path.top1:.1%}"))
            row(target, label, static_share(bench.output), paths[0].name, *cells)


def formats(bench):
    """The figures that `plan` shows. Static formats get their input scales from the text, and nothing is fitted."""
    bench.calibrate()
    heading(f"Each format by default, on {SCORED_TOKENS} tokens of each of two texts", "format", "KL")
    for name, format in FORMATS.items():
        if name != "w4afp8":  # it is only for experts
            bench.convert(name, *(("--calibration", bench.calibration) if format.scheme.is_static else ()))
            row(name, f"{bench.kl(tokens=SCORED_TOKENS):.4f}")


def sequences(bench):
    """The calibration text, cut to as many tokens as `calibrate` reads."""
    tokenizer = AutoTokenizer.from_pretrained(bench.source)
    tokens = tokenizer.encode(bench.text.read_text(), verbose=False)[:CALIBRATION_TOKENS]
    return [tokenizer.decode(tokens[at : at + SEQUENCE_TOKENS]) for at in range(0, len(tokens), SEQUENCE_TOKENS)]


def speed(bench, peer):
    def compare(label, ours, texts, **activations):
        cells = ["not installed", "", ""]
        if peer:
            theirs = bench.modelslim(peer, texts, **activations)
            cells = [theirs.seconds, round(theirs.megabytes), f"{theirs.seconds / ours.seconds:.1f}x"]
        row(label, ours.seconds, round(ours.megabytes), *cells)

    title = "Whole processes on the CPU; only ckptconv's MIX is smoothed"
    heading(title, "conversion", "ckptconv s", "MB", "msmodelslim s", "MB", "msmodelslim / ckptconv")
    calibration = bench.calibrate()
    texts = sequences(bench)
    # Dynamic scales need no text, so the peer gets the least that it takes.
    compare("W8A8 dynamic", bench.convert("ascend-w8a8-dynamic"), ["Hello."], scope="per_token", symmetric="true")
    mix = bench.convert("ascend-w8a8-mix", "--calibration", bench.calibration)
    both = Timing(calibration.seconds + mix.seconds, max(calibration.megabytes, mix.megabytes))
    compare("W8A8 MIX, with calibration", both, texts, scope="pd_mix", symmetric="false")

    bench.convert("w8a8")
    scoring = timed(ckptconv("eval", bench.output, "--against", bench.source, "--text", bench.text))
    heading("Beside transformers, with the whole model in memory", "command", "s", "MB", "floor, s", "MB", "over floor")
    # eval scores 2,048 tokens, with two models.
    for name, ours, work in (("calibrate", calibration, (CALIBRATION_TOKENS, "")), ("eval", scoring, (4096, "logits"))):
        least = timed(python(FORWARD, bench.source, *work))
        row(
            name,
            ours.seconds,
            round(ours.megabytes),
            least.seconds,
            round(least.megabytes),
            f"{ours.seconds / least.seconds:.2f}x",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llm-compressor", metavar="PYTHON", help="a Python that has llm-compressor")
    parser.add_argument("--msmodelslim", metavar="EXECUTABLE", help="the msmodelslim command")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="the sections to run")
    parser.add_argument("--folder", help="where to write the checkpoints")
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--autoround", action="store_true", help="run AutoRound too, which takes hours")
    parser.add_argument("--unfitted", action="store_true", help="leave out the slow rows of `sizes`")
    parser.add_argument("--rows", metavar="REGEX", default="", help="only these rows of `calibrated` and `gains`")
    arguments = parser.parse_args()
    if set(arguments.only) != {"weights"} and not (FORTUNES / "science").exists():
        parser.error("the texts come from Debian's fortunes package: apt-get install fortunes")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as work:
        bench = Bench(Path(work).resolve(), arguments.model)
        if "weights" in arguments.only:
            weights(bench, arguments.llm_compressor)
        if "quality" in arguments.only:
            quality(bench)
        if "formats" in arguments.only:
            formats(bench)
        if "speed" in arguments.only:
            speed(bench, arguments.msmodelslim)
        if "calibrated" in arguments.only:
            with_text.beside_the_peers(bench, arguments)
        if "gains" in arguments.only:
            with_text.gains(bench, arguments)
        if "ranking" in arguments.only:
            sizes.ranking(bench)
        if "sizes" in arguments.only:
            sizes.halfway(bench, fitted=not arguments.unfitted)


if __name__ == "__main__":
    main()
