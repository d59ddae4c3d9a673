"""The parts of a report that is one self-contained page, with no script in it."""

from __future__ import annotations

import base64
import io
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from html import escape

import matplotlib
import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ckptconv.cli.text import plain
from ckptconv.model.groups import decoder_layer
from ckptconv.model.roles import pattern_of

MOST_ROWS = 300
_MOST_PROJECTIONS, _MOST_LAYERS = 40, 512
_LABEL_LENGTH = 44
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 68rem; margin: 2rem auto; padding: 0 1rem; color: #1b1f24 }
h1 { font-size: 1.4rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin: 2rem 0 0.2rem }
p { color: #57606a; margin: 0 0 0.6rem } img { max-width: 100% } table { border-collapse: collapse }
th, td { text-align: left; padding: 0.15rem 1.2rem 0.15rem 0; border-bottom: 1px solid #e5e8eb }
td { font-variant-numeric: tabular-nums } td:first-child { overflow-wrap: anywhere }
"""


def document(title: str, body: Iterable[str]) -> str:
    title, policy = escape(plain(title)), "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
    head = (
        '<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" '
        f'content="{policy}"><meta name="viewport" content="width=device-width">'
    )
    start = f'<!doctype html>\n<html lang="en">{head}<title>{title}</title><style>{_STYLE}</style>'
    return "\n".join((start, f"<h1>{title}</h1>", *body, "</html>\n"))


@contextmanager
def drawing() -> Iterator[None]:
    """Within this, a name in a figure stays text."""
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(plain(cell))}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row('th', headings) if headings else ''}{''.join(row('td', cells) for cells in rows)}</table>"


def image(figure: Figure, description: str) -> str:
    data = io.BytesIO()
    figure.savefig(data, format="png", dpi=130)
    return f'<img alt="{description}" src="data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}">'


def label(name: str) -> str:
    shown = plain(name)
    return shown if len(shown) <= _LABEL_LENGTH else "..." + shown[3 - _LABEL_LENGTH :]


def log_norm(values: np.ndarray) -> LogNorm:
    low, high = np.nanmin(values), np.nanmax(values)
    return LogNorm(low, max(high, 1.1 * low))


def colorbar(figure: Figure, picture: matplotlib.image.AxesImage) -> None:
    bar = figure.colorbar(picture, pad=0.015, format="%.3g", ticks=np.geomspace(*picture.get_clim(), 4))
    bar.minorticks_off()


def heatmaps(values: Mapping[str, Sequence[float]], titles: Sequence[str], description: str) -> str | None:
    """One for each title, by decoder layer and projection. Of modules that share a cell, it shows the largest."""
    cells: dict[tuple[str, int], np.ndarray] = {}
    for name, own in values.items():
        stack, number = decoder_layer(name) or ("", 0)
        if own[0] > 0 and number < _MOST_LAYERS:
            key = pattern_of(name).removeprefix(f"{stack}.*."), number
            cells[key] = np.maximum(cells.get(key, 0), own)
    projections = sorted({projection for projection, _ in cells})[:_MOST_PROJECTIONS]
    if not projections:
        return None
    grids = np.full((len(titles), len(projections), max(number for _, number in cells) + 1), np.nan)
    for (projection, number), found in cells.items():
        if projection in projections:
            grids[:, projections.index(projection), number] = found
    figure = Figure((10.5, len(titles) * (0.7 + 0.21 * len(projections)) + 0.4), layout="constrained")
    for at, (title, colours) in enumerate(zip(titles, ("viridis", "magma"), strict=False)):
        axes, grid = figure.add_subplot(len(titles), 1, at + 1), grids[at]
        colorbar(figure, axes.imshow(grid, aspect="auto", cmap=colours, norm=log_norm(grid), interpolation="nearest"))
        axes.set_yticks(range(len(projections)), map(label, projections))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set_title(title, loc="left")
    axes.set_xlabel("decoder layer")
    return image(figure, description)
