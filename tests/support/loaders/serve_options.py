"""What the engine's own command line makes of the words in `serve.json`, beside the checkpoint."""

import argparse
import json
from pathlib import Path


def measure(load, _):
    is_vllm = hasattr(load, "config")
    folder = load.config.model_config.model if is_vllm else load._arguments.model_path
    words = json.loads(Path(folder).with_name("serve.json").read_text())
    return _vllm(words) if is_vllm else _sglang(words)


def _vllm(words):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    parser.add_argument("model_tag")
    found = AsyncEngineArgs.add_cli_args(parser).parse_args(words)
    return [found.model_tag, found.tensor_parallel_size, found.enable_expert_parallel, found.max_model_len]


def _sglang(words):
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    found = parser.parse_args(words)
    return [found.model_path, found.tp_size, found.ep_size > 1, found.context_length]
