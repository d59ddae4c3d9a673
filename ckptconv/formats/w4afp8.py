"""`quant_method: w4afp8`: routed experts in INT4, and every other linear as `quant_method: fp8` has it."""

from __future__ import annotations

from collections.abc import Collection

from ckptconv.formats.dialect import Description, Output, packed_weight, unsupported
from ckptconv.formats.fp8 import Fp8, Fp8Writer, cache_settings, skip_lists
from ckptconv.formats.layer import Layer, Part, Parts
from ckptconv.model.config import ModelConfig, whole_number, word
from ckptconv.model.groups import expert_leaves, expert_of
from ckptconv.schemes import BF16, COLUMN_PAIRS, DEFAULT_BLOCK, E4M3, FLOATS, INT4, Activations, Block, Element, Scheme
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor

EXPERTS = Scheme(INT4, Block(1, 128), BF16.dtype, packing=COLUMN_PAIRS, input_element=E4M3)


class W4afp8(Fp8):
    name = "w4afp8"

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        return word(config.quantization.get("quant_method")) == cls.name

    def owner_of(self, module: str, tensors: Collection[str]) -> str:
        """Releases store the input scale of an expert's `gate_proj` under `w1`."""
        expert = expert_of(module)
        if not (expert and expert.part) or f"{module}.weight" in tensors:
            return module
        return f"{module.rpartition('.')[0]}.{expert_leaves(expert.parent, numbered=False)[expert.part]}"

    def scheme(self, module: str, parts: Parts) -> Scheme:
        weight, scale = parts["weight"], parts["scale"]
        if weight.dtype != "I8":
            return super().scheme(module, parts)._replace(activations="dynamic")
        if scale.dtype not in FLOATS:
            raise unsupported(scale.name, f"stored as {scale.dtype}")
        block = Block(1, max(whole_number(self.settings.get("group_size")) or EXPERTS.block.cols, 1))
        activations: Activations = "static" if "input_scale" in parts else "dynamic"
        return EXPERTS._replace(block=block, scale_dtype=scale.dtype, activations=activations)

    def claim(self, module: str) -> str | None:
        claimed = super().claim(module)
        return "int4" if claimed != "float" and expert_of(module) else claimed


class W4afp8Writer(Fp8Writer):
    dialect = W4afp8
    model_dtypes = (BF16,)
    stacks_experts = keeps_own_stacks = False
    mixes_schemes = True
    also_holds = ("fp8-block",)

    def objection(self, layer: Layer, scheme: Scheme) -> str | None:
        if bool(expert_of(layer.name)) != bool(scheme.packing):
            return "this dialect has INT4 for routed experts only, and FP8 for all other linears"
        if not scheme.packing and scheme.block != DEFAULT_BLOCK:
            return f"this dialect has FP8 only in {DEFAULT_BLOCK} blocks"
        return super().objection(layer, scheme)

    def scale_dtype(self, scheme: Scheme, source: Scheme) -> str:
        return source.scale_dtype if scheme.packing else scheme.scale_dtype

    def parts(self, layer: Layer, scheme: Scheme, model_dtype: Element) -> Parts:
        parts: dict[Part, Tensor] = dict(super().parts(layer, scheme, model_dtype))
        if scheme.packing:
            parts["weight"] = packed_weight(parts["weight"].name, "I8", layer, scheme.packing)
            parts["scale"] = parts["scale"]._replace(dtype=scheme.scale_dtype)
        if scheme.is_static:
            parts["input_scale"] = Tensor(f"{layer.name}.input_scale", scheme.scale_dtype, (1,))
        return parts

    def describe(self, output: Output) -> Description:
        settings = {
            "quant_method": self.dialect.name,
            "activation_scheme": "dynamic",
            "weight_block_size": list(DEFAULT_BLOCK),
            "group_size": EXPERTS.block.cols,
        }
        return Description(settings | cache_settings(output) | skip_lists(output), {})
