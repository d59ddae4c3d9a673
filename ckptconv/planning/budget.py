"""`--size`: spending bytes on the fused groups that gain the most for them."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.outline import with_one_expert
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.formats.catalog import FORMATS
from ckptconv.model.folding import natural
from ckptconv.model.groups import decoder_layer, expert_of
from ckptconv.model.projections import Cut, projection_of
from ckptconv.planning.fitting import TO_BE_MEASURED
from ckptconv.planning.ladders import Ladder, ladders_of
from ckptconv.planning.plan import Plan
from ckptconv.planning.planner import Request, make_plan
from ckptconv.schemes import Scheme
from ckptconv.storage.jsonfile import encode_json
from ckptconv.units import show_size

Costs = dict[tuple[str, str], float]  # by group and format
_BYTES_PER_RECORDED_NAME = 100  # beside the name, in the index's list of copies and in the record of a fit


def budget_for(source: Checkpoint, request: Request) -> Budget:
    """With no target, the 4-bit format is the source's own, or else the best that loads and reaches the size."""
    recipe, usual = request.recipe, request.recipe.serving.formats_like("int4")[0]
    own = (source.format_of(layer) for layer in source.layers.values() if layer.scheme and layer.scheme.packing)
    target = recipe.to or next((name for name in own if name in FORMATS), None)
    if target is None and usual == "int4":
        with suppress(CkptconvError):
            return Budget(source, request._replace(recipe=recipe._replace(to="nvfp4a16")))
    return Budget(source, request._replace(recipe=recipe._replace(to=target or usual)))


class Budget:
    def __init__(self, source: Checkpoint, request: Request) -> None:
        assert request.recipe.size
        self._source, self._size = source, request.recipe.size
        calibrated = TO_BE_MEASURED if request.calibration or request.lacks_calibration(source) else None
        recipe = request.recipe._replace(size=None)
        self._ladders = ladders_of(with_one_expert(source), recipe, calibrated, request.expert_grid)
        self._costs = {
            (group, format): _estimated_cost(source, ladder, format)
            for group, ladder in self._ladders.of.items()
            for format in ladder.rungs
        }
        self._chosen: dict[str, str] = {}
        self._is_measured = False
        self.first = self.spent(request)  # by the estimate

    def _groups(self) -> Iterator[tuple[str, str]]:
        """Each of the source's layers that is on a ladder, and its group. A ladder lists only the first expert."""
        groups = {_stem(name): group for group, ladder in self._ladders.of.items() for name in ladder.layers}
        return ((name, groups[_stem(name)]) for name in self._source.layers if _stem(name) in groups)

    @property
    def schemes(self) -> dict[str, dict[str, Scheme]]:
        """The quantized formats that each layer may get."""
        by_group = {
            group: {format: rung.scheme for format, rung in ladder.rungs.items() if rung.scheme}
            for group, ladder in self._ladders.of.items()
        }
        return {name: by_group[group] for name, group in self._groups()}

    def take(self, measured: Mapping[tuple[str, str], float]) -> None:
        """The KL by layer and format. A group that the text did not run keeps its estimate, in the same unit."""
        groups, costs = dict(self._groups()), Costs()
        for (name, format), cost in measured.items():
            costs[groups[name], format] = costs.get((groups[name], format), 0) + cost
        if estimated := sum(self._costs[key] for key in costs):
            unit = sum(costs.values()) / estimated
            self._costs = {key: costs.get(key, cost * unit) for key, cost in self._costs.items()}
            self._is_measured = True

    def spent(self, request: Request) -> tuple[Request, Plan]:
        """The request with the rules that were chosen, and its plan, whose files add up to no more than the size."""
        room = self._size - self._ladders.other_bytes
        while True:
            self._chosen = _choose(self._ladders.of, self._costs, room)
            wanted = request._replace(recipe=self._ladders.recipe_for(self._chosen))
            plan = make_plan(self._source, wanted)
            excess = _disk_bytes(self._source, plan) - self._size
            if excess <= 0:
                return wanted, plan._replace(notes=(self._note(), *plan.notes))
            if all(self._chosen[group] == next(iter(it.rungs)) for group, it in self._ladders.of.items()):
                least = show_size((self._size + excess) * 1.005).replace(" ", "")
                message = f"{show_size(self._size)} is too little, even with 4 bits for every group that may have them"
                raise refusal(Code.BAD_OPTION, "--size", message, f"give --size {least} or more")
            room = sum(self._ladders.of[group].rungs[it].bytes for group, it in self._chosen.items()) - excess

    def _note(self) -> str:
        counts = ", ".join(f"{format} for {count:,}" for format, count in Counter(self._chosen.values()).most_common())
        basis = "their KL on the text" if self._is_measured else "an estimate from their roles and depths"
        is_full = all(self._chosen[group] == list(it.rungs)[-1] for group, it in self._ladders.of.items())
        ending = "No group can use more" if is_full else f"The choice follows {basis}"
        return f"Of {len(self._chosen):,} fused groups, --size chose {counts}. {ending}."


def _stem(name: str) -> str:
    expert = expert_of(name)
    return expert.parent if expert else name


def _choose(ladders: Mapping[str, Ladder], costs: Costs, room: int) -> dict[str, str]:
    """From the smallest formats, take the step that gains most for each byte, for as long as any fits."""
    chosen = {group: next(iter(ladder.rungs)) for group, ladder in ladders.items()}
    room -= sum(ladders[group].rungs[format].bytes for group, format in chosen.items())

    def steps(group: str) -> Iterator[tuple[float, list[str], str, str, str, int]]:
        rungs, start = ladders[group].rungs, chosen[group]
        for format, rung in rungs.items():
            more, gain = rung.bytes - rungs[start].bytes, costs[group, start] - costs[group, format]
            if gain > 0:
                yield -gain / max(more, 1), natural(group), group, start, format, more

    waiting = sorted(step for group in ladders for step in steps(group))
    while waiting:
        *_, group, start, format, more = heapq.heappop(waiting)
        if chosen[group] == start and more <= room:
            chosen[group], room = format, room - more
            for step in steps(group):
                heapq.heappush(waiting, step)
    return chosen


def _estimated_cost(source: Checkpoint, ladder: Ladder, format: str) -> float:
    """A group's cost hardly follows its size, so small ones gain the most. The factors are SmolLM2-135M's, rounded."""
    name, scheme = ladder.layers[0], ladder.rungs[format].scheme
    own = source.layers[name].scheme
    if scheme is None or (own and own.packing and scheme.packing):
        return 0
    is_attention = any(word in name for word in ("attn", "attention"))
    is_output = projection_of(name).cut is Cut.COLUMNS
    role = 2.5 if expert_of(name) else (0.5 if is_output else 3) if is_attention else 1 if is_output else 1.5
    place, count = decoder_layer(name), source.config.layer_count or 0
    from_an_end = min(place.number, count - 1 - place.number) if place else 0
    depth = 1 if is_attention and not is_output else {0: 6, 1: 2}.get(from_an_end, 1)
    return role * depth * (1 if scheme.packing else 0.1)


def _disk_bytes(source: Checkpoint, plan: Plan) -> int:
    """Of all files, at most."""
    recorded = [copy.name for copy in plan.copies] + (list(source.linears) if plan.text else [])
    return (
        sum(shard.lay_out().size for shard in plan.shards)
        + sum(len(document.content) for document in plan.documents)
        + sum(copy.source.size for copy in plan.copies)
        + len(encode_json({"weight_map": plan.weight_map}))
        + sum(len(name) + _BYTES_PER_RECORDED_NAME for name in (*recorded, "metadata", "records"))
    )
