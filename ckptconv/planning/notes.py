"""What a user should know about how an output will differ from its source."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.side_files import SideFiles
from ckptconv.formats.cache_forms import Declared, is_of_keys_or_values
from ckptconv.formats.catalog import FLOAT_NAMES, FORMATS
from ckptconv.model.folding import folded_list
from ckptconv.model.roles import pattern_of
from ckptconv.planning.draft import Draft, Reason
from ckptconv.planning.plan import LayerJob
from ckptconv.schemes import PER_TENSOR

_UNKNOWN = (Reason.UNKNOWN_ROLE, Reason.UNKNOWN_STACK)
_REST = (Reason.REST_OF_MOE, Reason.DRAFT_EXPERT)
_DYNAMIC = (Reason.ROUTED_EXPERT, Reason.NO_STATIC_SCALE, Reason.NO_TOKENS, Reason.STATIC_ERROR)


def examples(names: list[str], most: int = 3) -> str:
    patterns = list(dict.fromkeys(map(pattern_of, names) if len(names) > most else names))
    return ", ".join(patterns[:most]) + (" and more" if len(patterns) > most else "")


def layer_notes(source: Checkpoint, draft: Draft) -> Iterator[str]:
    """Where the layers come out otherwise than one would expect."""
    yield from _source_notes(source, draft)
    yield from _dropped_scale_notes(source, draft)
    yield from _dynamic_notes(draft)
    yield from _one_scale_notes(draft)
    yield from _optional_scale_notes(draft)
    yield from _decoded_notes(source, draft)
    if draft.factors:
        yield "Smoothed: per-channel factors moved between norms and linears. The model computes the same."


def file_list(names: list[str]) -> str:
    """Every name, but with a subfolder's files, and a run of numbered ones, as one."""
    groups: dict[str, list[str]] = {}
    for name in sorted(names):
        folder, slash, _ = name.partition("/")
        groups.setdefault(folder + slash if slash else re.sub(r"\d+", "*", name), []).append(name)
    return ", ".join(label if len(members) > 1 else members[0] for label, members in groups.items())


def folder_notes(source: Checkpoint, files: SideFiles, *, partial: bool) -> Iterator[str]:
    """How the output will differ from the source's folder."""
    if files.left:
        yield f"Not copied (other copies of the weights, or training state): {file_list(files.left)}."
    for name, gap in files.gaps.items():
        yield f"Not copied: {name}, which {gap.value}."
    if source.folder.only and source.config.describes_a_model:
        yield f"Only {source.folder.only} is converted. For a whole model with its tokenizer, give the folder."
    if partial:
        yield "With --partial, the output may be less than the model that its config describes."
    if wrapped := source.shards.wrapped:
        yield f"A trainer's prefix is taken off the names: {wrapped[0]} is now {wrapped[1]}."


def _source_notes(source: Checkpoint, draft: Draft) -> Iterator[str]:
    if merged := source.merged:
        yield f"The adapter {merged.folder.location} is merged into {merged.layers:,} of the layers."
        if taken := [name for name, file in source.folder.files.items() if file is merged.folder.files.get(name)]:
            yield f"These are the adapter's, in place of the source's: {file_list(taken)}."
        if merged.is_untied:
            yield "It changes the head or the embedding alone, so they are no longer tied."
    if source.rotation:
        yield (
            "The weights are rotated (QuaRot). The output is an equivalent model, not the original weights: "
            "do not mix it with unrotated adapters or draft models."
        )
    if not source.config.exists:
        yield "The source has no config.json, so the output needs one before anything can load it."
    is_same = draft.outcomes and all(o.format == o.source_format for o in draft.outcomes)
    if is_same and not (source.is_quantized or source.merged or source.shards.is_pickled):
        yield f"The source is not quantized, and is already {FLOAT_NAMES[source.dtype]}."
    if source.dialect.settings and not source.is_quantized:
        yield "The source's config claims a quantization, but none of its tensors is quantized."
    if unknown := [name for why, names in draft.whys.items() if why.reason in _UNKNOWN for name in names]:
        yield f"Left unquantized, as not known to be linear layers: {examples(unknown)}. A --rule can add them."
    if beside := [name for why, names in draft.whys.items() if why.reason is Reason.MAY_BE_FUSED for name in names]:
        yield f"Also left unquantized, as engines may fuse them with those: {examples(beside)}."
    for why, names in draft.whys.items():
        if why.reason is Reason.ENGINE_FAILS:
            yield f"Left unquantized: {examples(names)}; {why.text}. Another --engine may take them."


def _dropped_scale_notes(source: Checkpoint, draft: Draft) -> Iterator[str]:
    written = {tensor.name for job in draft.jobs for tensor in job.outputs} if source.cache_scales else set()
    dropped = [tensor.name for tensor in source.cache_scales if tensor.name not in written]
    has_its_own = draft.dialect.declared_cache(draft.settings) is Declared.FP8
    if not has_its_own and (names := list(filter(is_of_keys_or_values, dropped))):
        yield (
            f"KV-cache scales are not carried over ({examples(names, 2)}), "
            "so by default engines will keep a 16-bit cache, twice the size of an FP8 one."
        )
    if names := [name for name in dropped if not is_of_keys_or_values(name)]:
        yield f"The scales of other activations are not carried over ({examples(names, 2)})."


def _dynamic_notes(draft: Draft) -> Iterator[str]:
    """Which layers of a static target run dynamic instead, and why."""
    for why, names in draft.whys.items():
        if why.reason in _DYNAMIC:
            yield f"{len(names)} layers are dynamic, because {why.text}: {folded_list(names)}."


def _decoded_notes(source: Checkpoint, draft: Draft) -> Iterator[str]:
    rest = {name for why, names in draft.whys.items() if why.reason in _REST for name in names}
    decoded = [it.name for it in draft.outcomes if it.name in rest and it.format not in FORMATS] if rest else []
    if names := [name for name in decoded if source.layers[name].scheme]:
        yield f"Beside the 4-bit experts, {len(names)} 8-bit linears are decoded to floats: {examples(names)}."


def _optional_scale_notes(draft: Draft) -> Iterator[str]:
    optional = {name for name, format in FORMATS.items() if format.may_be_static}
    if any(isinstance(job, LayerJob) and job.format in optional and not job.inputs for job in draft.jobs):
        yield (
            "The experts have no input scales. An engine that wants them takes 1, which clips inputs over 448; "
            "--text or --calibration measures them."
        )


def _one_scale_notes(draft: Draft) -> Iterator[str]:
    shared = (job.target for job in draft.jobs if isinstance(job, LayerJob) and job.scales and job.scales.shared_by)
    if names := [layer.name for layer in shared if layer.scheme and layer.scheme.block != PER_TENSOR]:
        yield (
            f"{len(names)} layers have one scale in all their blocks ({examples(names, 1)}): "
            "they end inside a block, where engines misplace scales that differ."
        )
