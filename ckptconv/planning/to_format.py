"""`--to`: from each layer's decision to the jobs that write it, and the config that describes them."""

from __future__ import annotations

from collections.abc import Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.engines.architectures import FLOAT, TIED_HEAD, ExpertLayout, architectures_of, module_of
from ckptconv.engines.deployment import built_as_linears
from ckptconv.engines.misplaced import misplaced_groups, requantized_groups
from ckptconv.engines.names import LoaderNames
from ckptconv.errors import Code, refusal
from ckptconv.formats.catalog import FLOAT_FORMATS, FORMATS
from ckptconv.formats.dialect import Description, Output, Writer
from ckptconv.formats.fp8 import Undeclared
from ckptconv.formats.layer import NO_PARTS, FrozenParts, Layer
from ckptconv.formats.packed_zero_points import packed_zero_points
from ckptconv.model.config import PARAMS_NAME
from ckptconv.model.groups import expert_of, fused_name
from ckptconv.model.roles import HEAD_LEAVES, is_lookup_table, pattern_of
from ckptconv.planning import layouts
from ckptconv.planning.cache_scales import plan_cache_scales
from ckptconv.planning.decisions import decide
from ckptconv.planning.draft import Decision, Draft
from ckptconv.planning.jobs import (
    cast_dtype,
    float_job,
    in_source_order,
    smoothed,
    tensor_job,
    unquantized_element,
    without_stale_input_scales,
)
from ckptconv.planning.layouts import Arranged
from ckptconv.planning.plan import COPIED, Job, LayerJob, TensorJob
from ckptconv.planning.recipe import Recipe
from ckptconv.planning.scales import needs_zero_points, policy_for, share_scales, share_second_scales
from ckptconv.planning.static import Calibrated
from ckptconv.schemes import FLOATS, INT4, PER_TENSOR, Element, Scheme
from ckptconv.storage.headers import Tensor

_HEAD = "lm_head"


def draft_to_format(
    source: Checkpoint,
    recipe: Recipe,
    writer: Writer | None,
    layout: ExpertLayout | None = None,
    calibrated: Calibrated | None = None,
    expert_grid: str | None = None,
) -> Draft:
    """With no `layout`, experts are as the recipe asks, or as is usual for the dialect."""
    dtype = FLOAT_FORMATS.get(recipe.to or "", source.dtype)
    cache = plan_cache_scales(source, recipe, writer, calibrated)
    if calibrated and writer is None:
        message = "a float target needs no calibration"
        raise refusal(Code.BAD_OPTION, "--calibration", message, "leave --calibration out")
    _check_dialect(source, writer, dtype)
    decisions = decide(source, recipe, writer, dtype, calibrated if calibrated and calibrated.is_for_inputs else None)
    draft = Draft(writer.dialect if writer else Undeclared, dtype, factors=calibrated.factors if calibrated else {})
    for name, decision in decisions.items():
        draft.record(name, source.format_of(source.layers[name]), decision)
    _Drafter(source, writer, draft, recipe, layout, expert_grid).add_jobs(decisions, cache.jobs)
    draft.notes += cache.notes
    return draft


def _check_dialect(source: Checkpoint, writer: Writer | None, dtype: Element) -> None:
    if writer and dtype not in writer.model_dtypes:
        held = " and ".join(element.dtype for element in writer.model_dtypes)
        message = f"the {writer.dialect.name} dialect is for {held} models, and this one is {dtype.dtype}"
        raise refusal(Code.UNSUPPORTED, "dtype", message, "convert it --to bf16 first")
    if writer and source.config.file_name == PARAMS_NAME:
        message = (
            f"{source.folder.location} is in Mistral's own layout, whose loaders reorder rows but not these scales"
        )
        hint = "use --like with Mistral's FP8 release, or convert the model's copy that has a config.json"
        raise refusal(Code.UNSUPPORTED, PARAMS_NAME, message, hint)
    for name, effect in source.dialect.run_time_tensors.items():
        if name in source.tensors and not (writer and isinstance(source.dialect, writer.dialect)):
            message = f"{name} {effect} at run time, which only the {source.dialect.name} dialect can say"
            hint = "choose a format of that dialect, or convert the model that this one was made from"
            raise refusal(Code.UNSUPPORTED, name, message, hint)


class _Drafter:
    def __init__(
        self,
        source: Checkpoint,
        writer: Writer | None,
        draft: Draft,
        recipe: Recipe,
        layout: ExpertLayout | None,
        expert_grid: str | None,
    ) -> None:
        self._layout, self._signed_scales = layout, recipe.signed_scales
        self._source, self._writer, self._draft, self._experts = source, writer, draft, recipe.experts
        # The config can record only one grid for stacked experts, so all of the output's have the same.
        grids = {expert_grid} if expert_grid else {layer.expert_grid for layer in source.layers.values()}
        self._halves = 1 if "continuous" in grids else 2

    def add_jobs(self, decisions: dict[str, Decision], cache_scales: list[Job]) -> None:
        source, writer, draft = self._source, self._writer, self._draft
        jobs, unquantized = self._layer_jobs(decisions)
        quantized = [job.target for job in jobs if isinstance(job, LayerJob) and job.target.scheme]
        misplaced = misplaced_groups(quantized, draft.dialect, source.config)
        jobs = share_scales(jobs, requantized_groups(quantized) | misplaced.keys())
        jobs = share_second_scales(jobs, lambda job: _fused_group(job, decisions))
        biased = {f"{layer.name}.bias" for layer in quantized} if writer and writer.bias_dtype else set()
        others = without_stale_input_scales(source.others, quantized)
        jobs += [self._tensor_job(tensor, is_quantized_bias=tensor.name in biased) for tensor in others]
        draft.jobs = in_source_order(jobs + self._tied_head() + cache_scales)

        output = writer and self._output(writer, quantized, unquantized)._replace(has_cache_scales=bool(cache_scales))
        settings, sidecars = writer.describe(output) if writer and output else Description(None, {})
        draft.settings = settings or next(iter(sidecars.values()), {})
        draft.documents |= sidecars
        if source.config.exists or settings:
            draft.documents[source.config.file_name] = source.config.rewritten(draft.dtype, settings)

    def _output(self, writer: Writer, quantized: list[Layer], unquantized: list[str]) -> Output:
        config, names = self._source.config, [layer.name for layer in quantized]
        # Engines map the head's usual name to the model's own, so it must not be listed if that one is quantized.
        is_head_quantized = any(name.endswith(HEAD_LEAVES) for name in names)
        heads = [] if is_head_quantized else [_HEAD]
        skipped = sorted({*unquantized, *heads, *config.family.tied_heads}.difference(names))
        tensors = [tensor for job in self._draft.jobs for tensor in job.outputs]
        aliases = LoaderNames(config, writer.dialect, names, skipped)
        return Output(self._source.dialect, quantized, skipped, tensors, aliases)

    def _layer_jobs(self, decisions: dict[str, Decision]) -> tuple[list[Job], list[str]]:
        """A job for each layer to write, and the names that a skip list needs."""
        jobs: list[Job] = []
        unquantized = [layer.name for layer in built_as_linears(self._source)]
        is_asymmetric = self._keeps_zero_points(decisions)
        for arranged in self._arranged(decisions):
            if factors := self._draft.factors:
                arranged = arranged._replace(pieces=smoothed(arranged.pieces, factors))
            origin = arranged.pieces[0].layer
            decision = decisions[origin.name]
            if decision.scheme and is_asymmetric and decision.scheme.element == INT4:
                jobs += self._asymmetric_jobs(
                    arranged, decision._replace(scheme=decision.scheme._replace(zero_point=True))
                )
            elif decision.scheme:
                jobs.append(self._quantized_job(arranged, decision))
            else:
                jobs.append(float_job(arranged, FLOAT_FORMATS[decision.format]))
                if self._writer and not is_lookup_table(origin.name):
                    unquantized += _skip_names(arranged)
        return jobs, unquantized

    def _keeps_zero_points(self, decisions: dict[str, Decision]) -> bool:
        """If one INT4 layer does, all get them, since a config describes whole groups."""
        layers = self._source.layers if self._writer and self._writer.holds_zero_points else {}
        return any(needs_zero_points(layer, decisions[name].scheme) for name, layer in layers.items())

    def _asymmetric_jobs(self, arranged: Arranged, decision: Decision) -> list[Job]:
        job = self._quantized_job(arranged, decision)
        return [
            job,
            TensorJob.unchanged(packed_zero_points(job.target, job.pieces[0], has_its_codes=job.scales is COPIED)),
        ]

    def _arranged(self, decisions: dict[str, Decision]) -> Iterator[Arranged]:
        source, layout, to_stack = self._source, self._layout, dict[str, list[Layer]]()
        stacking = layout if layout and not layout.is_split else None
        for name, layer in source.layers.items():
            is_stack = len(layer.shape) == 3
            expert = expert_of(name) if layer.is_known_stack or ((self._experts or layout) and not is_stack) else None
            if expert is None:
                yield layouts.as_it_is(source, layer)
            elif not self._stacks(layer, decisions[name].scheme):
                splitting = layout if layout and layout.is_split else None
                yield from layouts.split(source, layer, splitting) if is_stack else [layouts.as_it_is(source, layer)]
            elif is_stack:
                yield layouts.restacked(layer, stacking) if stacking else layouts.as_it_is(source, layer)
            else:
                to_stack.setdefault(expert.parent, []).append(layer)
        for parent, members in to_stack.items():
            yield from layouts.stacked(source, parent, members, stacking)

    def _stacks(self, layer: Layer, scheme: Scheme | None) -> bool:
        """Whether these routed experts are written stacked."""
        source, writer, asked = self._source, self._writer, self._experts
        if not layouts.can_be_rearranged(source, layer):
            self._check_kept_whole(layer, scheme)
            return True
        if writer and scheme and not writer.stacks_experts:
            if asked == "stacked":
                message = f"the {writer.dialect.name} dialect has no form for quantized, stacked experts"
                raise refusal(Code.BAD_LAYOUT, layer.name, message, "leave --experts out, or use --to fp8-block")
            return False
        if self._layout or asked:
            return not self._layout.is_split if self._layout else asked == "stacked"
        if scheme:  # per-expert tensors load in most engines, but a family's own FP8 releases may be stacked
            is_own = layer.stored_name != layer.name and layouts.proven_split(source) is None
            return bool(layer.scheme) or source.config.family.stacked_fp8 or is_own
        return not (writer and writer.splits_float_experts) or f"{layer.name}_bias" in source.tensors

    def _check_kept_whole(self, layer: Layer, scheme: Scheme | None) -> None:
        """A stack whose order of rows is not known can only be quantized as it lies, by rows or in whole blocks."""
        fits = scheme is None or bool(
            self._writer
            and self._writer.keeps_own_stacks
            and not (scheme.is_static or scheme.packing)
            and (layer.shape[-2] // 2 if layer.is_gate_up_stack else layer.shape[-2]) % scheme.block.rows == 0
        )
        if self._experts == "split" or not fits:
            message = f"{layer.stored_name} would have to be split, and which of its rows are the gate's is not known"
            hint = f"use --to w8a8 or fp8-channel, or add --keep '{pattern_of(module_of(layer.name))}.*'"
            hint = "leave --experts out" if fits else hint
            raise refusal(Code.BAD_LAYOUT, layer.name, message, hint)

    def _quantized_job(self, arranged: Arranged, decision: Decision) -> LayerJob:
        writer, scheme, layer, pieces = self._writer, decision.scheme, arranged.layer, arranged.pieces
        assert writer and scheme
        chunks = self._halves if layer.is_gate_up_stack else self._source.config.qkv_chunks(layer.name)
        if scheme.block == PER_TENSOR or layer.shape[-2] // chunks % scheme.block.rows == 0:
            chunks = 1  # the grid is the same without them
        if chunks != layer.chunks:
            layer = Layer(layer.name, NO_PARTS, layer.shape, None, layer.transposed, chunks)
        scales = policy_for(layer, scheme, pieces, signed=self._signed_scales and bool(FORMATS[decision.format].groups))
        if scales is COPIED:
            dtypes = {writer.scale_dtype(scheme, piece.layer.scheme or scheme) for piece in pieces}
            scheme = scheme._replace(scale_dtype=dtypes.pop() if len(dtypes) == 1 else "F32")
        named = layer._replace(name=arranged.float_name) if len(layer.shape) == 3 else layer
        parts = FrozenParts(writer.parts(named, scheme, self._draft.dtype))
        bias = self._source.tensors.get(f"{layer.name}.bias") if "quant_bias" in parts else None
        if bias and (bias.numel != layer.rows or bias.dtype not in FLOATS):
            raise refusal(Code.BAD_LAYOUT, bias.name, f"{bias.name} does not fit its weight", "run `ckptconv verify`")
        target = Layer(layer.name, parts, layer.shape, scheme, layer.transposed, chunks)
        bias_job = bias and self._tensor_job(bias, is_quantized_bias=True)
        return LayerJob(target, pieces, decision.format, scales, decision.inputs, bias_job)

    def _tensor_job(self, tensor: Tensor, *, is_quantized_bias: bool) -> TensorJob:
        dtype = cast_dtype(tensor, self._source.dtype, self._draft.dtype)
        if is_quantized_bias and self._writer and tensor.dtype in FLOATS:
            dtype = self._writer.bias_dtype or dtype
        return tensor_job(tensor, dtype, self._draft.factors)

    def _tied_head(self) -> list[Job]:
        source = self._source
        is_wanted = self._writer and self._writer.stores_tied_head and source.config.ties_head
        is_wanted = is_wanted and not any(it.failure(TIED_HEAD, FLOAT) for it in architectures_of(source.config))
        if not is_wanted or any(name.endswith(_HEAD) for name in source.layers):
            return []
        embedding = next((layer for name, layer in source.layers.items() if name.endswith("embed_tokens")), None)
        if embedding is None:
            return []
        as_head = layouts.as_it_is(source, embedding)._replace(float_name=f"{_HEAD}.weight")
        return [float_job(as_head, unquantized_element(embedding, source.dtype, self._draft.dtype))]


def _fused_group(job: LayerJob, decisions: dict[str, Decision]) -> str | None:
    """Experts may have been split out of the layer that was decided on."""
    name = job.target.name
    return fused_name(name) if expert_of(name) else decisions[name].fused_group


def _skip_names(arranged: Arranged) -> list[str]:
    """How skip lists name an unquantized layer: engines look experts up both as a whole and one by one."""
    expert = expert_of(arranged.layer.name)
    if expert is None:
        return [arranged.layer.name]
    own = [] if arranged.float_name.startswith(arranged.layer.name) else [arranged.float_name.removesuffix(".weight")]
    return [expert.parent, *own, *(piece.name for piece in arranged.layer.linears())]
