"""compressed-tensors, as llm-compressor writes it."""

from __future__ import annotations

import itertools
import re
from typing import ClassVar

from ckptconv.errors import Fault, refusal
from ckptconv.formats.dialect import (
    SEE_FORMATS,
    Dialect,
    Output,
    Writer,
    code_element,
    config_block,
    unsupported,
)
from ckptconv.formats.layer import Layer, Part, Parts
from ckptconv.model.aliases import aliases, any_of, float_patterns
from ckptconv.model.config import ModelConfig, names, section, whole_number, word
from ckptconv.model.groups import expert_of, fused_name
from ckptconv.schemes import (
    EXPONENT_DTYPES,
    FLOATS,
    FP4,
    INT4,
    MX_BLOCK,
    PER_ROW,
    PER_TENSOR,
    WHOLE,
    Activations,
    Block,
    Element,
    Packing,
    Scheme,
)
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.jsonfile import Json

_METHOD = "compressed-tensors"
_PACKINGS = {("float", "U8"): FP4, ("int", "I32"): INT4}


class _Targets:
    """Entries are full module names, class names, or `re:` and a regex anchored at the start."""

    def __init__(self, entries: list[str]) -> None:
        self.literal = set(entries)
        self.all_linears = "Linear" in self.literal
        try:
            self._regexes = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
        except (re.error, OverflowError, RecursionError) as error:
            message = f"config.json holds a bad regex: {error}"
            raise refusal("bad-config", "config.json", message, "repair the `re:` entry") from None

    def __contains__(self, module: str) -> bool:
        return module in self.literal or any(regex.match(module) for regex in self._regexes)


class CompressedTensors(Dialect):
    name = _METHOD
    suffixes: ClassVar[dict[str, Part]] = {
        "weight": "weight",
        "weight_packed": "weight",
        "weight_scale": "scale",
        "weight_scale_inv": "scale",
        "weight_zero_point": "zero_point",
        "weight_global_scale": "scale_divisor",
        "weight_shape": "shape",
        "input_scale": "input_scale",
        "input_zero_point": "input_zero_point",
        "input_global_scale": "kernel_only",
    }

    def __init__(self, config: ModelConfig, folder: Folder) -> None:
        super().__init__(config, folder)
        groups = section(self.settings, "config_groups")
        if preset := next((name for name in groups if isinstance(groups[name], list)), None):
            message = f"`config_groups` gives {preset} as a preset's name, and not as the scheme that it stands for"
            raise refusal("unsupported", "config.json", message, "load and save it with transformers, which expands it")
        found = [section(groups, name) for name in groups]
        self._groups = [(_Targets(names(group, "targets")), group) for group in found if section(group, "weights")]
        self._ignored = _Targets(names(self.settings, "ignore"))
        if _has_online_transform(self.settings):
            self.rotation = "online"

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        return word(config.quantization.get("quant_method")).replace("_", "-") == _METHOD

    def _group(self, module: str) -> Json | None:
        """A full name beats a regex, which beats the class, whichever group comes first."""
        named = (group for targets, group in self._groups if module in targets.literal)
        matched = (group for targets, group in self._groups if module in targets)
        by_class = (group for targets, group in self._groups if targets.all_linears)
        return next(itertools.chain(named, matched, by_class), None)

    def scheme(self, module: str, parts: Parts) -> Scheme:
        weight, scale = parts["weight"], parts["scale"]
        group = self._group(module) or (self._groups[0][1] if len(self._groups) == 1 else None)
        if group is None:
            message = f"{weight.name} is quantized, but no entry of `config_groups` targets it"
            raise refusal("config-mismatch", weight.name, message, "add it to the `targets` of its group")
        args, inputs = section(group, "weights"), section(group, "input_activations")
        packing = _packing(args, weight) if weight.name.endswith("_packed") or args.get("num_bits") == 4 else None
        activations: Activations = "float" if not inputs else "dynamic" if inputs.get("dynamic") else "static"
        return Scheme(
            packing.element if packing else code_element(weight),
            _block(args, weight),
            scale.dtype,
            power_of_two=scale.dtype in EXPONENT_DTYPES,
            zero_point=args.get("symmetric") is False or "zero_point" in parts,
            activations=activations,
            packing=packing,
        )

    def claim(self, module: str) -> str | None:
        group = None if module in self._ignored else self._group(module)
        if group is None:
            return "float"
        args = group["weights"]
        return f"{'fp' if word(args.get('type')) == 'float' else 'int'}{args.get('num_bits', 8)}"

    def obstacles(self, tensors: dict[str, Tensor]) -> list[Fault]:
        found = [(name, "columns in another order") for name in tensors if name.endswith(".weight_g_idx")][:1]
        if self.rotation:
            found.append(("transform_config", "a transform at run time"))
        if word(section(self.settings, "sparsity_config").get("format")) not in ("", "dense"):
            found.append(("sparsity_config", "sparse storage"))
        if self.config.has_pruned_experts:
            found.append(("moe_sparsity_config", "a number of experts that varies by layer"))
        return [
            Fault("unsupported", name, f"{name} calls for {what}, which is not supported", SEE_FORMATS)
            for name, what in found
        ]

    def lint(self, layers: dict[str, Layer], tensors: dict[str, Tensor]) -> list[Fault]:
        faults = []
        for layer in layers.values():
            if layer.scheme and layer.scheme.is_static and "input_zero_point" not in layer.parts:
                inputs = section(self._group(layer.name) or {}, "input_activations")
                if inputs.get("symmetric") is False:
                    message = f"{layer.name} has asymmetric static inputs, but no input_zero_point"
                    faults.append(Fault("missing-part", layer.name, message, "convert it again from its source"))
            if layer.scheme and layer.parts["scale"].name.endswith("_inv"):
                name = layer.parts["scale"].name
                message = f"{name} has the `fp8` method's name under a compressed-tensors config"
                faults.append(Fault("config-mismatch", name, message, "rename it to weight_scale"))
        return faults


def _has_online_transform(settings: Json) -> bool:
    """Transforms of a weight's own input or output are already folded into it."""
    transforms = section(settings, "transform_config")
    groups = section(transforms, "config_groups")
    applied = [section(groups, name).get("apply") for name in groups]
    locations = [
        word(step.get("location")) if isinstance(step, dict) else ""
        for steps in applied
        for step in (steps if isinstance(steps, list) else [None])
    ]
    return bool(transforms) and not (locations and set(locations) <= {"weight_input", "weight_output"})


def _packing(args: Json, weight: Tensor) -> Packing:
    bits = args.get("num_bits")
    if args.get("symmetric") is False:
        raise unsupported(weight.name, f"asymmetric {bits}-bit data in {weight.dtype}")
    packing = _PACKINGS.get((word(args.get("type")), weight.dtype))
    if packing is None or whole_number(bits) != 4:
        raise unsupported(weight.name, f"{bits}-bit data in {weight.dtype}")
    return packing


def _block(args: Json, weight: Tensor) -> Block:
    size = args.get("group_size")
    strategy = word(args.get("strategy")) or ("tensor" if size is None else "channel" if size == -1 else "group")
    block = {"tensor": PER_TENSOR, "channel": PER_ROW}.get(strategy)
    if strategy == "block":
        block = config_block(args, "block_structure")
    elif strategy in ("group", "tensor_group"):
        block = config_block({"group_size": [1, size]}, "group_size")
    if block is None:
        raise unsupported(weight.name, f"quantized with strategy {strategy!r} and no block shape")
    return block


def _is_mx(scheme: Scheme) -> bool:
    return scheme.scale_dtype in EXPONENT_DTYPES


class CompressedTensorsWriter(Writer):
    name = _METHOD

    def objection(self, layer: Layer, scheme: Scheme) -> str | None:
        if _is_mx(scheme) and layer.cols % MX_BLOCK.cols:
            return f"its {layer.cols} columns are not a multiple of {MX_BLOCK.cols}"
        is_chunked = layer.chunks > 1 and len(layer.shape) == 2
        if is_chunked and scheme.block.rows < WHOLE and layer.matrix_rows % scheme.block.rows:
            return "compressed-tensors cannot describe a grid that restarts in each chunk; --dialect fp8 can"
        return super().objection(layer, scheme)

    def scale_dtype(self, scheme: Scheme, source: Scheme) -> str:
        if _is_mx(scheme):
            return scheme.scale_dtype
        return source.scale_dtype if source.scale_dtype in FLOATS else "F32"

    def parts(self, layer: Layer, model_dtype: Element) -> Parts:
        scheme, name = layer.scheme, layer.name
        assert scheme
        grid = (1,) if scheme.block == PER_TENSOR else layer.grid_shape(scheme.block)
        parts: Parts = {
            "weight": Tensor(f"{name}.weight", scheme.element.dtype, layer.shape),
            "scale": Tensor(f"{name}.weight_scale", scheme.scale_dtype, grid),
        }
        if scheme.is_static:
            parts["input_scale"] = Tensor(f"{name}.input_scale", scheme.scale_dtype, (1,))
        return parts

    def describe(self, output: Output) -> tuple[Json | None, dict[str, Json]]:
        members: dict[Scheme, list[str]] = {}
        for layer in output.layers:
            assert layer.scheme
            plain = (
                layer.scheme if _is_mx(layer.scheme) else layer.scheme._replace(scale_dtype="F32", power_of_two=False)
            )
            members.setdefault(plain, []).append(layer.name)
        groups = {}
        for number, (scheme, modules) in enumerate(members.items()):
            heads = [module for module in modules if module.endswith("lm_head")]  # no `Linear` to an engine
            targets = _targets(modules, output.config) if len(members) > 1 else ["Linear", *heads]
            groups[f"group_{number}"] = _describe_group(scheme, targets)
        formats = {group["format"] for group in groups.values()}
        return {
            "quant_method": _METHOD,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": _ignored(output),
            "kv_cache_scheme": None,
        }, {}


def _targets(modules: list[str], config: ModelConfig) -> list[str]:
    """Every name that some loader looks these modules up by."""
    parents = list(dict.fromkeys(expert.parent for module in modules if (expert := expert_of(module))))
    dense = [module for module in modules if not expert_of(module)]
    fused = [fused_name(module) for module in dense]  # for most models, SGLang knows no others
    targets = list(dict.fromkeys(modules + fused))
    if parents:  # transformers finds the experts' group by a regex that mentions them
        targets.append(f"re:{any_of(parents)}[.]")
    if others := aliases(list(dict.fromkeys(dense + fused + parents)), config):
        targets.append(f"re:(?:.*[.])?{any_of(others)}(?:[.]|$)")
    return targets


def _ignored(output: Output) -> list[str]:
    # Engines ask about the first expert's linears, under these names whatever the checkpoint calls them.
    parents = [module for module in output.unquantized if module.endswith(".experts")]
    probes = [f"{parent}.0.{leaf}_proj" for parent in parents for leaf in ("gate", "up", "down")]
    own = list(dict.fromkeys(output.unquantized + probes))
    patterns = float_patterns(own, [layer.name for layer in output.layers], output.config)
    return own + aliases(own, output.config) + [f"re:{pattern}" for pattern in patterns]


def _describe_group(scheme: Scheme, targets: list[str]) -> Json:
    kind = "int" if scheme.element.is_integer else "float"
    common: Json = {"num_bits": 8, "type": kind, "symmetric": True}
    weights: Json
    if _is_mx(scheme):
        weights = inputs = {"strategy": "group", "group_size": scheme.block.cols, "scale_dtype": "torch.uint8"}
    elif scheme.block == PER_TENSOR:  # vLLM's experts take per-tensor weights only with per-tensor inputs
        weights = inputs = {"strategy": "tensor"}
    elif scheme.block == PER_ROW:
        weights, inputs = {"strategy": "channel"}, {"strategy": "tensor" if scheme.is_static else "token"}
    else:
        weights = {"strategy": "block", "block_structure": list(scheme.block)}
        inputs = {"strategy": "group", "group_size": scheme.block.cols}
    return {
        "targets": targets,
        "format": "mxfp8-quantized" if _is_mx(scheme) else f"{kind}-quantized",
        "weights": common | weights | {"dynamic": False},
        "input_activations": common | inputs | {"dynamic": not scheme.is_static},
        "output_activations": None,
    }
