"""`convert`, `fp8-to-bf16` and `formats`."""

from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ckptconv.cli import options
from ckptconv.cli.boundary import progress_bars, reporting
from ckptconv.cli.text import count, layer_table, print_json, say, table
from ckptconv.units import show_size

if TYPE_CHECKING:
    from ckptconv.execution.summary import Conversion, Rounding

_ELEMENT_WORDS = {"float8_e4m3fn": "e4m3", "float4_e2m1fn": "e2m1"}


def fp8_to_bf16(
    source: options.Source,
    output: options.Destination,
    engine: options.Engine = None,
    expert_grid: options.ExpertGrid = None,
    device: options.Device = "auto",
    threads: options.Threads = None,
    max_shard_size: options.MaxShardSize = "5GB",
    partial: options.Partial = False,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    work_dir: options.WorkDir = None,
    ray: options.Ray = None,
    as_json: options.AsJson = False,
) -> None:
    """Turn an FP8 checkpoint into BF16, exactly.

    \b
    Example:
      ckptconv fp8-to-bf16 DeepSeek-V3/ DeepSeek-V3-bf16/
    """
    _run(**locals(), to="bf16")


def convert(
    source: options.Source,
    output: options.Destination,
    to: Annotated[
        str | None,
        Option(
            metavar="FORMAT", help="The format; `ckptconv formats` lists them.", autocompletion=options.format_names
        ),
    ] = None,
    like: Annotated[str | None, Option(metavar="REF", help="Quantize in the same way as the checkpoint REF.")] = None,
    adapter: options.Adapter = None,
    recipe: Annotated[str | None, Option(metavar="FILE", help="Take the format and rules from a TOML file.")] = None,
    size: Annotated[
        str | None, Option("--size", metavar="SIZE", help="Mix 4 and 8 bits for the best model of at most this size.")
    ] = None,
    save_recipe: Annotated[str | None, Option(metavar="FILE", help="Also write the options and rules as TOML.")] = None,
    keep: Annotated[list[str] | None, Option(metavar="GLOB", help="Leave these layers unquantized.")] = None,
    rules: Annotated[
        list[str] | None,
        Option("--rule", metavar="GLOB=FORMAT", help="Give these layers a format; the last match wins."),
    ] = None,
    dialect: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="How the format is stored: compressed-tensors, fp8 (for block FP8) or modelopt (for NVFP4).",
        ),
    ] = None,
    block: Annotated[
        str | None,
        Option(metavar="RxC", help="The weights that share a scale, such as 128x128 for fp8-block or 1x32 for int4."),
    ] = None,
    experts: Annotated[
        str | None, Option(metavar="split|stacked", help="Store each routed expert apart, or all in one tensor.")
    ] = None,
    engine: options.Engine = None,
    gpu: options.Gpu = None,
    tp: options.Tp = None,
    ep: options.Ep = None,
    signed_scales: Annotated[
        bool, Option("--signed-scales", help="Let int4 use negative scales too, for a smaller error.")
    ] = False,
    input_scale: Annotated[
        float | None, Option(metavar="X", help="Fix the input scales of nvfp4 or w4afp8, with no calibration.")
    ] = None,
    kv_dtype: Annotated[
        str | None, Option(metavar="bf16|fp8", help="Write scales for an FP8 KV cache, or drop the source's.")
    ] = None,
    expert_grid: options.ExpertGrid = None,
    text: Annotated[
        str | None, Option(metavar="FILE", help="Sample text to fit the rounding on, and to measure input scales on.")
    ] = None,
    max_tokens: options.MaxTokens = 32768,
    rotate: Annotated[
        bool, Option("--rotate", help="Rotate the weights first, which helps ascend-w4a8. It needs --text.")
    ] = False,
    calibration: Annotated[
        str | None, Option(metavar="FILE", help="Use the measurements that `ckptconv calibrate` wrote.")
    ] = None,
    no_smooth: Annotated[bool, Option("--no-smooth", help="Leave out the calibration's smoothing.")] = False,
    max_static_error: Annotated[
        float,
        Option(
            metavar="X",
            help="Keep dynamic input scales where static ones would give a larger error than X; `inf` never does.",
        ),
    ] = 0.05,
    device: options.Device = "auto",
    threads: options.Threads = None,
    max_shard_size: options.MaxShardSize = "5GB",
    partial: options.Partial = False,
    dry_run: options.DryRun = False,
    overwrite: options.Overwrite = False,
    work_dir: options.WorkDir = None,
    ray: options.Ray = None,
    as_json: options.AsJson = False,
) -> None:
    """Convert a checkpoint to any format, layer by layer.

    Say what to write with --to, --size, --like or --recipe. Every other option has a default. If a run is
    interrupted, the same command carries on. A GLOB matches a whole layer name, without `.weight`.

    \b
    Examples:
      ckptconv convert model-fp8/ out/ --to w8a8 --keep '*.o_proj'
      ckptconv convert model/ out/ --to fp8-block --engine sglang --tp 8
      ckptconv convert model-fp8/ out/ --to int4
      ckptconv convert model-fp8/ out/ --to int4 --text samples.txt
      ckptconv convert model-fp8/ out/ --size 400GB --save-recipe mix.toml
      ckptconv convert tuned/ tuned-fp8/ --like model-fp8/
      ckptconv convert model-fp8/ merged/ --adapter lora/ --like model-fp8/
    """
    arguments: dict[str, Any] = locals() | {"keep": keep or (), "rules": rules or (), "smooth": not no_smooth}
    del arguments["no_smooth"]
    _run(**arguments)


def _run(as_json: bool, **arguments: Any) -> None:
    with reporting(as_json=as_json, resumes=not arguments["dry_run"]):
        from ckptconv.conversion import convert

        with progress_bars() as bars:
            written = partial(bars, "Converting", in_bytes=True)
            result = convert(**arguments, progress=written, layer_progress=bars)
        if as_json:
            print_json({"ok": True, **vars(result)})
        else:
            _show(result)


def _show(result: "Conversion") -> None:
    from ckptconv.model.folding import fold

    size = f"{show_size(result.bytes_written)} in {count(result.shards, 'shard')}"
    if result.dry_run:
        groups = fold(
            result.layers, lambda layer: layer.name, lambda layer: (layer.source_format, layer.format, layer.reason)
        )
        rows = ((name, len(found), found[0].source_format, found[0].format, found[0].reason) for name, found in groups)
        layer_table(("layer", "count", "from", "to", "why"), rows, right=("count",))
        say()
        room = "" if result.bytes_free is None else f"; {show_size(result.bytes_free)} is free"
        say(f"{result.output}: {size}{room}.", "Would write")
    else:
        rate = show_size((result.bytes_written - result.bytes_resumed) / result.seconds)
        resumed = f", after {show_size(result.bytes_resumed)} from an earlier run" if result.bytes_resumed else ""
        pace = "" if result.rounding else f" ({rate}/s){resumed}"  # a fit's time does not follow its bytes
        say(f"{result.output}: {size}, in {result.seconds:.1f} s{pace}.", "Wrote", "bold green")
    for found in result.formats:
        line = f"  {found.format}: {count(found.layers, 'layer')}"
        if found.error is not None:
            line += f", weight error {found.error:.2%} (at most {found.worst_error:.2%})"
        say(line)
        if found.tuned_layers:
            kept = "the update on average" if found.update_kept is None else f"{found.update_kept:.0%} of the update"
            layers = count(found.tuned_layers, "layer")
            say(f"    {layers} with a light fine-tune: rounded without bias, which keeps {kept}")
    if result.rounding:
        _show_rounding(result.rounding)
    if loading := [found.release for found in result.engines if found.loads and not found.remarks]:
        say(f"  Loads in {', '.join(loading)}.")
    for remark in (remark for found in result.engines for remark in found.remarks):
        say(f"  {remark}.")
    for note in result.notes:
        say(note, "note:", "bold yellow")


def _show_rounding(rounding: "Rounding") -> None:
    from ckptconv.model.folding import folded_list

    held_back, fitted = count(rounding.held_back, "held-back token"), count(rounding.fitted, "linear")
    say(f"  KL {rounding.kl:.3g} on {held_back}, where plain rounding gives {rounding.plain_kl:.3g}.")
    outcome = "." if rounding.fitted else ", so the output is that of plain rounding."
    say(f"  Fitted {fitted} on {count(rounding.tokens, 'token')}{outcome}")
    if rounding.experts:
        few, none = rounding.experts_with_few_tokens, rounding.experts_with_no_tokens
        say(f"  Of {count(rounding.experts, 'routed expert')}, {few:,} saw few tokens and {none:,} saw none.")
    for why, names in rounding.fallbacks.items():
        say(f"  Plain rounding for {count(len(names), 'linear')}, because {why}: {folded_list(names)}.")


def formats(as_json: options.AsJson = False) -> None:
    """List the formats that are read and written.

    \b
    Example:
      ckptconv formats
    """
    from ckptconv.formats.catalog import FLOAT_FORMATS, FORMATS, READ_ONLY

    inputs = {"static": "calibrated", "mix": "both"}
    rows = [(name, element.name, "none", "float", "") for name, element in FLOAT_FORMATS.items()]
    for name, found in FORMATS.items():
        scheme = found.scheme
        scale = f"{scheme.block} pow2" if scheme.power_of_two else str(scheme.block)
        scale = f"{found.groups[-1]} to {found.groups[0]}" if found.groups else scale
        weights = _ELEMENT_WORDS.get(scheme.element.name, scheme.element.name)
        rows.append((name, weights, scale, inputs.get(scheme.activations, scheme.activations), found.dialects[0].name))
    headings = ("format", "weights", "scale", "inputs", "dialect")
    if as_json:
        print_json({"written": [dict(zip(headings, row, strict=True)) for row in rows], "read_only": READ_ONLY})
        return
    table(headings, rows)
    say()
    table(("read only", "as written by"), READ_ONLY.items())
