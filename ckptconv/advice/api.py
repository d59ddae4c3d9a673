"""`plan`: from the headers and the hardware to a recommendation."""

from __future__ import annotations

from dataclasses import dataclass

from ckptconv.advice.commands import commands_for
from ckptconv.advice.options import Hardware, Option, Options, best_first
from ckptconv.checkpoint.completeness import Inventory, unmerged_adapter
from ckptconv.checkpoint.layer_gaps import has_uniform_layers
from ckptconv.checkpoint.opening import Checkpoint, examine, without_collection
from ckptconv.checkpoint.outline import with_one_expert
from ckptconv.engines.cards import card_named
from ckptconv.engines.catalog import engine_named
from ckptconv.engines.kv_cache import kv_cache, kv_dtype_name
from ckptconv.engines.room import CARDS_IN_A_MACHINE, longest_context, memory_of, reserve_of, usual_context
from ckptconv.errors import Code, raise_if_any, refusal
from ckptconv.model.config import CONFIG_NAME, ModelConfig
from ckptconv.storage.files import Location
from ckptconv.units import parse_tokens
from ckptconv.verification.shapes import check_shapes

MOST_CARDS = 1024


@dataclass(frozen=True)
class Advice:
    ok: bool  # some option fits
    source: str
    engine: str
    gpu: str
    cards: int
    memory: int  # of each card
    reserve: int  # of that, for the engine itself and for activations
    context: int
    kv_dtype: str
    recommended: str | None  # a format
    options: list[Option]  # the best first
    cards_needed: int | None  # if nothing fits, the fewest on which something would
    format_there: str | None  # the best that would
    notes: list[str]


def plan(
    source: Location,
    gpu: str,
    cards: int = 1,
    *,
    engine: str | None = None,
    context: int | str | None = None,
    memory: int | str | None = None,
    kv_dtype: str = "bf16",
    expert_grid: str | None = None,
) -> Advice:
    """Say which formats `engine` loads on that many cards, what room each leaves, and which is best.

    Only headers are read. An option fits if it has room for one sequence of `context` tokens. `memory` is that of
    one card, if it is not the usual.
    """
    card = card_named(gpu)
    server, size, kv_dtype = engine_named(engine, card), memory_of(card, memory), kv_dtype_name(kv_dtype)
    if size is None:
        message = f"{card.name} is an architecture, whose cards have different memories"
        raise refusal(Code.BAD_OPTION, "--memory", message, "name the card, or pass --memory 80GB")
    if not 0 < cards <= MOST_CARDS:
        raise refusal(Code.BAD_OPTION, "--cards", f"cannot plan for {cards:,} cards", f"give 1 to {MOST_CARDS:,}")
    asked = None if context is None else parse_tokens(context)
    with without_collection():
        checkpoint = _opened(source, expert_grid)
        hardware = Hardware(server, card, cards, size, _context(checkpoint.config, asked), kv_dtype)
        judge = Options(checkpoint, hardware)
        options = best_first(map(judge.of, judge.formats), server)
        best = next((option for option in options if option.fits), None)
        needed, there = (None, None) if best else _more_cards(checkpoint, hardware, options)
    for option in options:
        option.commands = commands_for(option, checkpoint.folder, hardware, expert_grid) if option.fits else {}
    return Advice(
        ok=best is not None,
        source=checkpoint.folder.location,
        engine=server.name,
        gpu=card.name,
        cards=cards,
        memory=size,
        reserve=reserve_of(size),
        context=hardware.context,
        kv_dtype=kv_dtype,
        recommended=best.format if best else None,
        options=options,
        cards_needed=needed,
        format_there=there,
        notes=_notes(checkpoint.config, hardware, best),
    )


def _opened(source: Location, expert_grid: str | None) -> Checkpoint:
    """With one expert in each layer. A checkpoint that cannot be converted may still be served as it is."""
    whole = examine(source, expert_grid)
    raise_if_any(whole.faults)
    if not whole.config.describes_a_model or whole.folder.only:
        message = f"{whole.folder.location} is not a folder with a {CONFIG_NAME} that an engine could serve it by"
        raise refusal(Code.BAD_CONFIG, CONFIG_NAME, message, "name the model's whole folder")
    inventory, outline = Inventory(whole), with_one_expert(whole)
    raise_if_any([*inventory.absences(), *unmerged_adapter(whole)])
    if inventory.main_stack and has_uniform_layers(whole.config):
        raise_if_any(check_shapes(outline, inventory.main_stack))
    return outline


def _context(config: ModelConfig, asked: int | None) -> int:
    longest = longest_context(config)
    rope = config.text.get("rope_scaling") or config.text.get("rope_parameters")
    may_be_stretched = isinstance(rope, dict) and "factor" in rope
    if asked and longest and asked > longest and not may_be_stretched:
        message = f"the model has {longest:,} positions, and engines refuse a context of {asked:,}"
        raise refusal(Code.BAD_OPTION, "--context", message, f"pass --context {longest} or less")
    return asked or usual_context(config)


def _more_cards(source: Checkpoint, hardware: Hardware, options: list[Option]) -> tuple[int, str] | tuple[None, None]:
    """Ranks share out the attention heads, so only a number that divides those is of any use."""
    heads, usable = source.config.heads or MOST_CARDS, hardware.memory - reserve_of(hardware.memory)
    for cards in range(hardware.cards + 1, min(heads, MOST_CARDS) + 1 if hardware.engine.is_server else 0):
        if heads % cards == 0:
            judge = Options(source, hardware._replace(cards=cards))
            hopeful = (it for it in options if it.rank_bytes and it.rank_bytes * (it.tp or 1) < 2 * usable * cards)
            if fitting := next((it for it in hopeful if judge.of(it.format).fits), None):
                return cards, fitting.format
    return None, None


def _notes(config: ModelConfig, hardware: Hardware, best: Option | None) -> list[str]:
    notes, ranks = [], best.tp if best and best.tp else 1
    if why := kv_cache(config, hardware.engine, hardware.kv_dtype, 1).not_modelled:
        notes.append(f"The KV cache is not modelled, because {why}. So only the weights are known to fit.")
    if not hardware.engine.is_server:
        notes.append(f"{hardware.engine.title} is planned for one card, and takes no options for its cache.")
    elif best and ranks < hardware.cards:
        copies = hardware.cards // ranks
        use = f" You can run {copies} copies of it." if copies > 1 else ""
        notes.append(f"{best.format} splits among no more than {ranks} of the {hardware.cards} cards.{use}")
    if ranks > CARDS_IN_A_MACHINE:
        notes.append("If the cards are in several machines, add the engine's own options for joining them.")
    return notes
