"""A gauge for `Judge.measure`: whether the KV cache is FP8 by default, and the scales that reached attention layers."""

import torch

_ATTENTION = ("Attention", "MLAAttention", "RadixAttention")


def measure(load, model):
    """`layers` has the scales of keys and values by the number of the decoder layer, wherever either was loaded."""
    layers = {}
    for name, module in model.named_modules():
        is_attention = any(cls.__name__ in _ATTENTION for cls in type(module).__mro__)
        if is_attention or hasattr(module, "kv_cache"):  # which is how compressed-tensors marks transformers' own
            scales = [getattr(module, f"{kind}_scale", None) for kind in "kv"]
            if any(scale is not None and float(scale) > 0 and float(scale) != 1 for scale in scales):
                layers[next(word for word in name.split(".") if word.isdigit())] = list(map(float, scales))
    return {"outcome": "loads", "is_fp8": _is_fp8(load, model), "layers": layers}


def _is_fp8(load, model):
    engine = type(load).__module__
    if engine.endswith("sglang"):
        from sglang.srt.mem_cache.kv_cache_dtype import configure_kv_cache_dtype
        from sglang.srt.model_loader.loader import _get_quantization_config

        _, dtype = configure_kv_cache_dtype(
            server_args_kv_cache_dtype="auto",
            quant_config=_get_quantization_config(load._config, load._loader.load_config),
            model_dtype=torch.bfloat16,
            is_draft_worker=False,
            is_dflash=False,
            speculative_draft_attention_backend="",
        )
        return dtype == torch.float8_e4m3fn
    if engine.endswith("transformers"):
        return any(hasattr(module, "kv_cache") for module in model.modules())
    from vllm.utils.torch_utils import resolve_kv_cache_dtype_string

    chosen = resolve_kv_cache_dtype_string(load.config.cache_config.cache_dtype, load.config.model_config)
    return chosen.startswith("fp8")
