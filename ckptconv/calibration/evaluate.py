"""`evaluate`: how far a quantized model's predictions are from its source's."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ckptconv.calibration.architecture import in_passes, model_failures, token_batch
from ckptconv.calibration.caching import EmulatedCache
from ckptconv.calibration.emulation import Emulation, quantizes_inputs
from ckptconv.calibration.ranking import GroupCost, ranked_groups
from ckptconv.calibration.streamed import StreamedModel, counting, plain_linear
from ckptconv.checkpoint.opening import Checkpoint, open_checkpoint
from ckptconv.errors import Code, raise_if_any, refusal
from ckptconv.kernels import devices
from ckptconv.model.groups import scheme_group
from ckptconv.storage.files import Location

_LARGEST_EXPONENT = 700.0


@dataclass(frozen=True)
class PathScore:
    name: str  # "prefill" and "decode" for a MIX checkpoint, else "converted"
    perplexity: float
    kl: float  # of the source's next-token distribution from this one's, in nats, averaged over tokens
    top1: float  # the share of tokens at which both predict the same


@dataclass(frozen=True)
class Evaluation:
    ok: bool  # within `max_kl`, or true if none was given
    kl: float  # of the worst path
    tokens: int
    source_perplexity: float
    paths: list[PathScore]
    kv_dtype: str = "bf16"  # "fp8" if the checkpoint has such a KV cache, whose rounding is then part of each score
    layers: list[GroupCost] | None = None  # if they were asked for: the fused groups, the costliest first


def evaluate(
    checkpoint: Location,
    against: Location,
    text: Location,
    *,
    max_kl: float | None = None,
    layers: bool = False,
    max_tokens: int = 2048,
    device: str = "auto",
    progress: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Score `checkpoint`, with its format's math emulated, against the exact float32 weights of `against`.

    `layers` also ranks its fused groups by the KL that each one's quantization costs.
    """
    if max_kl is not None and not max_kl >= 0:
        raise refusal(Code.BAD_OPTION, "--max-kl", f"{max_kl} is no limit", "give a number like 0.02")
    resolved = devices.resolve(device)
    converted, source = open_checkpoint(checkpoint), open_checkpoint(against)
    raise_if_any(
        fault
        for fault in converted.dialect.lint(converted.layers, converted.tensors)
        if fault.code == Code.MISSING_PART
    )
    if converted.config.number("vocab_size") != source.config.number("vocab_size"):
        message = f"{converted.folder.location} and {source.folder.location} have different vocabularies"
        raise refusal(Code.SHAPE_MISMATCH, "vocab_size", message, "give --against the model that it was converted from")
    is_mix = any(layer.scheme and layer.scheme.activations == "mix" for layer in converted.layers.values())
    with model_failures(source):
        tokens = token_batch(source, text, max_tokens)
        reference = StreamedModel(source, resolved)
    with model_failures(converted):
        model = StreamedModel(converted, resolved)
        cache = EmulatedCache(model)
        paths = {
            name: Emulation(model, decode=name == "decode")
            for name in (("prefill", "decode") if is_mix else ("converted",))
        }
        batches = in_passes(tokens)
        counted = counting(progress, len(batches) * (len(reference.layers) + len(paths) * len(model.layers)))
        sums = {name: torch.zeros(4, dtype=torch.float64) for name in paths}
        for batch in batches:
            wanted = reference.hidden_states(batch, plain_linear, counted)
            with cache.in_use():
                found = {name: model.hidden_states(batch, path, counted) for name, path in paths.items()}
            with reference.running(plain_linear, head_only=True):
                for name, path in paths.items():
                    sums[name] += score_sums(batch, (reference, wanted), (model, found[name]), path)
    _check_all_emulated(converted, next(iter(paths.values())))
    scores = [_score(name, own / tokens[:, 1:].numel(), converted) for name, own in sums.items()]
    worst = max(score.kl for score, _ in scores)
    return Evaluation(
        max_kl is None or worst <= max_kl,
        worst,
        tokens.numel(),
        scores[0][1],
        [score for score, _ in scores],
        cache.dtype,
        ranked_groups(model, source, tokens, worst, progress) if layers else None,
    )


def score_sums(
    tokens: torch.Tensor, reference: tuple[StreamedModel, Any], converted: tuple[StreamedModel, Any], path: Emulation
) -> torch.Tensor:
    """Of the two losses, the divergence and the agreement. One sequence at a time, since logits are large."""
    sums = torch.zeros(4, dtype=torch.float64)
    with converted[0].running(path, head_only=True):
        for at in range(len(tokens)):
            wanted, found = (
                model.logits(tokens, output, at)[:-1].log_softmax(-1) for model, output in (reference, converted)
            )
            following = tokens[at, 1:, None].to(wanted.device)
            divergence = torch.nn.functional.kl_div(found, wanted, reduction="sum", log_target=True)
            agreed = (wanted.argmax(-1) == found.argmax(-1)).sum()
            sums += torch.stack(
                [-wanted.gather(1, following).sum(), -found.gather(1, following).sum(), divergence, agreed]
            ).cpu()
    return sums


def _score(name: str, means: torch.Tensor, checkpoint: Checkpoint) -> tuple[PathScore, float]:
    """The path's score and the source's perplexity."""
    if not means.isfinite().all():
        location = checkpoint.folder.location
        message = f"the logits of {location} or its source are not finite"
        raise refusal(Code.NON_FINITE, location, message, "check both with `ckptconv verify`")
    source_loss, loss, kl, top1 = means.tolist()
    perplexity, source_perplexity = (math.exp(min(value, _LARGEST_EXPONENT)) for value in (loss, source_loss))
    return PathScore(name, perplexity, max(kl, 0.0), top1), source_perplexity


def _check_all_emulated(checkpoint: Checkpoint, path: Emulation) -> None:
    """A layer that the model's code multiplies some other way kept its float inputs, and would flatter the score."""
    seen = {scheme_group(name) for name in path.emulated}
    for name, layer in checkpoint.layers.items():
        is_run = not checkpoint.is_mtp(name) and checkpoint.role(name).kind != "tower" and ".indexer." not in name
        if layer.scheme and quantizes_inputs(layer.scheme) and is_run and scheme_group(name) not in seen:
            message = (
                f"the model's code does not run {name} as a linear layer, so its input quantization cannot be emulated"
            )
            raise refusal(Code.UNSUPPORTED, name, message, "check the weights with `ckptconv verify --against`")
