"""What a file in a checkpoint's folder is for, from its name."""

from __future__ import annotations

import re
from enum import Enum, auto

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
DCP_METADATA, DCP_SUFFIX = ".metadata", ".distcp"
DCP_FOLDERS = ("pytorch_model_fsdp_0/",)  # where the Trainer puts one, within a checkpoint
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
TENSOR_SUFFIXES = (SUFFIX, *PICKLES, ".h5", ".msgpack", ".npz", ".onnx", ".onnx_data", ".ot", ".tflite", ".keras")


class FileKind(Enum):
    WEIGHTS = auto()  # under a name that loaders look for
    INDEX = auto()
    DESCRIPTION = auto()  # of the weights as they are stored: config.json, and a quantizer's sidecars
    # A quantizer's recipe, or Mistral's params.json, which would send vLLM looking for that company's weight files.
    OTHER_TOOLS = auto()
    PREPROCESSING = auto()  # tokenizers and processors
    SETTINGS = auto()  # whatever else loaders, or ckptconv, read beside the weights
    CODE = auto()
    ADAPTER = auto()
    EXPORT = auto()  # the same model for another runtime
    TRAINING = auto()
    DOCUMENT = auto()
    OTHER = auto()


_SHARD = r"([-_]\d+-of-\d+)?"
_SAFETENSORS = r"(model|diffusion_pytorch_model|consolidated|quant_model_weights?(_\w+?)?)"
# Each matches a whole relative path; the first that matches decides.
_PATTERNS = {
    FileKind.WEIGHTS: rf"{_SAFETENSORS}(\.safetensors)?{_SHARD}\.safetensors|(diffusion_)?pytorch_model{_SHARD}\.bin"
    rf"|tf_model{_SHARD}\.h5|flax_model{_SHARD}\.msgpack",
    FileKind.INDEX: rf"({_SAFETENSORS}\.safetensors|pytorch_model\.bin|tf_model\.h5|flax_model\.msgpack)\.index\.json",
    FileKind.DESCRIPTION: r"(config|(hf_)?quant(ize|ization)?_config|quant_model_description\w*)\.json"
    r"|ckptconv/rounding\.json",
    FileKind.OTHER_TOOLS: r"params\.json|(recipe|[^/]*_best_practice)\.yaml",
    FileKind.PREPROCESSING: r"(tokenizer(_config)?|special_tokens_map|added_tokens|vocab|tekken|normalizer)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece(\.bpe)?|tiktoken)\.model(\.v\w+)?|[^/]+\.(tiktoken|spm)"
    r"|((video_)?pre)?processor_config\.json",
    FileKind.SETTINGS: r"chat_template\.(jinja|json)|additional_chat_templates/([^/]+\.jinja)?|generation_config\.json"
    r"|(modules|config_sentence_transformers|sentence_bert_config)\.json"
    r"|\d+_[A-Z][A-Za-z]+/(config\.json|model\.safetensors|pytorch_model\.bin)?"  # sentence-transformers' modules
    r"|ckptconv/(smoothing\.safetensors|(rotation|smoothed)\.json)?|optional/(quarot\.safetensors)?",
    FileKind.CODE: r"(modeling|configuration|tokenization|(\w+_)?processing|feature_extraction)_\w+\.py",
    FileKind.ADAPTER: r"adapter_config\.json|adapter_model\.(safetensors|bin)",
    FileKind.EXPORT: r"(onnx|openvino|coreml|metal|original)/.*|.*\.(gguf|mlmodel|tflite)|consolidated\.\d+\.pth"
    r"|(rust_|pytorch_)?model[^/]*\.(onnx(_data)?|ot|keras|h5|bin|msgpack|index\.json)",
    FileKind.TRAINING: r"(checkpoint-\d+|global_step_?\d+|runs|wandb|lost\+found)/.*|training_args\.bin"
    r"|(pytorch_model_fsdp|optimizer)_\d+/.*|\.metadata|[^/]*\.distcp"
    r"|(optim|extra_state|scheduler|scaler|rng_state|random_states)\w*\.(pt|pth|bin|pkl)",
    FileKind.DOCUMENT: r"(?i:.*\.(md|rst|pdf|png|jpe?g|gif|svg|webp)|(readme|licen[cs]e|notice|use_policy)[^/]*)"
    r"|trainer_state\.json|\w+_results\.json",
}
_COMPILED = {kind: re.compile(pattern, re.DOTALL) for kind, pattern in _PATTERNS.items()}


def kind_of_file(name: str) -> FileKind:
    """`name` is relative to the checkpoint. A folder's ends in a slash."""
    return next((kind for kind, pattern in _COMPILED.items() if pattern.fullmatch(name)), FileKind.OTHER)
