"""`inspect`."""

from typing import Annotated

import typer
from typer import Option

from ckptconv.cli import FOUND_FAULT, options
from ckptconv.cli.boundary import progress_bar, reporting
from ckptconv.cli.text import print_json, say


def inspect(
    source: options.Source,
    scales: Annotated[bool, Option("--scales", help="Read the scales: range, histogram, outliers, codes.")] = False,
    match: Annotated[str | None, Option(metavar="GLOB", help="Show only these layers, one by one.")] = None,
    html: Annotated[str | None, Option(metavar="FILE", help="Also write a page with a heatmap of the scales.")] = None,
    engine: options.Engine = None,
    gpu: options.Gpu = None,
    tp: options.Tp = None,
    ep: options.Ep = None,
    kv_dtype: options.KvDtype = "bf16",
    memory: options.Memory = None,
    expert_grid: options.ExpertGrid = None,
    as_json: options.AsJson = False,
) -> None:
    """Show a checkpoint's formats, scales and memory needs.

    SRC may also be a lone config.json. With --gpu or --memory, it exits 1 if the weights do not fit.

    \b
    Examples:
      ckptconv inspect model/ --scales --match '*.down_proj'
      ckptconv inspect model/ --tp 8 --ep 8 --kv-dtype fp8 --gpu h200
    """
    with reporting(as_json=as_json):
        from ckptconv.cli.inspect_view import show
        from ckptconv.cli.reports import check_report_path, write_report
        from ckptconv.inspection.api import inspect

        if html:
            check_report_path(html)
        with progress_bar("Reading scales", in_bytes=False) as progress:
            result = inspect(
                source,
                scales=scales or bool(html),
                match=match,
                engine=engine,
                gpu=gpu,
                tp=tp,
                ep=ep,
                kv_dtype=kv_dtype,
                memory=memory,
                expert_grid=expert_grid,
                progress=progress,
            )
        if html:
            from ckptconv.cli.inspect_page import page

            write_report(html, page(result))
        if as_json:
            print_json(result)
        else:
            show(result, scales=scales, one_by_one=match is not None)
            if html:
                say(html, "Wrote", "bold green")
    if result.fits is False:
        raise typer.Exit(FOUND_FAULT)
