"""`verify`."""

import os
from typing import Annotated

import typer
from typer import Option

from ckptconv.cli import FOUND_FAULT, options
from ckptconv.cli.boundary import progress_bar, reporting
from ckptconv.cli.text import print_json


def verify(
    checkpoint: options.Checked,
    against: Annotated[str | None, Option(metavar="SRC", help="Compare every element with this source.")] = None,
    adapter: options.Adapter = None,
    engine: options.Engine = None,
    tp: options.Tp = None,
    ep: options.Ep = None,
    gpu: options.Gpu = None,
    memory: options.Memory = None,
    kv_dtype: options.KvDtype = "bf16",
    headers_only: Annotated[bool, Option("--headers-only", help="Read no weights.")] = False,
    strict: Annotated[bool, Option("--strict", help="Fail on warnings too.")] = False,
    junit: Annotated[str | None, Option(metavar="FILE", help="Also write a JUnit XML report.")] = None,
    expert_grid: options.ExpertGrid = None,
    threads: options.Threads = None,
    as_json: options.AsJson = False,
) -> None:
    """Check a checkpoint before deploying it; exit 1 on an error.

    \b
    Examples:
      ckptconv verify out/ --against model/
      ckptconv verify model/ --headers-only --engine vllm --tp 8 --gpu h100
    """
    with reporting(as_json=as_json):
        from ckptconv.cli import verify_view
        from ckptconv.cli.reports import check_report_path, write_report
        from ckptconv.verification.api import verify

        if junit:
            check_report_path(junit)
            write_report(junit, verify_view.UNFINISHED)  # so that an older, passing report cannot stand
        with progress_bar("Verifying") as progress:
            result = verify(
                checkpoint,
                against=against,
                adapter=adapter,
                engine=engine,
                tp=tp,
                ep=ep,
                gpu=gpu,
                memory=memory,
                kv_dtype=kv_dtype,
                headers_only=headers_only,
                strict=strict,
                expert_grid=expert_grid,
                threads=threads,
                progress=progress,
            )
        if junit:
            write_report(junit, verify_view.junit(result))
    with verify_view.annotating(result, active=os.environ.get("GITHUB_ACTIONS") == "true", stderr=as_json):
        (print_json if as_json else verify_view.show)(result)
    if not result.ok:
        raise typer.Exit(FOUND_FAULT)
