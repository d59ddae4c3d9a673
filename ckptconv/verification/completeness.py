"""Whether the whole model is there."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.checkpoint.pairing import part_of
from ckptconv.errors import Fault
from ckptconv.model.config import ModelConfig
from ckptconv.model.groups import decoder_layer, expert_of
from ckptconv.storage.headers import Tensor
from ckptconv.verification.shapes import check_shapes

_Numbered = dict[str, dict[int, set[str]]]  # a list of modules, and the names within each of its members
_WHOLE_MODEL = "get the whole checkpoint, or convert it again from its source"
_MOST_LISTED = 100
_NORMS = ("input_layernorm", "post_attention_layernorm")
_ALIKE_IN_EACH_LAYER = (*_NORMS, "q_norm", "k_norm", "gate", "experts", "e_score_correction_bias")
# With any of these in the config, layers differ from each other by design.
_VARIED = (
    "swa_",
    "global_",
    "num_global",
    "per_layer",
    "block_configs",
    "num_kv_shared",
    "attention_k_eq_v",
    "use_double_wide",
)


def check_completeness(checkpoint: Checkpoint) -> Iterator[Fault]:
    if checkpoint.folder.only or (checkpoint.shards.faults and not checkpoint.shards.index_name):
        return  # one file, or a bad shard of unknown content: absence proves nothing
    config, modules = checkpoint.config, _modules(checkpoint)
    stacks, experts = _by_place(modules)
    text = [stack for stack in stacks if _is_language_model(checkpoint, f"{stack}.0.x")]
    main = text[0] if len(text) == 1 else None
    is_varied = any(key.startswith(_VARIED) and value for key, value in config.text.items())
    for stack, layers in sorted(stacks.items()):
        yield from _layers(checkpoint, stack, layers, is_main=stack == main)
        if not is_varied:
            yield from _odd_ones_out(checkpoint, stack, layers)
    for parent, members in sorted(experts.items()):
        yield from _experts(config, parent, members)
    yield from _ends(checkpoint, modules, main, stacks)
    if main and not is_varied:
        yield from check_shapes(checkpoint, main)


def _is_language_model(checkpoint: Checkpoint, module: str) -> bool:
    return checkpoint.role(module).kind != "tower" and not checkpoint.is_mtp(module)


def _modules(checkpoint: Checkpoint) -> set[str]:
    modules = set(checkpoint.layers) | {tensor.name.removesuffix(".weight") for tensor in checkpoint.others}
    if checkpoint.faults:  # what is there but damaged is already reported
        for name in checkpoint.tensors.keys() | checkpoint.shards.unreadable:
            place = part_of(Tensor(name, "", ()), checkpoint.dialect.suffixes)
            modules.add(place[0] if place else name)
    return modules


def _by_place(modules: set[str]) -> tuple[_Numbered, _Numbered]:
    """What each decoder layer holds, with its routed experts as one module, and what each of those experts holds."""
    stacks: _Numbered = {}
    experts: _Numbered = {}
    for name in modules:
        expert = expert_of(name)
        if expert and expert.number is not None:
            experts.setdefault(expert.parent, {}).setdefault(expert.number, set()).add(expert.leaf)
            name = expert.parent
        if place := decoder_layer(name):
            stack, number = place
            stacks.setdefault(stack, {}).setdefault(number, set()).add(name.removeprefix(f"{stack}.{number}."))
    return stacks, experts


def _absent(present: dict[int, set[str]], count: int) -> Iterator[int]:
    return itertools.islice((number for number in range(count) if number not in present), _MOST_LISTED)


def _layers(checkpoint: Checkpoint, stack: str, layers: dict[int, set[str]], *, is_main: bool) -> Iterator[Fault]:
    declared = checkpoint.config.layer_count if is_main else None
    for number in _absent(layers, declared or max(layers)) if declared or not stack.startswith("mtp") else ():
        yield Fault("missing-layer", f"{stack}.{number}", f"{stack}.{number} has no tensors", _WHOLE_MODEL)
    for number in sorted(layers) if declared else ():
        name = f"{stack}.{number}"
        if declared and number >= declared and not checkpoint.is_mtp(f"{name}."):
            message = f"{name} is stored, but the config has only {declared} layers"
            yield Fault("extra-layer", name, message, "check `num_hidden_layers`")
    declares_mtp = declared and checkpoint.config.number("num_nextn_predict_layers")
    if declares_mtp and not any(map(checkpoint.is_mtp, checkpoint.layers)):
        message = "the config declares an MTP layer, but none is stored"
        yield Fault("missing-mtp", f"{stack}.{declared}", message, "speculative decoding needs it")


def _odd_ones_out(checkpoint: Checkpoint, stack: str, layers: dict[int, set[str]]) -> Iterator[Fault]:
    """A module that alone of its kind lacks a linear, norm or bias."""
    kinds: dict[str, dict[int, frozenset[str]]] = {}
    for number, names in layers.items():
        for name in () if checkpoint.is_mtp(f"{stack}.{number}.") else names:
            module = name.removesuffix(".bias")
            parent, _, leaf = module.rpartition(".")
            if leaf in _ALIKE_IN_EACH_LAYER or checkpoint.role(f"{stack}.0.{module}").kind == "linear":
                own = kinds.setdefault(parent, {})
                own[number] = own.get(number, frozenset()) | {name}
    for members in kinds.values():
        counts = Counter(members.values())
        for number, held in sorted(members.items()):
            fuller = [other for other in counts if other > held]
            if counts[held] == 1 and fuller:
                for name in sorted(min(fuller, key=len) - held):
                    full = f"{stack}.{number}.{name}"
                    message = f"{full} is absent, though the other layers have it"
                    yield Fault("missing-tensor", full, message, _WHOLE_MODEL)


def _experts(config: ModelConfig, parent: str, members: dict[int, set[str]]) -> Iterator[Fault]:
    for number in _absent(members, config.expert_count or max(members)):
        yield Fault("missing-expert", f"{parent}.{number}", f"{parent}.{number} has no tensors", _WHOLE_MODEL)
    leaves = set().union(*members.values())
    for number, own in members.items():
        for leaf in sorted(leaves - own):
            message = f"{parent}.{number}.{leaf} is absent"
            yield Fault("missing-expert", f"{parent}.{number}.{leaf}", message, _WHOLE_MODEL)


def _ends(checkpoint: Checkpoint, modules: set[str], main: str | None, stacks: _Numbered) -> Iterator[Fault]:
    config = checkpoint.config
    if not (config.number("vocab_size") and "ForCausalLM" in str(config.raw.get("architectures"))):
        return
    outside = [name for name in modules if "experts." not in name and not decoder_layer(name)]
    kinds = {checkpoint.role(name).kind for name in outside}
    has_norms = main and any(_NORMS[0] in names for names in stacks[main].values())
    absent = {
        "embed_tokens": "embedding" not in kinds and not (config.ties_head and "head" in kinds),
        "lm_head": "head" not in kinds and config.ties_head is False,
        "the final norm": has_norms and not any("norm" in name or "ln_f" in name for name in outside),
    }
    yield from (
        Fault("missing-tensor", name, f"{name} is absent", _WHOLE_MODEL)
        for name, is_absent in absent.items()
        if is_absent
    )
