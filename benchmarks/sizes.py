"""Sections of `make bench-quality`: what `--size` gains, and how well `eval --layers` agrees with a sweep."""

import json

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.calibrated import TOKENS, prepare
from benchmarks.timing import heading, row
from ckptconv import convert, evaluate, iter_tensors
from ckptconv.calibration.architecture import token_batch
from ckptconv.checkpoint.opening import open_checkpoint
from ckptconv.model.groups import scheme_group

SWEPT_TOKENS = 1024


def _size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def halfway(bench, *, fitted):
    """The size is that of 8 bits in a quarter of the decoder layers at each end, and 4 bits in the others."""
    text, _ = prepare(bench)
    on_text = {"text": text[1], "max_tokens": TOKENS}
    config = json.loads((bench.source / "config.json").read_text())
    count, recipe = config["num_hidden_layers"], bench.work / "recipe.toml"

    def ends(kept, *more):
        numbers = [*range(kept - kept // 2), *range(count - kept // 2, count)]
        return {"rules": ["*=int4", *more, *(f"*.layers.{number}.*=fp8-channel" for number in numbers)]}

    def show(label, **options):
        convert(bench.source, bench.output, "int4", block="1x32", overwrite=True, **options)
        row(label, f"{_size(bench.output) / 1e6:.1f}", f"{bench.kl():.3f}")
        return _size(bench.output)

    heading("Halfway between int4 1x32 and fp8-channel", "8 bits for", "MB", "KL")
    size = show("the first and last layers", **ends(count // 2))
    if "num_local_experts" in config:
        show("all attention, and one such layer less", **ends(count // 2 - 1, "*.self_attn.*=fp8-channel"))
    show("--size", size=size)
    options = {"size": size, "block": "1x32", **on_text}
    convert(bench.source, bench.output, "int4", **options, overwrite=True, dry_run=True, save_recipe=recipe)
    show("--size, ranked on the text", recipe=recipe)
    if fitted:
        show("the first and last layers, fitted", **ends(count // 2), **on_text)
        show("--size --text", size=size, **on_text)


def swept(source, converted, text, max_tokens):
    """Each fused group's KL, from a run of transformers' own model with that group alone quantized."""
    tokens = token_batch(open_checkpoint(source), text, max_tokens)
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    exact, rounded = model.state_dict(), dict(iter_tensors(converted, torch.float32))
    groups = {}
    for name in (name for name in exact if name in rounded and not exact[name].equal(rounded[name])):
        groups.setdefault(scheme_group(name.removesuffix(".weight")), {})[name] = rounded[name]

    def predictions(weights):
        return torch.func.functional_call(model, weights, tokens).logits[:, :-1].log_softmax(-1)

    wanted = predictions({})
    return {
        group: float((wanted.exp() * (wanted - predictions(weights))).sum(-1).mean())
        for group, weights in groups.items()
    }


def spearman(first, second):
    return np.corrcoef(np.argsort(np.argsort(first)), np.argsort(np.argsort(second)))[0, 1]


def ranking(bench):
    bench.write_text()
    bench.convert("int4", "--block", "1x32")
    found = evaluate(bench.output, bench.source, bench.text, max_tokens=SWEPT_TOKENS, layers=True).layers
    true = swept(bench.source, bench.output, bench.text, SWEPT_TOKENS)
    heading(f"int4 1x32, on {SWEPT_TOKENS} tokens", "groups", "Spearman", "sum of KL", "the sweep's")
    order = spearman([it.kl for it in found], [true[it.name] for it in found])
    row(len(found), f"{order:.2f}", f"{sum(it.kl for it in found):.3f}", f"{sum(true.values()):.3f}")
