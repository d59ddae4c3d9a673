"""`config.json`, read without running any of the model's code."""

from __future__ import annotations

import re
from functools import cached_property
from typing import Any

from ckptconv import limits
from ckptconv.errors import Code, refusal
from ckptconv.model.families import FAMILIES, Family
from ckptconv.schemes import FLOATS, Element
from ckptconv.storage.files import Folder
from ckptconv.storage.jsonfile import Json, read_json

CONFIG_NAME, PARAMS_NAME = "config.json", "params.json"
# Each counts draft (MTP) layers.
DRAFT_KEYS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules", "mtp_num_hidden_layers")
_QUANTIZATION_KEYS = ("quantization_config", "compression_config")
_MINDIE_KEYS = ("quantize", "moe_quantize", "mla_quantize", "mtp_quantize")
_WEIGHTS_KEY = "transformers_weights"
_STALE_KEYS = (*_QUANTIZATION_KEYS, *_MINDIE_KEYS, _WEIGHTS_KEY, "expert_dtype", "ple_embedding_dtype")
_DTYPE_KEYS = ("dtype", "torch_dtype")
TEXT_KEYS = ("text_config", "llm_config", "language_config")
_NETWORK_KEYS = frozenset((*TEXT_KEYS, "hidden_size", "num_hidden_layers", "num_layers", "depth", "d_model", "width"))
_GENERATOR = re.compile("ForCausalLM|ForConditionalGeneration|LMHeadModel")
_DRAFT_MODEL = re.compile("(?i)eagle|nextn|mtp|draft")
_LARGEST_NUMBER = 1 << 31


def word(value: object) -> str:
    """A config value that names something, whatever its case and spacing."""
    return value.strip().lower() if isinstance(value, str) else ""


def whole_number(value: object) -> int | None:
    """A positive whole number, also if it was saved as 128.0 or "128"."""
    if isinstance(value, str) and value.strip().isdecimal() and len(value) < 12:
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return None
    return int(value) if 0 < value < _LARGEST_NUMBER and value % 1 == 0 else None


def section(parent: Json, key: str) -> Json:
    value = parent.get(key)
    if value is not None and not isinstance(value, dict):
        raise refusal(
            Code.BAD_CONFIG, key, f"`{key}` in the config is {value!r:.60}, not an object", "repair the config"
        )
    return value or {}


def names(parent: Json, key: str) -> list[str]:
    value = parent.get(key) or []
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise refusal(Code.BAD_CONFIG, key, f"`{key}` in the config is not a list of names", "repair the config")
    return value


class ModelConfig:
    file_name = CONFIG_NAME

    def __init__(self, raw: Json | None) -> None:
        self.exists = raw is not None
        self.raw = raw or {}
        self._text_key = next((key for key in TEXT_KEYS if section(self.raw, key)), None)
        self.text: Json = self.raw | (self.raw[self._text_key] if self._text_key else {})

    @classmethod
    def read(cls, folder: Folder, name: str = CONFIG_NAME) -> ModelConfig:
        return cls(read_json(folder.files[name], limits.CONFIG_BYTES) if name in folder.files else None)

    def number(self, *keys: str) -> int | None:
        """The first of these settings of the language model that is a positive whole number."""
        return next(filter(None, (whole_number(self.text.get(key)) for key in keys)), None)

    @property
    def model_type(self) -> str:
        return word(self.raw.get("model_type"))

    @property
    def architectures(self) -> list[str]:
        """The classes that engines build it as."""
        listed = self.raw.get("architectures")
        return [name for name in listed if isinstance(name, str)] if isinstance(listed, list) else []

    @cached_property
    def family(self) -> Family:
        return FAMILIES.get(self.model_type) or FAMILIES.get(word(self.text.get("model_type")), Family())

    @property
    def dtype(self) -> Element | None:
        spelled = [
            word(level.get(key)).removeprefix("torch.") for level in (self.text, self.raw) for key in _DTYPE_KEYS
        ]
        return next((element for name in spelled for element in FLOATS.values() if element.name == name), None)

    @property
    def is_multimodal(self) -> bool:
        return bool(self._text_key or self.raw.get("vision_config") or self.raw.get("audio_config"))

    @property
    def has_several_parts(self) -> bool:
        """Whether it holds the config of another network, whatever that is for."""
        inner = (value for key, value in self.raw.items() if isinstance(value, dict) and key not in _QUANTIZATION_KEYS)
        return self.is_multimodal or any(not _NETWORK_KEYS.isdisjoint(value) for value in inner)

    @property
    def ties_head(self) -> bool | None:
        """None where the config leaves it to the architecture's default."""
        tied = (self.raw.get("tie_word_embeddings"), self.text.get("tie_word_embeddings"))
        return True if True in tied else False if False in tied else None

    @property
    def heads(self) -> int | None:
        return self.number("num_attention_heads", "n_head")

    @property
    def kv_heads(self) -> int | None:
        return self.number("num_key_value_heads", "num_kv_heads") or (1 if self.text.get("multi_query") else self.heads)

    @property
    def hidden_size(self) -> int | None:
        return self.number("hidden_size", "n_embd")

    @property
    def head_dim(self) -> int | None:
        return self.number("head_dim") or (self.hidden_size // self.heads if self.hidden_size and self.heads else None)

    @property
    def mamba_groups(self) -> int | None:
        return self.number("mamba_n_groups", "mamba_ngroups", "n_groups")

    @property
    def layer_count(self) -> int | None:
        declared = self.number("num_hidden_layers", "n_layer")
        return declared and declared // self.family.counted_per_layer

    @property
    def describes_a_model(self) -> bool:
        """Whether it says enough to tell what the checkpoint should hold."""
        return bool(self.layer_count or self.raw.get("architectures"))

    @property
    def generates_text(self) -> bool:
        """Whether it is a whole text generator. A draft model borrows its ends from another."""
        names = str(self.raw.get("architectures"))
        return bool(_GENERATOR.search(names)) and not _DRAFT_MODEL.search(names)

    @property
    def runs_its_adapter(self) -> bool:
        """Granite Speech ships an adapter that it turns on only for audio, and that must stay apart."""
        return self.raw.get("has_lora_adapter") is True

    @property
    def has_pruned_experts(self) -> bool:
        return bool(self.quantization.get("moe_sparsity_config"))

    @property
    def expert_count(self) -> int | None:
        """The routed experts of each layer."""
        keys = ("n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts")
        return None if self.has_pruned_experts else self.number(*keys)

    @property
    def weights_file(self) -> str | None:
        """The shard or index that transformers is told to load, in place of the usual ones."""
        named = self.raw.get(_WEIGHTS_KEY)
        return named if isinstance(named, str) else None

    def qkv_chunks(self, module: str) -> int:
        """MiMo stores a fused qkv as one chunk for each KV head, and its scale grid restarts in each."""
        is_chunked = module.endswith("qkv_proj") and word(self.text.get("attention_projection_layout")) == "fused_qkv"
        return (self.kv_heads or 1) if is_chunked else 1

    @cached_property
    def quantization(self) -> Json:
        found = (section(level, key) for level in (self.raw, self.text) for key in _QUANTIZATION_KEYS)
        return next(filter(None, found), {})

    def changed(self, settings: Json) -> ModelConfig:
        """With other settings for the language model, at whichever levels it has them."""
        if not (settings and self.exists):
            return self
        if self._text_key is None:
            return ModelConfig(self.raw | settings)
        outer = {key: value for key, value in settings.items() if key in self.raw or key == "tie_word_embeddings"}
        return ModelConfig(self.raw | outer | {self._text_key: self.raw[self._text_key] | settings})

    def rewritten(self, dtype: Element, quantization: Json | None) -> Json:
        """The config of a conversion: no old quantization at any level, and the model's dtype."""

        def clean(level: Json) -> Json:
            kept: dict[str, Any] = {}
            for key, value in level.items():
                if key in _DTYPE_KEYS and isinstance(value, str):
                    kept[key] = dtype.name
                elif key not in _STALE_KEYS:
                    kept[key] = clean(value) if isinstance(value, dict) and key.endswith("_config") else value
            return kept

        config = clean(self.raw)
        if not (any(config.get(key) for key in _DTYPE_KEYS) or "_class_name" in config):  # diffusers has no such key
            config["dtype"] = dtype.name
        if quantization:
            config["quantization_config"] = quantization
            if self.family.declares_expert_dtype:
                config["expert_dtype"] = "fp8"  # readers disagree on what its absence means
        return config

    def rewritten_like(self, reference: ModelConfig, dtype: Element, more: tuple[str, ...] = ()) -> Json:
        """This model's config, with the reference's quantization settings and `more`, where that has them."""
        config = self.rewritten(dtype, None)
        for key in (None, reference._text_key):
            theirs, ours = (reference.raw, config) if key is None else (reference.raw[key], config.get(key, config))
            taken = (*_QUANTIZATION_KEYS, "expert_dtype", "ple_embedding_dtype", *more)
            ours.update({name: theirs[name] for name in taken if name in theirs})
        return config
