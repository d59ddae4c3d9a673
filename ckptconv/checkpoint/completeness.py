"""Whether the whole model is there."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from ckptconv.checkpoint.opening import Checkpoint, examine, without_collection
from ckptconv.checkpoint.pairing import part_of
from ckptconv.errors import Fault, raise_if_any
from ckptconv.model.groups import decoder_layer, expert_of
from ckptconv.storage.file_kinds import FileKind, kind_of_file
from ckptconv.storage.files import Location
from ckptconv.storage.headers import Tensor

_Numbered = dict[str, dict[int, set[str]]]  # a list of modules, and the names within each of its members
_Lacking = dict[tuple[int, str], str]  # a layer and a name within it, and why that is expected
_WHOLE_MODEL = "get the whole checkpoint"
_MOST_LISTED = 100
_NORMS = ("input_layernorm", "post_attention_layernorm")
_ALIKE_IN_EACH_LAYER = (*_NORMS, "q_norm", "k_norm", "gate", "experts", "e_score_correction_bias")
# A block that holds only these linears lacks the one that would take their output.
_OUTPUT_OF = {
    frozenset({"gate_proj", "up_proj"}): "down_proj",
    frozenset({"gate_up_proj"}): "down_proj",
    frozenset({"q_proj", "k_proj", "v_proj"}): "o_proj",
    frozenset({"qkv_proj"}): "o_proj",
}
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


def open_whole(location: Location, expert_grid: str | None = None, *, partial: bool = False) -> Checkpoint:
    """A checkpoint that holds all of the model that its config and its shards' names describe, unless `partial`."""
    checkpoint = examine(location, expert_grid)
    absences = [fault for fault in checkpoint.faults if fault.code == "missing-shard"]
    if checkpoint.obstacles or len(absences) < len(checkpoint.faults):
        raise_if_any(checkpoint.obstacles + checkpoint.faults)
    if not partial:
        with without_collection():
            require_whole([*absences, *Inventory(checkpoint).absences(), *_adapter(checkpoint)])
    return checkpoint


def require_whole(absences: Iterable[Fault]) -> None:
    raise_if_any(fault._replace(hint=f"{fault.hint}; or pass --partial to go on without it") for fault in absences)


def _adapter(checkpoint: Checkpoint) -> Iterator[Fault]:
    """transformers applies an adapter that it finds beside a model, so the shards alone are another model."""
    folder = checkpoint.folder
    for name in () if folder.only else folder.files:
        if kind_of_file(name) is FileKind.ADAPTER and not name.endswith(".json"):
            message = f"{folder.location} holds an adapter ({name}), which would not be merged into the output"
            yield Fault("adapter", name, message, "merge it first, with PEFT's `merge_and_unload`")


class Inventory:
    """A checkpoint's modules, by layer and by expert."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        # In one file, or beside a bad shard of unknown content, absence proves nothing.
        is_knowable = not (checkpoint.folder.only or checkpoint.shards.hides_unknown_tensors)
        self._modules = _modules(checkpoint) if is_knowable else set()
        self._stacks, self._experts = _by_place(self._modules)
        text = [stack for stack in self._stacks if _is_language_model(checkpoint, f"{stack}.0.x")]
        text = [stack for stack in text if any(name.startswith(f"{stack}.") for name in checkpoint.layers)]
        self.main_stack = text[0] if len(text) == 1 else None  # the name of the language model's list of layers
        self.is_uniform = not any(key.startswith(_VARIED) and value for key, value in checkpoint.config.text.items())

    def absences(self) -> Iterator[Fault]:
        """What the model cannot run without."""
        checkpoint = self._checkpoint
        if not (self._modules and checkpoint.config.describes_a_model):
            return
        for stack, layers in sorted(self._stacks.items()):
            yield from _absent_layers(checkpoint, stack, layers, is_main=stack == self.main_stack)
            own = {number: names for number, names in layers.items() if not checkpoint.is_mtp(f"{stack}.{number}.")}
            lacking = _absent_outputs(own)
            if self.is_uniform:
                lacking |= _odd_ones_out(checkpoint, stack, own) | _absent_blocks(own)
            for (number, name), reason in sorted(lacking.items()):
                full = f"{stack}.{number}.{name}"
                yield Fault("missing-tensor", full, f"{full} is absent, though {reason}", _WHOLE_MODEL)
        for parent, members in sorted(self._experts.items()):
            declared = checkpoint.config.expert_count if _is_language_model(checkpoint, f"{parent}.0.x") else None
            yield from _experts(parent, members, declared or max(members))
        yield from _ends(checkpoint, self._modules, self.main_stack, self._stacks)

    def oddities(self) -> Iterator[Fault]:
        """Where the layers and the config disagree, and the model runs all the same."""
        checkpoint, stack, declared = self._checkpoint, self.main_stack, self._checkpoint.config.layer_count
        if not (stack and declared):
            return
        for number in sorted(self._stacks[stack]):
            name = f"{stack}.{number}"
            if number >= declared and not checkpoint.is_mtp(f"{name}."):
                message = f"{name} is stored, but the config has only {declared} layers"
                yield Fault("extra-layer", name, message, "check `num_hidden_layers`")
        if checkpoint.config.number("num_nextn_predict_layers") and not any(map(checkpoint.is_mtp, self._modules)):
            message = "the config declares an MTP layer, but none is stored"
            yield Fault("missing-mtp", f"{stack}.{declared}", message, "speculative decoding needs it")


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


def _absent_layers(
    checkpoint: Checkpoint, stack: str, layers: dict[int, set[str]], *, is_main: bool
) -> Iterator[Fault]:
    declared = checkpoint.config.layer_count if is_main else None
    # In a list of convolutions, a gap is an activation.
    has_attention = all(any("attn" in name or "attention" in name for name in names) for names in layers.values())
    count = declared or (max(layers) if has_attention and not stack.startswith("mtp") else 0)
    for number in _absent(layers, count):
        yield Fault("missing-layer", f"{stack}.{number}", f"{stack}.{number} has no tensors", _WHOLE_MODEL)


def _odd_ones_out(checkpoint: Checkpoint, stack: str, layers: dict[int, set[str]]) -> _Lacking:
    """A module that alone of its kind lacks a linear, norm or bias."""
    kinds: dict[str, dict[int, frozenset[str]]] = {}
    for number, names in layers.items():
        for name in names:
            module = name.removesuffix(".bias")
            parent, _, leaf = module.rpartition(".")
            if leaf in _ALIKE_IN_EACH_LAYER or checkpoint.role(f"{stack}.0.{module}").kind == "linear":
                own = kinds.setdefault(parent, {})
                own[number] = own.get(number, frozenset()) | {name}
    lacking: _Lacking = {}
    for members in kinds.values():
        counts = Counter(members.values())
        for number, held in members.items():
            fuller = [other for other in counts if other > held]
            if counts[held] == 1 and fuller:
                lacking |= {(number, name): "the other layers have it" for name in min(fuller, key=len) - held}
    return lacking


def _absent_outputs(layers: dict[int, set[str]]) -> _Lacking:
    """Found even if every layer lacks them."""
    lacking: _Lacking = {}
    for (number, names), block in itertools.product(layers.items(), ("self_attn", "mlp")):
        held = {name.split(".")[1] for name in names if name.startswith(f"{block}.") and "norm" not in name}
        if output := _OUTPUT_OF.get(frozenset(held)):
            lacking[number, f"{block}.{output}"] = f"the rest of {block} is there"
    return lacking


def _absent_blocks(layers: dict[int, set[str]]) -> _Lacking:
    """A layer with a norm for its attention and one for its MLP, and only one of the two."""
    lacking: _Lacking = {}
    for number, names in layers.items():
        blocks = {name.partition(".")[0] for name in names if "norm" not in name.partition(".")[0]}
        if len(blocks) < len(_NORMS) and names.issuperset(_NORMS):
            has_attention = any("attn" in block or "attention" in block for block in blocks)
            lacking[number, "mlp" if has_attention else "self_attn"] = "the layer has a norm for it"
    return lacking


def _experts(parent: str, members: dict[int, set[str]], count: int) -> Iterator[Fault]:
    for number in _absent(members, count):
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
