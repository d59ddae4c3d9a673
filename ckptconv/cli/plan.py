"""`plan`."""

from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from ckptconv.cli import FOUND_FAULT, options
from ckptconv.cli.boundary import reporting
from ckptconv.cli.text import count, plain, print_json, say, table
from ckptconv.units import show_size

if TYPE_CHECKING:
    from ckptconv.advice import options as advice
    from ckptconv.advice.api import Advice

_MUCH_SMALLER = 0.9


def plan(
    source: options.Source,
    gpu: Annotated[
        str, Option(metavar="NAME", help="A card, such as h100, a100-40gb or 910b.", autocompletion=options.card_names)
    ],
    cards: Annotated[int, Option(metavar="N", help="How many of them.")] = 1,
    engine: options.Engine = None,
    context: Annotated[
        str | None, Option(metavar="N", help="The tokens of the longest sequence.  [default: 32768, or the model's]")
    ] = None,
    memory: options.Memory = None,
    kv_dtype: options.KvDtype = "bf16",
    expert_grid: options.ExpertGrid = None,
    as_json: options.AsJson = False,
) -> None:
    """Find the best format for your cards; exit 1 if none fits.

    Only headers are read, so nothing large is downloaded.

    \b
    Examples:
      ckptconv plan model/ --gpu h100 --cards 8
      ckptconv plan hf://org/name --gpu 910b --cards 16 --context 128k
    """
    with reporting(as_json=as_json):
        from ckptconv.advice.api import plan

        result = plan(
            source,
            gpu,
            cards,
            engine=engine,
            context=context,
            memory=memory,
            kv_dtype=kv_dtype,
            expert_grid=expert_grid,
        )
    (print_json if as_json else _show)(result)
    if not result.ok:
        raise typer.Exit(FOUND_FAULT)


def _show(result: "Advice") -> None:
    from ckptconv.advice.quality import REFERENCE_MODEL

    each = f"{show_size(result.memory)} on each card, less a reserve of {show_size(result.reserve)}"
    say(f"{result.engine} on {result.cards} x {result.gpu}: {each}; context {result.context:,}.")
    if loading := [option for option in result.options if option.loads]:
        say()
        headings = ("format", "runs", "split", "weights", "KV tokens", "loss", "KL", "fits")
        table(headings, map(_row, loading), right=("weights", "KV tokens", "KL"))
        say("Weights and KV tokens are those of one card.")
        say(f"KL is that of {REFERENCE_MODEL}, for comparing formats. Large models usually lose less.")
    _show_refused([option for option in result.options if not option.loads])
    say()
    if fitting := [option for option in loading if option.fits]:
        _show_choices(fitting)
    elif result.cards_needed:
        say(f"{count(result.cards_needed, 'card')} would do, with {result.format_there}.", "Nothing fits.", "bold red")
    else:
        way_out = "More of these cards would not help. Try larger cards, or a shorter --context."
        say(way_out if loading else "Try another --engine or card.", "Nothing fits.", "bold red")
    for note in result.notes:
        say(note, "note:", "bold yellow")


def _row(option: "advice.Option") -> tuple[object, ...]:
    name = option.format + (" (as it is)" if option.is_source else " (--text)" if option.needs_text else "")
    split = f"tp {option.tp}" + (f", ep {option.ep}" if option.ep != 1 else "")
    tokens = "?" if option.kv_tokens is None else f"{option.kv_tokens:,}"
    kl = f"{option.reference_kl:.3f}" if option.reference_kl else ""
    fits = "no" if not option.fits else "yes, with a caveat" if option.caveats else "yes"
    return name, option.runs, split, show_size(option.rank_bytes or 0), tokens, option.loss, kl, fits


def _show_refused(refused: "list[advice.Option]") -> None:
    reasons: dict[str | None, list[str]] = {}
    for option in refused:
        reasons.setdefault(option.reason, []).append(option.format)
    if reasons:
        say()
    for reason, formats in reasons.items():
        say(f"{reason}.", f"Not {', '.join(formats)}:")


def _show_choices(fitting: "list[advice.Option]") -> None:
    best = fitting[0]
    state = "as it is, with nothing to convert" if best.is_source else "the best of those that fit"
    _show_commands(best, "Recommended:", state)
    smaller = (it for it in fitting if (it.rank_bytes or 0) < _MUCH_SMALLER * (best.rank_bytes or 0))
    if best.is_source and (other := next(smaller, None)):
        _show_commands(other, "For more room:", f"at a {other.loss} loss")


def _show_commands(option: "advice.Option", label: str, why: str) -> None:
    say(f"{option.format}, {why}.", label, "bold green")
    for command in option.commands.values():
        print(f"  {plain(command)}")  # never wrapped, so that it can be copied
    for caveat in option.caveats:
        say(f"{caveat}.", "caveat:", "bold yellow")
    if option.needs_text:
        say("samples.txt stands for some thousands of words like those that the model will see.")
    elif option.loss == "clear":
        say("Adding --text FILE to `convert` wins back much of the loss.")
