"""What a user should know about a planned conversion."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.side_files import SideFiles
from ckptconv.conversion.plan import Draft, LayerJob
from ckptconv.formats.catalog import FLOAT_NAMES, FORMATS
from ckptconv.formats.compressed_tensors import CompressedTensors
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.layer import Layer
from ckptconv.formats.misplaced import divides_evenly, is_ragged, misplaced_groups
from ckptconv.model.folding import fold
from ckptconv.model.groups import expert_of, fused_name
from ckptconv.model.renamed import RENAMED_ON_LOAD
from ckptconv.model.roles import pattern_of
from ckptconv.schemes import BF16, MX_BLOCK, WHOLE

_MOST_FOLDED = 7
AS_REFERENCE = "as in the reference"


def examples(names: list[str], most: int = 3) -> str:
    patterns = list(dict.fromkeys(map(pattern_of, names) if len(names) > most else names))
    return ", ".join(patterns[:most]) + (" and more" if len(patterns) > most else "")


def notes_on(source: Checkpoint, draft: Draft) -> list[str]:
    jobs = [job for job in draft.jobs if isinstance(job, LayerJob)]
    experts = [job.target for job in jobs if expert_of(job.target.name)]
    notes = [*_source_notes(source, draft), *_expert_notes(source, experts), *_dynamic_notes(draft)]
    if draft.dialect == Fp8.name:
        notes += _block_notes(source, jobs)
    if draft.dialect == CompressedTensors.name:
        notes += _compressed_tensors_notes(source, jobs, experts)
    if draft.extra_shards:
        notes.append("Smoothed: per-channel factors moved between norms and linears. The model computes the same.")
    return notes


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
    if source.rotation:
        yield (
            "The weights are rotated (QuaRot). The output is an equivalent model, not the original weights: "
            "do not mix it with unrotated adapters or draft models."
        )
    if not source.config.exists:
        yield "The source has no config.json, so the output needs one before anything can load it."
    if draft.outcomes and not source.is_quantized and all(o.format == o.source_format for o in draft.outcomes):
        yield f"The source is not quantized, and is already {FLOAT_NAMES[source.dtype]}."
    if source.dialect.settings and not source.is_quantized:
        yield "The source's config claims a quantization, but none of its tensors is quantized."
    if unknown := [outcome.name for outcome in draft.outcomes if "not known" in outcome.reason]:
        yield f"Left unquantized, as not known to be linear layers: {examples(unknown)}. A --rule can add them."
    written = {tensor.name for job in draft.jobs for tensor in job.outputs} if source.cache_scales else set()
    if dropped := [tensor.name for tensor in source.cache_scales if tensor.name not in written]:
        yield (
            f"KV-cache scales are not carried over ({examples(dropped, 2)}), "
            "so by default engines will keep a 16-bit cache, twice the size of an FP8 one."
        )


def _expert_notes(source: Checkpoint, experts: list[Layer]) -> Iterator[str]:
    if source.config.family.transposed_experts and any(len(layer.shape) == 2 for layer in experts):
        yield (
            "The experts are split, which vLLM and SGLang load. transformers loads this model's experts only "
            "stacked, and would leave them random; for it, convert to a float format, or --keep '*.experts.*'."
        )
    if any(layer.scheme and layer.scheme.activations == "mix" for layer in experts):
        yield "W8A8_MIX experts load in vllm-ascend up to v0.25.1rc1, and in no later version."


def _compressed_tensors_notes(source: Checkpoint, jobs: list[LayerJob], experts: list[Layer]) -> Iterator[str]:
    routed = {layer.scheme for layer in experts}
    schemes = {job.target.scheme for job in jobs}
    if source.config.model_type in RENAMED_ON_LOAD:
        yield "This is for serving engines: transformers renames this model's linears, and can misread it."
    elif any(scheme and (scheme.element.is_integer or scheme.block.cols < WHOLE) for scheme in routed):
        yield "This is for serving engines: transformers does not load INT8 or block-scaled experts in this dialect."
    elif source.dtype != BF16 and any(scheme and scheme.block == MX_BLOCK for scheme in schemes):
        yield "transformers runs MXFP8 only in a BF16 model. For it, convert the source --to bf16 first."


def _block_notes(source: Checkpoint, jobs: list[LayerJob]) -> Iterator[str]:
    misplaced = misplaced_groups([job.target for job in jobs if job.target.scheme], Fp8.name, source.config)
    exposed = [job for job in jobs if fused_name(job.target.name) in misplaced] if misplaced else []
    danger = "they end inside a block, where vLLM or transformers misplaces scales that differ"
    if shared := [job.target.name for job in exposed if job.shares_scale_with]:
        yield f"{len(shared)} layers have one scale in all their blocks ({examples(shared, 1)}): {danger}."
    if kept := [job.target.name for job in exposed if not job.shares_scale_with]:
        yield (
            f"{len(kept)} layers keep the scales that they came with ({examples(kept, 1)}), but {danger}. "
            "`ckptconv verify --engine` tells; converting to bf16 and then to fp8-block mends it."
        )
    ragged = [job.target for job in jobs if is_ragged(job.target)]
    if names := [layer.name for layer in ragged if not (divides_evenly(layer) and fused_name(layer.name) in misplaced)]:
        yield (
            f"{len(names)} layers have ragged edge blocks ({examples(names, 1)}), which transformers reads only on "
            "an FP8 GPU. Elsewhere use fp8-channel, or a --block that divides them."
        )
    if any(job.target.scheme and len(job.target.shape) == 3 for job in jobs):
        yield "transformers reads the scales of stacked experts only on an FP8 GPU. Elsewhere, give it floats."


def _dynamic_notes(draft: Draft) -> Iterator[str]:
    """Which layers of a static target run dynamic instead, and why."""
    fallbacks = {found.dynamic for found in FORMATS.values()}
    reasons: dict[str, list[str]] = {}
    for outcome in draft.outcomes:
        if (
            outcome.format in fallbacks
            and outcome.reason not in ("the target", AS_REFERENCE)
            and not outcome.reason.startswith("--")
        ):
            reasons.setdefault(outcome.reason, []).append(outcome.name)
    for reason, names in reasons.items():
        folded = [label for label, _ in fold(names, str, lambda _: None)]
        more = " and more" if len(folded) > _MOST_FOLDED else ""
        yield f"{len(names)} layers are dynamic, because {reason}: {', '.join(folded[:_MOST_FOLDED])}{more}."
