"""Configs with the sizes and the spellings that releases have, for each kind of cache."""


def _config(architecture, model_type, layers, hidden, heads, kv_heads, **more):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 131072,
        **more,
    }


def _every(nth, layers, others="sliding_attention", full="full_attention"):
    return [others if (layer + 1) % nth else full for layer in range(layers)]


_DELTA = {"linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
_DELTA |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "full_attention_interval": 4}
_MAMBA = {"mamba_d_conv": 4, "mamba_expand": 2, "mamba_n_groups": 1}
_LATENT = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "kv_lora_rank": 512}
_GEMMA4 = {"head_dim": 256, "global_head_dim": 512}
_KIMI_FULL = [4, 8, 12, 16, 20, 24, 27]

CONFIGS = {
    "Mistral 7B": _config("MistralForCausalLM", "mistral", 32, 4096, 32, 8, sliding_window=4096),
    "Gemma 2 9B": _config("Gemma2ForCausalLM", "gemma2", 42, 3584, 16, 8, sliding_window=4096)
    | {"hidden_act": "gelu_pytorch_tanh"},
    "Gemma 3 12B": _config("Gemma3ForCausalLM", "gemma3_text", 48, 3840, 16, 8, sliding_window=1024),
    "Gemma 3 27B": _config("Gemma3ForCausalLM", "gemma3_text", 62, 5376, 32, 16, sliding_window=1024, head_dim=128),
    "Gemma 3n E4B": _config("Gemma3nForCausalLM", "gemma3n_text", 35, 2048, 8, 2, sliding_window=512, head_dim=256)
    | {"num_kv_shared_layers": 15, "activation_sparsity_pattern": [0.0] * 35},
    "Gemma 4 E4B": _config("Gemma4ForCausalLM", "gemma4_text", 42, 2560, 8, 2, sliding_window=512, **_GEMMA4)
    | {"layer_types": _every(6, 42), "num_kv_shared_layers": 18},
    "Gemma 4 31B": _config("Gemma4ForCausalLM", "gemma4_text", 60, 5376, 32, 16, sliding_window=1024, **_GEMMA4)
    | {"layer_types": _every(6, 60), "attention_k_eq_v": True, "num_global_key_value_heads": 4},
    "MiMo V2 Flash": _config("MiMoV2FlashForCausalLM", "mimo_v2_flash", 48, 4096, 64, 4, head_dim=192, v_head_dim=128)
    | {"hybrid_layer_pattern": [0, *_every(6, 48, 1, 0)[1:]], "sliding_window": 128, "sliding_window_size": 128}
    | {"swa_num_attention_heads": 64, "swa_num_key_value_heads": 8, "swa_head_dim": 192, "swa_v_head_dim": 128}
    | {"attention_chunk_size": 128, "layernorm_epsilon": 1e-5, "moe_layer_freq": [0] * 48},
    "Llama 4 Scout": _config("Llama4ForCausalLM", "llama4_text", 48, 5120, 40, 8, head_dim=128)
    | {"attention_chunk_size": 8192, "no_rope_layers": []},
    "Qwen3-Next 80B": _config("Qwen3NextForCausalLM", "qwen3_next", 48, 2048, 16, 2, **_DELTA),
    "Qwen3.5 27B": _config("Qwen3_5ForCausalLM", "qwen3_5_text", 64, 5120, 24, 4, **_DELTA)
    | {"linear_num_value_heads": 48, "mamba_ssm_dtype": "float32", "layer_types": _every(4, 64, "linear_attention")},
    "Kimi Linear 48B": _config("KimiLinearForCausalLM", "kimi_linear", 27, 2304, 32, 32, mla_use_nope=True, **_LATENT)
    | {
        "linear_attn_config": {"head_dim": 128, "num_heads": 32, "short_conv_kernel_size": 4}
        | {"full_attn_layers": _KIMI_FULL, "kda_layers": [n for n in range(1, 28) if n not in _KIMI_FULL]}
    },
    "Nemotron 3 Nano": _config("NemotronHForCausalLM", "nemotron_h", 52, 2688, 32, 2, head_dim=128, n_groups=8)
    | {"hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", "expand": 2}
    | {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "conv_kernel": 4},
    "Falcon-H1 34B": _config("FalconH1ForCausalLM", "falcon_h1", 72, 5120, 20, 4, head_dim=128, **_MAMBA)
    | {"mamba_d_ssm": 4096, "mamba_n_heads": 32, "mamba_d_head": 128, "mamba_d_state": 256, "mamba_n_groups": 2},
    "Granite 4 H Small": _config("GraniteMoeHybridForCausalLM", "granitemoehybrid", 40, 4096, 32, 8, **_MAMBA)
    | {"layer_types": _every(10, 40, "mamba", "attention"), "position_embedding_type": "nope"}
    | {"mamba_n_heads": 128, "mamba_d_head": 64, "mamba_d_state": 128},
    "LFM2 1.2B": _config("Lfm2ForCausalLM", "lfm2", 16, 2048, 32, 8, conv_dim=2048, conv_L_cache=3, block_dim=2048)
    | {"full_attn_idxs": [2, 5, 8, 10, 12, 14], "block_ff_dim": 12288},
    "Codestral Mamba": {"architectures": ["Mamba2ForCausalLM"], "model_type": "mamba2", "num_hidden_layers": 64}
    | {"hidden_size": 4096, "expand": 2, "n_groups": 8, "state_size": 128, "conv_kernel": 4},
    "DeepSeek V4": _config("DeepseekV4ForCausalLM", "deepseek_v4", 61, 7168, 128, 1, head_dim=512, index_head_dim=128)
    | {"sliding_window": 128, "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0], "expert_dtype": "fp8"}
    | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}},
    "MiniCPM3": _config("MiniCPM3ForCausalLM", "minicpm3", 62, 2560, 40, 40, kv_lora_rank=256, v_head_dim=64)
    | {"qk_nope_head_dim": 64, "qk_rope_head_dim": 32},
    "Falcon 7B": {"architectures": ["FalconForCausalLM"], "model_type": "falcon", "num_hidden_layers": 32}
    | {"hidden_size": 4544, "num_attention_heads": 71, "num_kv_heads": 71, "multi_query": True},
}
