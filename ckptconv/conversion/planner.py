"""From decisions to jobs."""

from __future__ import annotations

from collections.abc import Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.conversion import layouts
from ckptconv.conversion.jobs import (
    cast_dtype,
    float_element,
    float_job,
    in_source_order,
    smoothed,
    smoothing_record,
    without_stale_input_scales,
)
from ckptconv.conversion.layouts import Arranged
from ckptconv.conversion.notes import notes_on
from ckptconv.conversion.plan import Draft, Job, LayerJob, Mode, Outcome, TensorJob
from ckptconv.conversion.recipe import Recipe
from ckptconv.conversion.recoding import has_codes_for
from ckptconv.conversion.rules import Decision, choose_writer, decide, scheme_of
from ckptconv.conversion.shared_scales import share_scales
from ckptconv.conversion.static import DEFAULT_MAX_STATIC_ERROR, StaticInputs
from ckptconv.errors import refusal
from ckptconv.formats.calibration_file import Calibration, Factors
from ckptconv.formats.catalog import FLOAT_FORMATS, FLOAT_NAMES, FORMATS, format_of
from ckptconv.formats.dialect import InputScale, Output
from ckptconv.formats.layer import Layer
from ckptconv.formats.misplaced import misplaced_groups
from ckptconv.formats.modelslim import MTP_ROTATION, ModelSlim
from ckptconv.model.config import CONFIG_NAME
from ckptconv.model.groups import expert_of, fused_name
from ckptconv.model.roles import is_lookup_table
from ckptconv.schemes import F32, FLOATS, PER_TENSOR, Element
from ckptconv.storage.headers import Tensor

_HEAD = "lm_head"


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
        self._is_ascend = writer is not None and writer.name == ModelSlim.name
        if calibration and writer is None:
            message = "a float target needs no calibration"
            raise refusal("bad-option", "--calibration", message, "leave --calibration out")
        if self._is_ascend and self._dtype == F32:
            message = "Ascend serves BF16 and F16 models, and this one is F32"
            raise refusal("unsupported", "dtype", message, "convert it --to bf16 first")
        if MTP_ROTATION in source.tensors and source.dialect.name == ModelSlim.name and not self._is_ascend:
            message = f"{MTP_ROTATION} rotates the MTP layer's input at run time, which only vllm-ascend does"
            hint = "choose an `ascend-` format, or convert the unrotated original"
            raise refusal("unsupported", MTP_ROTATION, message, hint)

    def draft(self) -> Draft:
        source, writer = self._source, self._writer
        decisions = self._decide()
        jobs, unquantized = self._layer_jobs(decisions)
        quantized = [job.target for job in jobs if isinstance(job, LayerJob) and job.target.scheme]
        # vLLM would requantize a fused matrix to the largest of its members' per-tensor scales.
        per_tensor = [layer for layer in quantized if layer.scheme and layer.scheme.block == PER_TENSOR]
        misplaced = misplaced_groups(quantized, writer.name if writer else None, source.config)
        jobs = share_scales(jobs, {fused_name(layer.name) for layer in per_tensor} | misplaced.keys())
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
        draft.extra_shards += smoothing_record(self._factors)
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
        for unsmoothed in self._arranged(decisions):
            arranged = unsmoothed._replace(pieces=smoothed(unsmoothed.pieces, self._factors))
            origin = arranged.pieces[0].layer
            target = decisions[origin.name].format
            if target in FORMATS:
                jobs.append(self._quantized_job(arranged, target))
            else:
                jobs.append(float_job(arranged, self._float_element(origin, target)))
                if self._writer and not is_lookup_table(origin.name):
                    unquantized += _skip_names(arranged)
        return jobs, unquantized

    def _float_element(self, layer: Layer, name: str | None) -> Element:
        return FLOAT_FORMATS[name] if name else float_element(layer, self._source.dtype, self._dtype)

    def _outcome(self, name: str, decision: Decision) -> Outcome:
        layer = self._source.layers[name]
        target = decision.format or FLOAT_NAMES[self._float_element(layer, None)]
        return Outcome(name, format_of(layer, self._source.dialect.name), target, decision.reason)

    def _arranged(self, decisions: dict[str, Decision]) -> Iterator[Arranged]:
        to_stack: dict[str, list[Layer]] = {}
        for name, layer in self._source.layers.items():
            is_stack = len(layer.shape) == 3
            expert = expert_of(name) if layer.is_known_stack or (self._recipe.experts and not is_stack) else None
            if expert is None or is_stack == self._stacks(layer, is_quantized=decisions[name].format in FORMATS):
                yield layouts.as_it_is(layer)
            elif is_stack:
                yield from layouts.split(self._source, layer)
            else:
                to_stack.setdefault(expert.parent, []).append(layer)
        for parent, members in to_stack.items():
            yield from layouts.stacked(self._source, parent, members)

    def _stacks(self, layer: Layer, *, is_quantized: bool) -> bool:
        """Whether these routed experts are written stacked."""
        writer, asked = self._writer, self._recipe.experts
        if writer and is_quantized and not writer.stacks_experts:
            if asked == "stacked":
                message = f"the {writer.name} dialect has no form for quantized, stacked experts"
                raise refusal("bad-layout", layer.name, message, "leave --experts out, or use --to fp8-block")
            return False
        if asked:
            return asked == "stacked"
        if is_quantized:  # per-expert tensors load everywhere, but for families whose own FP8 releases are stacked
            return bool(layer.scheme) or self._source.config.family.stacked_fp8
        return not self._is_ascend or f"{layer.name}_bias" in self._source.tensors

    def _quantized_job(self, arranged: Arranged, name: str) -> LayerJob:
        assert self._writer
        layer, pieces, _ = arranged
        scheme, origin = self._schemes[name], pieces[0].layer
        chunks = self._halves if layer.is_gate_up_stack else self._source.config.qkv_chunks(layer.name)
        if scheme.block == PER_TENSOR or layer.shape[-2] // chunks % scheme.block.rows == 0:
            chunks = 1  # the grid is the same without them
        if chunks != layer.chunks:
            layer = layer._replace(chunks=chunks)
        is_copy = has_codes_for(layer, scheme, pieces)
        if is_copy:
            dtypes = {self._writer.scale_dtype(scheme, piece.layer.scheme or scheme) for piece in pieces}
            scheme = scheme._replace(scale_dtype=dtypes.pop() if len(dtypes) == 1 else "F32")
        layer = Layer(layer.name, {}, layer.shape, scheme, layer.transposed, layer.chunks)
        layer.parts.update(self._writer.parts(layer, self._dtype))
        bias = self._source.tensors.get(f"{layer.name}.bias") if "quant_bias" in layer.parts else None
        if bias and (bias.numel != layer.rows or bias.dtype not in FLOATS):
            raise refusal("bad-layout", bias.name, f"{bias.name} does not fit its weight", "run `ckptconv verify`")
        bias_job = bias and self._tensor_job(bias, is_quantized_bias=True)
        mode: Mode = "recode" if is_copy else "encode"
        return LayerJob(layer, pieces, mode, name, inputs=self._inputs.get(origin.name), bias=bias_job)

    def _tensor_job(self, tensor: Tensor, *, is_quantized_bias: bool) -> TensorJob:
        dtype = cast_dtype(tensor, self._source.dtype, self._dtype)
        if is_quantized_bias and self._writer and tensor.dtype in FLOATS:
            dtype = self._writer.bias_dtype or dtype
        return TensorJob(Tensor(tensor.name, dtype, tensor.shape), tensor, self._factors.get(tensor.name, (None,))[0])

    def _tied_head(self) -> list[Job]:
        layers = self._source.layers
        is_wanted = self._writer and self._writer.stores_tied_head and self._source.config.ties_head
        if not is_wanted or any(name.endswith(_HEAD) for name in layers):
            return []
        embedding = next((layer for name, layer in layers.items() if name.endswith("embed_tokens")), None)
        if embedding is None:
            return []
        as_head = layouts.as_it_is(embedding)._replace(float_name=f"{_HEAD}.weight")
        return [float_job(as_head, self._float_element(embedding, None))]


def _skip_names(arranged: Arranged) -> list[str]:
    """How skip lists name an unquantized layer: engines look experts up both as a whole and one by one."""
    expert = expert_of(arranged.layer.name)
    if expert is None:
        return [arranged.layer.name]
    linears = arranged.layer._replace(parts=arranged.pieces[0].layer.parts).linears()
    return [expert.parent, *(piece.name for piece in linears)]
