"""What a user should know about a planned conversion."""

from __future__ import annotations

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.conversion.plan import Draft
from ckptconv.formats.catalog import FORMATS
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.layer import Layer
from ckptconv.model.folding import fold
from ckptconv.model.groups import expert_of
from ckptconv.model.roles import pattern_of


def examples(names: list[str], most: int = 3) -> str:
    patterns = list(dict.fromkeys(map(pattern_of, names) if len(names) > most else names))
    return ", ".join(patterns[:most]) + (" and more" if len(patterns) > most else "")


def notes_on(source: Checkpoint, draft: Draft, quantized: list[Layer]) -> list[str]:
    notes = []
    if source.rotation:
        notes.append(
            "The weights are rotated (QuaRot). The output is an equivalent model, not the original weights: "
            "do not mix it with unrotated adapters or draft models."
        )
    if not source.config.exists:
        notes.append("The source has no config.json, so the output needs one before anything can load it.")
    if draft.outcomes and not source.is_quantized and all(o.format == o.source_format for o in draft.outcomes):
        notes.append(f"The source is not quantized, and is already {draft.outcomes[0].format}.")
    if source.dialect.settings and not source.is_quantized:
        notes.append("The source's config claims a quantization, but none of its tensors is quantized.")
    if unknown := [outcome.name for outcome in draft.outcomes if "not known" in outcome.reason]:
        notes.append(f"Left unquantized, as they are not known to be linear layers: {examples(unknown)}.")
    written = {tensor.name for job in draft.jobs for tensor in job.outputs} if source.cache_scales else set()
    if dropped := [tensor.name for tensor in source.cache_scales if tensor.name not in written]:
        notes.append(
            f"KV-cache scales are not carried over, so engines will use their defaults: {examples(dropped, 2)}."
        )
    if draft.dialect == Fp8.name and (ragged := [layer.name for layer in quantized if is_ragged(layer)]):
        notes.append(
            f"{len(ragged)} layers have ragged edge blocks ({examples(ragged, 1)}). transformers misreads them; "
            "for it, use a --block that divides them, or fp8-channel. `ckptconv verify --engine` checks other engines."
        )
    if draft.dialect == Fp8.name and any(len(layer.shape) == 3 for layer in quantized):
        notes.append(
            "Without an FP8 GPU, transformers ignores the scales of stacked experts; it reads --experts split right."
        )
    if any(layer.scheme and layer.scheme.activations == "mix" and expert_of(layer.name) for layer in quantized):
        notes.append("W8A8_MIX experts load in vllm-ascend up to v0.25.1rc1, and in no later version.")
    notes += _dynamic_notes(draft)
    if draft.extra_shards:
        notes.append("Smoothed: per-channel factors moved between norms and linears. The model computes the same.")
    return notes


def is_ragged(layer: Layer) -> bool:
    """Whether dividing its size by its grid's, as transformers does, misses the block size."""
    if layer.scheme is None:
        return False
    sides = zip((layer.matrix_rows, layer.cols), layer.scheme.block, strict=True)
    return any(size > side and size % side for size, side in sides)


def _dynamic_notes(draft: Draft) -> list[str]:
    """Which layers of a static target run dynamic instead, and why."""
    fallbacks = {found.dynamic for found in FORMATS.values()}
    reasons: dict[str, list[str]] = {}
    for outcome in draft.outcomes:
        if outcome.format in fallbacks and outcome.reason != "the target" and not outcome.reason.startswith("--"):
            reasons.setdefault(outcome.reason, []).append(outcome.name)
    notes = []
    for reason, names in reasons.items():
        folded = [label for label, _ in fold(names, str, lambda _: None)]
        shown = ", ".join(folded[:7]) + " and more" * (len(folded) > 7)
        notes.append(f"{len(names)} layers are dynamic, because {reason}: {shown}.")
    return notes
