"""From decisions to jobs."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.conversion import layouts
from ckptconv.conversion.layouts import Arranged
from ckptconv.conversion.notes import notes_on
from ckptconv.conversion.plan import Draft, Job, LayerJob, Outcome, Shard, TensorJob
from ckptconv.conversion.recipe import Recipe
from ckptconv.conversion.rules import Decision, choose_writer, decide, scheme_of
from ckptconv.conversion.shared_scales import share_scales
from ckptconv.conversion.static import DEFAULT_MAX_STATIC_ERROR, StaticInputs
from ckptconv.errors import refusal
from ckptconv.formats.calibration_file import SMOOTHING_RECORD, Calibration, Factors, record_metadata
from ckptconv.formats.catalog import FLOAT_FORMATS, FORMATS, format_of
from ckptconv.formats.dialect import InputScale, Output
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.layer import Layer, Piece
from ckptconv.formats.misplaced import misplaced_groups
from ckptconv.formats.modelslim import MTP_ROTATION, ModelSlim
from ckptconv.kernels.scales import widen
from ckptconv.model.config import CONFIG_NAME
from ckptconv.model.groups import expert_of
from ckptconv.schemes import F32, FLOATS, PER_TENSOR, Element, Scheme
from ckptconv.storage.headers import Tensor
from ckptconv.storage.windows import Reader

FLOAT_NAMES = {element: name for name, element in FLOAT_FORMATS.items()}
_HEAD = "lm_head"
_INPUT_SUFFIXES = ("input_scale", "input_zero_point", "input_offset", "activation_scale")


def float_job(arranged: Arranged, element: Element) -> Job:
    layer, pieces, name = arranged
    source = pieces[0].layer
    target = Tensor(name, element.dtype, layer.oriented(*layer.shape[-2:]))
    is_whole = source.shape == layer.shape and source.transposed == layer.transposed
    if is_whole and source.scheme is None and not any(piece.is_smoothed for piece in pieces):
        return TensorJob(target, source.weight)
    layer = Layer(layer.name, {"weight": target}, layer.shape, None, layer.transposed)
    return LayerJob(layer, pieces, "decode", FLOAT_NAMES[element])


def cast_dtype(tensor: Tensor, source: Element, target: Element) -> str:
    """Only tensors of the model's own dtype follow it. The router's bias is F32 in every model, to break its ties."""
    follows = tensor.dtype == source.dtype and not (source == F32 and tensor.name.endswith("e_score_correction_bias"))
    return target.dtype if follows else tensor.dtype


def float_element(layer: Layer, source: Element, target: Element) -> Element:
    """The type of a layer written unquantized: the target, unless its model set it apart, as it may an F32 router."""
    return target if layer.scheme else FLOATS[cast_dtype(layer.weight, source, target)]


def without_stale_input_scales(others: list[Tensor], quantized: list[Layer]) -> list[Tensor]:
    """Other tools' dequantizers leave these behind. Beside new codes, an engine would take them for the layer's own."""
    names = {layer.name for layer in quantized}
    places = ((tensor, *tensor.name.rpartition(".")[::2]) for tensor in others)
    return [tensor for tensor, module, suffix in places if not (module in names and suffix in _INPUT_SUFFIXES)]


def in_source_order(jobs: Iterable[Job]) -> list[Job]:
    def position(job: Job) -> tuple[str, int]:
        tensor = job.source if isinstance(job, TensorJob) else job.pieces[0].layer.weight
        return tensor.file.label if tensor.file else "", tensor.offset

    return sorted(jobs, key=position)


class Planner:
    def __init__(
        self,
        source: Checkpoint,
        recipe: Recipe,
        calibration: Calibration | None = None,
        *,
        smooth: bool = True,
        max_static_error: float = DEFAULT_MAX_STATIC_ERROR,
        expert_grid: str | None = None,
    ) -> None:
        self._source, self._recipe = source, recipe
        # The config can record only one grid for stacked experts, so all of the output's have the same.
        grids = {layer.expert_grid for layer in source.layers.values()}
        is_continuous = expert_grid == "continuous" if expert_grid else "continuous" in grids
        self._halves = 1 if is_continuous else 2
        self._writer = writer = choose_writer(recipe)
        self._dtype = FLOAT_FORMATS.get(recipe.to or "", source.dtype)
        self._factors: Factors = calibration.factors if calibration and smooth else {}
        self._static = writer and StaticInputs(source, writer, calibration, smooth=smooth, max_error=max_static_error)
        self._inputs: dict[str, InputScale | None] = {}
        self._schemes = {name: scheme_of(name, recipe, self._dtype) for name in FORMATS}
        is_ascend = writer is not None and writer.name == ModelSlim.name
        if calibration and writer is None:
            raise refusal(
                "bad-option", "--calibration", "a float target needs no calibration", "leave --calibration out"
            )
        if is_ascend and self._dtype == F32:
            raise refusal(
                "unsupported",
                "dtype",
                "Ascend serves BF16 and F16 models, and this one is F32",
                "convert it --to bf16 first",
            )
        if MTP_ROTATION in source.tensors and source.dialect.name == ModelSlim.name and not is_ascend:
            message = f"{MTP_ROTATION} rotates the MTP layer's input at run time, which only vllm-ascend does"
            raise refusal(
                "unsupported", MTP_ROTATION, message, "choose an `ascend-` format, or convert the unrotated original"
            )

    def draft(self) -> Draft:
        source, writer = self._source, self._writer
        decisions = self._decide()
        jobs, unquantized = self._layer_jobs(decisions)
        quantized = [job.target for job in jobs if isinstance(job, LayerJob) and job.target.scheme]
        # Tensors with no architecture to load them into meet no loader, and so none of its slips.
        is_loaded_as_fp8 = writer and writer.name == Fp8.name and source.config.raw.get("architectures")
        jobs = share_scales(jobs, misplaced_groups(quantized) if is_loaded_as_fp8 else set())
        biased = {f"{layer.name}.bias" for layer in quantized} if writer and writer.bias_dtype else set()
        others = without_stale_input_scales(source.others, quantized)
        jobs += [self._tensor_job(tensor, is_quantized_bias=tensor.name in biased) for tensor in others]
        jobs = in_source_order(jobs + self._tied_head())

        draft = Draft(jobs, [self._outcome(name, decision) for name, decision in decisions.items()])
        quantization = None
        if writer:
            heads = (_HEAD, *source.config.family.tied_heads)
            skipped = sorted({*unquantized, *heads} - {layer.name for layer in quantized})
            tensors = [tensor for job in jobs for tensor in job.outputs]
            output = Output(source.config, source.dialect, quantized, skipped, tensors)
            quantization, draft.documents = writer.describe(output)
            draft.shard_stem, draft.dialect = writer.shard_stem, writer.name
        if source.config.exists or quantization:
            draft.documents[CONFIG_NAME] = source.config.rewritten(self._dtype, quantization)
        if self._factors:
            factors = dict.fromkeys(tensor for pair in self._factors.values() for tensor in pair if tensor)
            copies: list[Job] = [TensorJob.unchanged(tensor) for tensor in factors]
            draft.extra_shards.append(Shard(SMOOTHING_RECORD, copies, record_metadata(self._factors)))
        draft.notes = notes_on(source, draft)
        return draft

    def _decide(self) -> dict[str, Decision]:
        decisions = decide(self._source, self._recipe, self._writer)
        for name, decision in decisions.items():
            if self._static and decision.format in FORMATS and (scheme := self._schemes[decision.format]).is_static:
                decisions[name], self._inputs[name] = self._static.settle(self._source.layers[name], decision, scheme)
        return decisions

    def _layer_jobs(self, decisions: dict[str, Decision]) -> tuple[list[Job], list[str]]:
        """A job for each layer to write, and the names that a skip list needs."""
        jobs: list[Job] = []
        unquantized = []
        for arranged in self._arranged(decisions):
            origin = arranged.pieces[0].layer
            target = decisions[origin.name].format
            if target in FORMATS:
                jobs.append(self._quantized_job(arranged, target))
            else:
                jobs.append(float_job(arranged, self._float_element(origin, target)))
                if self._writer and self._source.role(origin.name).kind != "embedding":
                    unquantized += _skip_names(arranged)
        return jobs, unquantized

    def _float_element(self, layer: Layer, name: str | None) -> Element:
        return FLOAT_FORMATS[name] if name else float_element(layer, self._source.dtype, self._dtype)

    def _outcome(self, name: str, decision: Decision) -> Outcome:
        layer = self._source.layers[name]
        target = decision.format or FLOAT_NAMES[self._float_element(layer, None)]
        return Outcome(name, format_of(layer, self._source.dialect.name), target, decision.reason)

    def _arranged(self, decisions: dict[str, Decision]) -> Iterator[Arranged]:
        source, writer, asked = self._source, self._writer, self._recipe.experts
        to_stack: dict[str, list[Layer]] = {}
        for name, layer in source.layers.items():
            is_stack, is_quantized = len(layer.shape) == 3, decisions[name].format in FORMATS
            expert = expert_of(name) if layer.is_known_stack or (asked and not is_stack) else None
            can_stack = writer is None or not is_quantized or writer.stacks_experts
            if expert and asked == "stacked" and not can_stack:
                assert writer
                message = f"the {writer.name} dialect has no form for quantized, stacked experts"
                raise refusal("bad-layout", name, message, "leave --experts out, or use --to fp8-block")
            # Per-expert tensors load everywhere, but for families whose own FP8 releases are stacked.
            stays = not is_quantized or (can_stack and (layer.scheme or source.config.family.stacked_fp8))
            must_split = writer and writer.name == ModelSlim.name and f"{name}_bias" not in source.tensors
            if expert and is_stack and (asked == "split" or (asked is None and (must_split or not stays))):
                yield from map(self._smoothed, layouts.split(source, layer))
            elif expert and not is_stack and asked == "stacked":
                to_stack.setdefault(expert.parent, []).append(layer)
            else:
                yield self._smoothed(layouts.as_it_is(layer))
        for parent, members in to_stack.items():
            yield from map(self._smoothed, layouts.stacked(source, parent, members))

    def _smoothed(self, arranged: Arranged) -> Arranged:
        if not self._factors:
            return arranged
        whole = arranged.pieces[0].rows == arranged.pieces[0].layer.rows
        pieces = [linear for piece in arranged.pieces for linear in piece.layer.linears()] if whole else arranged.pieces
        return arranged._replace(pieces=tuple(Piece(*p[:4], *self._factors.get(p.name, ())) for p in pieces))

    def _quantized_job(self, arranged: Arranged, name: str) -> LayerJob:
        assert self._writer
        layer, pieces, _ = arranged
        scheme, origin = self._schemes[name], pieces[0].layer
        chunks = self._halves if layer.is_gate_up_stack else self._source.config.qkv_chunks(layer.name)
        if scheme.block == PER_TENSOR or layer.shape[-2] // chunks % scheme.block.rows == 0:
            chunks = 1  # the grid is the same without them
        if chunks != layer.chunks:
            layer = layer._replace(chunks=chunks)
        is_copy = _has_codes_for(layer, scheme, pieces)
        if is_copy:
            dtypes = {self._writer.scale_dtype(scheme, piece.layer.scheme or scheme) for piece in pieces}
            scheme = scheme._replace(scale_dtype=dtypes.pop() if len(dtypes) == 1 else "F32")
        layer = Layer(layer.name, {}, layer.shape, scheme, layer.transposed, layer.chunks)
        layer.parts.update(self._writer.parts(layer, self._dtype))
        bias = self._source.tensors.get(f"{layer.name}.bias") if "quant_bias" in layer.parts else None
        if bias and (bias.numel != layer.rows or bias.dtype not in FLOATS):
            raise refusal("bad-layout", bias.name, f"{bias.name} does not fit its weight", "run `ckptconv verify`")
        bias_job = bias and self._tensor_job(bias, is_quantized_bias=True)
        return LayerJob(
            layer, pieces, "recode" if is_copy else "encode", name, (), None, self._inputs.get(origin.name), bias_job
        )

    def _tensor_job(self, tensor: Tensor, *, is_quantized_bias: bool) -> TensorJob:
        dtype = cast_dtype(tensor, self._source.dtype, self._dtype)
        if is_quantized_bias and self._writer and tensor.dtype in FLOATS:
            dtype = self._writer.bias_dtype or dtype
        return TensorJob(Tensor(tensor.name, dtype, tensor.shape), tensor, self._factors.get(tensor.name, (None,))[0])

    def _tied_head(self) -> list[Job]:
        source = self._source
        if not (self._writer and self._writer.stores_tied_head and source.config.ties_head) or _HEAD in source.layers:
            return []
        embeddings = [layer for name, layer in source.layers.items() if name.endswith("embed_tokens")]
        has_head = any(name.endswith(_HEAD) for name in source.layers)
        head = f"{_HEAD}.weight"
        return [
            float_job(layouts.as_it_is(e)._replace(float_name=head), self._float_element(e, None))
            for e in embeddings[: not has_head]
        ]


def _skip_names(arranged: Arranged) -> list[str]:
    """How skip lists name an unquantized layer: engines look experts up both as a whole and one by one."""
    expert = expert_of(arranged.layer.name)
    if expert is None:
        return [arranged.layer.name]
    linears = arranged.layer._replace(parts=arranged.pieces[0].layer.parts).linears()
    return [expert.parent, *(piece.name for piece in linears)]


def _has_codes_for(layer: Layer, scheme: Scheme, pieces: tuple[Piece, ...]) -> bool:
    """Whether the source's codes and scales already are the target's, block for block."""
    side, top = scheme.block.rows, 0
    for piece in pieces:
        own = piece.layer.scheme
        if (
            own is None
            or piece.is_smoothed
            or own.packing
            or own[:2] != scheme[:2]
            or own.power_of_two < scheme.power_of_two
        ):
            return False
        if own.zero_point and _has_zero_points(piece.layer):
            return False
        theirs, ours = piece.layer.matrix_rows, layer.matrix_rows
        if scheme.block == PER_TENSOR:
            fits = len(pieces) == 1 and ours <= theirs
        else:  # the two grids must start together, in every matrix
            fits = theirs == ours or theirs % side == ours % side == 0 or (ours < theirs and ours % side == 0)
            fits = fits and piece.start % theirs % side == top % ours % side == 0
        if not fits:
            return False
        top += piece.rows
    return True


def _has_zero_points(layer: Layer) -> bool:
    """ModelSlim stores offsets for symmetric layers too, so only their values tell."""
    tensor = layer.parts["zero_point"]
    with Reader(sequential=False) as reader:
        return bool(widen(reader.bits(tensor), tensor.dtype).any())
