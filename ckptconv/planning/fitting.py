"""Fitting an output to the engines: its dialect and its layout of experts, or else a refusal and a command that works.

Each choice is drafted in full and put to the rules that `verify` runs, so the two cannot disagree.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.outline import with_one_expert
from ckptconv.engines.architectures import ExpertLayout
from ckptconv.engines.catalog import Engine
from ckptconv.engines.deployment import Deployment, built_as_linears, conversion_command, stands_for_its_kind
from ckptconv.engines.misplaced import have_one_scale
from ckptconv.engines.rules import Harm
from ckptconv.engines.serving import Serving
from ckptconv.engines.verdicts import Verdict
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.formats.catalog import FLOAT_FORMATS
from ckptconv.formats.dialect import Writer
from ckptconv.formats.layer import FrozenParts, Layer
from ckptconv.model.groups import expert_of
from ckptconv.model.parallel import Parallel
from ckptconv.planning.draft import Draft, Reason
from ckptconv.planning.layouts import other_layouts
from ckptconv.planning.plan import EngineOutcome, LayerJob, ScalesFrom
from ckptconv.planning.recipe import Recipe
from ckptconv.planning.static import Calibrated
from ckptconv.planning.to_format import draft_to_format
from ckptconv.planning.writers import able_writers

TO_BE_MEASURED = Calibrated(None, smooth=False, max_error=0)


class Judged(NamedTuple):
    draft: Draft
    verdicts: dict[Engine, list[Verdict]]
    deciding: list[Engine]  # the one that was named, or else the servers that implement the model

    def fatal(self, engine: Engine) -> list[Verdict]:
        return [verdict for verdict in self.verdicts[engine] if verdict.is_fatal]

    def misreads(self, engine: Engine) -> bool:
        """An engine that raises on one layer never gets to serve another."""
        fatal = self.fatal(engine)
        return bool(fatal) and all(verdict.is_silent for verdict in fatal)

    @property
    def shortfall(self) -> tuple[int, list[bool]]:
        return sum(map(self.misreads, self.deciding)), [bool(self.fatal(engine)) for engine in self.deciding]

    @property
    def misread_experts(self) -> int:
        """By the engines that do not decide. They have no say if it is not known what the others would load."""
        if any(verdict.code is Code.ENGINE_UNKNOWN for engine in self.deciding for verdict in self.verdicts[engine]):
            return 0
        others = (verdict for engine in self.verdicts if engine not in self.deciding for verdict in self.fatal(engine))
        return sum(verdict.is_silent and expert_of(verdict.subject) is not None for verdict in others)

    @property
    def outcomes(self) -> tuple[EngineOutcome, ...]:
        return tuple(_outcome(engine, found) for engine, found in self.verdicts.items())


def _outcome(engine: Engine, verdicts: list[Verdict]) -> EngineOutcome:
    # An engine that raises on one layer never gets to misread another.
    if fatal := min((it for it in verdicts if it.is_fatal), key=lambda it: it.is_silent, default=None):
        mending = None if fatal.harm is Harm.LACKS_FORMAT else f"for it, convert with --engine {engine.name}"
        hint = (mending and (fatal.hint or mending)) if fatal.code is Code.ENGINE_FORMAT else None
        return EngineOutcome(engine.name, str(engine), False, (fatal.message + (f"; {hint}" if hint else ""),))
    first_of_each = {(verdict.code, verdict.hint): verdict for verdict in reversed(verdicts)}
    remarks = (it.message + (f"; {it.hint}" if it.hint else "") for it in reversed(first_of_each.values()))
    is_unknown = any(verdict.code is Code.ENGINE_UNKNOWN for verdict in verdicts)
    return EngineOutcome(engine.name, str(engine), None if is_unknown else True, tuple(remarks))


def judged(source: Checkpoint, draft: Draft, serving: Serving) -> Judged:
    if not (serving.is_named or source.config.architectures):  # without which nothing loads it
        return Judged(draft, {}, [])
    deployment = deployment_of(source, draft, serving)
    verdicts = {engine: serving.verdicts(deployment, engine) for engine in serving.engines_for(draft.dialect)}
    servers = [engine for engine in verdicts if engine.is_server and deployment.architecture(engine)]
    named = list(verdicts)[:1] if serving.is_named else []
    return Judged(draft, verdicts, named if serving.engine else servers or named)


def best_draft(
    source: Checkpoint, recipe: Recipe, calibrated: Calibrated | None = None, expert_grid: str | None = None
) -> Judged:
    """The usual dialect and layout, unless the engines do better with others that the recipe allows."""
    best = _best_dialect(source, recipe, calibrated, expert_grid)
    obstacle = obstacle_to(best, recipe)
    if obstacle and any(why.reason is Reason.REST_OF_MOE for why in best.draft.whys) and source.is_quantized:
        decoded = _best_dialect(source, recipe._replace(float_rest=True), calibrated, expert_grid)
        if not obstacle_to(decoded, recipe):
            decoded.draft.notes.append(f"They could not keep their 8 bits, because {obstacle.message}.")
            return decoded
    return best


def _best_dialect(source: Checkpoint, recipe: Recipe, calibrated: Calibrated | None, expert_grid: str | None) -> Judged:
    """All choices but the first are tried with one expert in each layer, unless a rule may tell experts apart."""
    tells_apart = any(re.search(r"experts\.[^*]|[?[]|\*\.\d+\.", rule.glob) for rule in recipe.rules)
    outline = functools.cache(lambda: source if tells_apart else with_one_expert(source))
    choices: dict[int, tuple[Writer | None, ExpertLayout | None]] = {}

    def drafted(model: Checkpoint, writer: Writer | None, layout: ExpertLayout | None) -> Judged:
        return judged(model, draft_to_format(model, recipe, writer, layout, calibrated, expert_grid), recipe.serving)

    found: list[Judged] = []
    usual = None
    for writer in able_writers(recipe):
        own: list[Judged] = []
        layouts: list[ExpertLayout | None] = [None, *other_layouts(source, recipe.experts)]
        for layout in layouts:
            try:
                own.append(latest := drafted(outline() if usual else source, writer, layout))
            except CkptconvError:
                if not (found or own):
                    raise
                continue
            choices[id(latest)] = writer, layout
            usual = usual or latest
            is_about_experts = any(expert_of(v.subject) for e in latest.deciding for v in _mendable(latest.fatal(e)))
            if not (is_about_experts or latest.misread_experts):
                break
        found += sorted(own, key=lambda each: (each.shortfall, each.misread_experts))[:1]
        if not any(found[-1].shortfall[1]):
            break
    best = min(found, key=lambda each: each.shortfall)
    if recipe.engine and any(best.shortfall[1]):  # it will be refused, and the usual dialect's cause is the one to give
        best = found[0]
    if usual and best is not usual:
        best = best if outline() is source else drafted(source, *choices[id(best)])
        best.draft.notes.append(_why_not(usual, best))
    return best


def _why_not(usual: Judged, best: Judged) -> str:
    dialect = best.draft.dialect
    change = "The experts are in another layout" if dialect is usual.draft.dialect else f"The dialect is {dialect.name}"
    mended = (engine for engine in usual.verdicts if engine in best.verdicts and not best.misreads(engine))
    ranked = sorted((engine for engine in mended if usual.fatal(engine)), key=lambda it: bool(best.fatal(it)))
    return f"{change}, because otherwise {usual.fatal(ranked[0])[0].message}." if ranked else f"{change}."


def _mendable(verdicts: list[Verdict]) -> list[Verdict]:
    return [verdict for verdict in verdicts if verdict.harm is not Harm.LACKS_FORMAT]


def require_loading(source: Checkpoint, found: Judged, recipe: Recipe) -> None:
    verdict = obstacle_to(found, recipe)
    if verdict is None:
        return
    ways_out = []
    if not recipe.engine and (able := [f"`--engine {it.name}`" for it in found.verdicts if not found.fatal(it)]):
        ways_out.append(f"add {' or '.join(able)} if that is where it will run")
    if verdict.hint and verdict.code is not Code.ENGINE_FORMAT and recipe.serving.parallel != Parallel():
        ways_out.append(verdict.hint)
    if command := working_command(source, recipe):
        ways_out.append(f"run `{command}`")
    hint = "; or ".join(ways_out) or verdict.hint or "name another engine or card, or serve it unquantized"
    raise refusal(verdict.code, verdict.subject, verdict.message, hint)


def obstacle_to(found: Judged, recipe: Recipe) -> Verdict | None:
    """If nothing says where it is served, a format that an engine simply lacks is written, and the summary says so."""
    if not found.deciding:
        return None
    first, *others = found.deciding
    others = [] if recipe.dialect else others  # whoever names a dialect knows what is to read it
    failing = found.fatal(first) if recipe.serving.is_named else _mendable(found.fatal(first))
    misread = (found.fatal(engine)[0] for engine in others if found.misreads(engine))
    return next(itertools.chain(failing, misread), None)


def working_command(source: Checkpoint, wanted: Recipe, avoiding: Code | None = None) -> str | None:
    """A conversion that loads there, with the same overrides, and in the format that was wanted if that can be."""
    serving = wanted.serving.implied_by(wanted.to)
    *quantized, in_float = serving.formats_like(wanted.to)
    is_a_change = source.is_quantized or wanted.to in FLOAT_FORMATS
    for format in dict.fromkeys(filter(None, (wanted.to, *quantized, in_float if is_a_change else None))):
        rules = tuple(rule._replace(format=format) if rule.format == wanted.to else rule for rule in wanted.rules)
        with suppress(CkptconvError):
            found = best_draft(source, Recipe(format, rules).for_serving(serving))
            verdicts = [verdict for engine in found.deciding for verdict in found.verdicts[engine]]
            if not any(verdict.is_fatal or verdict.code is avoiding for verdict in verdicts):
                options = (f"--to {format}", *map(str, rules), *serving.options)
                return conversion_command(source.folder.location, " ".join(options))
    return None


def deployment_of(source: Checkpoint, draft: Draft, serving: Serving) -> Deployment:
    """The output, as `Deployment.of` will find it once it is written."""
    stored = {layer.weight.name: layer for layer in source.layers.values() if layer.scheme is None}
    layers, jobs = built_as_linears(source), {}
    for job in draft.jobs:
        if isinstance(job, LayerJob):
            if stands_for_its_kind(job.target.name):
                layers.append(job.target)
                jobs[job.target.name] = job
        elif (layer := stored.get(job.source.name)) and stands_for_its_kind(layer.name):
            layers.append(layer._replace(parts=FrozenParts({"weight": job.target})))

    def will_have_one_scale(members: Iterable[Layer]) -> bool:
        return _will_have_one_scale([jobs[layer.name] for layer in members if layer.scheme])

    return Deployment(
        source, draft.dialect, draft.dtype, draft.settings, tuple(layers), will_have_one_scale, serving.card
    )


def _will_have_one_scale(jobs: list[LayerJob]) -> bool:
    policies = [job.scales for job in jobs if job.scales]
    if all(policy.origin is ScalesFrom.SOURCE for policy in policies):
        return have_one_scale(piece.layer for job in jobs for piece in job.pieces)
    return all(policy.shared_by for policy in policies)
