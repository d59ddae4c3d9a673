"""From tensors to layers: pair each weight with its scales, by name, and check that their shapes fit."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from ckptconv.checkpoint.expert_stacks import own_stacks
from ckptconv.errors import CkptconvError, Code, Fault, refusal, show_shape, unknown_name
from ckptconv.formats.cache_forms import KEY_LEAVES, Declared
from ckptconv.formats.dialect import Dialect, unsupported
from ckptconv.formats.layer import FrozenParts, Layer, Part, Parts
from ckptconv.model.config import word
from ckptconv.model.groups import expert_of
from ckptconv.model.projections import DOWN, GATE_UP
from ckptconv.schemes import CODES, EXPONENT_DTYPES, FLOATS, FP8, PER_ROW, PER_TENSOR, Block, Scheme
from ckptconv.storage.headers import Tensor

EXPERT_GRIDS = ("per-half", "continuous")
_STACK = re.compile(r"((?:.*\.)?experts\.(?:gate_up_proj|down_proj|gate_proj|up_proj))(?:_(\w+))?")
_CACHE_SCALE = re.compile(r"(?:[qkv]|kv|prob|output)_(?:scale|zero_point)")
_ASCEND_CACHE_SCALE = re.compile(r"\.(?:kv_cache_|fa_[qkv]\.)(?:scale|offset)$")
_PACKED_DTYPES = ("U8", "U16", "I16", "U32", "I32", "F4", "F6_E2M3", "F6_E3M2", "F8_E8M0")
_FOREIGN_WEIGHTS = (".qweight", ".weight_packed", "_proj_blocks")
_PART_DTYPES: dict[Part, tuple[str, ...]] = {
    "scale": (*FLOATS, *EXPONENT_DTYPES, "F8_E4M3"),
    "zero_point": (*FLOATS, "I8", "I32"),
    "input_zero_point": (*FLOATS, "I8", "I32"),
    "deq_scale": ("F32", "I64"),
    "quant_bias": ("I32",),
    "shape": ("I32", "I64"),
    **dict.fromkeys(("second_scale", "input_scale"), tuple(FLOATS)),
}
_UNKNOWN = "if the config and the shards are the release's own, its layout is not one that ckptconv knows"
_WHOLE_OR_UNKNOWN = f"give the whole checkpoint, with every shard; {_UNKNOWN}"


class Pairing(NamedTuple):
    layers: dict[str, Layer]  # every matrix, quantized or not
    others: list[Tensor]  # norms, biases and the rest
    cache_scales: list[Tensor]
    faults: list[Fault]


def part_of(tensor: Tensor, suffixes: dict[str, Part]) -> tuple[str, Part] | None:
    """The module that a tensor would be a part of, and which part."""
    name = tensor.name
    module, _, suffix = name.rpartition(".")
    if suffix in suffixes or suffix == "weight":
        return module, suffixes.get(suffix, "weight")
    if stack := _STACK.fullmatch(name):
        part = (suffixes.get(f"weight_{stack[2]}") or suffixes.get(stack[2])) if stack[2] else "weight"
        return (stack[1], part) if part else None
    if suffix.endswith("_scale_inv"):
        return name.removesuffix("_scale_inv"), "scale"
    return (name, "weight") if tensor.dtype in FP8 else None


def module_of(name: str, dialect: Dialect) -> str:
    """`part_of` for a tensor that is known only by name. One that is no part stands for itself."""
    module, _ = part_of(Tensor(name, "", ()), dialect.suffixes) or (name, None)
    return module


def is_ordinary_scale(tensor: Tensor) -> bool:
    """Some models have parameters named `.scale`; it is a quantization scale only beside low-precision codes."""
    return tensor.name.rpartition(".")[2] == "scale" and tensor.dtype != "F8_E8M0"


def pair(tensors: dict[str, Tensor], dialect: Dialect, expert_grid: str | None, unreadable: set[str]) -> Pairing:
    found = Pairing({}, [], [], [])
    modules: dict[str, list[tuple[Part, Tensor]]] = {}
    is_quantized = any(tensor.dtype in CODES or tensor.dtype in _PACKED_DTYPES for tensor in tensors.values())
    may_scale_a_cache = (is_quantized and dialect.settings) or dialect.declared_cache(dialect.settings) is Declared.FP8
    builder = LayerBuilder(dialect, expert_grid, tensors)
    bare = builder.parts_of_bare_stacks()
    for tensor in tensors.values():
        if tensor.name.endswith("_fake_quantizer.qscale_act"):  # Mistral's name for those of the cache
            found.cache_scales.append(tensor)
        elif place := bare.get(tensor.name) or part_of(tensor, dialect.suffixes):
            module, part = place
            owner = dialect.owner_of(module, tensors) if part == "input_scale" else module
            modules.setdefault(owner, []).append((part, tensor))
        elif tensor.name.endswith(_FOREIGN_WEIGHTS):
            found.faults.extend(unsupported(tensor.name, "packed in a way that the config does not describe").faults)
        elif may_scale_a_cache and _is_cache_scale(tensor, tensors, dialect):
            found.cache_scales.append(tensor)
        else:
            found.others.append(tensor)

    hidden = {module_of(name, dialect) for name in unreadable}
    for module, members in modules.items():
        try:
            layer, rest = builder.build(module, members)
        except CkptconvError as error:
            if module not in hidden:  # else its cause is the bad shard, which is reported
                found.faults.extend(error.faults)
            continue
        found.others.extend(rest)
        if layer:
            found.layers[layer.name] = layer
    found.faults.extend(_unread_parts(found, tensors))
    return found


def _is_cache_scale(tensor: Tensor, tensors: dict[str, Tensor], dialect: Dialect) -> bool:
    """Some models learn a `q_scale` or an `output_scale`; a KV cache's have one value, or one for each head."""
    if _ASCEND_CACHE_SCALE.search(tensor.name):
        return True
    module, _, suffix = tensor.name.rpartition(".")
    if not (_CACHE_SCALE.fullmatch(suffix) and _is_in_attention(module, tensors)):
        return False
    if suffix.startswith("output"):
        return tensor.numel == 1 and module.endswith("_proj")
    is_of_cache = suffix.startswith(("k", "v")) or f"{module}.k_scale" in tensors
    return is_of_cache and tensor.numel in (1, dialect.config.heads, dialect.config.kv_heads)


def _is_in_attention(module: str, tensors: dict[str, Tensor]) -> bool:
    """Hybrid models call every kind of block a `mixer`."""
    block = module.rpartition(".")[0] if module.endswith("_proj") else module
    makes_keys = (f"{block}.{leaf}.{codes}" in tensors for leaf in KEY_LEAVES for codes in ("weight", "weight_packed"))
    return "attn" in module or "attention" in module or any(makes_keys)


def _unread_parts(found: Pairing, tensors: dict[str, Tensor]) -> Iterator[Fault]:
    """Tensors that clearly belong to some quantization, and that no layer took."""
    for tensor in found.others:
        module, _, suffix = tensor.name.rpartition(".")
        layer = found.layers.get(module)
        if layer and layer.scheme and suffix.startswith("weight_") and not suffix.endswith(("_g_idx", "_second")):
            yield from unsupported(tensor.name, "a part that the config's quantization method does not have").faults
        elif tensor.dtype in ("I8", "U8") and any(f"{tensor.name}_scale{end}" in tensors for end in ("", "s", "_inv")):
            yield from unsupported(tensor.name, "quantized under a name that is not known").faults


class LayerBuilder:
    def __init__(self, dialect: Dialect, expert_grid: str | None, tensors: dict[str, Tensor]) -> None:
        if expert_grid not in (None, *EXPERT_GRIDS):
            raise unknown_name("expert grid", str(expert_grid), EXPERT_GRIDS)
        self._dialect = dialect
        self._config = dialect.config
        recorded = word(dialect.settings.get("expert_grid"))
        self._expert_grid = recorded if recorded in EXPERT_GRIDS else expert_grid
        self._tensors = tensors
        self._own_stacks = own_stacks(tensors, dialect.config)

    def parts_of_bare_stacks(self) -> dict[str, tuple[str, Part]]:
        """`part_of` for the stacks that are parameters and no modules, as `experts.w13` and `experts.w13_scale` are."""
        endings = {
            word.removeprefix("weight"): part for word, part in self._dialect.suffixes.items() if "weight" in word
        }
        bare = (name for name in self._own_stacks if not name.endswith(".weight"))
        return {name + ending: (name, part) for name in bare for ending, part in endings.items()}

    def build(self, module: str, members: list[tuple[Part, Tensor]]) -> tuple[Layer | None, list[Tensor]]:
        """The module's layer if it has one, and those of its tensors that turn out to be ordinary."""
        parts = FrozenParts(members)
        weight = parts.get("weight")
        if weight is None or not (weight.dtype in CODES or (weight.dtype in _PACKED_DTYPES and len(weight.shape) > 1)):
            return self._unquantized(module, members, weight)
        if len(parts) < len(members):
            rivals = " and ".join(tensor.name for part, tensor in members if sum(p == part for p, _ in members) > 1)
            message = f"{weight.name} has rivals for one role: {rivals}"
            raise refusal(Code.RIVAL_SCALES, weight.name, message, "remove the stale one")
        if "scale" not in parts and not ("deq_scale" in parts and "input_scale" in parts):
            message = f"{weight.name} is {weight.dtype}, but has no scale"
            raise refusal(Code.MISSING_SCALE, weight.name, message, _WHOLE_OR_UNKNOWN)
        if len(weight.shape) < 2 or not weight.numel:
            raise unsupported(weight.name, f"quantized with shape {show_shape(weight.shape)}")
        for part, tensor in members:
            if tensor.dtype not in _PART_DTYPES.get(part, (tensor.dtype,)):
                raise unsupported(tensor.name, f"stored as {tensor.dtype}")
        scheme = self._dialect.scheme(module, parts).checked()
        if scheme.zero_point and "zero_point" not in parts:
            message = f"{weight.name} is asymmetric, but has no zero point"
            raise refusal(Code.MISSING_ZERO_POINT, weight.name, message, _WHOLE_OR_UNKNOWN)
        layer = self._gridded(self._layer(module, parts, scheme))
        _check_small_parts(layer)
        return layer, []

    def _unquantized(
        self, module: str, members: list[tuple[Part, Tensor]], weight: Tensor | None
    ) -> tuple[Layer | None, list[Tensor]]:
        for part, tensor in members:
            if part in ("scale", "deq_scale") and not is_ordinary_scale(tensor):
                if weight is None:
                    raise refusal(Code.ORPHAN_SCALE, tensor.name, f"{tensor.name} has no weight", _WHOLE_OR_UNKNOWN)
                message = f"{tensor.name} is left beside {weight.name}, which is {weight.dtype} and so not quantized"
                hint = "if the weight is already dequantized, remove the scale"
                raise refusal(Code.ORPHAN_SCALE, tensor.name, message, hint)
        rest = [tensor for _, tensor in members]
        if weight is None or weight.dtype not in FLOATS or not weight.numel:
            return None, rest
        is_stack = len(weight.shape) == 3 and ("expert" in module or "moe" in module or weight.name in self._own_stacks)
        if len(weight.shape) != 2 and not is_stack:
            return None, rest
        rest.remove(weight)
        return self._layer(module, FrozenParts({"weight": weight}), None), rest

    def _layer(self, module: str, parts: Parts, scheme: Scheme | None) -> Layer:
        weight = parts["weight"]
        shape = weight.shape
        if scheme and scheme.packing:
            return Layer(module, parts, self._dialect.unpacked_shape(parts, scheme), scheme)
        module, is_transposed = self._own_stacks.get(weight.name) or (module, None)
        if len(shape) == 3 and (self._is_transposed(module, shape) if is_transposed is None else is_transposed):
            return Layer(module, parts, (shape[0], shape[2], shape[1]), scheme, transposed=True)
        return Layer(module, parts, shape, scheme, chunks=self._qkv_chunks(module, shape))

    def _qkv_chunks(self, module: str, shape: tuple[int, ...]) -> int:
        chunks = self._config.qkv_chunks(module)
        if shape[-2] % chunks:
            raise unsupported(module, f"{shape[-2]} rows that do not split into {chunks} chunks of Q, K and V")
        return chunks

    def _is_transposed(self, module: str, shape: tuple[int, ...]) -> bool:
        expert = expert_of(module)
        if expert is None:
            return False
        # One stack can fit either way, but the two of a layer cannot both do so.
        gate_up, down = (self._tensors.get(f"{expert.parent}.{leaf}") for leaf in (GATE_UP, DOWN))
        if gate_up and down and len(gate_up.shape) == len(down.shape) == 3:
            if gate_up.shape[1:] == (2 * down.shape[2], down.shape[1]):
                return False
            if gate_up.shape[1:] == (down.shape[2], 2 * down.shape[1]):
                return True
        hidden = self._config.hidden_size
        if hidden in shape[1:] and shape[1] != shape[2]:
            return (shape[1] == hidden) != (expert.part == "down")
        return self._config.family.transposed_experts

    def _gridded(self, layer: Layer) -> Layer:
        """The layer with the chunks that its scales were made for."""
        assert layer.scheme
        block, scale = layer.scheme.block, layer.parts.get("scale") or layer.parts["deq_scale"]
        options = [layer]
        if layer.is_gate_up_stack and layer.shape[1] % 2 == 0:
            if block == PER_TENSOR or layer.shape[1] // 2 % block.rows:
                options.append(layer._replace(chunks=2))
        elif block.rows == 1 or block == PER_TENSOR:
            options = [layer._replace(chunks=1)]
        fitting = [option for option in options if scale_fits(option, block, scale)]
        if len(fitting) == 2 and block != PER_TENSOR:
            if self._expert_grid is None:
                message = (
                    f"{scale.name} fits both a grid that restarts at the up half and one that runs on through it, "
                    f"and they give different weights"
                )
                hint = "pass --expert-grid per-half (as engines hold them) or --expert-grid continuous"
                raise refusal(Code.AMBIGUOUS_GRID, scale.name, message, hint)
            continuous, per_half = fitting
            return per_half if self._expert_grid == "per-half" else continuous
        if not fitting:
            raise scale_misfit(options[-1], block, scale)
        return fitting[0]


def scale_fits(layer: Layer, block: Block, scale: Tensor) -> bool:
    if block == PER_TENSOR:
        return scale.numel in (1, layer.stack * layer.chunks)
    expected = layer.grid_shape(block)
    return scale.shape == expected or (block == PER_ROW and scale.shape in (layer.shape[:-1], (*layer.shape[:-1], 1)))


def scale_misfit(layer: Layer, block: Block, scale: Tensor) -> CkptconvError:
    needs = "one scale" if block == PER_TENSOR else show_shape(layer.grid_shape(block))
    cut = f"scaled {block}" if block in (PER_TENSOR, PER_ROW) else f"in {block} blocks"
    message = (
        f"{scale.name} is {show_shape(scale.shape)}, but a {show_shape(layer.weight.shape)} weight {cut} needs {needs}"
    )
    others = [Block(side, side) for side in (128, 64, 32, 256)] + [Block(1, side) for side in (32, 128, 16, 64)]
    other = next((other for other in others if scale.shape == layer.grid_shape(other)), None)
    hint = f"these scales fit {other} blocks; check the block size in config.json" if other else _UNKNOWN
    return refusal(Code.SCALE_SHAPE, scale.name, message, hint)


def _check_small_parts(layer: Layer) -> None:
    parts = layer.parts
    if len(parts) == 2:
        return
    per_expert = (1, layer.stack * layer.chunks)
    scale = parts.get("scale") or parts["deq_scale"]
    counts: dict[Part, tuple[int, ...]] = {
        "zero_point": (scale.numel,),
        "second_scale": per_expert,
        "input_scale": (*per_expert, 2 * layer.stack) if layer.stack > 1 else (1,),
        "input_zero_point": per_expert,
        "deq_scale": (layer.rows,),
        "quant_bias": (layer.rows,),
    }
    for part, tensor in parts.items():
        if part in counts and tensor.numel not in counts[part]:
            message = f"{tensor.name} is {show_shape(tensor.shape)}, but its layer needs {counts[part][-1]} values"
            raise refusal(Code.SCALE_SHAPE, tensor.name, message, _UNKNOWN)
