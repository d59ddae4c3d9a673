"""`calibrate` and `eval`."""

from typing import Annotated

import typer
from typer import Argument, Option

from ckptconv.cli import FOUND_FAULT, options
from ckptconv.cli.boundary import progress_bar, reporting
from ckptconv.cli.text import count, print_json, say


def calibrate(
    source: options.Source,
    output: Annotated[str, Argument(metavar="OUT.safetensors", help="The calibration file to write.")],
    text: options.Text,
    max_tokens: options.MaxTokens = 8192,
    device: options.Device = "auto",
    as_json: options.AsJson = False,
) -> None:
    """Measure a model on sample text, for static scales.

    The model runs one layer at a time, so it may be larger than memory.

    \b
    Example:
      ckptconv calibrate model/ calibration.safetensors --text samples.txt
    """
    with reporting(as_json=as_json):
        from ckptconv.calibration.calibrate import calibrate

        with progress_bar("Calibrating", in_bytes=False) as progress:
            result = calibrate(source, output, text, max_tokens=max_tokens, device=device, progress=progress)
        if as_json:
            print_json({"ok": True, **vars(result)})
            return
        done = (
            f"{count(result.tokens, 'token')}, {count(result.groups, 'input')} measured, {result.smoothed:,} smoothed"
        )
        say(f"{result.output}: {done}, in {result.seconds:.1f} s.", "Wrote", "bold green")
        for note in result.notes:
            say(note, "note:", "bold yellow")


def evaluate(
    checkpoint: options.Checked,
    against: Annotated[str, Option(metavar="SRC", help="The model that it was converted from.")],
    text: options.Text,
    max_kl: Annotated[float | None, Option(metavar="X", help="Exit 1 if any path's KL divergence is higher.")] = None,
    layers: Annotated[bool, Option("--layers", help="Rank the fused groups by the KL that each costs.")] = False,
    html: Annotated[str | None, Option(metavar="FILE", help="Also write a page that draws that ranking.")] = None,
    max_tokens: options.MaxTokens = 2048,
    device: options.Device = "auto",
    as_json: options.AsJson = False,
) -> None:
    """Score a quantized model against its source.

    Each format's forward math is emulated from the stored tensors, one layer at a time.

    \b
    Examples:
      ckptconv eval out/ --against model/ --text held-out.txt --max-kl 0.02
      ckptconv eval out/ --against model/ --text held-out.txt --layers
    """
    with reporting(as_json=as_json):
        from ckptconv.calibration.evaluate import evaluate
        from ckptconv.cli import eval_view
        from ckptconv.cli.reports import check_report_path, write_report

        if html:
            check_report_path(html)
        with progress_bar("Scoring", in_bytes=False) as progress:
            result = evaluate(
                checkpoint,
                against,
                text,
                max_kl=max_kl,
                layers=layers or bool(html),
                max_tokens=max_tokens,
                device=device,
                progress=progress,
            )
        if html:
            write_report(html, eval_view.page(checkpoint, result))
    if as_json:
        print_json(result)
    else:
        eval_view.show(result)
        if html:
            say(html, "Wrote", "bold green")
        if not result.ok:
            say(f"KL {result.kl:.4f} is over the limit of {max_kl}.", "Failed:", "bold red")
    if not result.ok:
        raise typer.Exit(FOUND_FAULT)
