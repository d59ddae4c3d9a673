"""`make_plan`: from a checkpoint and all that the user asks for, to a frozen plan."""

from __future__ import annotations

from typing import NamedTuple

from ckptconv.checkpoint.completeness import require_whole
from ckptconv.checkpoint.opening import Checkpoint, without_collection
from ckptconv.checkpoint.side_files import missing_files, side_files
from ckptconv.checkpoint.workers import batches
from ckptconv.errors import Code, refusal
from ckptconv.formats.calibration_file import SMOOTHING_RECORD, Factors, record_metadata
from ckptconv.formats.catalog import FORMATS
from ckptconv.formats.dialect import Dialect
from ckptconv.formats.fp8 import Undeclared
from ckptconv.formats.rounding_record import SMOOTHED_MARK, encode_smoothed_mark, is_smoothed_by_another_tool
from ckptconv.model.groups import expert_of
from ckptconv.planning.fitting import Judged, best_draft, judged, require_loading
from ckptconv.planning.like import draft_like
from ckptconv.planning.notes import folder_notes, layer_notes
from ckptconv.planning.plan import Copy, Document, Job, Plan, Shard, TensorJob
from ckptconv.planning.recipe import Recipe
from ckptconv.planning.static import DEFAULT_MAX_STATIC_ERROR, Calibrated, load_calibration
from ckptconv.schemes import E4M3, PER_ROW
from ckptconv.storage.computed import text_file
from ckptconv.storage.file_kinds import SUFFIX
from ckptconv.storage.files import File, Location
from ckptconv.storage.jsonfile import encode_json

_HEADER_BYTES = 20_000_000  # huggingface_hub's parser stops at 25 MB
_ENTRY_BYTES = 120  # a header entry, less its name, at most


class Request(NamedTuple):
    """All that shapes an output."""

    recipe: Recipe = Recipe()
    like: Checkpoint | None = None  # in place of all of the recipe but where it is served
    calibration: Location | None = None
    smooth: bool = True
    max_static_error: float = DEFAULT_MAX_STATIC_ERROR
    expert_grid: str | None = None
    max_shard_size: int = 5 * 10**9
    partial: bool = False
    text: str | None = None  # a hash of the tokens that it is fitted on

    def lacks_calibration(self, source: Checkpoint) -> bool:
        """Whether the text must be measured first."""
        if not self.text or self.calibration:
            return False
        return self.recipe.kv_dtype == "fp8" or self.needs_inputs(source)

    def needs_inputs(self, source: Checkpoint) -> bool:
        """Whether a text's measure of them is used: for static input scales, or to smooth inputs of few levels."""
        formats = self.recipe.quantized_formats.values()
        schemes = [format.scheme for format in formats]
        has_coarse_inputs = any(it.activations != "float" and it.inputs_as != E4M3 for it in schemes)
        needs_ranges = any(it.is_static and not (it.packing and self.recipe.input_scale) for it in schemes)
        takes_ranges = any(format.may_be_static for format in formats) and not self.recipe.input_scale
        return needs_ranges or takes_ranges or (has_coarse_inputs and _smooths(source, self))


def make_plan(source: Checkpoint, request: Request) -> Plan:
    files = side_files(source)
    require_whole(() if request.partial else missing_files(source, files.gaps))
    with without_collection():
        fitted = _draft(source, request)
        draft = fitted.draft
        stem, records = _stem(source, draft.dialect), _smoothing_record(draft.factors)
        shards = _cut_into_shards(draft.jobs, stem, request.max_shard_size)
        rewritten = {record.name for record in records}
        copies = {name: file for name, file in files.copied.items() if name not in rewritten} | draft.copies
        if is_smoothed_by_another_tool(source.folder, source.dialect.settings):  # its own signs are left behind
            copies[SMOOTHED_MARK] = text_file(SMOOTHED_MARK, encode_smoothed_mark())
        strays = _strays(copies, stem)
        notes = (
            *layer_notes(source, draft),
            *draft.notes,
            *(f"Not copied: {name}, which engines would load as more of this model's weights." for name in strays),
            *folder_notes(source, files, partial=request.partial),
        )
        return Plan(
            shard_stem=stem,
            model_shards=shards,
            records=records,
            documents=tuple(Document(name, encode_json(content)) for name, content in draft.documents.items()),
            copies=tuple(Copy(name, file) for name, file in copies.items() if name not in strays),
            dialect=None if draft.dialect is Undeclared and request.like is None else draft.dialect.name,
            outcomes=tuple(draft.outcomes),
            engines=fitted.outcomes,
            notes=notes,
            data_bytes=_distinct_bytes(shards),
            factors=tuple(draft.factors.items()),
            text=request.text,
        )


def _stem(source: Checkpoint, dialect: type[Dialect]) -> str:
    return (dialect.shard_stems == Dialect.shard_stems and source.own_stem) or dialect.shard_stems[0]


def _draft(source: Checkpoint, request: Request) -> Judged:
    recipe, calibrated = request.recipe, None
    if request.calibration or request.lacks_calibration(source):
        calibration = load_calibration(request.calibration, source) if request.calibration else None
        is_given = calibration is not None and not (request.text and calibration.text == request.text)
        is_for_inputs = is_given or request.needs_inputs(source)
        smooths = is_for_inputs and _smooths(source, request)
        calibrated = Calibrated(calibration, smooths, request.max_static_error, is_for_inputs)
    if request.like:
        fitted = judged(source, draft_like(source, request.like), recipe.serving)
    else:
        fitted = best_draft(source, recipe, calibrated, request.expert_grid)
    if recipe.serving.is_named or not request.like:  # whoever serves the reference can serve its like
        require_loading(source, fitted, recipe)
    return fitted


def _smooths(source: Checkpoint, request: Request) -> bool:
    """It moves only dense linears. Under a 4-bit target, those may otherwise come through exactly, or lose by it."""
    recipe, target = request.recipe, FORMATS.get(request.recipe.to or "")
    if not request.smooth or target is None or not target.scheme.packing:
        return request.smooth
    dense = [layer for name, layer in source.layers.items() if not expert_of(name)]
    if any(layer.scheme and layer.scheme.packing for layer in dense):
        return False
    if len(dense) == len(source.layers) or any(rule.format == recipe.to for rule in recipe.rules):
        # It enlarges a few columns, which then set a whole row's scale. A fit spares those columns by itself.
        return target.scheme.block != PER_ROW and (not request.text or target.scheme.is_static)
    gets_int8 = bool(target.rest and FORMATS[target.rest].scheme.element.is_integer)
    return gets_int8 or any(rule.format in FORMATS for rule in recipe.rules)


def _smoothing_record(factors: Factors) -> tuple[Shard, ...]:
    tensors = dict.fromkeys(tensor for pair in factors.values() for tensor in pair if tensor)
    jobs = tuple(TensorJob.unchanged(tensor) for tensor in tensors)
    return (Shard(SMOOTHING_RECORD, jobs, tuple(record_metadata(factors).items())),) if factors else ()


def _strays(copies: dict[str, File], stem: str) -> list[str]:
    """With no index of the usual name, a loader takes every safetensors file beside the shards for weights."""
    return [name for name in copies if name.endswith(SUFFIX) and "/" not in name and stem not in Dialect.shard_stems]


def _data_bytes(job: Job) -> int:
    return sum(tensor.nbytes for tensor in job.outputs)


def _header_bytes(job: Job) -> int:
    return sum(len(tensor.name) + _ENTRY_BYTES for tensor in job.outputs)


def _cut_into_shards(jobs: list[Job], stem: str, max_shard_size: int) -> tuple[Shard, ...]:
    """A layer stays in one shard with its scales, even if it is larger than the limit."""
    by_size = batches(jobs, _data_bytes, max_shard_size)
    runs = [run for sized in by_size for run in batches(sized, _header_bytes, _HEADER_BYTES)]
    count = len(runs)
    names = [f"{stem}-{n:05}-of-{count:05}{SUFFIX}" for n in range(1, count + 1)] if count > 1 else [stem + SUFFIX]
    return tuple(Shard(name, tuple(run)) for name, run in zip(names, runs or [[]], strict=True))


def _distinct_bytes(shards: tuple[Shard, ...]) -> int:
    """The size of their tensors, no two of which may have one name."""
    sizes: dict[str, int] = {}
    for tensor in (tensor for shard in shards for tensor in shard.tensors):
        if tensor.name in sizes:
            message = f"the source already has a tensor named {tensor.name}, which the conversion must write"
            raise refusal(Code.DUPLICATE_TENSOR, tensor.name, message, "remove the stale one")
        sizes[tensor.name] = tensor.nbytes
    return sum(sizes.values())
