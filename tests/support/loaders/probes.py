"""Small checkpoints that ask an engine one question each. They are quantized in plain torch, not by ckptconv."""

import functools
import itertools
import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from ckptconv.checkpoint.opening import open_checkpoint
from ckptconv.engines.architectures import ExpertLayout
from ckptconv.model.groups import expert_of
from ckptconv.model.roles import HEAD_LEAVES
from loaders.packing import FOUR_BIT, packed_parts, packed_settings
from loaders.tiny_models import config_of

_NUMBERS = itertools.count()
_WHOLE = 1 << 30
_BLOCKS = {"block": (128, 128), "channel": (1, _WHOLE), "tensor": (_WHOLE, _WHOLE), "group": (1, 32)}
_STRATEGIES = {
    "fp8-block": "block",
    "fp8-tensor": "tensor",
    "fp8-static": "tensor",
    "mxfp8": "group",
    "ascend-mxfp8": "group",
}
_ASCEND_TYPES = {
    "ascend-w8a8-dynamic": "W8A8_DYNAMIC",
    "ascend-mxfp8": "W8A8_MXFP8",
    "ascend-w4a8": "W4A8_DYNAMIC",
    "ascend-mxfp4": "W4A8_MXFP",
}
_FIRST_MARK = 0x3801  # as the bits of a BF16
_LEAVES = {
    ExpertLayout.SPLIT: {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"},
    ExpertLayout.NUMBERED: {"gate": "w1", "up": "w3", "down": "w2"},
}


class Model:
    """A tiny model, whose matrices are grouped into modules. A layer's routed experts are one module."""

    def __init__(self, folder, work):
        self.folder, self._work = folder, work
        self.checkpoint, self.config = open_checkpoint(folder), config_of(folder)
        self._tensors = load_file(folder / "model.safetensors")
        self.modules, self.experts = {}, set()
        self.bare = {layer.name: layer for layer in self.checkpoint.bare_matrices}
        for name, layer in (self.checkpoint.layers | self.bare).items():
            expert = expert_of(name)
            self.modules.setdefault(expert.parent if expert else name, []).append(layer)
            self.experts |= {expert.parent} if expert else set()
        self._quantized = functools.cache(lambda name, layout, format: _quantized(self._in(layout)[name], format))
        self._packed = functools.cache(lambda name, layout, *how: packed_parts(name, self._in(layout)[name], *how))
        self._in = functools.cache(self._arranged)

    @property
    def layouts(self):
        """Its own, and those that its experts could be rearranged in."""
        if not self.experts:
            return [None]
        layers = self.modules[min(self.experts)]
        own = ExpertLayout.of(layers[0])
        parts = {expert_of(piece.name).part for layer in layers for piece in layer.linears()}
        has_biases = any(f"{layer.stored_name}{end}" in self._tensors for layer in layers for end in (".bias", "_bias"))
        sizes = {piece.rows * layer.cols for layer in layers for piece in layer.linears()}
        if parts != {"gate", "up", "down"} or has_biases or len(sizes) > 1:
            return [own]
        return [own, *(layout for layout in ExpertLayout if layout not in (own, ExpertLayout.OWN))]

    def _arranged(self, layout):
        """The tensors, and for each matrix, the module that it belongs to."""
        return {name: tensor for name, (_, tensor) in self._owned(layout).items()}

    def _owned(self, layout):
        found = {name: (None, tensor) for name, tensor in self._tensors.items()}
        for module, layers in self.modules.items():
            own = {layer.weight.name: found.pop(layer.weight.name)[1] for layer in layers}
            if module in self.experts and layout not in (None, self.layouts[0]):
                own = _rearranged(module, layers, own, layout)
            found |= {name: (module, tensor) for name, tensor in own.items()}
        return found

    def marked(self, dialect):
        """A checkpoint to trace, and the module that each mark stands for."""
        marks = {module: _FIRST_MARK + 2 * number for number, module in enumerate(self.modules)}
        tensors = {}
        for name, (module, tensor) in self._owned(None).items():
            bits = torch.full(tensor.shape, marks.get(module, 0), dtype=torch.int16)
            tensors[name] = bits.view(torch.bfloat16) if module else torch.ones_like(tensor)
        settings = dialect and _settings(dialect, "fp8-block" if dialect == "fp8" else "fp8-channel", [])
        return self._write(tensors, settings), {mark: module for module, mark in marks.items()}

    def quantized(self, modules, dialect, format, layout=None, skipped=()):
        """With `modules` in that format. The engine must be told by other means which are not, or by `skipped`."""
        tensors, kinds = {}, {}
        for name, (module, tensor) in self._owned(layout).items():
            parts = {name: tensor}
            if module in modules and format in FOUR_BIT:
                parts = self._packed(name, layout, dialect, format)
            elif module in modules:
                codes, scales = self._quantized(name, layout, format)
                parts = {name: codes, name + ("_scale_inv" if dialect == "fp8" else "_scale"): scales}
                if format.endswith("static"):
                    parts[name.removesuffix("weight") + "input_scale"] = torch.ones(1)
                if format == "ascend-w8a8-dynamic":
                    parts[f"{name}_offset"] = torch.zeros_like(scales)
            tensors |= parts
            kinds |= dict.fromkeys(parts, _ASCEND_TYPES.get(format) if module in modules else "FLOAT")
        if dialect != "modelslim":
            return self._write(tensors, dialect and _settings(dialect, format, list(skipped), modules))
        folder = self._write(tensors, None)
        description = {"lm_head.weight": "FLOAT", **kinds, "version": "1.0.0", "group_size": 32 * ("mx" in format)}
        (folder / "quant_model_description.json").write_text(json.dumps(description))
        return folder

    def with_its_tied_head(self):
        """None if it has a head of its own."""
        names = [name for name in self._tensors if name.endswith("embed_tokens.weight")]
        if not names or any(name.endswith(HEAD_LEAVES) for name in self.modules):
            return None
        return self._write(self._tensors | {"lm_head.weight": self._tensors[names[0]].clone()}, None)

    def _write(self, tensors, settings):
        shutil.rmtree(self._work, ignore_errors=True)
        folder = self._work / str(next(_NUMBERS))  # engines remember a config by its path
        folder.mkdir(parents=True)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        config = self.config | ({"quantization_config": settings} if settings else {})
        (folder / "config.json").write_text(json.dumps(config))
        if settings and settings["quant_method"] == "modelopt":
            sidecar = {
                "producer": settings["producer"],
                "quantization": settings | {"exclude_modules": settings["ignore"]},
            }
            (folder / "hf_quant_config.json").write_text(json.dumps(sidecar))
        return folder


def _rearranged(parent, layers, tensors, layout):
    matrices = {}
    for layer in layers:
        stored = tensors[layer.weight.name]
        rows = (stored.mT if layer.transposed else stored).reshape(layer.rows, layer.cols)
        for piece in layer.linears():
            expert = expert_of(piece.name)
            matrices[expert.number, expert.part] = rows[piece.start : piece.start + piece.rows].clone()
    if layout in _LEAVES:
        return {f"{parent}.{number}.{_LEAVES[layout][part]}.weight": it for (number, part), it in matrices.items()}
    numbers = range(len(matrices) // 3)
    stacks = {
        f"{parent}.gate_up_proj": torch.stack([torch.cat([matrices[n, "gate"], matrices[n, "up"]]) for n in numbers]),
        f"{parent}.down_proj": torch.stack([matrices[n, "down"] for n in numbers]),
    }
    return {
        name: stack.mT.contiguous() if layout is ExpertLayout.TRANSPOSED else stack for name, stack in stacks.items()
    }


def _quantized(weight, format):
    strategy = _STRATEGIES.get(format, "channel")
    *stack, rows, cols = weight.shape
    tall, wide = min(_BLOCKS[strategy][0], rows), min(_BLOCKS[strategy][1], cols)
    padded = torch.nn.functional.pad(weight.float(), (0, -cols % wide, 0, -rows % tall))
    blocks = padded.view(*stack, -1, tall, padded.shape[-1] // wide, wide)
    is_int8 = "w8a8" in format
    scales = blocks.abs().amax((-3, -1), keepdim=True) / (127 if is_int8 else 440)
    scales = scales.log2().ceil().exp2() if strategy == "group" else scales.bfloat16().float()
    codes = (blocks / scales).view(padded.shape)[..., :rows, :cols].contiguous()
    codes = codes.round().clamp(-127, 127).to(torch.int8) if is_int8 else codes.to(torch.float8_e4m3fn)
    scales = scales.squeeze((-3, -1))
    if strategy == "group":
        return codes, (scales.log2() + 127).to(torch.uint8)
    return codes, scales.flatten() if strategy == "tensor" else scales


def _settings(dialect, format, skipped, modules=()):
    if dialect in ("fp8", "w4afp8"):
        block = {"weight_block_size": [128, 128], "activation_scheme": "dynamic", "fmt": "e4m3"}
        return {"quant_method": dialect, "ignored_layers": skipped, **block}
    targets = ["Linear", *("re:.*lm_head$" for module in modules if module.endswith("lm_head"))]
    if format in FOUR_BIT:
        return packed_settings(dialect, format, targets, skipped)
    strategy, kind = _STRATEGIES.get(format, "channel"), "int" if "w8a8" in format else "float"
    weights, inputs = {
        "block": ({"block_structure": [128, 128]}, {"strategy": "group", "group_size": 128}),
        "channel": ({}, {"strategy": "token"}),
        "tensor": ({}, {}),
        "group": ({"group_size": 32, "scale_dtype": "torch.uint8"},) * 2,
    }[strategy]
    common = {"num_bits": 8, "type": kind, "symmetric": True, "strategy": strategy}
    is_static = format.endswith("static")
    name = "mxfp8-quantized" if strategy == "group" else f"{kind}-quantized"
    group = {
        "targets": targets,
        "format": name,
        "weights": common | weights | {"dynamic": False},
        "input_activations": common | ({"strategy": "tensor"} if is_static else inputs) | {"dynamic": not is_static},
    }
    settings = {"quant_method": dialect, "format": name, "quantization_status": "compressed", "ignore": skipped}
    return settings | {"config_groups": {"group_0": group}}
