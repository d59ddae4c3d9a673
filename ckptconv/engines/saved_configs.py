"""Which differences between two configs matter, given how transformers respells one whenever it saves it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckptconv.errors import Code
from ckptconv.model.config import TEXT_KEYS, ModelConfig
from ckptconv.storage.json_differences import ABSENT, NULL, Difference, differences
from ckptconv.storage.jsonfile import Json

# What does not change the model's results: notes of the tool that saved it, and settings for training or sampling.
_INCIDENTAL = re.compile(
    r"_.*|(torch_)?dtype|transformers(_version|\.js_config)|use_cache|model_type|pretraining_tp|initializer_\w+"
    r"|\w*(dropout|pdrop|layerdrop)\w*|\w*aux_loss\w*|gradient_checkpointing|output_(attentions|hidden_states|scores)"
    r"|return_dict\w*|torchscript|use_bfloat16|tf_legacy_loss|pruned_heads|chunk_size_feed_forward|label2id"
    r"|(max|min)_length|do_sample|early_stopping|num_(beams|beam_groups|return_sequences)|temperature|top_[kp]"
    r"|typical_p|\w+_penalty|\w*no_repeat_ngram_size|forced_\w+|\w*suppress_tokens|remove_invalid_values"
)
_OFTEN_TUNED = re.compile(r"_token_id$|max_position_embeddings$|architectures$|auto_map")
# These matter even when they are off, because some architectures turn them on by default.
_MATTERS_WHEN_OFF = re.compile(r"tie_word_embeddings|sliding_window|norm_topk_prob|\w*softcapping|clip_qkv")
# transformers 5 saves these otherwise.
_RECAST = ("num_hidden_layers", "backbone", "num_hash_layers", "compress_ratios")
_SPELLINGS = {
    "num_local_experts": "num_experts",
    "n_routed_experts": "num_experts",
    "n_shared_experts": "num_shared_experts",
    "num_mtp_layers": "num_nextn_predict_layers",
    "layers_block_type": "layer_types",
    **{f"{kind}_token_index": f"{kind}_token_id" for kind in ("image", "video", "audio", "boi", "eoi")},
}
# Older configs keep these parameters of RoPE beside `rope_scaling`, and not in it.
_LOOSE_ROPE = {
    "rope_theta": "rope_theta",
    "rotary_emb_base": "rope_theta",
    "global_rope_theta": "rope_theta",
    "partial_rotary_factor": "partial_rotary_factor",
    "rotary_pct": "partial_rotary_factor",
    "original_max_position_embeddings": "original_max_position_embeddings",
}
_LOCAL_THETAS = ("rope_local_base_freq", "local_rope_theta")
_ROPE_KEYS = ("rope_scaling", "rope_parameters", *_LOOSE_ROPE, *_LOCAL_THETAS)
_ROPE_DEFAULTS = {"rope_type": "default", "rope_theta": 10000, "partial_rotary_factor": 1}
_ROPE_TYPES = {"su": "longrope", "mrope": "default"}


def changed_settings(found: ModelConfig, wanted: ModelConfig) -> Iterator[tuple[Code, Difference]]:
    # Another version of transformers writes out its defaults, and drops or recasts what it no longer reads.
    is_resaved = found.raw.get("transformers_version") != wanted.raw.get("transformers_version")
    if found.model_type != wanted.model_type and wanted.model_type:
        yield Code.CONFIG_DIFFERS, Difference("model_type", found.model_type, wanted.model_type)
    listed = list(differences(_language_model(found), _language_model(wanted)))
    new_values = [each.found for each in listed if each.wanted is ABSENT]
    for difference in listed:
        if code := _judge(difference, is_resaved, new_values):
            yield code, difference
    for difference in _rope_differences(found.text, wanted.text, ""):
        may_be_default = difference.wanted is ABSENT and is_resaved
        yield Code.CONFIG_TUNED if may_be_default else Code.CONFIG_DIFFERS, difference


def _language_model(config: ModelConfig) -> Json:
    """Its settings, at whichever level they stand."""
    return _plain(config.text) | {"tie_word_embeddings": config.ties_head}


def _plain(level: Json) -> Json:
    """The settings that matter, but for RoPE's, each under one spelling."""
    kept = {}
    for key, value in level.items():
        is_unused = key == "sliding_window" and level.get("use_sliding_window") is False
        is_derived = (key == "head_dim" and "kv_lora_rank" in level) or (key == "id2label" and "LABEL_0" in str(value))
        if not (is_unused or is_derived or key in _ROPE_KEYS or key in TEXT_KEYS or _INCIDENTAL.fullmatch(key)):
            kept[_SPELLINGS.get(key, key)] = (
                _plain(value) if isinstance(value, dict) else NULL if value is None else value
            )
    return kept


def _judge(difference: Difference, is_resaved: bool, new_values: list[object]) -> Code | None:
    """`new_values` are those of the settings that the source lacks, among which a renamed one may be."""
    key, found, wanted = difference
    if wanted is ABSENT:
        return Code.CONFIG_TUNED if found and not is_resaved else None
    if _MATTERS_WHEN_OFF.fullmatch(key) and (found or wanted or found is ABSENT):
        return Code.CONFIG_TUNED if wanted is NULL and found is ABSENT else Code.CONFIG_DIFFERS
    if wanted is NULL:  # saving fills in what was left to be worked out
        return Code.CONFIG_TUNED if found and not is_resaved else None
    if _OFTEN_TUNED.search(key) and not (key == "architectures" and not found):
        return Code.CONFIG_TUNED
    if found is not ABSENT and found is not NULL:
        return Code.CONFIG_DIFFERS
    if not is_resaved:
        return Code.CONFIG_DIFFERS if wanted else Code.CONFIG_TUNED  # false and zero are nearly always the defaults
    if not wanted or "." in key:  # a nested config is saved without its defaults
        return None
    return Code.CONFIG_TUNED if key in _RECAST or repr(wanted) in map(repr, new_values) else Code.CONFIG_DIFFERS


def _rope(level: Json) -> dict[str, Json]:
    """RoPE's parameters for each type of layer, or under "" for all."""
    stated = level.get("rope_scaling") or level.get("rope_parameters")
    stated = stated if isinstance(stated, dict) else {}
    loose = {name: level[key] for key, name in _LOOSE_ROPE.items() if level.get(key) is not None}
    kinds = {kind: own for kind, own in stated.items() if isinstance(own, dict)} or {"": stated}
    if "" in kinds and (local := next(filter(None, map(level.get, _LOCAL_THETAS)), None)):
        kinds = {"full_attention": stated, "sliding_attention": {"rope_theta": local}}

    def spelled_alike(own: Json) -> Json:
        kind = str(own.get("rope_type") or own.get("type") or "default")
        rest = {key: value for key, value in own.items() if key != "type" and value is not None}
        return loose | rest | {"rope_type": _ROPE_TYPES.get(kind, kind)}

    return {kind: spelled_alike(own) for kind, own in kinds.items()}


def _rope_differences(found: Json, wanted: Json, prefix: str) -> Iterator[Difference]:
    ours, theirs = _rope(found), _rope(wanted)
    if ours.keys() != theirs.keys():
        ours, theirs = {"": _as_one(ours, theirs)}, {"": _as_one(theirs, ours)}
    for kind in theirs:
        for key, own, other in differences(ours[kind], theirs[kind]):
            is_default = [own, other] in ([ABSENT, _ROPE_DEFAULTS.get(key)], [_ROPE_DEFAULTS.get(key), ABSENT])
            if not is_default:
                yield Difference(".".join(filter(None, (f"{prefix}rope_parameters", kind, key))), own, other)
    for key in sorted(wanted.keys() & found.keys() - {*_ROPE_KEYS, *TEXT_KEYS}):
        # A tower that states no RoPE has its architecture's, which a later transformers spells out.
        if isinstance(found[key], dict) and isinstance(wanted[key], dict) and wanted[key].keys() & set(_ROPE_KEYS):
            yield from _rope_differences(found[key], wanted[key], f"{prefix}{key}.")


def _as_one(kinds: dict[str, Json], others: dict[str, Json]) -> Json:
    """One set of parameters that stands for all types of layer: those of a type that scales, with any match."""
    merged: Json = {}
    for own in sorted(kinds.values(), key=lambda own: own["rope_type"] != "default"):
        merged |= own
    theirs = others.get("", {})
    matches = {key: value for key, value in theirs.items() if any(own.get(key) == value for own in kinds.values())}
    return merged | {key: value for key, value in matches.items() if key != "rope_type"}
