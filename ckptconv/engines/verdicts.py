"""Running the table of rules: whether an engine, on a card, loads a model's formats."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ckptconv.engines.cards import Card
from ckptconv.engines.case import Case
from ckptconv.engines.catalog import TRANSFORMERS, Engine, stored_as
from ckptconv.engines.deployment import Deployment
from ckptconv.engines.rules import RULES, Harm, Planned, Rule, Scope
from ckptconv.errors import Code
from ckptconv.formats.dialect import Dialect
from ckptconv.formats.layer import Layer
from ckptconv.model.config import ModelConfig
from ckptconv.schemes import E4M3, FP4, INT4, INT8, Scheme

_OUTCOMES = {Code.ENGINE_CAVEAT: "may not load", Code.ENGINE_FALLBACK: "is slow on"}
TRY_IT = "try it before you deploy"


class Verdict(NamedTuple):
    code: Code
    subject: str
    message: str
    hint: str | None = None  # None where the way out is to convert it again
    harm: Harm = Harm.RAISES

    @property
    def is_fatal(self) -> bool:
        return self.code in (Code.ENGINE_FORMAT, Code.ENGINE_PARALLEL, Code.SPLIT_CUTS_BLOCK)

    @property
    def is_silent(self) -> bool:
        return self.is_fatal and self.harm is Harm.SILENT


def check_formats(deployment: Deployment, engine: Engine) -> Iterator[Verdict]:
    """One verdict for each reason and format."""
    rules = _rules_of(engine, deployment)
    by_layer = [rule for rule in rules if rule.scope is Scope.LAYER]
    by_layer.sort(key=lambda rule: (rule.code is not Code.ENGINE_FORMAT, rule.harm is Harm.SILENT))
    cases = [Case(deployment, layer, engine) for layer in deployment.layers]
    broken = [(case, rule) for case in cases if case.layer.scheme and (rule := _first_broken(case, by_layer))]
    for rule in rules:
        if rule.scope is Scope.MODEL and (case := next(filter(rule.applies, cases), None)):
            broken.append((case, rule))
    first = {(case.format, rule.reason): (case, rule) for case, rule in reversed(broken)}
    for case, rule in reversed(first.values()):
        outcome = _OUTCOMES.get(rule.code, "misreads" if rule.harm is Harm.SILENT else "does not load")
        message = f"{engine} {outcome} {case.layer.stored_name} ({case.format}): {rule.reason}"
        yield Verdict(rule.code, case.layer.name, message, rule.hint, rule.harm)
    yield from _unknown_architecture(deployment, engine)


def _unknown_architecture(deployment: Deployment, engine: Engine) -> Iterator[Verdict]:
    config, architecture = deployment.config, deployment.architecture(engine)
    name = next(iter(config.architectures), config.model_type)
    if not (name and engine.was_run):
        return
    if architecture is None and config.architectures and engine is not TRANSFORMERS:
        message = f"{engine} has no code of its own for {name}, so whether it loads this model is not known"
        yield Verdict(Code.ENGINE_UNKNOWN, "architectures", message, TRY_IT)
    elif not (architecture and architecture.is_traced):
        message = f"{name} was never run in {engine}, so how it names, fuses and loads these layers is not known"
        yield Verdict(Code.ENGINE_UNKNOWN, "architectures", message, TRY_IT)


class Objections:
    """The rules that `convert` acts on as it gives layers their formats."""

    def __init__(self, deployment: Deployment, engines: list[Engine], planned: Planned) -> None:
        self._deployment = deployment
        rules = {engine: _rules_of(engine, deployment) for engine in engines}
        self._rules = [(engine, rule) for engine in engines for rule in rules[engine] if rule.planned is planned]
        self._lacks = {engine: [rule for rule in rules[engine] if rule.harm is Harm.LACKS_FORMAT] for engine in engines}

    def to(self, layer: Layer) -> str | None:
        """Why one of the engines would not take a quantized layer, unless it lacks the format anyway."""
        for engine, rule in self._rules:
            case = Case(self._deployment, layer, engine)
            if rule.applies(case) and not any(other.applies(case) for other in self._lacks[engine]):
                return f"for {engine.title}, {rule.reason}"
        return None


def _rules_of(engine: Engine, deployment: Deployment) -> list[Rule]:
    return [
        rule
        for rule in RULES
        if engine in rule.engines
        and (not rule.dialects or deployment.dialect in rule.dialects)
        and (not rule.families or deployment.config.family.name in rule.families)
    ]


def _lacking(engine: Engine, reason: str, code: Code = Code.ENGINE_FORMAT, hint: str | None = None) -> Rule:
    return Rule((engine,), reason, bool, code=code, hint=hint, harm=Harm.LACKS_FORMAT)


def lack_of(
    engine: Engine, card: Card | None, scheme: Scheme, dialect: type[Dialect], config: ModelConfig
) -> Rule | None:
    """A rule made from the engine's row in the catalog, if that does not have this scheme on this card."""
    stored = stored_as(scheme, dialect)
    support = engine.loads.get(stored)
    is_unread = stored in engine.unread or dialect in engine.unread_dialects
    if support is None and (is_unread or config.family.name in engine.unread_families):
        return _lacking(engine, "its code for this format was not read", Code.ENGINE_CAVEAT, TRY_IT)
    if support is None or scheme.element not in (E4M3, INT8, FP4, INT4):
        return _lacking(engine, f"it has no such format in the {dialect.name} dialect")
    if card and card.level < (lowest := support.lowest_for(card)):
        return _lacking(engine, f"that needs {card.generation(lowest)} or later, which {card.name} is not")
    if card and (card.sm or 0) > support.highest_nvidia:
        return _lacking(engine, f"that needs a GPU before Blackwell, which {card.name} is not")
    return None


def _first_broken(case: Case, rules: list[Rule]) -> Rule | None:
    engine, dialect, card = case.engine, case.deployment.dialect, case.deployment.card
    if lack := lack_of(engine, card, case.scheme, dialect, case.config):
        return lack
    if rule := next((rule for rule in rules if rule.applies(case)), None):
        return rule
    if (
        card
        and card.level < engine.loads[stored_as(case.scheme, dialect)].native
        and case.scheme.activations != "float"
    ):
        reason = f"on {card.name} its activations stay unquantized, which saves memory but not time"
        return _lacking(engine, reason, Code.ENGINE_FALLBACK)
    return None
