"""An evaluation, in the terminal or as a page."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckptconv.cli.text import count, say, table
from ckptconv.units import show_size

if TYPE_CHECKING:
    from ckptconv.calibration.evaluate import Evaluation
    from ckptconv.calibration.ranking import GroupCost

_SHOWN_GROUPS = 15
_GROUP_HEADINGS = ("fused group", "format", "size", "KL", "share")
_Rows = list[tuple[str, ...]]


def _scores(result: Evaluation) -> tuple[tuple[str, ...], _Rows]:
    rows = [(path.name, f"{path.perplexity:.3f}", f"{path.kl:.4f}", f"{path.top1:.1%}") for path in result.paths]
    headings = (count(result.tokens, "token"), "perplexity", "KL", "top-1 agrees")
    return headings, [("source", f"{result.source_perplexity:.3f}", "", ""), *rows]


def _groups(groups: list[GroupCost]) -> _Rows:
    total = sum(group.kl or 0 for group in groups) or 1
    ranked = ((it, it.kl) for it in groups if it.kl is not None)
    return [(it.name, it.format, show_size(it.bytes), f"{kl:.2e}", f"{kl / total:.1%}") for it, kl in ranked]


def _remarks(result: Evaluation) -> list[str]:
    from ckptconv.model.folding import folded_list

    remarks = ["The scores include the rounding of the checkpoint's FP8 KV cache."] if result.kv_dtype == "fp8" else []
    if result.layers == []:
        remarks.append("No layer is quantized, so there is none to rank.")
    elif result.layers:
        total = sum(group.kl or 0 for group in result.layers)
        remarks.append(f"Each group's KL is an estimate for that group alone. Those add up to {total:.4f}.")
    if unranked := [group.name for group in result.layers or () if group.kl is None]:
        remarks.append(f"Not ranked, because the text does not run them as linears: {folded_list(unranked)}.")
    return remarks


def show(result: Evaluation) -> None:
    headings, rows = _scores(result)
    table(headings, rows, right=headings[1:])
    if rows := _groups(result.layers or []):
        say()
        table(_GROUP_HEADINGS, rows[:_SHOWN_GROUPS], right=_GROUP_HEADINGS[2:])
        if len(rows) > _SHOWN_GROUPS:
            say(f"... and {len(rows) - _SHOWN_GROUPS:,} more; --json and --html show them all.")
    for remark in _remarks(result):
        say(remark)


def page(title: str, result: Evaluation) -> str:
    from ckptconv.cli import pages

    groups = result.layers or []
    body = [pages.table(*_scores(result)), pages.table((), ([remark] for remark in _remarks(result)))]
    with pages.drawing():
        values = {it.name: (it.kl, it.kl / it.bytes * 1e9) for it in groups if it.kl}
        if heatmap := pages.heatmaps(values, ("KL", "KL for each GB"), "Heatmap of KL by layer and fused group"):
            body += ["<h2>What each group costs</h2>", "<p>Bright groups gain the most from more bits.</p>", heatmap]
    return pages.document(title, [*body, "<h2>Groups</h2>", pages.table(_GROUP_HEADINGS, _groups(groups))])
