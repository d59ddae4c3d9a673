"""`make audit`: for every architecture in transformers, does our config quantize just the linears that we did?

It builds each model without weights, plans a conversion of its stored names, and matches the planned config against
the model's own module names. The model types where they differ must be in `RENAMED_ON_LOAD`. That also has
some that are refused by default, and so not seen here, but that a `--rule` can still quantize.
"""

import json
import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.auto import modeling_auto

from benchmarks import checkpoints
from ckptconv import CkptconvError
from ckptconv.checkpoint.opening import open_checkpoint
from ckptconv.engines.model_types import RENAMED_ON_LOAD
from ckptconv.planning.planner import Request, make_plan
from ckptconv.planning.recipe import Recipe
from ckptconv.storage.headers import Tensor

TASKS = "IMAGE_TEXT_TO_TEXT SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ MASKED_LM CAUSAL_LM IMAGE_CLASSIFICATION"
RECIPES = [
    Recipe().extended("fp8-channel", dialect="compressed-tensors", **options)
    for options in ({}, {"keep": ["*.o_proj"]}, {"rules": ["*.o_proj=w8a8"]})
]


def architectures():
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS.split()]
    found = {}
    for table in (*tables, modeling_auto.MODEL_MAPPING_NAMES):
        for kind, names in table.items():
            found.setdefault(kind, names if isinstance(names, str) else names[0])
    return found


def without_weights(kind, name):
    config = transformers.AutoConfig.for_model(kind)
    for level in filter(None, (config, *(getattr(config, key, None) for key in config.sub_configs))):
        for key in ("n_routed_experts", "num_experts", "num_local_experts"):
            if isinstance(vars(level).get(key), int):
                setattr(level, key, min(vars(level)[key], 8))
    with torch.device("meta"):
        return getattr(transformers, name)._from_config(config)


def matcher(entries):
    literal, regexes = set(entries), [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
    return lambda module: module in literal or any(regex.match(module) for regex in regexes)


def mismatches(model, folder):
    """None if every conversion is refused."""
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    stored = revert_weight_conversion(model, dict(state))
    stored_as = {id(tensor): name.removesuffix(".weight") for name, tensor in stored.items()}
    config = json.loads(model.config.to_json_string(use_diff=False)) | {"dtype": "bfloat16"}
    tensors = [Tensor(name, "BF16", tuple(tensor.shape)) for name, tensor in stored.items()]
    checkpoints.write(folder, tensors, config, shard_bytes=1 << 42, sparse=True)
    found = None
    for recipe in RECIPES:
        try:
            plan = make_plan(open_checkpoint(folder), Request(recipe))
        except CkptconvError:
            continue
        settings = json.loads(dict(plan.documents)["config.json"])["quantization_config"]
        targets = [target for group in settings["config_groups"].values() for target in group["targets"]]
        is_target, is_ignored = matcher(targets), matcher(settings["ignore"])
        quantized = {outcome.name for outcome in plan.outcomes if outcome.format != "bf16"}
        found = found or []
        for name, module in model.named_modules():
            is_built = isinstance(module, torch.nn.Linear) and ("Linear" in targets or is_target(name))
            if (is_built and not is_ignored(name)) != (stored_as.get(id(state.get(f"{name}.weight"))) in quantized):
                found.append(name)
    return found


def main():
    transformers.logging.set_verbosity_error()
    results = {}
    for kind, name in architectures().items():
        try:
            model = without_weights(kind, name)
        except Exception:  # its default config is incomplete, or it needs another library
            continue
        with tempfile.TemporaryDirectory() as work:
            results[kind] = mismatches(model, Path(work, "model"))
    wrong = {kind for kind, found in results.items() if found}
    refused = sum(found is None for found in results.values())
    print(f"{len(results)} architectures: {len(wrong)} differ, and {refused} are refused")
    for kind in sorted(wrong - RENAMED_ON_LOAD):
        print(f"add {kind}, for {results[kind][0]}")
    sys.exit(not wrong <= RENAMED_ON_LOAD)


if __name__ == "__main__":
    main()
