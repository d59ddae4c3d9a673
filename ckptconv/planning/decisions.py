"""Which format each layer gets, and why. That is settled here, and nowhere else."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.engines.architectures import Architecture
from ckptconv.engines.deployment import Deployment
from ckptconv.engines.rules import Planned
from ckptconv.engines.verdicts import Objections
from ckptconv.errors import CkptconvError, Code, Fault, raise_if_any, refusal
from ckptconv.formats.catalog import FLOAT_FORMATS, FLOAT_NAMES, FORMATS, WRITERS
from ckptconv.formats.dialect import Dialect, Writer
from ckptconv.formats.layer import NO_PARTS, Layer
from ckptconv.model.groups import decoder_layer, expert_of, fused_name, scheme_group
from ckptconv.model.roles import Kind, pattern_of
from ckptconv.planning.draft import Decision, Reason, Why
from ckptconv.planning.group_size import default_group
from ckptconv.planning.jobs import unquantized_element
from ckptconv.planning.notes import examples
from ckptconv.planning.overrides import Guard, Overrides, split_group
from ckptconv.planning.parts_of_model import PartsOfModel
from ckptconv.planning.recipe import Override, Recipe
from ckptconv.planning.rest_of_moe import rest_of
from ckptconv.planning.static import Calibrated, StaticInputs
from ckptconv.schemes import Element, Scheme

_TARGET = Reason.TARGET.told()
_FEW = 1 / 3
_UNKNOWN = (Reason.UNKNOWN_ROLE, Reason.UNKNOWN_STACK)
_NO_LINEARS = (Reason.EMBEDDING, Reason.HEAD, Reason.TOWER, Reason.OTHER_PART)
_UNQUANTIZED_ROLES: dict[Kind, Why] = {
    "embedding": Reason.EMBEDDING.told(),
    "head": Reason.HEAD.told(),
    "router": Reason.ROUTER.told(),
    "tower": Reason.TOWER.told(),
    "sensitive": Reason.SENSITIVE.told(),
    "conv1d": Reason.CONV1D.told(),
    "unknown": Reason.UNKNOWN_ROLE.told(),
}


class _Choice(NamedTuple):
    """A decision that a layer's group, or its calibration, may still change."""

    format: str | None  # None: unquantized, in the model's dtype
    why: Why
    override: Override | None = None


def decide(
    source: Checkpoint, recipe: Recipe, writer: Writer | None, dtype: Element, calibrated: Calibrated | None
) -> dict[str, Decision]:
    """A decision for each of the source's layers. `dtype` is the output's."""
    return _Decider(source, recipe, writer, dtype, calibrated).decisions()


def scheme_groups(source: Checkpoint, recipe: Recipe, dialect: type[Dialect]) -> dict[str, list[str]]:
    """The sets of layers that must each have one format."""
    fused = _Decider(source, recipe, WRITERS[dialect.name], source.dtype, None).fused_groups()
    return _joined({name: scheme_group(name) for name in source.layers}, fused)


class _Decider:
    def __init__(
        self, source: Checkpoint, recipe: Recipe, writer: Writer | None, dtype: Element, calibrated: Calibrated | None
    ) -> None:
        self._source, self._recipe, self._writer, self._dtype = source, recipe, writer, dtype
        self._overrides = Overrides(source, recipe.rules)
        self._schemes = {name: self._scheme(name) for name in FORMATS}
        self._defaults: dict[object, _Choice] = {}
        self._float_modules: dict[str, str] = {}
        self._rest = writer and rest_of(source, recipe, writer)
        if writer:
            self._static = StaticInputs(source, writer, calibrated, recipe.input_scale)
            self._engines = recipe.serving.engines_for(writer.dialect)
            self._output = Deployment(source, writer.dialect, dtype, card=recipe.serving.card)
            self._objections = Objections(self._output, self._engines, Planned.KEPT_FLOAT)
            for engine in self._engines:
                self._float_modules |= engine.float_modules
            self._servers = [engine for engine in self._engines if engine.is_server or engine.name == recipe.engine]
            self._parts = PartsOfModel(source, self._traced(), writer.dialect)

    def _traced(self) -> list[Architecture]:
        """Empty unless a server's is among them, since only that shows what servers fuse."""
        found = {it: own for it in self._engines if (own := self._output.architecture(it)) and own.is_traced}
        return list(found.values()) if found.keys() & self._servers else []

    def _scheme(self, name: str) -> Scheme:
        """Groups start out as the smallest, which fit the most layers."""
        format, block = FORMATS[name], self._recipe.block
        scheme = format.scheme_for(self._dtype)
        is_a_group = any(block in asked.groups for asked in self._recipe.quantized_formats.values())
        if block and format.takes(block) and is_a_group == bool(format.groups):
            scheme = scheme._replace(block=block)
        elif format.groups:
            scheme = scheme._replace(block=format.groups[-1])
        return self._writer.as_stored(scheme) if self._writer else scheme

    def fused_groups(self) -> list[list[str]]:
        return self._parts.fused_groups() if self._writer else []

    def decisions(self) -> dict[str, Decision]:
        layers = self._source.layers
        choices = {name: self._choose(layer) for name, layer in layers.items()}
        faults, fused = list(self._overrides.faults()), self.fused_groups()
        if self._writer:
            self._keep_what_engines_fail(choices)
            self._keep_beside_unknown(choices)
            faults += _keep_groups_whole(choices, fused)
        raise_if_any(faults)
        if self._writer:
            self._check_whole_model(choices)
            self._widen_groups(choices)
        decisions = {name: self._settle(layers[name], choice) for name, choice in choices.items()}
        two_level = [name for name, it in decisions.items() if it.scheme and it.scheme.second_scale]
        for group, members in _joined({name: fused_name(name) for name in two_level}, fused).items():
            decisions.update({name: decisions[name]._replace(fused_group=group) for name in members})
        return decisions

    def _widen_groups(self, choices: dict[str, _Choice]) -> None:
        for name, format in self._recipe.quantized_formats.items():
            layers = [self._source.layers[layer] for layer, choice in choices.items() if choice.format == name]
            if layers and format.groups and self._recipe.block not in format.groups:
                scheme, parallel = self._schemes[name], self._recipe.serving.parallel
                group = default_group(self._source, layers, scheme, format.groups, parallel)
                self._schemes[name] = scheme._replace(block=group)

    def _choose(self, layer: Layer) -> _Choice:
        if self._recipe.rules and (override := self._overrides.of(layer, self._guard(layer))):
            if objection := self._objection(layer, override.format):
                self._overrides.refuse(override, layer, objection)
            why = Reason.SIZE.told() if override.is_for_size else Reason.OVERRIDE.told(rule=override)
            return _Choice(override.format, why, override)
        if self._recipe.to not in FORMATS:
            return _Choice(None, _TARGET)
        has_bias, is_rest = f"{layer.name}_bias" in self._source.tensors, self._rest and self._rest.includes(layer)
        alike = pattern_of(layer.name), layer.shape, layer.scheme, has_bias, is_rest
        if alike not in self._defaults:  # thousands of experts are
            self._defaults[alike] = self._default(layer, self._recipe.to)
        return self._defaults[alike]

    def _default(self, layer: Layer, format: str) -> _Choice:
        if guard := self._guard(layer):
            return _Choice(None, guard.why)
        is_expert = expert_of(layer.name) is not None
        rest = self._rest if self._rest and self._rest.includes(layer) else None
        if layer.scheme is None and self._source.is_quantized and not (rest and rest.takes_floats):
            return _Choice(None, Reason.FLOAT_IN_SOURCE.told())
        choice = _Choice(format, _TARGET)
        if rest and not is_expert:
            choice = _Choice(rest.format_of(layer), Reason.REST_OF_MOE.told())
        elif rest and not self._objection(layer, rest.format_of(layer)):
            choice = _Choice(rest.format_of(layer), Reason.DRAFT_EXPERT.told())
        elif is_expert and FORMATS[format].dynamic and not FORMATS[format].scheme.packing:
            choice = _Choice(FORMATS[format].dynamic, Reason.ROUTED_EXPERT.told())
        objection = self._objection(layer, choice.format)
        return _Choice(None, Reason.OBJECTION.told(objection=objection)) if objection else choice

    def _guard(self, layer: Layer) -> Guard | None:
        for word, objection in self._float_modules.items():
            if word in layer.name.split("."):
                return Guard(Reason.OBJECTION.told(objection=objection), word)
        kind, word = self._source.role(layer.name)
        if len(layer.shape) > 2 and not layer.is_known_stack:
            return Guard(Reason.UNKNOWN_STACK.told(), word)
        # What the source's own quantizer took for a linear is one.
        if self._writer is None or (layer.scheme and kind in ("linear", "unknown", "tower")):
            return None
        if kind in ("linear", "unknown") and (part := self._parts.other_part(layer.name)):
            return Guard(Reason.OTHER_PART.told(), part if kind == "linear" else word)
        if kind == "linear" or (kind == "unknown" and self._parts.is_linear_to_engines(layer)):
            return None
        return Guard(_UNQUANTIZED_ROLES[kind], word)

    def _objection(self, layer: Layer, format: str | None) -> str | None:
        """Why it cannot have that format, even if a rule asks."""
        if self._writer is None or format not in FORMATS:
            return None
        kind = self._source.role(layer.name).kind
        if kind in ("embedding", "conv1d"):
            return f"it is {_UNQUANTIZED_ROLES[kind].text}"
        if kind == "head" and self._source.config.ties_head:
            return "it is tied to the embedding"
        if len(layer.shape) > 2 and not layer.is_known_stack:
            return f"it is {Reason.UNKNOWN_STACK.value}"
        quantized = self._as_quantized(layer, format)
        return self._objections.to(quantized) or self._writer.objection(quantized, self._schemes[format])

    def _as_quantized(self, layer: Layer, format: str) -> Layer:
        chunks = self._source.config.qkv_chunks(layer.name)
        return Layer(layer.name, NO_PARTS, layer.shape, self._schemes[format], layer.transposed, chunks)

    def _keep_what_engines_fail(self, choices: dict[str, _Choice]) -> None:
        """If an engine fails on most linears, it is the dialect or the format that must give way."""
        layers = self._source.layers
        quantized = {name: choice.format for name, choice in choices.items() if choice.format in FORMATS}
        dense = tuple(self._as_quantized(layers[name], to) for name, to in quantized.items() if not expert_of(name))
        objections = Objections(dataclasses.replace(self._output, layers=dense), self._servers, Planned.KEPT_IF_FEW)
        by_default = (layer for layer in dense if not choices[layer.name].override)
        failing = {layer.name: found for layer in by_default if (found := objections.to(layer))}
        if failing and self._weights(failing) <= _FEW * self._weights(quantized):
            choices.update(
                {name: _Choice(None, Reason.ENGINE_FAILS.told(failure=why)) for name, why in failing.items()}
            )

    def _keep_beside_unknown(self, choices: dict[str, _Choice]) -> None:
        layers = self._source.layers
        unknown = [layers[name] for name, choice in choices.items() if choice.why.reason is Reason.UNKNOWN_ROLE]
        for name, leaf in self._parts.may_be_fused(unknown).items():
            if choices[name].format and not (choices[name].override or layers[name].scheme):
                choices[name] = _Choice(None, Reason.MAY_BE_FUSED.told(leaf=leaf))

    def _weights(self, names: Iterable[str]) -> int:
        return sum(math.prod(self._source.layers[name].shape) * self._source.outline.copies_of(name) for name in names)

    def _check_mostly_known(self, choices: dict[str, _Choice]) -> None:
        source = self._source
        if source.is_quantized or self._recipe.to not in FORMATS:
            return
        own = {name: choice for name, choice in choices.items() if choice.why.reason not in _NO_LINEARS}
        sizes = {name: self._weights([name]) for name, choice in own.items() if choice.why.reason in _UNKNOWN}
        # A matrix that is a bare parameter is no layer, so no rule can reach it.
        bare = (tensor for tensor in source.others if len(tensor.shape) in (2, 3) and decoder_layer(tensor.name))
        loose = {
            t.name: t.numel
            for t in bare
            if not self._overrides.keeps(t.name)
            and source.role(t.name).kind in ("unknown", "linear")
            and not self._parts.other_part(t.name)
        }
        left = sizes | loose
        unknown, total = sum(left.values()), self._weights(own) + sum(loose.values())
        if 2 * unknown > total:
            largest = max(left, key=left.__getitem__)
            message = (
                f"{unknown / total:.0%} of the language model's matrices would stay unquantized, "
                f"because they are not known to be linear layers: {examples([largest, *sizes, *loose])}"
            )
            glob = pattern_of(largest.removesuffix(".weight"))
            hint = f"to leave them so, add --keep '{glob}' and likewise for the others"
            if largest in sizes and len(source.layers[largest].shape) == 2:
                hint = f"if they are linears, add --rule '{glob}={self._recipe.to}' and so on; or --keep them"
            raise refusal(Code.UNKNOWN_MODEL, largest, message, hint)

    def _check_whole_model(self, choices: dict[str, _Choice]) -> None:
        source = self._source
        quantized = (self._as_quantized(source.layers[n], c.format) for n, c in choices.items() if c.format in FORMATS)
        first = next(quantized, None)
        is_asked = (it.override and (it.format or expert_of(name)) for name, it in choices.items())
        if self._rest and not (any(it.format == self._recipe.to for it in choices.values()) or any(is_asked)):
            raise self._no_four_bit_experts(choices)
        if first is None:
            raise self._nothing_to_do(choices)
        self._check_mostly_known(choices)
        may_be_loaded = self._recipe.dialect is None and source.config.architectures
        objection = may_be_loaded and Objections(self._output, self._engines, Planned.REFUSED).to(first)
        if objection and not any(map(expert_of, source.layers)):  # those with experts are for serving engines
            kind = source.config.model_type
            hint = "use --to fp8-block; or, for another engine, name it with --engine"
            raise refusal(Code.UNSUPPORTED, kind, f"this dialect is not safe for {kind} models: {objection}", hint)

    def _no_four_bit_experts(self, choices: dict[str, _Choice]) -> CkptconvError:
        name = next(name for name in choices if expert_of(name))
        message = f"no routed expert can be {self._recipe.to} ({name}: {choices[name].why.text})"
        hint = "try smaller groups, with --to int4 --block 1x32 or --to nvfp4a16; or choose an 8-bit format"
        if f"{name}_bias" in self._source.tensors:
            hint = "such experts are written only as floats, or from a fine-tune with --like and the MXFP4 release"
        return refusal(Code.NOTHING_TO_DO, name, message, hint)

    def _nothing_to_do(self, choices: dict[str, _Choice]) -> CkptconvError:
        source = self._source
        firsts = {c.why.text: name for name, c in reversed(choices.items()) if source.role(name).kind != "embedding"}
        why = "; ".join(f"{name}: {text}" for text, name in list(firsts.items())[-3:]) or "it has no matrices"
        hint = "a layer that you know to be an nn.Linear can be named: --rule '*.NAME=FORMAT'"
        if self._writer and self._writer.also_holds and not self._rest:
            hint = "this format is for models with routed experts; use --to int4"
        elif source.config.family.conv1d:
            hint = "this architecture can only be converted between float types"
        return refusal(Code.NOTHING_TO_DO, source.folder.location, f"nothing would be quantized ({why})", hint)

    def _settle(self, layer: Layer, choice: _Choice) -> Decision:
        format, why, override = choice
        if format is None:
            return Decision(FLOAT_NAMES[unquantized_element(layer, self._source.dtype, self._dtype)], why)
        scheme = self._schemes.get(format)
        if scheme and FORMATS[format].may_be_static and self._static.can_give(scheme):
            static = scheme._replace(activations="static")
            inputs = self._static.scale_of(layer, format, static, at_any_error=True)
            return Decision(format, why, scheme) if isinstance(inputs, Why) else Decision(format, why, static, inputs)
        if scheme is None or not scheme.is_static:
            return Decision(format, why, scheme)
        found = self._static.scale_of(layer, format, scheme, at_any_error=bool(override or expert_of(layer.name)))
        if isinstance(found, Why):
            return self._settle(layer, _Choice(FORMATS[format].dynamic, found))
        return Decision(format, why, scheme, found)


def _keep_groups_whole(choices: dict[str, _Choice], fused: list[list[str]]) -> list[Fault]:
    """Refuse rules that split a fused group; where a default keeps one member unquantized, keep them all."""
    faults = []
    for group, members in _mixed_groups(choices, fused):
        if override := next(filter(None, (choices[name].override for name in members)), None):
            covered = [name for name in members if choices[name].override and choices[name].format == override.format]
            rest = [name for name in members if choices[name].format != override.format]
            faults.append(split_group(group, override, covered, rest))
        else:
            kept = min(members, key=lambda name: choices[name].format is not None)
            why = Reason.FUSED_WITH_FLOAT.told(leaf=kept.rpartition(".")[2])
            choices.update({name: _Choice(None, why) for name in members if choices[name].format})
    return list({(fault.hint, pattern_of(fault.subject)): fault for fault in reversed(faults)}.values())


def _mixed_groups(choices: dict[str, _Choice], fused: list[list[str]]) -> Iterator[tuple[str, list[str]]]:
    for group, members in _joined({name: scheme_group(name) for name in choices}, fused).items():
        if len({None if choices[name].format in FLOAT_FORMATS else choices[name].format for name in members}) > 1:
            yield group, members


def _joined(group_of: dict[str, str], fused: list[list[str]]) -> dict[str, list[str]]:
    """The groups that the usual names give, joined wherever an engine fuses more."""
    groups: dict[str, list[str]] = {}
    for name, group in group_of.items():
        groups.setdefault(group, []).append(name)
    for members in fused:
        known = [name for name in members if name in group_of]
        for other in known[1:]:
            if (group := group_of[known[0]]) != group_of[other]:
                moved = groups.pop(group_of[other])
                groups[group] += moved
                group_of |= dict.fromkeys(moved, group)
    return groups
