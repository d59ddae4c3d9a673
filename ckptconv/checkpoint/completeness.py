"""Whether the whole model is there."""

from __future__ import annotations

import functools
import itertools
import shlex
from collections.abc import Iterable, Iterator

from ckptconv.checkpoint.layer_gaps import NORMS, gaps_in
from ckptconv.checkpoint.opening import Checkpoint, examine, without_collection
from ckptconv.checkpoint.pairing import module_of
from ckptconv.errors import Code, Fault, raise_if_any
from ckptconv.model.config import ModelConfig
from ckptconv.model.groups import decoder_layer, expert_of
from ckptconv.model.roles import INDEX, is_in_tower
from ckptconv.storage.file_kinds import ADAPTER_CONFIG, FileKind, kind_of_file
from ckptconv.storage.files import Location

_Numbered = dict[str, dict[int, set[str]]]  # a list of modules, and the names within each of its members
_WHOLE_MODEL = "get the whole checkpoint"
_MOST_LISTED = 100


def open_whole(
    location: Location, expert_grid: str | None = None, *, partial: bool = False, takes_an_adapter: bool = False
) -> Checkpoint:
    """A checkpoint that holds all of the model that its config and its shards' names describe, unless `partial`."""
    checkpoint = examine(location, expert_grid)
    absences = [fault for fault in checkpoint.faults if fault.code == Code.MISSING_SHARD]
    if checkpoint.obstacles or len(absences) < len(checkpoint.faults):
        raise_if_any(checkpoint.obstacles + checkpoint.faults)
    if not partial:
        with without_collection():
            absences += Inventory(checkpoint).absences()
            require_whole([*absences, *(() if takes_an_adapter else unmerged_adapter(checkpoint))])
    return checkpoint


def require_whole(absences: Iterable[Fault]) -> None:
    raise_if_any(fault._replace(hint=f"{fault.hint}; or pass --partial to go on without it") for fault in absences)


def unmerged_adapter(checkpoint: Checkpoint) -> Iterator[Fault]:
    """Loaders apply an adapter that they find beside a model, so the shards alone are another model."""
    folder = checkpoint.folder
    if ADAPTER_CONFIG in folder.files and not checkpoint.config.runs_its_adapter:
        for name in folder.files:
            if kind_of_file(name) is FileKind.ADAPTER and not name.endswith(".json"):
                message = f"{folder.location} holds an adapter ({name}), which would not be merged into the output"
                yield Fault(
                    Code.ADAPTER, name, message, f"to merge it, convert with --adapter {shlex.quote(folder.location)}"
                )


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

    def absences(self) -> Iterator[Fault]:
        """What the model cannot run without."""
        checkpoint = self._checkpoint
        if not (self._modules and checkpoint.config.describes_a_model):
            return
        for stack, layers in sorted(self._stacks.items()):
            yield from _absent_layers(checkpoint, stack, layers, is_main=stack == self.main_stack)
            own = {number: names for number, names in layers.items() if not checkpoint.is_mtp(f"{stack}.{number}.")}
            lacking = gaps_in(own, checkpoint.config, functools.partial(_is_linear, checkpoint, stack))
            for (number, name), reason in sorted(lacking.items()):
                full = f"{stack}.{number}.{name}"
                yield Fault(Code.MISSING_TENSOR, full, f"{full} is absent, though {reason}", _WHOLE_MODEL)
        for parent, members in sorted(self._experts.items()):
            declared = checkpoint.config.expert_count if _is_language_model(checkpoint, f"{parent}.0.x") else None
            yield from _experts(parent, members, declared or max(members))
        yield from _absent_stacks(checkpoint, self._modules, self.main_stack)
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
                yield Fault(Code.EXTRA_LAYER, name, message, "check `num_hidden_layers`")
        if checkpoint.config.number("num_nextn_predict_layers") and not any(map(checkpoint.is_mtp, self._modules)):
            message = "the config declares an MTP layer, but none is stored"
            yield Fault(Code.MISSING_MTP, f"{stack}.{declared}", message, "speculative decoding needs it")


def _is_language_model(checkpoint: Checkpoint, module: str) -> bool:
    return not is_in_tower(module) and not checkpoint.is_mtp(module)


def _is_linear(checkpoint: Checkpoint, stack: str, name: str) -> bool:
    return checkpoint.role(f"{stack}.0.{name}").kind == "linear"


def _modules(checkpoint: Checkpoint) -> set[str]:
    modules = set(checkpoint.layers) | {tensor.name.removesuffix(".weight") for tensor in checkpoint.others}
    if checkpoint.faults:  # what is there but damaged is already reported
        names = checkpoint.tensors.keys() | checkpoint.shards.unreadable
        modules |= {module_of(name, checkpoint.dialect) for name in names}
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
    config = checkpoint.config
    declared = (config.layer_count or config.number("num_layers", "n_layers")) if is_main else None
    # In a list of convolutions, a gap is an activation.
    has_attention = all(any("attn" in name or "attention" in name for name in names) for names in layers.values())
    count = declared or (max(layers) if has_attention and not stack.startswith("mtp") else 0)
    for number in _absent(layers, count):
        if not _is_empty_by_design(config, number):
            yield Fault(Code.MISSING_LAYER, f"{stack}.{number}", f"{stack}.{number} has no tensors", _WHOLE_MODEL)


def _is_empty_by_design(config: ModelConfig, number: int) -> bool:
    """Models that were pruned by a search list their layers, and some of those do nothing."""
    listed = config.text.get("block_configs")
    own = listed[number] if isinstance(listed, list) and number < len(listed) else None
    return isinstance(own, dict) and all(isinstance(part, dict) and part.get("no_op") for part in own.values())


def _absent_stacks(checkpoint: Checkpoint, modules: set[str], main: str | None) -> Iterator[Fault]:
    """A language model or a vision tower that the config gives layers, and that has none or too few."""
    config = checkpoint.config
    has_layers = any(INDEX.search(name) and checkpoint.role(name).kind != "tower" for name in modules)
    if config.layer_count and config.generates_text and not has_layers:
        yield Fault(Code.MISSING_LAYER, "layers", "the language model has no layers", _WHOLE_MODEL)
    vision = config.raw.get("vision_config")
    depth = ModelConfig(vision).number("depth", "num_hidden_layers") if isinstance(vision, dict) else None
    if depth and main and config.generates_text:
        others = [name for name in modules if not name.startswith(f"{main}.") and not checkpoint.is_mtp(name)]
        found = {number for name in others for number in INDEX.findall(name)}
        if len(found) < depth / 2:  # some models leave out a tower's last few
            message = f"the config gives the vision tower {depth} layers, and at most {len(found)} are stored"
            yield Fault(Code.MISSING_LAYER, "vision_config", message, _WHOLE_MODEL)


def _experts(parent: str, members: dict[int, set[str]], count: int) -> Iterator[Fault]:
    for number in _absent(members, count):
        yield Fault(Code.MISSING_EXPERT, f"{parent}.{number}", f"{parent}.{number} has no tensors", _WHOLE_MODEL)
    leaves = set().union(*members.values())
    for number, own in members.items():
        for leaf in sorted(leaves - own):
            message = f"{parent}.{number}.{leaf} is absent"
            yield Fault(Code.MISSING_EXPERT, f"{parent}.{number}.{leaf}", message, _WHOLE_MODEL)


def _ends(checkpoint: Checkpoint, modules: set[str], main: str | None, stacks: _Numbered) -> Iterator[Fault]:
    config = checkpoint.config
    if not (config.number("vocab_size") and config.generates_text and main):
        return
    outside = [name for name in modules if "experts." not in name and not decoder_layer(name)]
    own = [name for name in outside if _is_language_model(checkpoint, name)]
    has_head = any(checkpoint.role(name).kind == "head" or name.endswith("lm_head") for name in outside)
    has_norms = any(NORMS[0] in names for names in stacks[main].values())
    # A model that gives embeddings keeps its ancestor's config, and is saved without the head.
    gives_embeddings = "." not in main or "modules.json" in checkpoint.folder.files
    has_embedding = any("embed" in name or checkpoint.role(name).kind == "embedding" for name in own)
    absent = {
        "embed_tokens": not has_embedding and not (config.ties_head and has_head),
        "lm_head": not has_head and config.ties_head is False and not gives_embeddings,
        "the final norm": has_norms and not any("norm" in name or "ln_f" in name for name in own),
    }
    yield from (
        Fault(Code.MISSING_TENSOR, name, f"{name} is absent", _WHOLE_MODEL)
        for name, is_absent in absent.items()
        if is_absent
    )
