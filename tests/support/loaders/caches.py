"""What vLLM's cache needs for a config of any size, as `vllm serve` would set it up.

The tiny model that was loaded only starts the ranks. The config in its `served` folder is built with no weights.
"""

import json
from collections import Counter
from pathlib import Path

import torch


def measure(load, _):
    folder = Path(load.config.model_config.model, "served")
    asked = json.loads((folder / "asked.json").read_text())
    return needs_of(folder, load.config.parallel_config.tensor_parallel_size, **asked)


def needs_of(folder, tp, dtype, contexts):
    """`bytes` has the least memory with which it starts, for each `--max-model-len`."""
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader.utils import initialize_model
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.core import kv_cache_planning as planning

    config = _server_config(folder, tp, dtype)
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        with torch.device("meta"):
            initialize_model(config)
        layers = _layer_configs(config)
        groups = planning.get_global_kv_cache_groups(config, [layers])
        builder = planning.get_kv_cache_config_builder(config)
        block = planning._pool_bytes_per_block_from_builder(builder, config, groups)
        needs = []
        for config.model_config.max_model_len in contexts:
            needs.append(planning._max_memory_usage_bytes_from_groups(builder, config, groups) + block)  # one is spare
    return {
        "bytes": needs,
        "block": block,
        "in_flight": config.max_in_flight_tokens,
        "layers": [[*kind, count] for kind, count in Counter(map(_described, layers.values())).items()],
        "groups": [[group.manager_cls.__name__, len(group.layer_names), group.block_size] for group in groups],
    }


def _server_config(folder, tp, dtype):
    from vllm.engine.arg_utils import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    arguments = EngineArgs(
        model=str(folder),
        skip_tokenizer_init=True,
        enforce_eager=True,
        dtype="bfloat16",
        kv_cache_dtype={"bf16": "auto"}.get(dtype, dtype),
        tensor_parallel_size=tp,
        distributed_executor_backend="mp",
        language_model_only=True,
    )
    return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


def _layer_configs(config):
    """The steps of `EngineCore._initialize_kv_caches`, up to where it needs a GPU."""
    from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts, resolve_kv_cache_layout
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

    current_platform.update_block_size_for_backend(config)
    layers = get_kv_cache_layer_configs(config)
    layouts = get_supported_kv_cache_layouts(get_current_attn_backends(config))
    resolve_kv_cache_layout(config, [[layout.name for layout in layouts]], layers.values())
    return layers


def _described(layer):
    """Its kind, its window, the tokens and bytes of a page before padding, and the bytes after."""
    settings, spec = layer.manager_config.params, layer.spec
    window = getattr(settings, "sliding_window", None) or getattr(settings, "attention_chunk_size", None)
    return layer.manager_cls.__name__, window, spec.block_size, spec.unpadded_page_size_bytes, spec.page_size_bytes
