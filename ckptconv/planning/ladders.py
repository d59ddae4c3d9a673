"""The formats that `--size` may give each fused group, which the engines load side by side, and their bytes."""

from __future__ import annotations

import glob
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.formats.catalog import FORMATS, WRITERS, holds
from ckptconv.formats.w4afp8 import W4afp8
from ckptconv.model.folding import natural
from ckptconv.model.groups import decoder_layer, expert_of
from ckptconv.planning.decisions import scheme_groups
from ckptconv.planning.draft import Draft, Reason
from ckptconv.planning.fitting import best_draft, obstacle_to, require_loading
from ckptconv.planning.plan import LayerJob
from ckptconv.planning.recipe import Override, Recipe
from ckptconv.planning.static import Calibrated
from ckptconv.schemes import Scheme

_FREE = (Reason.TARGET, Reason.REST_OF_MOE)  # the user's rules, and all that is in float for a reason, stay


class Rung(NamedTuple):
    bytes: int
    scheme: Scheme | None


class Ladder(NamedTuple):
    layers: list[str]
    usual: str  # its format without `--size`
    rungs: dict[str, Rung]  # by format, the smallest first

    def rules_for(self, format: str) -> Iterator[Override]:
        experts = (expert_of(name) for name in self.layers)
        globs = [f"{glob.escape(it.parent)}.*" for it in experts if it][:1] or map(glob.escape, self.layers)
        return (Override(each, format, is_for_size=True) for each in globs if format != self.usual)


class Ladders(NamedTuple):
    recipe: Recipe  # with every choice fixed that the bytes depend on
    of: dict[str, Ladder]  # by group
    other_bytes: int  # of all tensors that are on no ladder

    def recipe_for(self, formats: Mapping[str, str]) -> Recipe:
        rules = (rule for group, format in formats.items() for rule in self.of[group].rules_for(format))
        return self.recipe._replace(rules=(*rules, *self.recipe.rules))


def ladders_of(source: Checkpoint, recipe: Recipe, calibrated: Calibrated | None, expert_grid: str | None) -> Ladders:
    """With the first 8-bit format that loads beside the target, and 4 bits for a MoE's other linears if those load."""

    def drafted(wanted: Recipe) -> Draft:
        found = best_draft(source, wanted, calibrated, expert_grid)
        if obstacle := obstacle_to(found, wanted):
            raise refusal(obstacle.code, obstacle.subject, obstacle.message, "")
        return found.draft

    if FORMATS[recipe.to or ""].dialects[0] is W4afp8:
        message = f"{recipe.to} has one format for all experts and one for the rest, so --size has nothing to choose"
        raise refusal(Code.BAD_MIX, "--size", message, "leave --size out, or leave --to out")
    require_loading(source, found := best_draft(source, recipe, calibrated, expert_grid), recipe)
    usual, cause = found.draft, f"the {found.draft.dialect.name} dialect has no 8-bit format for these layers"
    causes = []
    for finer in _finer_formats(source, recipe, usual):
        for is_all_coarse in dict.fromkeys((any(map(expert_of, source.layers)), False)):
            try:
                fixed = _with_its_block(recipe, drafted(recipe._replace(spares_rest=not is_all_coarse)))
                in_8_bits = Recipe(finer, recipe.rules, usual.dialect.name, experts=recipe.experts)
                drafts = {
                    recipe.to: drafted(fixed._replace(spares_rest=not is_all_coarse)),
                    finer: drafted(_with_its_block(in_8_bits, usual).for_serving(recipe.serving)),
                }
                ladders = _ladders(source, fixed, drafted(fixed), drafts)
                for step in (1, 2, 0):
                    drafted(ladders.recipe_for(_probe(ladders, step)))
                if any(len(ladder.rungs) > 1 for ladder in ladders.of.values()):
                    return ladders
            except CkptconvError as error:
                causes.append(error.faults[0].message)
    message = f"--size cannot mix {recipe.to} with 8 bits here: {next(iter(causes), cause)}"
    raise refusal(Code.BAD_MIX, "--size", message, "leave --size out, or try another --engine")


def _finer_formats(source: Checkpoint, recipe: Recipe, usual: Draft) -> list[str]:
    """The source's own comes first, since its codes are then kept."""
    own = Counter(source.format_of(layer) for layer in source.layers.values() if layer.scheme).most_common(1)
    names = dict.fromkeys((*dict(own), FORMATS[recipe.to or ""].rest, "fp8-channel", "w8a8"))
    held = (name for name in names if name in FORMATS and holds(WRITERS[usual.dialect.name], name))
    return [name for name in held if not (FORMATS[name].scheme.packing or FORMATS[name].scheme.is_static)]


def _with_its_block(recipe: Recipe, draft: Draft) -> Recipe:
    """INT4's group would otherwise depend on which layers have that format."""
    if not any(format.groups for format in recipe.quantized_formats.values()):
        return recipe
    jobs = (job for job in draft.jobs if isinstance(job, LayerJob) and job.format in FORMATS)
    blocks = (job.target.scheme.block for job in jobs if job.target.scheme and FORMATS[job.format].groups)
    return recipe._replace(block=recipe.block or next(blocks, None))


def _ladders(source: Checkpoint, recipe: Recipe, usual: Draft, others: Mapping[str | None, Draft]) -> Ladders:
    free = {name for why, names in usual.whys.items() if why.reason in _FREE for name in names}
    own, sizes = _Formats(source, usual), usual.sizes(source)
    alternatives = [(format, _Formats(source, draft)) for format, draft in others.items()]
    ladders = {}
    for group, names in sorted(scheme_groups(source, recipe, usual.dialect).items(), key=lambda it: natural(it[0])):
        if free.issuperset(names) and not source.is_mtp(group):
            rungs = {own.of[names[0]]: own.rung(names)}
            for format, found in alternatives:
                if format and all(found.of[name] == format for name in names):
                    rungs.setdefault(format, found.rung(names))
            ladders[group] = Ladder(names, own.of[names[0]], dict(sorted(rungs.items(), key=lambda it: it[1].bytes)))
    return Ladders(recipe, ladders, sizes.total() - sum(it.rungs[it.usual].bytes for it in ladders.values()))


class _Formats:
    def __init__(self, source: Checkpoint, draft: Draft) -> None:
        self.of = {outcome.name: outcome.format for outcome in draft.outcomes}
        self._sizes = draft.sizes(source)
        self._schemes = {job.pieces[0].layer.name: job.target.scheme for job in draft.jobs if isinstance(job, LayerJob)}

    def rung(self, names: list[str]) -> Rung:
        return Rung(sum(self._sizes[name] for name in names), self._schemes.get(names[0]))


def _probe(ladders: Ladders, step: int) -> dict[str, str]:
    """A choice in which formats take turns within a decoder layer and between layers; with no step, the smallest."""
    chosen = {}
    for at, (group, ladder) in enumerate(ladders.of.items()):
        place, formats = decoder_layer(f"{group}."), list(ladder.rungs)
        chosen[group] = formats[(at + (place.number if place and step > 1 else 0)) % len(formats) if step else 0]
    return chosen
