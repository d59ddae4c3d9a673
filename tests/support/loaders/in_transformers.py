"""transformers' own `from_pretrained` on the CPU, and one forward pass."""

import json
from contextlib import nullcontext
from pathlib import Path

import torch

from loaders import pretence
from loaders.tracing import marks_in


def pose(_):
    pretence.import_torchvision()
    import compressed_tensors.compressors  # noqa: F401
    import transformers.models.llama.modeling_llama  # with what most models share, once, before any fork

    transformers.logging.disable_progress_bar()


def architectures():
    from loaders.tiny_models import architectures

    return {name: {} for name in architectures()}


class _Names:
    """It matches a config against its own module names, so there is nothing to spy on."""

    def watching(self, floats=None):
        return nullcontext()

    def report(self, model):
        places = {}
        for name, parameter in model.named_parameters():
            owner = name.rpartition(".")[0]
            if parameter.ndim == 3 and owner.endswith("experts"):
                places[name] = {"kind": "experts", "asked": owner, "leaves": ["gate_proj", "up_proj", "down_proj"]}
            elif parameter.ndim > 1:
                is_linear = isinstance(model.get_submodule(owner), torch.nn.Linear)
                places[name] = {"kind": "linear", "asked": owner if is_linear else None, "cut": None}
            if name in places:
                places[name]["marks"] = marks_in(parameter)
        return {"places": places, "renames": [], "packed": {}}


def spy():
    return _Names()


class Load:
    scope = nullcontext

    def __init__(self, folder, place, flags):
        self._folder = folder

    def build(self):
        """It builds and fills in one step, and makes what it does not find random."""

    def fill(self, _):
        import transformers

        name = json.loads(Path(self._folder, "config.json").read_text())["architectures"][0]
        return getattr(transformers, name).from_pretrained(self._folder, dtype=torch.bfloat16)

    def finish(self, model):
        model(input_ids=torch.arange(3, 7)[None], use_cache=False)
