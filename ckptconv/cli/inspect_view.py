"""An inspection, for the terminal."""

from __future__ import annotations

import sys

from ckptconv.cli.text import count, layer_table, say
from ckptconv.engines.rank import Rank
from ckptconv.engines.room import resident_bytes
from ckptconv.errors import show_shape
from ckptconv.inspection.api import Inspection, LayerInfo
from ckptconv.inspection.scale_stats import BINS_PER_OCTAVE, ScaleStats
from ckptconv.model.folding import fold, natural
from ckptconv.units import show_size

_SHOWN_FAULTS = 5
_HISTOGRAM_WIDTH = 12


def facts(result: Inspection) -> list[tuple[str, str]]:
    """The lines above the tables."""
    lines = {"Model": ", ".join(filter(None, (result.model_type or "no model_type", result.dtype)))}
    if result.tensors:
        counts = f"{count(result.tensors, 'tensor')}, {count(result.shards, 'shard')}"
        lines["Size"] = f"{show_size(result.bytes)}, {_in_words(result.parameters)} parameters, {counts}"
        held = (f"{total.format}: {count(total.layers, 'layer')}, {show_size(total.bytes)}" for total in result.formats)
        lines["Tensors"] = "; ".join(held) or "no matrices"
    claims = ", ".join(f"{key} {value}" for key, value in result.config_claims.items())
    lines["Config"] = claims or "claims no quantization"
    if result.rotation:
        lines["Rotation"] = f"{result.rotation}: these are not the original weights"
    cache = result.kv_cache
    lines["KV cache"] = cache.summary()
    if not cache.not_modelled:
        lines["KV cache"] += f" ({cache.attention}, {cache.dtype}, {cache.engine})"
    if result.fits is False and result.rank and result.memory:
        sizes = f"the weights take {show_size(resident_bytes(result.rank))} of a rank's {show_size(result.memory)}"
        lines["Fits"] = f"no: {sizes}; `ckptconv plan` says what would"
    elif cache.tokens is not None:
        beside = "beside the weights" if result.rank else "if the weights took no room"
        lines["Fits"] = f"{cache.tokens:,} tokens {beside}, before activations"
    return list(lines.items())


def _in_words(number: int) -> str:
    for word, size in (("trillion", 1e12), ("billion", 1e9), ("million", 1e6)):
        if number >= 0.9995 * size:
            return f"{number / size:.3g} {word}"
    return f"{number:,}"


def layer_rows(layers: list[LayerInfo]) -> list[tuple[str, int, str, str, str, str]]:
    """The name, count, format, shape, scale and size of each kind of layer."""
    rows = []
    for name, found in fold(layers, lambda info: info.name, lambda info: (info.format, info.shape, _scale(info))):
        first, size = found[0], show_size(sum(info.bytes for info in found))
        rows.append((name, len(found), first.format, show_shape(first.shape), _scale(first), size))
    return rows


def _scale(info: LayerInfo) -> str:
    return "" if info.scale_shape is None else f"{show_shape(info.scale_shape or (1,))} {info.scale_dtype}"


def show(result: Inspection, *, scales: bool, one_by_one: bool) -> None:
    for label, text in facts(result):
        say(text, f"{label}:".ljust(9))
    if scales and any(info.scales for info in result.layers):
        _show_scales([info for info in result.layers if info.scales], one_by_one=one_by_one)
    elif result.rank:
        _show_rank(result.rank)
    elif result.layers:
        _show_layers(result.layers, one_by_one=one_by_one)
    if scales and not result.faults and not any(info.scales for info in result.layers):
        why = "none of these layers is quantized" if result.layers else "no weights were given"
        say(f"There are no scales to show, because {why}.", "note:", "bold yellow")
    faults = result.faults[:_SHOWN_FAULTS]
    for at, fault in enumerate(faults):
        say(fault["message"], "fault:", "bold red")
        if at + 1 == len(faults) or faults[at + 1]["hint"] != fault["hint"]:
            say(fault["hint"], "hint:", "bold cyan")
    if len(result.faults) > _SHOWN_FAULTS:
        say(f"... and {len(result.faults) - _SHOWN_FAULTS:,} more; `ckptconv verify` lists them")


def _show_rank(rank: Rank) -> None:
    say()
    say(f"holds {show_size(rank.weight_bytes)} of weights under tp={rank.tp}, ep={rank.ep}", "One rank")
    rows = []
    for name, (first, *_) in fold(rank.tensors, lambda tensor: tensor.name, lambda t: (t.format, *t.shape)):
        scale = show_shape(first.scale_shape) if first.scale_shape else ""
        rows.append((name, first.format, show_shape(first.shape), scale))
    layer_table(("fused layer", "format", "shape", "scale"), rows)


def _show_layers(layers: list[LayerInfo], *, one_by_one: bool) -> None:
    groups = [[info] for info in sorted(layers, key=lambda info: natural(info.name))] if one_by_one else [layers]
    rows = [(name, *cells) for group in groups for name, _, *cells in layer_rows(group)]
    say()
    layer_table(("layer", "format", "shape", "scale", "size"), rows, right=("size",))


def _show_scales(layers: list[LayerInfo], *, one_by_one: bool) -> None:
    groups = fold(layers, lambda info: info.name, lambda info: (info.name if one_by_one else None, _scale(info)))
    for name, found in sorted(groups, key=lambda group: natural(group[0])) if one_by_one else groups:
        stats = [info.scales for info in found if info.scales]
        low = min((s.min for s in stats if s.min is not None), default=float("nan"))
        high = max((s.max for s in stats if s.max is not None), default=float("nan"))
        sampled = sum(s.codes_sampled for s in stats)
        saturated = sum(s.saturated * s.codes_sampled for s in stats) / sampled
        zeros = sum(s.zeros * s.codes_sampled for s in stats) / sampled
        figures = [count(sum(s.outliers for s in stats), "outlier"), f"{saturated:.2%} saturated", f"{zeros:.2%} zero"]
        if invalid := sum(s.invalid for s in stats):
            figures.append(f"{invalid:,} INVALID")
        say()
        say(f"{found[0].format}, scale {_scale(found[0])}", name)
        say(f"  {low:.2e} {_sparkline(stats)} {high:.2e}  {', '.join(figures)}")


def _sparkline(stats: list[ScaleStats]) -> str:
    """A histogram over the logarithm of the scale. A bin that holds anything is never blank."""
    bars = " ▁▂▃▄▅▆▇█" if (sys.stdout.encoding or "").lower().startswith("utf") else " .:-=+*#@"
    counts = [
        (round(s.histogram_start * BINS_PER_OCTAVE) + at, n) for s in stats for at, n in enumerate(s.histogram) if n
    ]
    first, last = min(counts, default=(0, 0))[0], max(counts, default=(0, 0))[0]
    span = last - first + 1
    bins = [0] * min(span, _HISTOGRAM_WIDTH)
    for at, number in counts:
        bins[(at - first) * len(bins) // span] += number
    heights = [-(-number * (len(bars) - 1) // (max(bins) or 1)) for number in bins]
    return "".join(bars[heights[at * len(bins) // _HISTOGRAM_WIDTH]] for at in range(_HISTOGRAM_WIDTH))
