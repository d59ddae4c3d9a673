"""Whether a model's weights and its KV cache fit in a card's memory."""

from __future__ import annotations

from collections.abc import Iterator

from ckptconv.engines.cards import Card
from ckptconv.engines.catalog import Engine
from ckptconv.engines.deployment import Deployment
from ckptconv.engines.rank import Rank, rank_of
from ckptconv.errors import Code, Fault, refusal
from ckptconv.model.config import ModelConfig
from ckptconv.model.parallel import Parallel
from ckptconv.units import parse_size, show_size

# Servers leave about a tenth of a card unused by default. The rest is for activations, graphs and collectives.
RESERVED_SHARE = 0.15
CARDS_IN_A_MACHINE = 8
_USUAL_CONTEXT = 32768
_LEAST_MEMORY = 100_000


def memory_of(card: Card | None, typed: int | str | None) -> int | None:
    """The bytes of one rank: as `--memory` gives them, or else the card's."""
    if typed is None:
        return card.memory if card else None
    if (size := parse_size(typed)) < _LEAST_MEMORY:
        raise refusal(Code.BAD_OPTION, "--memory", f"--memory {typed} is {size:,} bytes", "give a unit, like 80GB")
    return size


def longest_context(config: ModelConfig) -> int | None:
    return config.number("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")


def usual_context(config: ModelConfig) -> int:
    return min(longest_context(config) or _USUAL_CONTEXT, _USUAL_CONTEXT)


def reserve_of(memory: int) -> int:
    return round(memory * RESERVED_SHARE)


def resident_bytes(rank: Rank) -> int:
    return rank.weight_bytes + rank.extra_bytes


def check_room(deployment: Deployment, engine: Engine, parallel: Parallel | None, memory: int) -> Iterator[Fault]:
    """If no ranks are named, it is an error only that a whole machine is too small."""
    ranks = parallel or Parallel()
    if not ranks.is_even:
        return
    held = resident_bytes(rank_of(deployment, engine, ranks))
    where = f"each of {max(ranks)} ranks" if max(ranks) > 1 else "one rank"
    message = f"the weights take {show_size(held)} on {where}"
    hint = "`ckptconv plan` says which formats fit on how many cards; if yours has more memory, pass --memory"
    if held >= memory:
        message += f", which has {show_size(memory)}"
        if parallel:
            yield Fault(Code.NO_ROOM, "weights", message, hint)
        elif resident_bytes(rank_of(deployment, engine, Parallel(CARDS_IN_A_MACHINE))) >= memory:
            yield Fault(Code.NO_ROOM, "weights", f"{message}; {CARDS_IN_A_MACHINE} ranks would not do either", hint)
        else:
            yield Fault(Code.LITTLE_ROOM, "weights", message, "name the ranks that will share it, with --tp")
    elif held >= memory - reserve_of(memory):
        message += f", which leaves only {show_size(memory - held)} for activations and the KV cache"
        yield Fault(Code.LITTLE_ROOM, "weights", message, hint)
