"""An inspection as a page."""

from __future__ import annotations

import math

import numpy as np
from matplotlib.figure import Figure

from ckptconv.cli.inspect_view import facts, layer_rows
from ckptconv.cli.pages import MOST_ROWS, colorbar, document, drawing, heatmaps, image, label, log_norm, table
from ckptconv.inspection.api import Inspection
from ckptconv.inspection.scale_stats import ScaleStats

_WORST_ROWS = 15


def page(result: Inspection) -> str:
    stats = {info.name: info.scales for info in result.layers if info.scales}
    body = [table((), facts(result))]
    if result.faults:
        body += ["<h2>Faults</h2>", table((), ([fault["message"]] for fault in result.faults[:_WORST_ROWS]))]
    with drawing():
        values = {name: (found.max or 0, found.spread) for name, found in stats.items()}
        titles = ("Largest scale", "Largest scale over the median")
        if heatmap := heatmaps(values, titles, "Heatmap of scales by layer and projection"):
            body += [
                "<h2>Scales by layer and projection</h2>",
                "<p>For routed experts, each cell shows the worst.</p>",
                heatmap,
            ]
        if result.worst_grids:
            body += [
                "<h2>The most uneven scale grids</h2>",
                "<p>Bright blocks hold outliers.</p>",
                _grids(result.worst_grids),
            ]
    if stats:
        worst = sorted(stats.items(), key=lambda item: (-item[1].invalid, -item[1].spread))[:_WORST_ROWS]
        headings = ("layer", "max / median", "max", "outliers", "invalid", "saturated", "zero")
        body += ["<h2>The most uneven layers</h2>", table(headings, [(name, *_cells(own)) for name, own in worst])]
    if result.layers:
        body += [
            "<h2>Layers</h2>",
            table(("layer", "count", "format", "shape", "scale", "size"), layer_rows(result.layers)[:MOST_ROWS]),
        ]
    return document(result.source, body)


def _cells(stats: ScaleStats) -> tuple[object, ...]:
    shares = f"{stats.saturated:.2%}", f"{stats.zeros:.2%}"
    return f"{stats.spread:.1f}", f"{stats.max or math.nan:.2e}", stats.outliers, stats.invalid, *shares


def _grids(grids: dict[str, list[list[float]]]) -> str:
    lines = -(-len(grids) // 3)
    figure = Figure((10.5, 2.4 * lines), layout="constrained")
    for at, (name, grid) in enumerate(grids.items()):
        axes, values = figure.add_subplot(lines, 3, at + 1), np.array(grid)
        colorbar(figure, axes.imshow(values, aspect="auto", norm=log_norm(values), interpolation="nearest"))
        axes.set(xticks=[], yticks=[], xlabel="inputs", ylabel="outputs")
        axes.set_title(label(name), fontsize=8, loc="left")
    return image(figure, "The most uneven scale grids")
