"""What `convert --text` spends on DeepSeek-V3's layers, and what that comes to for the whole model."""

import json
import time
from collections import Counter
from contextlib import ExitStack
from unittest import mock

import build
import torch

import ckptconv
from benchmarks import checkpoints
from benchmarks.timing import heading, row
from ckptconv.compensation import experts, run, samples

DENSE_LAYERS, MOE_LAYERS, EXPERTS, EXPERTS_PER_TOKEN = 3, 58, 256, 8
TOKENS = 32768
# With one expert for each token, each of these gets as many tokens as one of the real model's.
MEASURED_EXPERTS = EXPERTS // EXPERTS_PER_TOKEN
# What is done for each expert: by any worker, and by the machine that drives them.
TIMED = {"shared": [(samples, "run_expert")], "driver": [(experts.Experts, "output"), (run, "write_codes")]}


def source(folder, *, tokens=TOKENS):
    """One MoE layer, and its text."""
    checkpoints.deepseek(folder, fp8=True, dense_layers=0, moe_layers=1, experts=MEASURED_EXPERTS * tokens // TOKENS)
    config = json.loads((folder / "config.json").read_text()) | {
        "num_experts_per_tok": 1,
        "n_group": 1,
        "topk_group": 1,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return build.with_tokenizer(folder, tokens)


def timing(function, seconds, key):
    def timed(*arguments):
        start = time.perf_counter()
        result = function(*arguments)
        seconds[key] += time.perf_counter() - start
        return result

    return timed


def deepseek(work, device):
    """FP8 to `int4`, which fits only routed experts. A dense layer is taken to cost what the rest of a MoE does."""
    text, seconds = source(work / "source"), Counter()
    with ExitStack() as stack:
        for key, places in (TIMED | {"layer": [(run.Fit, "_layer")]}).items():
            for owner, name in places:
                stack.enter_context(mock.patch.object(owner, name, timing(getattr(owner, name), seconds, key)))
        result = ckptconv.convert(work / "source", work / "fitted", "int4", text=text, device=device)
    count = result.rounding.experts - result.rounding.experts_with_no_tokens
    shared, driver = seconds["shared"] / count, seconds["driver"] / count
    rest, outside = seconds["layer"] - seconds["shared"] - seconds["driver"], result.seconds - seconds["layer"]
    title = f"One layer of DeepSeek-V3 with {count} experts, on {TOKENS:,} tokens, seconds"
    heading(title, "fitting an expert", "writing and summing it", "rest of the layer", "outside the layer", "GPU GB")
    row(shared, driver, rest, outside, torch.cuda.max_memory_allocated() / 1e9 if device == "cuda" else "")
    heading("The whole model, modelled from those", "GPUs", "hours")
    for cards in (1, 8):
        each = shared / cards + driver + outside / count
        row(cards, ((DENSE_LAYERS + MOE_LAYERS) * rest + MOE_LAYERS * EXPERTS * each) / 3600)
