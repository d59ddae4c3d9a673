"""Each format on the cards at hand: the planner drafts it, the engine's rules judge it, and the first split that loads
is sized."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from ckptconv.advice.quality import REFERENCE_KL, Loss
from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.outline import with_one_layer_of_each_kind
from ckptconv.engines.cards import FIRST_BF16_GPU, Card
from ckptconv.engines.catalog import Engine
from ckptconv.engines.deployment import Deployment
from ckptconv.engines.kv_cache import check_cache, kv_cache
from ckptconv.engines.launch import flag_for, needed_flags
from ckptconv.engines.rank import rank_of
from ckptconv.engines.room import reserve_of, resident_bytes
from ckptconv.engines.serving import Serving
from ckptconv.engines.splits import uneven_counts
from ckptconv.engines.verdicts import Verdict, lack_of
from ckptconv.errors import CkptconvError, Code
from ckptconv.formats.catalog import FLOAT_FORMATS, FLOAT_NAMES, FORMATS
from ckptconv.model.parallel import Parallel
from ckptconv.planning.fitting import TO_BE_MEASURED, best_draft, deployment_of
from ckptconv.planning.recipe import Recipe
from ckptconv.schemes import BF16, F16
from ckptconv.storage.files import HUB_PREFIX, hub_location

_MUCH_MORE = 1.25  # over all ranks than on the disk; thin slices of experts are padded


class Hardware(NamedTuple):
    engine: Engine
    card: Card
    cards: int
    memory: int  # of each
    context: int  # the tokens of the longest sequence
    kv_dtype: str


@dataclass
class Option:
    format: str
    fits: bool = False  # it loads, and has room for one sequence of the whole context
    loads: bool = False
    runs: str | None = None  # "native", or "weight-only" if its products are taken in floats
    is_source: bool = False  # so that there is nothing to convert
    needs_text: bool = False
    tp: int | None = None
    ep: int | None = None
    bytes: int | None = None  # of its tensors, on the disk
    rank_bytes: int | None = None
    kv_tokens: int | None = None  # None if the cache is not modelled
    loss: Loss | None = None  # from the source
    reference_kl: float | None = None  # that of a small dense model, which loses more than most
    caveats: list[str] = field(default_factory=list)  # what may still go wrong
    reason: str | None = None  # why it does not load
    flags: list[str] = field(default_factory=list)  # that the engine needs for it
    commands: dict[str, str] = field(default_factory=dict)  # "convert", "verify" and "serve", if it fits


class _Tried(NamedTuple):
    deployment: Deployment
    verdicts: list[Verdict]
    bytes: int


class Options:
    def __init__(self, source: Checkpoint, hardware: Hardware) -> None:
        """`source` needs all its decoder layers, since its config may describe each in another way."""
        self._source, self._outline, self._hardware = source, with_one_layer_of_each_kind(source), hardware

    @cached_property
    def _own_format(self) -> str:
        """The one that holds most of the source's quantized weights."""
        outline, sizes = self._outline, Counter[str]()
        for name, layer in outline.layers.items():
            if layer.scheme:
                sizes[outline.format_of(layer)] += math.prod(layer.shape) * outline.outline.copies_of(name)
        return sizes.most_common(1)[0][0] if sizes else FLOAT_NAMES[outline.dtype]

    @property
    def formats(self) -> list[str]:
        card, dtype = self._hardware.card, self._outline.dtype
        in_float = F16 if dtype == F16 or card.level < FIRST_BF16_GPU else BF16
        return list(dict.fromkeys([self._own_format, FLOAT_NAMES[in_float], *FORMATS]))

    def of(self, format: str) -> Option:
        """The source as it is, if that is its format and it loads; or else its conversion."""
        source, lack = self._source, self._lack_of(format)
        location = source.folder.location  # engines take a whole repository of the hub, and no folder in one
        is_servable = not (
            source.shards.is_pickled or (location.startswith(HUB_PREFIX) and hub_location(location).path)
        )
        is_ours = format in FORMATS and type(source.dialect) in FORMATS[format].dialects
        option = Option(format, reason=lack or (source.obstacles[0].message if source.obstacles else None))
        if format == self._own_format and is_servable and (source.dialect.settings or not source.is_quantized):
            found = option if lack and is_ours else self._best_split(Option(format, is_source=True, loss=Loss.NONE))
            if found.loads or option.reason or format not in {*FORMATS, *FLOAT_FORMATS}:
                return found
        if format not in {*FORMATS, *FLOAT_FORMATS}:
            return Option(format, reason="it is read, but not written")
        if format == self._own_format:
            option.loss = Loss.NONE
        else:
            option.loss, option.reference_kl = Loss.of(format), REFERENCE_KL.get(format)
            option.needs_text = format in FORMATS and FORMATS[format].scheme.is_static
        return option if option.reason else self._best_split(option)

    def _lack_of(self, format: str) -> str | None:
        """Where the engine is not known to have the format on this card, in any dialect, nothing need be drafted."""
        engine, card = self._hardware[:2]
        dialects = FORMATS[format].dialects if format in FORMATS else ()
        lacks = [lack_of(engine, card, FORMATS[format].scheme, it, self._outline.config) for it in dialects]
        if not (lacks and all(lacks) and lacks[0]):
            return None
        reason = lacks[0].reason
        return f"{engine} {reason.removeprefix('it ')}" if reason.startswith("it ") else f"in {engine}, {reason}"

    def _splits(self, ranks: int) -> list[Parallel]:
        engine, config = self._hardware.engine, self._outline.config
        splits = dict.fromkeys((Parallel(ranks), Parallel(ranks, ranks if config.expert_count else 1)))
        return [split for split in splits if not any(uneven_counts(config, engine, split))]

    def _best_split(self, option: Option) -> Option:
        """The most ranks that it loads on. Experts are shared out whole only where cutting each of them does worse."""
        for ranks in range(self._hardware.cards if self._hardware.engine.is_server else 1, 0, -1):
            loading: list[Option] = []
            for split in self._splits(ranks):
                try:
                    tried = self._try(option, split)
                except CkptconvError as error:
                    return replace(option, reason=error.faults[0].message)
                if fatal := [verdict for verdict in tried.verdicts if verdict.is_fatal]:
                    option.reason = option.reason or fatal[0].message
                    if not loading and any(verdict.code is Code.ENGINE_FORMAT for verdict in fatal):
                        return option
                    continue
                loading.append(sized := self._sized(option, tried, split))
                is_slow = any(verdict.code is Code.SPLIT_REFINES_BLOCK for verdict in tried.verdicts)
                is_padded = (sized.rank_bytes or 0) * ranks > _MUCH_MORE * tried.bytes
                if not (is_slow or is_padded):
                    break
            if loading:
                return min(loading, key=lambda it: (not it.fits, len(it.caveats), it.rank_bytes or 0))
        return option

    def _try(self, option: Option, split: Parallel) -> _Tried:
        outline, (engine, card, *_) = self._outline, self._hardware
        serving = Serving(engine, card, split)
        if option.is_source:
            deployment = Deployment.of(self._source, card)
            return _Tried(deployment, serving.verdicts(deployment, engine), self._source.shard_bytes)
        recipe = Recipe(option.format).for_serving(serving)
        draft, verdicts, _ = best_draft(outline, recipe, TO_BE_MEASURED if option.needs_text else None)
        return _Tried(deployment_of(outline, draft, serving), verdicts[engine], draft.sizes(outline).total())

    def _sized(self, option: Option, tried: _Tried, split: Parallel) -> Option:
        option = replace(option)
        engine, card, _, memory, context, kv_dtype = self._hardware
        config, deployment = self._outline.config, tried.deployment
        option.loads, option.reason, option.bytes, (option.tp, option.ep) = True, None, tried.bytes, split
        option.runs = "weight-only" if _is_weight_only(deployment, tried.verdicts) else "native"
        option.flags = needed_flags(deployment.dialect, tried.verdicts)
        doubts = (it for it in tried.verdicts if it.code is not Code.ENGINE_FALLBACK and not flag_for(it))
        option.caveats = list({verdict.code: verdict.message for verdict in reversed(list(doubts))}.values())
        option.rank_bytes = resident_bytes(rank_of(deployment, engine, split))
        room = memory - reserve_of(memory) - option.rank_bytes
        option.kv_tokens = kv_cache(config, engine, kv_dtype, split.tp, card).tokens_in(max(room, 0), context)
        option.fits = room > 0 and (option.kv_tokens is None or option.kv_tokens >= context)
        for fault in check_cache(config, engine, kv_dtype, card):
            option.fits, option.loads, option.reason = False, False, fault.message
        if deployment.dtype == BF16 and card.level < FIRST_BF16_GPU:
            option.caveats.append(f"{card.name} has no BF16, so the engine will run it in FP16, which may overflow")
        return option


def _is_weight_only(deployment: Deployment, verdicts: list[Verdict]) -> bool:
    has_float_inputs = any(it.scheme and it.scheme.activations == "float" for it in deployment.layers)
    return has_float_inputs or any(verdict.code is Code.ENGINE_FALLBACK for verdict in verdicts)


def best_first(options: Iterable[Option], engine: Engine) -> list[Option]:
    """By the loss. Eight-bit formats lose about as little as each other, so among those, speed comes first."""

    def place(it: Option) -> tuple[object, ...]:
        loss = list(Loss).index(it.loss or Loss.CLEAR)
        if it.loss is Loss.NONE or it.format not in FORMATS:
            return not it.loads, loss, len(it.caveats), not it.is_source, it.rank_bytes or 0
        is_slow = it.loss is Loss.SLIGHT and it.runs != "native"
        is_foreign = FORMATS[it.format].dialects[0] not in engine.usual_dialects
        return not it.loads, loss, it.needs_text, len(it.caveats), is_slow, is_foreign, it.reference_kl or math.inf

    return sorted(options, key=place)
