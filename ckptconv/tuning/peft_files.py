"""A LoRA adapter as PEFT saves it: its settings, and its tensors by the module that they change."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from ckptconv import limits
from ckptconv.errors import CkptconvError, Code, Fault, raise_if_any, refusal
from ckptconv.model.config import names, section, whole_number, word
from ckptconv.schemes import FLOATS
from ckptconv.storage.file_kinds import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ckptconv.storage.files import Folder, Location, open_folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.jsonfile import Json, read_json
from ckptconv.storage.shards import read_tensors, without_inner_wrappers

MERGE_IN_PEFT = "merge it with PEFT's `merge_and_unload`, and convert the result"
_PLAIN_STARTS = (
    True,
    False,
    None,
    "gaussian",
    "eva",
    "orthogonal",
    "mica",
    "nora",
)  # the others change the base's weights
# Each other setting of the form `use_*` or `*_config` is a variant with arithmetic of its own.
_KNOWN = re.compile(r"use_(rslora|dora)|(eva|loftq|corda|astra|lora_ga|megatron|runtime)_config")
_VARIANT = re.compile(r"use_\w+|\w+_config|alora_invocation_tokens|layer_replication")
_WRAPPER = re.compile(r"(?:(?:\.token_adapter)?\.base_layer|\.modules_to_save(?:\.default)?)(?=\.)")
_PART = re.compile(
    r"(?P<module>.+?)(?P<nesting>(?:\.base_layer)*)\.(?P<part>lora_(?:embedding_)?[AB]|lora_magnitude_vector"
    r"|token_adapter\.trainable_tokens_delta)(?:\.default)?(?:\.weight|(?P<bias>\.bias))?"
)


class Changes(NamedTuple):
    """What is added to one module."""

    module: str
    parts: dict[str, Tensor]  # by PEFT's names, such as `lora_A`


class Adapter:
    def __init__(self, location: Location | Folder) -> None:
        self.folder = folder = location if isinstance(location, Folder) else open_folder(location)
        weights = folder.only if folder.only not in (None, ADAPTER_CONFIG) else _weights_in(folder)
        if not (weights and ADAPTER_CONFIG in folder.files):
            lacking = ADAPTER_CONFIG if weights else ADAPTER_WEIGHTS[0]
            hint = "give the folder that PEFT's `save_pretrained` wrote, or one of a training run's checkpoints"
            raise refusal(Code.ADAPTER, folder.location, f"{folder.location} has no {lacking}", hint)
        self.settings: Json = read_json(folder.files[ADAPTER_CONFIG], limits.CONFIG_BYTES)
        raise_if_any(self._unmergeable())
        self.tensors = read_tensors(folder.files[weights])
        self.replaced: dict[str, Tensor] = {}  # by the name of the model's own tensor
        changes: dict[tuple[str, str], Changes] = {}
        for tensor in self.tensors:
            if tensor.dtype not in FLOATS or not tensor.numel:
                hint = "if a sharded trainer saved it, gather its weights and save it again"
                raise refusal(Code.ADAPTER, tensor.name, f"{tensor.name} holds no float values", hint)
            name = without_inner_wrappers(tensor.name).removeprefix("base_model.model.")
            if match := _PART.fullmatch(name):
                # A module has one level of nesting for each of its bare parameters that is changed.
                own = changes.setdefault((match["module"], match["nesting"]), Changes(match["module"], {}))
                own.parts[match["part"] + (match["bias"] or "")] = tensor
            elif ".original_module." not in name:  # which stays unused beside the copy that was trained
                self.replaced[_WRAPPER.sub("", name)] = tensor
        self.changes = list(changes.values())
        if not self.tensors:
            raise refusal(Code.ADAPTER, weights, f"{folder.files[weights].label} holds no tensors", "save it again")

    def _unmergeable(self) -> Iterator[Fault]:
        settings, label = self.settings, self.folder.files[ADAPTER_CONFIG].label
        if word(settings.get("peft_type")) != "lora":
            message = f"{label} has `peft_type` {settings.get('peft_type')!r:.40}, and only LORA can be merged"
            yield Fault(Code.ADAPTER, "peft_type", message, MERGE_IN_PEFT)
            return
        start = settings.get("init_lora_weights")
        if (word(start) or start) not in _PLAIN_STARTS:
            message = f"{label} has `init_lora_weights` {start!r:.40}, which may have changed the base's weights"
            hint = f"save it with `path_initial_model_for_weight_conversion`; or {MERGE_IN_PEFT}"
            yield Fault(Code.ADAPTER, "init_lora_weights", message, hint)
        for key, value in settings.items():
            if value and _VARIANT.fullmatch(key) and not _KNOWN.fullmatch(key):
                yield Fault(
                    Code.ADAPTER, key, f"{label} sets `{key}`, a kind of LoRA that cannot be merged", MERGE_IN_PEFT
                )

    @property
    def base_name(self) -> str:
        return str(self.settings.get("base_model_name_or_path") or "")

    @property
    def swaps_the_sides_of_stacks(self) -> bool:
        """Before 0.19, PEFT took a stack of experts for `[experts, in, out]`."""
        version = re.match(r"(\d+)\.(\d+)", word(self.settings.get("peft_version")))
        return not version or (int(version[1]), int(version[2])) < (0, 19)

    def key_of(self, module: str) -> str:
        """What the patterns are matched against: its weight's name, if that was targeted as a bare parameter."""
        weight = f"{module}.weight"
        is_bare = any(f".{weight}".endswith(f".{it}") for it in names(self.settings, "target_parameters"))
        return weight if is_bare else module

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank, alpha = (
            whole_number(self._setting("r", "rank_pattern", module)),
            self._setting("lora_alpha", "alpha_pattern", module),
        )
        if rank is None or type(alpha) not in (int, float) or not abs(alpha) < 1e30:
            raise self.bad_setting(f"gives {module} no usable `r` and `lora_alpha`")
        return rank, alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def _setting(self, key: str, patterns: str, module: str) -> float:
        for pattern, value in section(self.settings, patterns).items():
            try:
                if re.match(rf"(.*\.)?({pattern})$", module):
                    return value  # type: ignore[no-any-return]
            except (re.error, OverflowError, RecursionError) as error:
                raise self.bad_setting(f"has a bad regex in `{patterns}`: {error}") from None
        return self.settings.get(key)  # type: ignore[return-value]

    def is_trained_apart(self, module: str) -> bool:
        """Whether PEFT trained a copy of it, which a tied module does not follow."""
        is_copied = module.endswith(tuple(names(self.settings, "modules_to_save")))
        return is_copied and not self.settings.get("ensure_weight_tying")

    def trained_tokens(self, module: str) -> tuple[int, ...]:
        found = self.settings.get("trainable_token_indices")
        if isinstance(found, dict):
            found = next((tokens for name, tokens in found.items() if module.endswith(name)), None)
        if not (isinstance(found, list) and all(type(token) is int and token >= 0 for token in found)):
            raise self.bad_setting(f"has no `trainable_token_indices` for {module}")
        return tuple(found)

    def bad_setting(self, cause: str) -> CkptconvError:
        label = self.folder.files[ADAPTER_CONFIG].label
        return refusal(Code.ADAPTER, label, f"{label} {cause}", "restore the one that was saved with the adapter")


def _weights_in(folder: Folder) -> str | None:
    return next((name for name in ADAPTER_WEIGHTS if name in folder.files), None)
