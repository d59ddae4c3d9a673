"""compressed-tensors, as llm-compressor writes it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import ClassVar

from ckptconv.errors import Code, Fault, refusal
from ckptconv.formats.cache_forms import FP8_SCHEME, SCHEME_KEY
from ckptconv.formats.dialect import (
    CONVERT_AGAIN,
    SEE_FORMATS,
    Aliases,
    Description,
    Dialect,
    FloatForm,
    Output,
    Writer,
    code_element,
    config_block,
    packed_weight,
    unsupported,
    weight_name,
)
from ckptconv.formats.layer import Layer, Part, Parts
from ckptconv.formats.packed_zero_points import unpacked_zero_points
from ckptconv.formats.presenting import WORD_BITS, Members, Presented, read_rows, replacing, signed_bytes
from ckptconv.model.config import ModelConfig, names, section, whole_number, word
from ckptconv.model.groups import expert_of, fused_name
from ckptconv.model.roles import any_of
from ckptconv.schemes import (
    COLUMN_PAIRS,
    E4M3,
    EXPONENT_DTYPES,
    FLOATS,
    FP4,
    INT4,
    INT8,
    MX_BLOCK,
    OFFSET_COLUMN_PAIRS,
    PER_ROW,
    PER_TENSOR,
    WHOLE,
    Activations,
    Block,
    Element,
    Scheme,
    SecondScale,
)
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.jsonfile import Json
from ckptconv.storage.windows import Reader

_METHOD = "compressed-tensors"
_HEAD = "re:.*lm_head$"
_CODES_IN_A_WORD = 8
_PACKED_ELEMENTS = {("float", "U8"): FP4, ("int", "I32"): INT4}
_PACKINGS = {FP4: COLUMN_PAIRS, INT4: OFFSET_COLUMN_PAIRS}
_INPUT_ELEMENTS = {("float", 8): E4M3, ("int", 8): INT8, ("float", 4): FP4, ("int", 4): INT4}


class _Targets:
    """Entries are full module names, class names, or `re:` and a regex anchored at the start."""

    def __init__(self, entries: list[str]) -> None:
        self.literal = set(entries)
        self.all_linears = "Linear" in self.literal
        try:
            self._regexes = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
        except (re.error, OverflowError, RecursionError) as error:
            message = f"config.json holds a bad regex: {error}"
            raise refusal(Code.BAD_CONFIG, "config.json", message, "repair the `re:` entry") from None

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
        "weight_global_scale": "second_scale",
        "weight_shape": "shape",
        "input_scale": "input_scale",
        "input_zero_point": "input_zero_point",
        "input_global_scale": "input_scale",  # like the second scale, it divides
    }
    quantizes_heads = has_fp8_cache_scales = True

    def __init__(self, config: ModelConfig, folder: Folder) -> None:
        super().__init__(config, folder)
        groups = section(self.settings, "config_groups")
        if preset := next((name for name in groups if isinstance(groups[name], list)), None):
            message = f"`config_groups` gives {preset} as a preset's name, and not as the scheme that it stands for"
            hint = "load the model and `save_pretrained` it, which writes the scheme out"
            raise refusal(Code.UNSUPPORTED, "config.json", message, hint)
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

    def presented(self, tensors: dict[str, Tensor]) -> Presented:
        kinds = [section(group, "weights") for _, group in self._groups]
        if not any(
            word(it.get("type")) == "int" and (it.get("num_bits") == 8 or it.get("symmetric") is False) for it in kinds
        ):
            return Presented(tensors, [])
        return replacing(tensors, (".weight_packed", ".weight_zero_point", ".weight_shape"), self._packed_integers)

    def _packed_integers(self, members: Members) -> Iterator[Tensor]:
        weight, zeros = members[".weight_packed"], members.get(".weight_zero_point")
        bits = section(self._group_of(members.module, weight), "weights").get("num_bits")
        shown = dict(members)
        if weight.dtype == "I32" and len(weight.shape) == 2 and bits in (4, 8):
            rows, words = weight.shape
            if bits == 8:
                stated = members.checked(".weight_shape", ("I32", "I64"), (2,))
                if read_rows(stated, range(1), 2).tolist() != [[rows, 4 * words]]:
                    raise unsupported(weight.name, "packed into words that its rows do not fill")
                shown[".weight_packed"] = signed_bytes(weight)
            if zeros and zeros.dtype == "I32" and zeros.shape[:-1] == (-(-rows * bits // WORD_BITS),):
                shown[".weight_zero_point"] = unpacked_zero_points(zeros, rows, bits)
        yield from shown.values()

    def _group_of(self, module: str, weight: Tensor) -> Json:
        group = self._group(module) or (self._groups[0][1] if len(self._groups) == 1 else None)
        if group is None:
            message = f"{weight.name} is quantized, but no entry of `config_groups` targets it"
            raise refusal(Code.CONFIG_MISMATCH, weight.name, message, "add it to the `targets` of its group")
        return group

    def scheme(self, module: str, parts: Parts) -> Scheme:
        weight, scale = parts["weight"], parts["scale"]
        group = self._group_of(module, weight)
        args = section(group, "weights")
        is_packed = (weight.name.endswith("_packed") and weight.dtype != INT8.dtype) or args.get("num_bits") == 4
        element = _packed_element(args, weight) if is_packed else code_element(weight)
        inputs = _input_element(group) if is_packed else None
        return Scheme(
            element,
            _block(args, weight),
            scale.dtype,
            power_of_two=scale.dtype in EXPONENT_DTYPES,
            zero_point=args.get("symmetric") is False or "zero_point" in parts,
            activations=_activations(group),
            packing=_PACKINGS.get(element),
            second_scale=SecondScale.DIVIDES if "second_scale" in parts else None,
            input_element=None if inputs == element else inputs,
        )

    def unpacked_shape(self, parts: Parts, scheme: Scheme) -> tuple[int, ...]:
        """A row of INT4 may end inside its last 32-bit word, and then only `weight_shape` has its length."""
        *rows, cols = super().unpacked_shape(parts, scheme)
        weight, stated = parts["weight"], parts.get("shape")
        fills_its_words = scheme.block.cols % _CODES_IN_A_WORD == 0 and scheme.block.cols <= cols
        if scheme.element != INT4 or fills_its_words or stated is None:
            return (*rows, cols)
        with Reader(sequential=False) as reader:
            true_cols = int(reader.bits(stated)[-1]) if stated.numel == len(weight.shape) else 0
        if not cols - _CODES_IN_A_WORD < true_cols <= cols or true_cols % 2:
            raise unsupported(weight.name, f"packed with {true_cols} columns in {weight.shape[-1]} words")
        return (*rows, true_cols)

    def float_form(self, layer: Layer) -> FloatForm:
        return FloatForm(layer.weight.name.removesuffix("_packed"), layer.transposed)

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
            Fault(Code.UNSUPPORTED, name, f"{name} calls for {what}, which is not supported", SEE_FORMATS)
            for name, what in found
        ]

    def lint(self, layers: dict[str, Layer], tensors: dict[str, Tensor]) -> list[Fault]:
        faults = []
        for layer in layers.values():
            if layer.scheme and layer.scheme.is_static and "input_zero_point" not in layer.parts:
                inputs = section(self._group(layer.name) or {}, "input_activations")
                if inputs.get("symmetric") is False:
                    message = f"{layer.name} has asymmetric static inputs, but no input_zero_point"
                    faults.append(Fault(Code.MISSING_PART, layer.name, message, CONVERT_AGAIN))
            if layer.scheme and layer.parts["scale"].name.endswith("_inv"):
                name = layer.parts["scale"].name
                message = f"{name} has the `fp8` method's name under a compressed-tensors config"
                faults.append(Fault(Code.CONFIG_MISMATCH, name, message, "rename it to weight_scale"))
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


def _packed_element(args: Json, weight: Tensor) -> Element:
    bits = args.get("num_bits")
    if args.get("symmetric") is False and weight.dtype != "I32":
        raise unsupported(weight.name, f"asymmetric {bits}-bit data in {weight.dtype}")
    element = _PACKED_ELEMENTS.get((word(args.get("type")), weight.dtype))
    if element is None or whole_number(bits) != 4:
        raise unsupported(weight.name, f"{bits}-bit data in {weight.dtype}")
    return element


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


def describes(group: Json, scheme: Scheme, weight: Tensor) -> bool:
    """Whether a layer that is built by this entry of `config_groups` takes weights in that scheme."""
    args = section(group, "weights")
    is_integer = word(args.get("type")) != "float"
    is_alike = (is_integer, args.get("num_bits", 8)) == (scheme.element.is_integer, scheme.element.bits)
    is_alike = is_alike and (not scheme.packing or scheme.zero_point == (args.get("symmetric") is False))
    return is_alike and _block(args, weight) == scheme.block and _activations(group) == scheme.activations


def _activations(group: Json) -> Activations:
    inputs = section(group, "input_activations")
    is_dynamic = inputs.get("dynamic") and word(inputs.get("dynamic")) != "local"  # which is under a static scale
    return "float" if not inputs else "dynamic" if is_dynamic else "static"


def _input_element(group: Json) -> Element | None:
    inputs = section(group, "input_activations")
    return _INPUT_ELEMENTS.get((word(inputs.get("type")), whole_number(inputs.get("num_bits")) or 8))


def _is_mx(scheme: Scheme) -> bool:
    return scheme.scale_dtype in EXPONENT_DTYPES


class CompressedTensorsWriter(Writer):
    dialect = CompressedTensors
    keeps_own_stacks = holds_zero_points = True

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

    def parts(self, layer: Layer, scheme: Scheme, model_dtype: Element) -> Parts:
        name = layer.name
        grid = (1,) if scheme.block == PER_TENSOR else layer.grid_shape(scheme.block)
        parts: dict[Part, Tensor] = {
            "weight": Tensor(weight_name(layer), scheme.element.dtype, layer.oriented(*layer.shape[-2:])),
            "scale": Tensor(weight_name(layer, "weight_scale"), scheme.scale_dtype, grid),
        }
        if scheme.packing:
            dtype = "I32" if scheme.element.is_integer else "U8"
            parts["weight"] = packed_weight(f"{name}.weight_packed", dtype, layer, scheme.packing)
        if scheme.element == INT4:
            parts["shape"] = Tensor(f"{name}.weight_shape", "I64", (2,))
        if scheme.second_scale:
            parts["second_scale"] = Tensor(f"{name}.weight_global_scale", "F32", (1,))
        if scheme.is_static:
            suffix, dtype = (
                ("input_global_scale", "F32") if scheme.second_scale else ("input_scale", scheme.scale_dtype)
            )
            parts["input_scale"] = Tensor(f"{name}.{suffix}", dtype, (1,))
        return parts

    def cache_scale(self, attention: str, key_leaf: str, side: str) -> Tensor:
        return super().cache_scale(attention, key_leaf, side)._replace(shape=(1,))

    def describe(self, output: Output) -> Description:
        members: dict[Scheme, list[str]] = {}
        for layer in output.layers:
            assert layer.scheme
            plain = (
                layer.scheme if _is_mx(layer.scheme) else layer.scheme._replace(scale_dtype="F32", power_of_two=False)
            )
            members.setdefault(plain, []).append(layer.stored_name)
        groups = {}
        for number, (scheme, modules) in enumerate(members.items()):
            # A head is no `Linear` to an engine, and lies wherever the engine nests the language model.
            heads = [_HEAD] if any(module.endswith("lm_head") for module in modules) else []
            targets = (_targets(modules, output.aliases) if len(members) > 1 else ["Linear"]) + heads
            groups[f"group_{number}"] = describe_group(scheme, targets)
        formats = {group["format"] for group in groups.values()}
        settings = {
            "quant_method": _METHOD,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": _ignored(output),
            SCHEME_KEY: FP8_SCHEME if output.has_cache_scales else None,
        }
        return Description(settings, {})


def _targets(modules: list[str], aliases: Aliases) -> list[str]:
    """Every name that some loader looks these modules up by."""
    parents = list(dict.fromkeys(expert.parent for module in modules if (expert := expert_of(module))))
    dense = [module for module in modules if not expert_of(module)]
    fused = [fused_name(module) for module in dense]  # some loaders know no others
    firsts = [module for module in modules if not ((expert := expert_of(module)) and expert.number)]
    targets = list(dict.fromkeys(firsts + fused))  # the regex below has the other experts, of which there are thousands
    if parents:  # a loader that stacks the experts finds their group by a regex that mentions them
        targets.append(f"re:{any_of(parents)}[.]")
    if others := aliases.of(list(dict.fromkeys(dense + fused + parents))):
        pattern = any_of(others) if parents else any_of(others).replace("experts", "expert[s]")  # as shared ones would
        targets.append(f"re:(?:.*[.])?{pattern}(?:[.]|$)")
    return targets


def _ignored(output: Output) -> list[str]:
    # Engines ask about the first expert's linears, under these names whatever the checkpoint calls them.
    parents = [module for module in output.unquantized if module.endswith(".experts")]
    probes = [f"{parent}.0.{leaf}_proj" for parent in parents for leaf in ("gate", "up", "down")]
    own = list(dict.fromkeys(output.unquantized + probes))
    patterns = output.aliases.float_patterns() + output.aliases.head_patterns()
    return own + output.aliases.of(own) + [f"re:{pattern}" for pattern in patterns]


def describe_group(scheme: Scheme, targets: list[str]) -> Json:
    """An entry of `config_groups`."""
    kind, bits = "int" if scheme.element.is_integer else "float", scheme.element.bits
    common: Json = {"num_bits": bits, "type": kind, "symmetric": True}
    name, dynamic = f"{kind}-quantized", "local" if scheme.second_scale else not scheme.is_static
    weights: Json = {"strategy": "group", "group_size": scheme.block.cols}
    if _is_mx(scheme):
        name = "mxfp4-pack-quantized" if scheme.packing else "mxfp8-quantized"
        weights = inputs = weights | {"scale_dtype": "torch.uint8"}
    elif scheme.second_scale:
        name = "nvfp4-pack-quantized"
        weights = inputs = weights | {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
    elif scheme.packing:
        name, inputs = "pack-quantized", {}
    elif scheme.block == PER_TENSOR:  # fused experts take per-tensor weights only with per-tensor inputs
        weights = inputs = {"strategy": "tensor"}
    elif scheme.block == PER_ROW:
        weights, inputs = {"strategy": "channel"}, {"strategy": "tensor" if scheme.is_static else "token"}
    else:
        weights, inputs = {"strategy": "block", "block_structure": list(scheme.block)}, weights
    return {
        "targets": targets,
        "format": name,
        "weights": common | weights | {"dynamic": False, "symmetric": not scheme.zero_point},
        "input_activations": None if scheme.activations == "float" else common | inputs | {"dynamic": dynamic},
        "output_activations": None,
    }
