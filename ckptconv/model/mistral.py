"""Mistral's own layout, whose settings are in `params.json` under other names."""

from __future__ import annotations

from ckptconv import limits
from ckptconv.errors import Code, refusal
from ckptconv.model.config import CONFIG_NAME, PARAMS_NAME, ModelConfig, section, word
from ckptconv.schemes import Element
from ckptconv.storage.file_kinds import PICKLES, SUFFIX, FileKind, kind_of_file
from ckptconv.storage.files import Folder
from ckptconv.storage.jsonfile import Json, read_json

_USUAL_NAMES = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "hidden_dim": "intermediate_size",
    "tied_embeddings": "tie_word_embeddings",
    "vision_encoder": "vision_config",
}
_KEYS = ("quantization", "quantization_config")


class MistralConfig(ModelConfig):
    """`raw` has the usual names too."""

    file_name = PARAMS_NAME

    def __init__(self, params: Json) -> None:
        self._params = params
        usual = {name: params[key] for key, name in _USUAL_NAMES.items() if key in params}
        usual |= {"num_experts": section(params, "moe").get("num_experts")}
        super().__init__(params | usual | {"quantization_config": _quantization(params)})

    def changed(self, settings: Json) -> ModelConfig:
        own = {name: key for key, name in _USUAL_NAMES.items()}
        return MistralConfig(self._params | {own.get(name, name): value for name, value in settings.items()})

    def rewritten(self, dtype: Element, quantization: Json | None) -> Json:
        kept = {key: value for key, value in self._params.items() if key not in _KEYS}
        return kept | ({"dtype": dtype.name} if "dtype" in kept else {})

    def rewritten_like(self, reference: ModelConfig, dtype: Element, more: tuple[str, ...] = ()) -> Json:
        theirs = reference._params if isinstance(reference, MistralConfig) else reference.raw
        return self.rewritten(dtype, None) | {key: theirs[key] for key in _KEYS if key in theirs}


def _quantization(params: Json) -> Json:
    own = section(params, _KEYS[0])
    if not own or "quant_method" in own:
        return own or section(params, _KEYS[1])
    if own.get("qformat_weight") != "fp8_e4m3":
        message = f"{PARAMS_NAME} has `qformat_weight` {own.get('qformat_weight')!r:.40}, which is not supported"
        raise refusal(Code.UNSUPPORTED, PARAMS_NAME, message, "`ckptconv formats` lists what can be read")
    is_static = word(own.get("qscheme_act")) not in ("no_scales", "block")
    settings: Json = {"quant_method": "fp8", "activation_scheme": "static" if is_static else "dynamic"}
    if word(own.get("qscheme_weight")) == "block":
        settings["weight_block_size"] = [own.get("block_size_out"), own.get("block_size_in")]
    return settings | ({"scale_fmt": "ue8m0"} if own.get("use_ue8m0_for_qscales") else {})


def config_in(folder: Folder) -> ModelConfig:
    """The one that describes the weights which are read. A release may hold both layouts."""
    top = [name for name in folder.files if "/" not in name]
    weights = [name for name in top if name.endswith(SUFFIX) or kind_of_file(name) is FileKind.WEIGHTS]
    weights = [folder.only] if folder.only else weights or [name for name in top if name.endswith(PICKLES)]
    is_native = bool(weights) and all(name.startswith("consolidated") for name in weights)
    if PARAMS_NAME in folder.files and (is_native or CONFIG_NAME not in folder.files):
        params = read_json(folder.files[PARAMS_NAME], limits.CONFIG_BYTES)
        if "dim" in params:
            return MistralConfig(params)
    return ModelConfig.read(folder)
