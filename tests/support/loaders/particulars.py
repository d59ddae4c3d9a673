"""What a tiny model needs beyond smaller sizes: settings that depend on others, or that releases have."""

from operator import attrgetter


def _mrope(share=1, **more):
    def parameters(sizes):
        pairs = int(sizes.head_dim * share) // 2
        sections = [pairs - pairs // 3 * 2, pairs // 3, pairs // 3]
        return {"rope_type": "default", "rope_theta": 1e4, "mrope_section": sections, **more}

    return {"rope_parameters": parameters}


def _each(value):
    return lambda sizes: [getattr(sizes, value)] * 2


_HEAD_DIM = {"head_dim": attrgetter("head_dim")}
_DEEPSEEK = {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1, "first_k_dense_replace": 1}
_SPARSE = _DEEPSEEK | {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "index_n_heads": 32}
_GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 256}
_HYBRID = {"full_attention_interval": 2}
_QWEN3_5 = _HYBRID | _mrope(0.25, mrope_interleaved=True, partial_rotary_factor=0.25)
_QWEN3_TOWER = {"vision_config": {"deepstack_visual_indexes": [0]}}
_MAMBA = {"mamba_n_heads": lambda sizes: sizes.hidden // 32, "mamba_d_head": 64, "mamba_d_state": 128}
_LFM2 = {"layer_types": ["conv", "full_attention"], "conv_dim": attrgetter("hidden"), "full_attn_idxs": None}
_TOWER = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "num_attention_heads": 2}
_GEMMA3N = {"intermediate_size": _each("mlp"), "activation_sparsity_pattern": [0.0, 0.0], "num_kv_shared_layers": 0}
_KDA = {"kda_layers": [1], "full_attn_layers": [2], "head_dim": 128, "num_heads": 2, "short_conv_kernel_size": 4}
PARTICULARS = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "cohere2_vision": {"alignment_intermediate_size": 512},
    "deepseek_v2": {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "moe_layer_freq": 1, "q_lora_rank": None}
    | {"scoring_func": "softmax"},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _SPARSE,
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": {"is_moe_layer": [False, True]},
    "falcon": {"num_kv_heads": attrgetter("heads"), "multi_query": False, "ffn_hidden_size": lambda s: 4 * s.hidden},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": lambda sizes: 2 * sizes.hidden},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
    "gemma3": {"vision_config": {"vision_use_head": False}},
    "gemma3n_text": _GEMMA3N,
    "gemma4": {"vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 128, "position_embedding_size": 64}},
    "gemma4_text": _GEMMA4 | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
    "gemma4_unified_text": {"hidden_size_per_layer_input": 0},
    "glm4_moe": _HEAD_DIM,
    "glm4_moe_lite": _DEEPSEEK,
    "glm4v": {"text_config": _mrope(0.5, partial_rotary_factor=0.5)},
    "glm4v_moe_text": _HEAD_DIM | _mrope(0.5, partial_rotary_factor=0.5) | {"use_qk_norm": False},
    "glm5_next_text": {"mhc": True},
    "glm_moe_dsa": _SPARSE,
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"},
    "hunyuan_v1_dense": _HEAD_DIM | {"use_qk_norm": True},
    "hunyuan_v1_moe": _HEAD_DIM,
    "hy_v3": {
        "qk_norm": True,
        "first_k_dense_replace": 1,
        "route_norm": True,
        "expert_hidden_dim": attrgetter("expert"),
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {"linear_attn_config": _KDA},
    "laguna": {"num_attention_heads_per_layer": _each("heads")},
    "lfm2": _LFM2 | {"block_auto_adjust_ff_dim": False, "block_dim": attrgetter("hidden")},
    "lfm2_moe": _LFM2,
    "llama4": {
        "vision_config": {"intermediate_size": 1024}
        | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 256)
    },
    "llama4_text": {"interleave_moe_layer_step": 2},
    "longcat_flash": {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_num": 2}
    | {"zero_expert_type": "identity"},
    "mamba2": {"num_heads": lambda sizes: sizes.hidden // 32, "head_dim": 64, "n_groups": 2},
    "minimax_m2": {"rotary_dim": 64, "use_routing_bias": True, "scoring_func": "sigmoid"},
    "nemotron": _HEAD_DIM | {"num_key_value_heads": attrgetter("kv_heads")},
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 2, "mamba_n_groups": 2},
    "qwen2_5_vl_text": _mrope(),
    "qwen2_vl": {"vision_config": {"in_chans": 3}},
    "qwen2_vl_text": _mrope(),
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_next": _HYBRID,
    "qwen3_vl": _QWEN3_TOWER,
    "qwen3_vl_moe": _QWEN3_TOWER,
    "qwen3_vl_moe_text": _mrope(mrope_interleaved=True) | {"norm_topk_prob": True},
    "qwen3_vl_text": _mrope(mrope_interleaved=True),
    "zaya": {"num_experts_per_tok": 1},
}


def _nested_tower(name, tensor):
    return name.replace("vision_tower.", "vision_tower.vision_model."), tensor


# Engines load these only as their makers store them, which is not how transformers saves a new model.
AS_RELEASED = {
    **dict.fromkeys(("gemma3", "llava", "llava_next", "llava_next_video", "llava_onevision"), _nested_tower),
    **dict.fromkeys(("paligemma", "aya_vision", "cohere2_vision", "lfm2_vl"), _nested_tower),
    "kimi_linear": lambda name, tensor: (name.replace("0.block_sparse_moe.", "0.mlp."), tensor),
    "qwen3_vl_moe": lambda name, tensor: (name, tensor.mT.contiguous() if ".experts." in name else tensor),
}
