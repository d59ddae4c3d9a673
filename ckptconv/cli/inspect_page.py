"""An inspection as one self-contained page, with no script in it."""

from __future__ import annotations

import base64
import io
import math
import warnings
from collections.abc import Iterable, Sequence
from html import escape

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ckptconv.cli.inspect_view import facts, layer_rows
from ckptconv.cli.text import plain
from ckptconv.inspection.api import Inspection
from ckptconv.inspection.scale_stats import ScaleStats
from ckptconv.model.groups import decoder_layer
from ckptconv.model.roles import pattern_of

_MOST_PROJECTIONS, _MOST_LAYERS, _MOST_ROWS, _WORST_ROWS = 40, 512, 300, 15
_LABEL_LENGTH = 44
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem; color: #1b1f24 }
h1 { font-size: 1.4rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin: 2rem 0 0.2rem }
p { color: #57606a; margin: 0 0 0.6rem } img { max-width: 100% } table { border-collapse: collapse }
th, td { text-align: left; padding: 0.15rem 1.2rem 0.15rem 0; border-bottom: 1px solid #e5e8eb }
td { font-variant-numeric: tabular-nums } td:first-child { overflow-wrap: anywhere }
"""


def page(result: Inspection) -> str:
    stats = {info.name: info.scales for info in result.layers if info.scales}
    title = escape(plain(result.source))
    body = [f"<h1>{title}</h1>", _table((), facts(result))]
    if result.faults:
        body += ["<h2>Faults</h2>", _table((), ([fault["message"]] for fault in result.faults[:_WORST_ROWS]))]
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        if heatmap := _heatmap(stats):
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
        body += ["<h2>The most uneven layers</h2>", _table(headings, [(name, *_cells(own)) for name, own in worst])]
    if result.layers:
        body += [
            "<h2>Layers</h2>",
            _table(("layer", "count", "format", "shape", "scale", "size"), layer_rows(result.layers)[:_MOST_ROWS]),
        ]
    policy = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    head = (
        '<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" '
        f'content="{policy}"><meta name="viewport" content="width=device-width">'
    )
    return (
        f'<!doctype html>\n<html lang="en">{head}<title>{title}</title><style>{_STYLE}</style>\n'
        + "\n".join(body)
        + "\n</html>\n"
    )


def _cells(stats: ScaleStats) -> tuple[object, ...]:
    shares = f"{stats.saturated:.2%}", f"{stats.zeros:.2%}"
    return f"{stats.spread:.1f}", f"{stats.max or math.nan:.2e}", stats.outliers, stats.invalid, *shares


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(plain(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row('th', headings) if headings else ''}{''.join(row('td', cells) for cells in rows)}</table>"


def _image(figure: Figure, description: str) -> str:
    data = io.BytesIO()
    figure.savefig(data, format="png", dpi=130)
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}">'


def _label(name: str) -> str:
    shown = plain(name)
    return shown if len(shown) <= _LABEL_LENGTH else "..." + shown[3 - _LABEL_LENGTH :]


def _norm(values: np.ndarray) -> LogNorm:
    low, high = np.nanmin(values), np.nanmax(values)
    return LogNorm(low, max(high, 1.1 * low))


def _colorbar(figure: Figure, image: matplotlib.image.AxesImage) -> None:
    bar = figure.colorbar(image, pad=0.015, format="%.3g", ticks=np.geomspace(*image.get_clim(), 4))
    bar.minorticks_off()


def _heatmap(stats: dict[str, ScaleStats]) -> str | None:
    cells: dict[tuple[str, int], tuple[float, float]] = {}
    for name, found in stats.items():
        stack, number = decoder_layer(name) or ("", 0)
        if found.max and found.max > 0 and number < _MOST_LAYERS:
            key = pattern_of(name).removeprefix(f"{stack}.*."), number
            before = cells.get(key, (0, 0))
            cells[key] = max(before[0], found.max), max(before[1], found.spread)
    projections = sorted({projection for projection, _ in cells})[:_MOST_PROJECTIONS]
    if not projections:
        return None
    values = np.full((2, len(projections), max(number for _, number in cells) + 1), np.nan)
    for (projection, number), pair in cells.items():
        if projection in projections:
            values[:, projections.index(projection), number] = pair
    figure = Figure((10.5, 1.4 + 0.42 * len(projections)), layout="constrained")
    titles = ("Largest scale", "Largest scale over the median")
    for at, (title, colours) in enumerate(zip(titles, ("viridis", "magma"), strict=True)):
        axes = figure.add_subplot(2, 1, at + 1)
        _colorbar(
            figure,
            axes.imshow(values[at], aspect="auto", cmap=colours, norm=_norm(values[at]), interpolation="nearest"),
        )
        axes.set_yticks(range(len(projections)), map(_label, projections))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_title(title, loc="left")
    axes.set_xlabel("decoder layer")
    return _image(figure, "Heatmap of scales by layer and projection")


def _grids(grids: dict[str, list[list[float]]]) -> str:
    lines = -(-len(grids) // 3)
    figure = Figure((10.5, 2.4 * lines), layout="constrained")
    for at, (name, grid) in enumerate(grids.items()):
        axes, values = figure.add_subplot(lines, 3, at + 1), np.array(grid)
        _colorbar(figure, axes.imshow(values, aspect="auto", norm=_norm(values), interpolation="nearest"))
        axes.set(xticks=[], yticks=[], xlabel="inputs", ylabel="outputs")
        axes.set_title(_label(name), fontsize=8, loc="left")
    return _image(figure, "The most uneven scale grids")
