"""The sections of `make bench-quality` on `convert --text`. Every converter gets one thread and the same tokens."""

import json
import re
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoTokenizer

from benchmarks.real_model import fortunes
from benchmarks.timing import heading, row
from ckptconv import verify
from ckptconv.calibration.architecture import token_batch
from ckptconv.checkpoint.opening import open_checkpoint

TOKENS = 16384
ONE_THREAD = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
PEER_SCRIPT = Path(__file__).with_name("calibrated_peers.py")
PEERS = {
    "int4": {
        "llm-compressor, GPTQ with plain scales": "gptq+minmax",
        "llm-compressor, GPTQ": "gptq",
        "llm-compressor, AWQ, GPTQ and MSE": "awq+gptq+mse",
    },
    "nvfp4a16": {"llm-compressor, GPTQ and MSE": "gptq+mse"},
}
COLUMNS = "format", "converter", "KL", "CPU s", "MB", "verify --against"


def prepare(bench, count=TOKENS):
    """The options that give ckptconv the text, and its tokens. Half are quotations, and half Python's manual."""
    bench.environment = ONE_THREAD
    text = bench.work / "samples.txt"
    text.write_text(fortunes("science")[:30000] + "\n".join(topics[name] for name in ("specialnames", "compound")))
    tokens = token_batch(open_checkpoint(bench.source), text, count).tolist()
    return ("--text", text, "--max-tokens", count, "--threads", 1), tokens


def run_peer(bench, interpreter, method, target, tokens):
    (token_file := bench.work / "tokens.json").write_text(json.dumps(tokens))
    return bench.run([interpreter, PEER_SCRIPT, method, target, bench.source, bench.output, token_file])


def report(bench, options, target, label, run, *arguments, **keywords):
    if re.search(options.rows, f"{target} {label}"):
        timing = run(*arguments, **keywords)
        output = next(bench.output.rglob("config.json")).parent  # AutoRound makes a folder of its own
        codes = {it.code for it in verify(output, against=bench.source).findings if it.severity == "error"}
        figures = f"{bench.kl(output):.4f}", round(timing.cpu_seconds), round(timing.megabytes)
        row(target, label, *figures, ", ".join(sorted(codes)) or "passes")


def beside_the_peers(bench, options):
    text, tokens = prepare(bench)
    heading(f"{options.model}, every linear in 4 bits, calibrated on {TOKENS:,} tokens", *COLUMNS)
    for target, peers in PEERS.items():
        methods = peers | ({"AutoRound, 200 steps": "autoround"} if options.autoround and target == "int4" else {})
        for label, method in methods.items() if options.llm_compressor else ():
            report(bench, options, target, label, run_peer, bench, options.llm_compressor, method, target, tokens)
        plain = target, "--rule", f"*={target}", *(("--block", "1x32") if target == "int4" else ())
        report(bench, options, target, "ckptconv, no text", bench.convert, *plain)
        report(bench, options, target, "ckptconv --text", bench.convert, *plain, *text)
        if target == "int4":
            signed = *plain, *text, "--signed-scales"
            report(bench, options, target, "ckptconv --text --signed-scales", bench.convert, *signed)


def gains(bench, options):
    text, tokens = prepare(bench)
    heading(f"{options.model}, calibrated on {TOKENS:,} tokens", *COLUMNS)
    for target in ("w8a8", "mxfp4", "ascend-w4a8"):
        report(bench, options, target, "ckptconv, no text", bench.convert, target)
        report(bench, options, target, "ckptconv --text", bench.convert, target, *text)
    report(bench, options, "ascend-w4a8", "ckptconv --rotate", bench.convert, "ascend-w4a8", *text, "--rotate")
    if options.msmodelslim:
        some = tokens[:: len(tokens) // 4]  # its search for smoothing takes hours on all of them
        texts = AutoTokenizer.from_pretrained(bench.source).batch_decode(some)
        recipe = {"dtype": "int4", "method": "ssz", "smooth": True, "scope": "per_token", "symmetric": "true"}
        label = f"msmodelslim, smoothing and SSZ, on {len(texts)} of {len(tokens)} sequences"
        report(bench, options, "ascend-w4a8", label, bench.modelslim, options.msmodelslim, texts, **recipe)
