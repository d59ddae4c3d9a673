"""`inspect`: what a checkpoint is, as plain data."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from ckptconv.checkpoint.bands import BandReader
from ckptconv.checkpoint.opening import Checkpoint, examine, without_collection
from ckptconv.checkpoint.workers import Workers, batches
from ckptconv.engines.catalog import engine_named
from ckptconv.engines.deployment import Deployment
from ckptconv.engines.kv_cache import KvCache, kv_cache, kv_dtype_name
from ckptconv.engines.rank import Rank, rank_of
from ckptconv.engines.room import memory_of, resident_bytes, usual_context
from ckptconv.engines.serving import Serving
from ckptconv.errors import Code, refusal
from ckptconv.formats.layer import Layer
from ckptconv.inspection.scale_stats import ScaleStats, scale_stats, thumbnail
from ckptconv.model.config import CONFIG_NAME, ModelConfig
from ckptconv.storage.computed import stored_bytes
from ckptconv.storage.file_kinds import DCP_SUFFIX, INDEX_SUFFIX, PICKLES, SUFFIX
from ckptconv.storage.files import Location, open_folder

_CODE_BUDGET = 1 << 30  # codes read in all: a sample of a large model, and every code of a small one
_FEWEST_CODES, _MOST_CODES = 1 << 14, 1 << 21  # of one layer
_WORST_GRIDS = 6
_CLAIM_KEYS = (
    "quant_method",
    "quant_algo",
    "model_quant_type",
    "format",
    "weight_block_size",
    "scale_fmt",
    "activation_scheme",
)


@dataclass
class LayerInfo:
    name: str
    format: str
    shape: tuple[int, ...]  # of its weights as they are stored, with 4-bit codes counted singly
    scale_shape: tuple[int, ...] | None
    dtype: str
    scale_dtype: str | None
    block: str | None
    bytes: int
    scales: ScaleStats | None = None


@dataclass
class FormatTotal:
    format: str
    layers: int = 0
    parameters: int = 0
    bytes: int = 0


@dataclass
class Inspection:
    source: str
    model_type: str | None
    config_claims: dict[str, object]  # its quantization settings, less the long lists
    kv_cache: KvCache
    dialect: str | None = None
    dtype: str | None = None
    rotation: str | None = None
    shards: int = 0
    tensors: int = 0
    parameters: int = 0
    bytes: int = 0
    formats: list[FormatTotal] = field(default_factory=list)
    layers: list[LayerInfo] = field(default_factory=list)  # every matrix; norms and biases count in the totals only
    rank: Rank | None = None
    memory: int | None = None  # of that rank, if it is known
    fits: bool | None = None  # whether its weights leave any room there
    worst_grids: dict[str, list[list[float]]] = field(default_factory=dict)  # thumbnails of the most uneven scales
    faults: list[dict[str, str]] = field(default_factory=list)


def inspect(
    source: Location,
    *,
    scales: bool = False,
    match: str | None = None,
    engine: str | None = None,
    gpu: str | None = None,
    tp: int | None = None,
    ep: int | None = None,
    kv_dtype: str = "bf16",
    memory: int | str | None = None,
    expert_grid: str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Inspection:
    """Describe a checkpoint from its headers, or a lone `config.json` as far as that goes.

    `scales` also reads every scale and a sample of the codes; `match` is a glob that narrows `layers`. `tp` and `ep`
    add what one rank holds. With a `gpu` or its `memory`, it says how many tokens of KV cache fit beside that.
    """
    serving = Serving.named(engine, gpu, tp, ep)
    server, room = serving.engine or engine_named(None, serving.card), memory_of(serving.card, memory)
    setting = server, kv_dtype_name(kv_dtype), serving.parallel.tp, serving.card
    folder = open_folder(source)
    has_weights = any(name.endswith((SUFFIX, INDEX_SUFFIX, DCP_SUFFIX, *PICKLES)) for name in folder.files)
    if (folder.only or "").lower().endswith(".json") or (
        CONFIG_NAME in folder.files and not has_weights and not folder.only
    ):
        config = ModelConfig.read(folder, folder.only or CONFIG_NAME)
        result = Inspection(
            folder.location, config.model_type or None, _claims(config.quantization), kv_cache(config, *setting)
        )
    else:
        checkpoint = examine(folder, expert_grid)
        config, claims = checkpoint.config, _claims(checkpoint.dialect.settings)
        result = Inspection(folder.location, config.model_type or None, claims, kv_cache(config, *setting))
        with without_collection():
            _add_layers(result, checkpoint, match)
            if serving.is_named or room:
                result.rank = rank_of(Deployment.of(checkpoint, serving.card), server, serving.parallel)
        if scales:
            _add_scales(result, checkpoint, progress)
    if room:
        left = room - (resident_bytes(result.rank) if result.rank else 0)
        result.memory, result.fits = room, left > 0 if result.rank else None
        result.kv_cache.tokens = result.kv_cache.tokens_in(max(left, 0), usual_context(config))
    return result


def _claims(settings: dict[str, object]) -> dict[str, object]:
    found = {key: settings[key] for key in _CLAIM_KEYS if settings.get(key)}
    return {key: value if isinstance(value, str) or _is_shape(value) else str(value) for key, value in found.items()}


def _is_shape(value: object) -> bool:
    return isinstance(value, list) and all(type(side) is int for side in value)


def _describe(layer: Layer, format: str) -> LayerInfo:
    scale = layer.parts.get("scale") or layer.parts.get("deq_scale")
    return LayerInfo(
        layer.name,
        format,
        layer.oriented(*layer.shape[-2:]),
        scale and scale.shape,
        layer.weight.dtype,
        scale and scale.dtype,
        str(layer.scheme.block) if layer.scheme else None,
        sum(map(stored_bytes, layer.parts.values())),
    )


def _add_layers(result: Inspection, checkpoint: Checkpoint, match: str | None) -> None:
    totals: dict[str, FormatTotal] = {}
    for layer in checkpoint.layers.values():
        info = _describe(layer, checkpoint.format_of(layer))
        total = totals.get(info.format) or totals.setdefault(info.format, FormatTotal(info.format))
        total.layers += 1
        total.parameters += layer.rows * layer.cols
        total.bytes += info.bytes
        result.layers.append(info)
    if match is not None:
        matches = re.compile(fnmatch.translate(match)).match
        result.layers = [info for info in result.layers if matches(info.name)]
        if not result.layers:
            hint = "a glob matches a whole layer name without `.weight`, like '*.down_proj'"
            raise refusal(Code.BAD_RULE, match, f"--match '{match}' matches no layer", hint)
    result.formats = sorted(totals.values(), key=lambda total: -total.bytes)
    result.dialect = checkpoint.dialect.name if checkpoint.dialect.settings else None
    result.dtype, result.rotation = checkpoint.dtype.name, checkpoint.rotation
    result.shards, result.tensors = len(checkpoint.shards.files), len(checkpoint.tensors)
    result.parameters = sum(total.parameters for total in result.formats) + sum(t.numel for t in checkpoint.others)
    result.bytes = sum(
        checkpoint.folder.files[name].size for name in checkpoint.shards.files if name in checkpoint.folder.files
    )
    result.faults = [fault._asdict() for fault in checkpoint.faults + checkpoint.obstacles]


def _add_scales(result: Inspection, checkpoint: Checkpoint, progress: Callable[[int, int], None] | None) -> None:
    quantized = [info for info in result.layers if info.scale_shape is not None]
    budget = min(max(_CODE_BUDGET // max(len(quantized), 1), _FEWEST_CODES), _MOST_CODES)
    layers = checkpoint.layers

    def measure(reader: BandReader, batch: list[LayerInfo]) -> int:
        for info in batch:
            info.scales = scale_stats(reader, layers[info.name], budget)
        return len(batch)

    done = 0
    with Workers(sequential=False) as workers:
        for count in workers.map(measure, batches(quantized, lambda _: 1, 16)):
            done += count
            if progress:
                progress(done, len(quantized))
        uneven = [(info.scales.spread, info.name) for info in quantized if info.scales and not info.scales.invalid]
        names = [name for spread, name in sorted(uneven, reverse=True)[:_WORST_GRIDS] if spread > 1]
        grids = workers.map(lambda reader, name: thumbnail(reader, layers[name]).tolist(), names)
        result.worst_grids = dict(zip(names, grids, strict=True))
