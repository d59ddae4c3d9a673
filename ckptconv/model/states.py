"""The recurrent state that one layer of Mamba, linear attention or short convolution keeps for a sequence."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

from ckptconv.model.config import ModelConfig, word
from ckptconv.model.layer_kinds import NotModelled, needed

STATE_SIGNS = re.compile(
    "mamba|^ssm_|state_size|^linear_(attn_config|conv|num|key|head)|^conv_L|conv_kernel|^conv1d|^kda_"
    "|^full_attention_interval|^layer_group_size"
)


class State(NamedTuple):
    """The values on one rank."""

    convolution: int  # its last inputs, in the model's dtype
    recurrent: int
    is_float32: bool = False  # the recurrent part is, in vLLM


def _convolution(config: ModelConfig, channels: int, *kernel_keys: str) -> int:
    return channels * (needed(config, *kernel_keys) - 1)


def _inner_width(config: ModelConfig) -> int:
    stated = config.number("mamba_d_ssm", "mamba_intermediate_size")
    return stated or needed(config, "hidden_size") * needed(config, "mamba_expand", "expand")


def _mamba(config: ModelConfig, tp: int) -> State:
    width = _inner_width(config) // tp
    size = needed(config, "mamba_d_state", "state_size")
    return State(_convolution(config, width, "mamba_d_conv", "conv_kernel"), width * size)


def _mamba2(config: ModelConfig, tp: int, width: int | None = None) -> State:
    width = (width or _inner_width(config)) // tp
    size = needed(config, "mamba_d_state", "ssm_state_size", "state_size")
    groups = max(needed(config, "mamba_n_groups", "mamba_ngroups", "n_groups") // tp, 1)
    return State(_convolution(config, width + 2 * groups * size, "mamba_d_conv", "conv_kernel"), width * size)


def _nemotron(config: ModelConfig, tp: int) -> State:
    state = _mamba2(config, tp, needed(config, "mamba_num_heads") * needed(config, "mamba_head_dim"))
    return state._replace(is_float32=word(config.text.get("mamba_ssm_cache_dtype", "float32")) == "float32")


def _gated_delta(config: ModelConfig, tp: int) -> State:
    key_size = needed(config, "linear_key_head_dim")
    keys = needed(config, "linear_num_key_heads") * key_size // tp
    values = needed(config, "linear_num_value_heads") * needed(config, "linear_value_head_dim") // tp
    return State(_convolution(config, 2 * keys + values, "linear_conv_kernel_dim"), values * key_size)


def _qwen3_5(config: ModelConfig, tp: int) -> State:
    return _gated_delta(config, tp)._replace(is_float32=word(config.text.get("mamba_ssm_dtype")) == "float32")


def _kimi_delta(config: ModelConfig, tp: int) -> State:
    nested = config.text.get("linear_attn_config")
    linear, prefix = (ModelConfig(nested), "") if isinstance(nested, dict) else (config, "linear_")
    size = needed(linear, f"{prefix}head_dim")
    width = needed(linear, f"{prefix}num_heads") * size // tp
    convolution = _convolution(linear, 3 * width, "short_conv_kernel_size", "linear_conv_kernel_dim")
    return State(convolution, width * size, is_float32=True)


def _lightning(config: ModelConfig, tp: int) -> State:
    heads = needed(config, "num_attention_heads")
    return State(0, heads // tp * (config.head_dim or needed(config, "head_dim")) ** 2)


def _short_convolution(config: ModelConfig, tp: int) -> State:
    return State(_convolution(config, needed(config, "conv_dim", "hidden_size") // tp, "conv_L_cache"), 0)


# By model type, since newer families reuse these settings for layers that keep more.
_STATES: dict[str, Callable[[ModelConfig, int], State]] = {
    **dict.fromkeys(("mamba", "falcon_mamba", "jamba"), _mamba),
    **dict.fromkeys(("mamba2", "bamba", "falcon_h1", "granitemoehybrid", "zamba2"), _mamba2),
    **dict.fromkeys(("qwen3_next", "olmo_hybrid"), _gated_delta),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), _qwen3_5),
    **dict.fromkeys(("minimax", "minimax_m1", "minimax_text_01"), _lightning),
    **dict.fromkeys(("lfm2", "lfm2_moe", "lfm3"), _short_convolution),
    "kimi_linear": _kimi_delta,
    "nemotron_h": _nemotron,
}


def may_have_state(config: ModelConfig) -> bool:
    return config.model_type in _STATES


def state_of(config: ModelConfig, tp: int) -> State:
    if not may_have_state(config):
        raise NotModelled("the state of its recurrent layers is not known")
    return _STATES[config.model_type](config, tp)
