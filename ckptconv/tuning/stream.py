"""`quantize_stream`: a trainer's parameters, as they come, into the tensors that an engine loads."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ckptconv.checkpoint.damage import not_finite, overflow
from ckptconv.checkpoint.workers import thread_count
from ckptconv.errors import CkptconvError, Code, refusal, show_shape
from ckptconv.execution.scale_choice import SharedPeaks
from ckptconv.formats.layer import FrozenParts, Layer, Piece
from ckptconv.model.folding import folded_list
from ckptconv.model.roles import is_learned
from ckptconv.planning.jobs import float_job, linears_of
from ckptconv.planning.layouts import Arranged
from ckptconv.planning.like import check_norm_alike
from ckptconv.planning.plan import Job, LayerJob, TensorJob
from ckptconv.planning.recipe import Recipe, TypedRules, read_recipe
from ckptconv.schemes import FLOATS
from ckptconv.storage.files import Location, open_folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.shards import without_inner_wrappers
from ckptconv.tensors.torch_types import TORCH_DTYPES, float_element
from ckptconv.tuning.resident import Runner, Started, resident, values_of
from ckptconv.tuning.stream_plan import StreamPlan, Unit, plan_like, plan_to

Pair = tuple[str, torch.Tensor]
_SAME_MODEL = "give the parameters of the model that `like` or `config` describes, under their own names"


def quantize_stream(
    pairs: Iterable[Pair] | Mapping[str, torch.Tensor],
    *,
    like: Location | None = None,
    to: str | None = None,
    config: Mapping[str, Any] | None = None,
    recipe: Location | None = None,
    keep: Iterable[str] = (),
    rules: TypedRules = (),
    block: str | tuple[int, int] | None = None,
    engine: str | None = None,
    threads: int | None = None,
) -> Iterator[Pair]:
    """Wrap an iterator of a model's `(name, tensor)`: out come the names, codes and scales that `convert` would write.

    Give the checkpoint that the engine serves (`like`); or a format (`to`) or `recipe`, with the contents of the
    model's config.json. Results are on the device of their source. The plan is kept for later calls. The pairs may be
    any part of the model, but linears that share a scale, or a stack of experts, must come in one call.
    """
    wanted = (read_recipe(recipe) if recipe else Recipe()).extended(to, keep, rules, block=block, engine=engine)
    thread_count(threads)
    if like is not None and (wanted != Recipe() or config is not None):
        raise refusal(Code.BAD_OPTION, "like", "`like` takes every choice from its reference", "give nothing else")
    if like is None and (wanted.to is None or wanted.rotate or not isinstance(config, Mapping)):
        hint = "pass `like=`; or `to=` with `config=model.config.to_dict()`, and no rotation"
        raise refusal(Code.BAD_OPTION, "to", "it is not clear what to quantize to", hint)
    plan = (
        plan_like(open_folder(like))
        if like is not None
        else plan_to(wanted, json.dumps(dict(config or {}), default=str))
    )
    is_held = isinstance(pairs, Mapping | Sequence)
    return _Stream(plan, threads).run(pairs.items() if isinstance(pairs, Mapping) else pairs, is_held=is_held)


class _Stream:
    def __init__(self, plan: StreamPlan, threads: int | None) -> None:
        self._plan, self._runner = plan, Runner(plan.writer, threads)
        self._waiting: dict[str, Piece] = {}
        self._absent: dict[frozenset[str], set[str]] = {}  # of each unit that has some of its linears
        self._started: deque[Started | list[Pair]] = deque()

    def run(self, pairs: Iterable[Pair], *, is_held: bool) -> Iterator[Pair]:
        """Unless the pairs are held, each is done with before the next: an iterator may reuse or free its memory."""
        with self._runner:
            for name, tensor in pairs:
                self._take(without_inner_wrappers(name).removeprefix("module."), tensor, is_lasting=is_held)
                yield from self._finished(2 * self._runner.threads if is_held else 0)
            yield from self._finished(0)
        if self._waiting:
            absent = folded_list(name for names in self._absent.values() for name in names)
            message = f"{folded_list(self._waiting)} cannot be quantized without {absent}"
            raise refusal(Code.MISSING_TENSOR, next(iter(self._waiting)), message, "pass them in the same call")

    def _finished(self, left: int) -> Iterator[Pair]:
        while len(self._started) > left:
            first = self._started.popleft()
            yield from first.result() if isinstance(first, Started) else first

    def _take(self, name: str, tensor: torch.Tensor, *, is_lasting: bool) -> None:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta or not tensor.numel():
            hint = "gather a sharded parameter first, as a DTensor's `full_tensor()` does"
            raise refusal(Code.BAD_OPTION, name, f"{name} is not a whole tensor with its values", hint)
        plan, values = self._plan, tensor.detach().contiguous()
        linears = self._linears(resident(name, values)) if values.ndim > 1 and not plan.names.is_plain(name) else {}
        if not linears:
            self._started.append([self._plain(name, values)])
            return
        float_element(values.dtype)
        self._waiting |= linears
        for unit in {id(unit): unit for unit in map(plan.units.__getitem__, linears)}.values():
            absent = self._absent.setdefault(unit.linears, set(unit.linears))
            absent.difference_update(linears)
            if not absent:
                self._start(unit, values.device)
        if not is_lasting and (kept := linears.keys() & self._waiting.keys()):
            copies = self._linears(resident(name, values.clone()))
            self._waiting |= {linear: copies[linear] for linear in kept}

    def _plain(self, name: str, values: torch.Tensor) -> Pair:
        plan = self._plan
        table = (
            next((it for it in plan.layers if it.endswith("embed_tokens.weight")), None) if "lm_head" in name else None
        )
        if table and name.endswith("lm_head.weight") and plan.model.config.ties_head is not False:
            tied = Tensor(name, plan.model.dtype.dtype, plan.layers[table].shape)
            _check_shape(name, tuple(values.shape), tied.shape)
            return self._cast(TensorJob(tied, tied), values)
        job = plan.plain.get(plan.names.tensor(name) or "")
        if job is None:
            raise self._unknown(name)
        _check_shape(name, tuple(values.shape), job.source.shape)
        if plan.has_static_inputs and name.endswith("norm.weight"):
            check_norm_alike(job.source, values.float().cpu().numpy(), plan.model)
        return self._cast(job, values)

    def _cast(self, job: TensorJob, values: torch.Tensor) -> Pair:
        """With no reference, a tensor keeps its dtype as it does in a conversion."""
        is_cast = self._plan.is_reference or job.target.dtype != self._plan.model.dtype.dtype
        is_float = job.target.dtype in FLOATS and values.is_floating_point()
        cast = values.to(TORCH_DTYPES[job.target.dtype]) if is_cast and is_float else values
        if is_float and is_learned(job.target.name) and not _is_finite(cast):
            raise (
                overflow(job.target.name, FLOATS[job.target.dtype])
                if _is_finite(values)
                else not_finite(job.target.name)
            )
        return job.target.name, cast

    def _unknown(self, name: str) -> CkptconvError:
        hint = "merge the adapter first" if ".lora_" in name or ".base_layer." in name else _SAME_MODEL
        return refusal(
            Code.LIKE_MISMATCH,
            name,
            f"{name} is not in {self._plan.model.folder.location}",
            hint + self._plan.names.advice,
        )

    def _linears(self, tensor: Tensor) -> dict[str, Piece]:
        """Its rows, by the names of the plan's linears."""
        plan, module, known = self._plan, tensor.name.removesuffix(".weight"), self._plan.layers.get(tensor.name)
        if len(tensor.shape) > 2:
            return self._experts(tensor, known)
        piece = known.whole() if known and len(known.shape) == 2 else plan.names.linear(module)
        if piece is None:
            return {}
        _check_shape(tensor.name, tensor.shape, (piece.rows, piece.layer.cols))
        chunks = plan.model.config.qkv_chunks(module)
        return {piece.name: Layer(piece.name, FrozenParts({"weight": tensor}), tensor.shape, chunks=chunks).whole()}

    def _experts(self, tensor: Tensor, known: Layer | None) -> dict[str, Piece]:
        """Likewise for a stack. `known` is the plan's own, if it has one of that name."""
        if known:
            name, wanted, shape = known.name, known.linears(), known.shape
        else:
            name, wanted = self._plan.names.stack(tensor.name, tensor.shape[0])
            if not wanted:
                return {}
            count = tensor.shape[0]
            shape = count, sum(it.rows for it in wanted) // count, wanted[0].layer.cols
        layer = Layer(name, FrozenParts({"weight": tensor}), shape, None, self._is_transposed(tensor, shape, known))
        _check_shape(tensor.name, tensor.shape, layer.oriented(*shape[-2:]))
        return {theirs.name: ours for theirs, ours in zip(wanted, layer.linears(), strict=True)}

    def _is_transposed(self, tensor: Tensor, shape: tuple[int, ...], known: Layer | None) -> bool:
        family = self._plan.model.config.family
        if shape[-2] != shape[-1]:
            return tensor.shape[-2:] != shape[-2:]
        if family.transposed_experts and not family.batched_experts:  # it depends on the trainer's release
            message = f"{tensor.name} is square, and this family's stacks are held either way round"
            raise refusal(Code.BAD_LAYOUT, tensor.name, message, "pass its experts one by one, as `[out, in]` linears")
        return family.transposed_experts or bool(known and known.transposed)

    def _start(self, unit: Unit, device: torch.device) -> None:
        peaks = SharedPeaks()
        for job in map(self._with_values, unit.jobs):
            if isinstance(job, LayerJob):
                self._started.append(self._runner.start(job, peaks))
            else:
                self._started.append([self._cast(job, values_of(job.source))])
        self._started.append([(name, values.to(device, copy=True)) for name, values in unit.constants])
        del self._absent[unit.linears]
        for name in unit.linears:
            del self._waiting[name]

    def _with_values(self, job: Job) -> Job:
        if isinstance(job, TensorJob):
            layer = self._plan.layers[job.source.name]
            return float_job(Arranged(layer, self._pieces([layer.whole()]), job.target.name), FLOATS[job.target.dtype])
        scales = job.scales and job.scales._replace(
            shared_by=self._spans(job.scales.shared_by), second_scale_spans=self._spans(job.scales.second_scale_spans)
        )
        return job._replace(pieces=self._pieces(job.pieces), scales=scales)

    def _spans(self, pieces: Iterable[Piece]) -> tuple[Piece, ...]:
        return tuple(self._waiting[linear.name] for piece in pieces for linear in linears_of((piece,)))

    def _pieces(self, planned: Iterable[Piece]) -> tuple[Piece, ...]:
        """As one, if they are all of one tensor."""
        pieces = self._spans(planned)
        first = pieces[0].layer
        is_whole = sum(it.rows for it in pieces) == first.rows and all(it.layer is first for it in pieces)
        return (first.whole(),) if is_whole else pieces


def _is_finite(values: torch.Tensor) -> bool:
    return all(end.isfinite() for end in torch.aminmax(values))


def _check_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        message = f"{name} is {show_shape(found)}, where the model has {show_shape(wanted)}"
        raise refusal(Code.SHAPE_MISMATCH, name, message, f"gather it if it is sharded, and {_SAME_MODEL}")
