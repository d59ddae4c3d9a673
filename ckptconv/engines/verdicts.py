"""Running the table of rules: whether an engine, on a card, loads a model's formats."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ckptconv.engines.cards import FIRST_BF16_GPU
from ckptconv.engines.catalog import TOKENSPEED, TRANSFORMERS, VLLM_ASCEND, Engine, stored_as, usual_engines
from ckptconv.engines.deployment import Case, Deployment
from ckptconv.engines.rules import RULES, Planned, Rule, Scope
from ckptconv.errors import Code, Fault
from ckptconv.formats.compressed_tensors import CompressedTensors
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.layer import Layer
from ckptconv.schemes import DEFAULT_BLOCK, E4M3, INT8

_USUAL_GPU = 90
_OUTCOMES = {
    Code.ENGINE_FORMAT: "does not load",
    Code.ENGINE_CAVEAT: "may not load",
    Code.ENGINE_FALLBACK: "is slow on",
}


class Verdict(NamedTuple):
    """What is wrong with one layer. The fields after the first are as in a `Rule`."""

    case: Case
    reason: str
    code: Code = Code.ENGINE_FORMAT
    convert: str | None = None
    hint: str | None = None


def check_formats(deployment: Deployment, engine: Engine) -> Iterator[Fault]:
    """One fault for each reason and format."""
    rules = _rules_of(engine, deployment)
    by_layer = [rule for rule in rules if rule.scope is Scope.LAYER]
    cases = [Case(deployment, layer) for layer in deployment.layers]
    verdicts = [_verdict(case, engine, by_layer) for case in cases if case.layer.scheme]
    for rule in rules:
        if rule.scope is Scope.MODEL and (case := next(filter(rule.applies, cases), None)):
            verdicts.append(_under(rule, case))
    first: dict[tuple[str, str], Verdict] = {}
    for verdict in filter(None, verdicts):
        first.setdefault((verdict.case.format, verdict.reason), verdict)
    for case, reason, code, convert, hint in first.values():
        message = f"{engine} {_OUTCOMES[code]} {case.layer.name} ({case.format}): {reason}"
        command = deployment.conversion(convert or f"--to {_best_target(deployment, engine)}")
        yield Fault(code, case.layer.name, message, hint or f"run `{command}`")


class Objections:
    """The rules that `convert` acts on as it gives layers their formats."""

    def __init__(self, deployment: Deployment, planned: Planned) -> None:
        """The deployment needs no layers yet."""
        self._deployment = deployment
        engines = usual_engines(deployment.dialect)
        self._rules = [(e, rule) for e in engines for rule in _rules_of(e, deployment) if rule.planned is planned]

    def to(self, layer: Layer) -> str | None:
        """Why an engine that the dialect is meant for would not take a quantized layer."""
        case = Case(self._deployment, layer)
        return next((f"for {engine.title}, {rule.reason}" for engine, rule in self._rules if rule.applies(case)), None)


def _rules_of(engine: Engine, deployment: Deployment) -> list[Rule]:
    return [
        rule
        for rule in RULES
        if engine in rule.engines
        and (not rule.dialects or deployment.dialect in rule.dialects)
        and (not rule.families or deployment.config.family.name in rule.families)
    ]


def _under(rule: Rule, case: Case) -> Verdict:
    return Verdict(case, rule.reason, rule.code, rule.convert, rule.hint)


def _verdict(case: Case, engine: Engine, rules: list[Rule]) -> Verdict | None:
    dialect, card = case.deployment.dialect, case.deployment.card
    stored = stored_as(case.scheme, dialect)
    support = engine.loads.get(stored)
    if support is None and (stored in engine.unread or case.config.family.name in engine.unread_families):
        reason = "its code for this format was not read"
        return Verdict(case, reason, Code.ENGINE_CAVEAT, hint="try it before you deploy")
    if support is None or case.scheme.element.carrier not in (E4M3, INT8):
        return Verdict(case, f"it has no such format in the {dialect.name} dialect")
    if card and card.level < support.lowest_for(card):
        return Verdict(case, f"that needs sm_{support.lowest} or later, which {card.name} is not")
    if card and (card.sm or 0) > support.highest_nvidia:
        return Verdict(case, f"that needs a GPU before Blackwell, which {card.name} is not")
    if rule := next((rule for rule in rules if rule.applies(case)), None):
        return _under(rule, case)
    if card and card.level < support.native:
        reason = f"on {card.name} its activations stay unquantized, which saves memory but not time"
        return Verdict(case, reason, Code.ENGINE_FALLBACK)
    return None


def _best_target(deployment: Deployment, engine: Engine) -> str:
    """What to put after `--to`."""
    if engine is VLLM_ASCEND:
        return "ascend-w8a8-dynamic"
    if engine is TRANSFORMERS:
        stacked = " --experts stacked" if deployment.config.family.transposed_experts else ""
        return f"bf16{stacked}" if deployment.routed_formats else "fp8-channel"
    level = deployment.card.level if deployment.card else _USUAL_GPU
    fp8, int8 = engine.loads[Fp8, "fp8"], engine.loads.get((CompressedTensors, "int8"))
    if level >= max(fp8.lowest, fp8.native):
        is_block_fp8 = deployment.dialect is Fp8 and DEFAULT_BLOCK in deployment.dense_blocks
        return "fp8-channel" if is_block_fp8 and engine is not TOKENSPEED else "fp8-block"
    if int8 and level >= int8.lowest:
        return "w8a8"
    return "bf16" if level >= FIRST_BF16_GPU else "fp16"
