"""A tiny random BF16 model of any architecture, built and saved by transformers' own classes."""

import copy
import functools
import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

from loaders.particulars import AS_RELEASED, PARTICULARS


class Sizes(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    expert: int

    @property
    def hidden(self):
        return self.heads * self.head_dim


# All but the first end inside a 128-wide block somewhere, as the named releases do at their own scale.
SIZES = {
    "aligned": Sizes(2, 2, 128, 512, 512),
    "ragged": Sizes(4, 1, 64, 448, 192),  # GLM-4.5-Air's 10,944; Gemma 4's 704
    "cut by ranks": Sizes(4, 2, 64, 384, 384),  # Qwen3-30B-A3B's 768 on four ranks
    "ragged hidden": Sizes(5, 5, 64, 480, 224),  # SmolLM2's 576; gpt-oss's 2,880
}
# DeepSeek's heads are 192 wide, so each of two ranks needs a pair of them to hold whole blocks.
_ALL_SIZES = SIZES | {"four heads": Sizes(4, 4, 128, 512, 512)}
_TASKS = "CAUSAL_LM IMAGE_TEXT_TO_TEXT MULTIMODAL_LM SPEECH_SEQ_2_SEQ SEQ_TO_SEQ_CAUSAL_LM"
_MOST_WEIGHTS = 40_000_000
_EXPERTS = 4


@functools.cache
def architectures():
    """The classes that generate text, by name."""
    tables = (getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in _TASKS.split())
    return sorted({name for table in tables for name in table.values() if isinstance(name, str)})


def _shrunk(settings, sizes, *, is_tower):
    """Each size that the config has is replaced. A tower's are always whole blocks."""
    sizes = SIZES["aligned"] if is_tower else sizes
    has_latents = settings.get("kv_lora_rank")
    rows = {
        "hidden_size n_embd d_model embed_dim dim embedding_size word_embed_proj_dim": sizes.hidden,
        "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads": sizes.heads,
        "num_key_value_heads num_kv_heads kv_n_heads": sizes.heads if has_latents else sizes.kv_heads,
        "head_dim attention_head_dim": settings.get("head_dim") if has_latents else sizes.head_dim,
        "intermediate_size n_inner ffn_dim ffn_hidden_size encoder_ffn_dim decoder_ffn_dim": sizes.mlp,
        "intermediate_size_mlp dense_intermediate_size shared_intermediate_size mlp_dim": sizes.mlp,
        "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size": sizes.expert,
        "expert_ffn_hidden_size expert_intermediate_size": sizes.expert,
        "num_hidden_layers n_layer n_layers num_layers depth encoder_layers decoder_layers": 2,
        "num_experts n_routed_experts num_local_experts moe_num_experts": _EXPERTS,
        "num_experts_per_tok num_experts_per_token moe_topk moe_k top_k_experts": 2,
        "n_group topk_group first_k_dense_replace num_dense_layers moe_layer_start_index n_shared_experts": 1,
        "vocab_size vocab_size_per_layer_input q_lora_rank": 512,
        "linear_num_key_heads linear_num_value_heads": 2,
    }
    new = {key: value for keys, value in rows.items() for key in keys.split()}
    if settings.get("num_key_value_heads") == settings.get("num_attention_heads") and "head_dim" not in settings:
        new["num_key_value_heads"] = sizes.heads
    found = {}
    for key, value in settings.items():
        if isinstance(value, dict) and key.endswith("_config") and key != "per_layer_config":
            is_other = bool(re.search("vis|audio|encoder|speech|vq|perceiver|projector", key))
            found[key] = _shrunk(value, sizes, is_tower=is_tower or is_other)
        elif key in new and ((type(value) is int and value > 0) or (value is None and "intermediate" in key)):
            found[key] = new[key]
        elif key.endswith("layer_types") and value:  # one of each kind
            found[key] = (list(dict.fromkeys(value)) * 2)[:2]
        elif key in ("out_hidden_size", "output_dim") and is_tower:
            found[key] = _text_hidden
        elif key in ("bos_token_id", "eos_token_id", "pad_token_id") and value:
            found[key] = 1
        elif key in ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"):
            found[key] = 0
        elif key not in ("per_layer_config", "no_rope_layers", "moe_layers", "indexer_types"):
            found[key] = value
    return found


_text_hidden = object()


def _with(settings, changes, sizes):
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(settings.get(key), dict):
            _with(settings[key], value, sizes)
        else:
            settings[key] = value(sizes) if callable(value) else copy.deepcopy(value)
    for key, value in settings.items():
        if value is _text_hidden:
            settings[key] = sizes.hidden
        elif isinstance(value, dict):
            _with(value, {}, sizes)
    return settings


def _particular(settings, sizes):
    text = settings.get("text_config") or {}
    _with(text, PARTICULARS.get(text.get("model_type"), {}), sizes)
    return _with(settings, PARTICULARS.get(settings["model_type"], {}), sizes)


def build(name, sizes, folder):
    """Every row and every 32 columns has a size of its own, so that a misplaced scale shows."""
    cls = getattr(transformers, name)
    settings = _particular(_shrunk(cls.config_class().to_dict(), _ALL_SIZES[sizes], is_tower=False), _ALL_SIZES[sizes])
    with torch.device("meta"):
        model = cls._from_config(cls.config_class.from_dict(settings), dtype=torch.bfloat16)
    if (count := model.num_parameters()) > _MOST_WEIGHTS:
        raise ValueError(f"it still has {count:,} weights")
    model.to_empty(device="cpu").tie_weights()
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        tensor.copy_(_random(tensor.shape) if tensor.is_floating_point() else torch.zeros(()))
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder)
    # transformers drops the settings that it has renamed, which engines still read.
    (folder / "config.json").write_text(json.dumps(_particular(config_of(folder), _ALL_SIZES[sizes])))
    if rewrite := AS_RELEASED.get(model.config.model_type):
        file = folder / "model.safetensors"
        save_file(dict(rewrite(*item) for item in load_file(file).items()), file, {"format": "pt"})
    return folder


def _random(shape):
    values = torch.randn(shape) * 0.02
    if len(shape) in (2, 3) and shape[-1] % 32 == shape[-2] % 32 == 0:
        *stack, rows, cols = shape
        for tall, wide in ((1, cols), (32, 32), (128, 128)):
            gain = 2 ** torch.empty(*stack, -(-rows // tall), -(-cols // wide)).uniform_(-0.7, 0.7)
            values *= gain.repeat_interleave(tall, -2).repeat_interleave(wide, -1)[..., :rows, :cols]
    return values


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def cached(name, sizes, work):
    """None if transformers has no such class, or cannot build it this small."""
    folder = work / "models" / name / sizes.replace(" ", "-")
    if not folder.exists() and name in architectures():
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))  # another engine's audit may be building it too
        try:
            build(name, sizes, draft)
        except Exception:
            (draft / "config.json").unlink(missing_ok=True)
        with suppress(OSError):
            draft.rename(folder)
    return folder if (folder / "config.json").exists() else None
