"""How vLLM fits unlike caches into one pool, and so what it needs for one sequence before it will start.

Layers that forget alike form groups. Each group takes whole blocks from the pool, and all blocks have one size.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from ckptconv.engines.cards import Card
from ckptconv.model.layer_kinds import Kind

_GIB = 1 << 30
_STEPS_IN_FLIGHT = 2
_STATE_COPIES = 3  # the running one, and two for the prefix cache


class Held(NamedTuple):
    """One cache of one layer, on one rank."""

    kind: Kind  # FULL, WINDOW, CHUNK or STATE
    size: int  # the bytes of a token, or of the whole state
    reach: int = 0  # the tokens of its window or chunk


class Page(NamedTuple):
    """What one layer has in a block."""

    kind: Kind
    reach: int
    tokens: int
    size: int


@dataclass(frozen=True)
class Share:
    """What some layers take for one sequence, in steps of so many tokens."""

    kind: str
    step_bytes: int
    step_tokens: int = 1
    most_tokens: int | None = None  # past which it does not grow
    extra_steps: int = 0

    def bytes_for(self, context: int) -> int:
        tokens = context if self.most_tokens is None else min(context, self.most_tokens)
        return (_steps(tokens, self.step_tokens) + self.extra_steps) * self.step_bytes


def _steps(amount: int, step: int) -> int:
    return -(-amount // step)


def tokens_in_flight(card: Card | None) -> int:
    """Those that a window holds beyond its own length, with `vllm serve`'s batch size. With no card, the most."""
    if card is None or card.memory is None or card.memory >= 160 * _GIB:
        return _STEPS_IN_FLIGHT * 16384
    return _STEPS_IN_FLIGHT * (8192 if card.memory >= 70 * _GIB and "a100" not in card.name else 2048)


def equal_pages(caches: Counter[Held], tokens: int, in_flight: int) -> list[Share]:
    """The usual pool. Pages are brought to one size, and groups to one number of layers, both by padding."""
    rows = [held.size for held in caches if held.kind is not Kind.STATE]
    state = max((held.size for held in caches if held.kind is Kind.STATE), default=0)
    if rows and state:
        tokens *= _steps(state, tokens * max(rows))
    size = tokens * max(rows) if rows else state
    layers: Counter[Page] = Counter()
    for held, count in caches.items():
        fills_it = held.kind is not Kind.STATE and size % (tokens * held.size) == 0
        layers[Page(held.kind, held.reach, size // held.size if fills_it else tokens, size)] += count
    fewest, most = min(layers.values()), max(layers.values())
    in_group = most if 2 * most < 3 * fewest else fewest
    return _shares({page: _steps(count, in_group) for page, count in layers.items()}, in_group * size, in_flight)


def packed_pages(pages: Counter[Page], in_flight: int) -> list[Share]:
    """DeepSeek V4's pool. Pages keep their sizes, and a block is as large as the largest group."""
    alike: defaultdict[Page, Counter[int]] = defaultdict(Counter)
    for page, count in pages.items():
        alike[page._replace(size=0)][page.size] += count
    # Only those with equally many pages of each size can be dealt into several groups.
    even = {key: max(sizes.values()) for key, sizes in alike.items() if len(set(sizes.values())) == 1}
    least = max(count for key, count in even.items() if len(alike[key]) > 1)
    in_group = min(
        range(max(even.values()), least - 1, -1), key=lambda tried: sum(-count % tried for count in even.values())
    )
    groups = {key: _steps(even.get(key, 1), in_group) for key in alike}
    block = max(sum(_steps(count, groups[key]) * size for size, count in alike[key].items()) for key in alike)
    return _shares(groups, block, in_flight)


def _shares(groups: dict[Page, int], block: int, in_flight: int) -> list[Share]:
    shares = []
    for page, count in groups.items():
        most_tokens, extra = {
            Kind.FULL: (None, 0),
            Kind.WINDOW: (page.reach - 1 + in_flight, 1),  # it need not start where a block does
            Kind.CHUNK: (page.reach + in_flight, 0),
            Kind.STATE: (0, _STATE_COPIES if len(groups) > 1 else 1),  # with no attention, prefixes are not cached
        }[page.kind]
        shares.append(Share(page.kind.value, count * block, page.tokens, most_tokens, extra))
    return [*shares, Share("spare", block, most_tokens=0, extra_steps=1)]
