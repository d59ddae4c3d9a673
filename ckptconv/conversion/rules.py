"""Which format each layer gets, and why."""

from __future__ import annotations

import difflib
import fnmatch
import re
from typing import NamedTuple

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.conversion.recipe import Recipe, Rule
from ckptconv.errors import Fault, raise_if_any, refusal
from ckptconv.formats.catalog import FLOAT_FORMATS, FORMATS, WRITERS
from ckptconv.formats.compressed_tensors import CompressedTensors
from ckptconv.formats.dialect import Writer
from ckptconv.formats.layer import Layer
from ckptconv.formats.misplaced import loses_scales_to_reordering
from ckptconv.model.groups import expert_of, scheme_group
from ckptconv.model.renamed import RENAMED_ON_LOAD
from ckptconv.model.roles import WHY_UNQUANTIZED, pattern_of
from ckptconv.schemes import DEFAULT_BLOCK, Element, Scheme


class Decision(NamedTuple):
    format: str | None  # None: unquantized, in the model's dtype
    reason: str
    rule: Rule | None = None


def choose_writer(recipe: Recipe) -> Writer | None:
    """The dialect of the output, which must hold every format asked for."""
    asked = [name for name in (recipe.to, *(rule.format for rule in recipe.rules)) if name in FORMATS]
    if recipe.block and not any(FORMATS[name].scheme.block == DEFAULT_BLOCK for name in asked):
        raise refusal("bad-option", "--block", "--block is only for fp8-block and fp8-block-ue8m0", "leave it out")
    if not asked:
        if recipe.dialect:
            raise refusal("bad-option", "--dialect", "a float checkpoint has no dialect", "leave --dialect out")
        return None
    writer = WRITERS[recipe.dialect or FORMATS[asked[0]].dialects[0]]
    formats = list(dict.fromkeys(asked))
    if all(writer.name in FORMATS[name].dialects for name in formats) and (writer.mixes_schemes or len(formats) == 1):
        return writer
    able = [w.name for w in WRITERS.values() if w.mixes_schemes and all(w.name in FORMATS[f].dialects for f in formats)]
    hint = f"pass --dialect {able[0]}" if able else "use only `ascend-` formats, or none of them"
    raise refusal("bad-mix", writer.name, f"the {writer.name} dialect cannot hold {' with '.join(formats)}", hint)


def scheme_of(name: str, recipe: Recipe, model_dtype: Element) -> Scheme:
    scheme = FORMATS[name].scheme_for(model_dtype)
    return scheme._replace(block=recipe.block) if recipe.block and scheme.block == DEFAULT_BLOCK else scheme


def decide(source: Checkpoint, recipe: Recipe, writer: Writer | None) -> dict[str, Decision]:
    """A decision for each of the source's layers."""
    decider = _Decider(source, recipe, writer)
    decisions = {name: decider.decide(layer) for name, layer in source.layers.items()}
    faults = list({pattern_of(fault.subject): fault for fault in decider.faults}.values()) + decider.idle_rules()
    if writer:
        faults += _keep_groups_whole(decisions)
    raise_if_any(faults)
    if writer and not any(decision.format in FORMATS for decision in decisions.values()):
        reasons = {d.reason: name for name, d in reversed(decisions.items()) if source.role(name).kind != "embedding"}
        why = "; ".join(f"{name}: {reason}" for reason, name in list(reasons.items())[-3:]) or "it has no matrices"
        hint = "a layer that you know to be an nn.Linear can be named: --rule '*.NAME=FORMAT'"
        if source.config.family.conv1d:
            hint = "this architecture can only be converted between float types"
        raise refusal("nothing-to-do", source.folder.location, f"nothing would be quantized ({why})", hint)
    if writer and writer.name == CompressedTensors.name and recipe.dialect is None:
        _check_names_survive(source)
    return decisions


def _check_names_survive(source: Checkpoint) -> None:
    """Models with routed experts are converted for serving engines, and get a note instead."""
    kind = source.config.model_type
    if kind in RENAMED_ON_LOAD and not any(map(expert_of, source.layers)):
        message = f"transformers renames the linears of {kind} models, and can then misread compressed-tensors"
        hint = (
            "for transformers, use --to fp8-block; for an engine that keeps the names, add --dialect compressed-tensors"
        )
        raise refusal("unsupported", kind, message, hint)


class _Decider:
    def __init__(self, source: Checkpoint, recipe: Recipe, writer: Writer | None) -> None:
        self._source, self._recipe, self._writer = source, recipe, writer
        self._rules = [(rule, re.compile(fnmatch.translate(rule.glob)).match) for rule in reversed(recipe.rules)]
        self._schemes = {name: scheme_of(name, recipe, source.dtype) for name in FORMATS}
        self._matched: set[Rule] = set()
        self._held_back: dict[Rule, tuple[str, str, str]] = {}
        self.faults: list[Fault] = []

    def decide(self, layer: Layer) -> Decision:
        if self._writer is None and not self._rules:
            return Decision(None, "the target")
        guard = self._guard(layer)
        # A stack answers to its own name and to its experts'.
        rules = {self._rule(layer, piece.name, guard) for piece in layer.linears()} if self._rules else {None}
        rule = next(filter(None, rules), None)
        if rule and len({other and other.format for other in rules}) + (None in rules and not rule.format) > 1:
            self.faults.append(_split_group(scheme_group(layer.name), rule, [f"some of {layer.name}"]))
        if rule:
            objection = self._objection(layer, rule.format)
            if objection:
                hint = f"narrow the glob, or add --keep '{pattern_of(layer.name)}'"
                self.faults.append(
                    Fault("bad-rule", layer.name, f"{rule} cannot apply to {layer.name}: {objection}", hint)
                )
            return Decision(rule.format, str(rule), rule)
        return self._default(layer, guard)

    def _default(self, layer: Layer, guard: tuple[str, str] | None) -> Decision:
        name, reason = self._recipe.to, "the target"
        if name not in FORMATS:
            return Decision(None, reason)
        if guard:
            return Decision(None, guard[0])
        if layer.scheme is None and self._source.is_quantized:
            return Decision(None, "the source left it unquantized")
        if expert_of(layer.name) and self._schemes[name].activations != "dynamic":
            name, reason = FORMATS[name].dynamic or "ascend-w8a8-dynamic", "engines run routed experts dynamic"
        objection = self._objection(layer, name)
        return Decision(None, objection) if objection else Decision(name, reason)

    def _guard(self, layer: Layer) -> tuple[str, str] | None:
        """Why it is unquantized by default, and the word that a rule must spell out to override that."""
        for word, reason in self._writer.float_modules.items() if self._writer else ():
            if word in layer.name.split("."):
                return reason, word
        kind, word = self._source.role(layer.name)
        if len(layer.shape) > 2 and not layer.is_known_stack:
            return "a stack of experts in a layout that is not known", word
        # What the source's own quantizer took for a linear is one.
        return (
            None
            if kind == "linear" or (layer.scheme and kind in ("unknown", "tower"))
            else (WHY_UNQUANTIZED[kind], word)
        )

    def _objection(self, layer: Layer, name: str | None) -> str | None:
        if self._writer is None or name not in FORMATS:
            return None
        kind = self._source.role(layer.name).kind
        if kind in ("embedding", "conv1d"):
            return f"it is {WHY_UNQUANTIZED[kind]}"
        if kind == "head" and self._source.config.ties_head:
            return "it is tied to the embedding"
        if len(layer.shape) > 2 and not layer.is_known_stack:
            return "it is a stack of experts in a layout that is not known"
        if f"{layer.name}_bias" in self._source.tensors:
            return "engines load experts with stacked biases, as gpt-oss has, only as MXFP4 or floats"
        if loses_scales_to_reordering(layer.name, self._schemes[name].block, self._writer.name, self._source.config):
            return "engines reorder its rows as they load it, and would leave these scales behind"
        chunks = self._source.config.qkv_chunks(layer.name)
        return self._writer.objection(layer._replace(chunks=chunks) if chunks > 1 else layer, self._schemes[name])

    def _rule(self, layer: Layer, linear: str, guard: tuple[str, str] | None) -> Rule | None:
        winner = None
        for rule, match in self._rules:
            if match(layer.name) or match(linear):
                if rule.format in FORMATS and guard and guard[1] not in rule.glob.replace("*", ".").split("."):
                    self._held_back.setdefault(rule, (layer.name, *guard))
                    continue
                self._matched.add(rule)
                winner = winner or rule
        return winner

    def idle_rules(self) -> list[Fault]:
        faults = []
        for rule in self._recipe.rules:
            if rule in self._matched:
                continue
            if rule in self._held_back:
                name, reason, word = self._held_back[rule]
                message = f"{rule} matches only layers that stay unquantized, such as {name}: {reason}"
                hint = f"to quantize it all the same, spell out `{word}` in the glob"
            elif rule.format is None and any(
                fnmatch.fnmatchcase(t.name.rpartition(".")[0], rule.glob) for t in self._source.others
            ):
                continue  # a norm, say, which stays unquantized anyway
            elif "lm_head" in rule.glob and self._source.config.ties_head:
                if rule.format is None:
                    continue
                message, hint = f"{rule} cannot apply: the head is tied to the embedding", "leave that rule out"
            else:
                patterns = {pattern_of(name) for name in self._source.layers}
                tails = {f"*.{pattern.rpartition('.')[2]}" for pattern in patterns}
                nearest = difflib.get_close_matches(rule.glob, patterns | tails, n=1)
                message = f"{rule} matches no layer"
                hint = f"did you mean '{nearest[0]}'? " if nearest else ""
                hint += "A glob matches a whole layer name, without `.weight`; `ckptconv inspect` lists them"
            faults.append(Fault("bad-rule", rule.glob, message, hint))
        return faults


def _split_group(group: str, rule: Rule, members: list[str]) -> Fault:
    covered = ", ".join(members[:3]) + (" and more" if len(members) > 3 else "")
    message = f"{rule} splits {group}, which engines load as one: it covers only {covered}"
    parent = pattern_of(group)
    if group.endswith("experts"):
        return Fault("split-group", group, message, f"cover all of a layer's experts: '{parent}.*'")
    return Fault("split-group", group, message, "give its other members the same rule")


def _keep_groups_whole(decisions: dict[str, Decision]) -> list[Fault]:
    """Refuse rules that split a fused group; where a default keeps one member unquantized, keep them all."""
    groups: dict[str, list[str]] = {}
    for name in decisions:
        groups.setdefault(scheme_group(name), []).append(name)
    faults = []
    for group, members in groups.items():
        if len({None if decisions[name].format in FLOAT_FORMATS else decisions[name].format for name in members}) == 1:
            continue
        ruled = [name for name in members if decisions[name].rule]
        if ruled:
            rule = decisions[ruled[0]].rule
            assert rule
            fault = _split_group(group, rule, [name for name in ruled if decisions[name].format == rule.format])
            if not group.endswith("experts"):
                rest = [name for name in members if decisions[name].format != rule.format]
                tail = rule.glob.rpartition(".")[0] if "." in rule.glob else "*"
                fixes = [str(rule._replace(glob=f"{tail}.{name.rpartition('.')[2]}")) for name in rest]
                fault = fault._replace(hint=f"add {' '.join(fixes)}")
            faults.append(fault)
        else:
            kept = next(name for name in members if decisions[name].format is None)
            reason = f"fused with {kept.rpartition('.')[2]}, which stays unquantized"
            decisions.update({name: Decision(None, reason) for name in members if decisions[name].format})
    return list({(fault.hint, pattern_of(fault.subject)): fault for fault in reversed(faults)}.values())
