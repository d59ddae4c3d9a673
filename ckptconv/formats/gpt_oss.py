"""`quant_method: mxfp4`, as gpt-oss is released. It is written only by `--like`."""

from __future__ import annotations

from typing import ClassVar

from ckptconv.formats.dialect import Dialect, FloatForm, unsupported
from ckptconv.formats.layer import Layer, Part, Parts
from ckptconv.model.config import ModelConfig, word
from ckptconv.model.groups import expert_of
from ckptconv.schemes import COLUMN_PAIRS, FP4, MX_BLOCK, Scheme
from ckptconv.storage.files import Folder


class GptOss(Dialect):
    name = "mxfp4"
    suffixes: ClassVar[dict[str, Part]] = {"weight": "weight", "weight_blocks": "weight", "weight_scales": "scale"}

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        return word(config.quantization.get("quant_method")) == cls.name

    def scheme(self, module: str, parts: Parts) -> Scheme:
        weight = parts["weight"]
        if weight.dtype != "U8" or len(weight.shape) != 4 or weight.shape[-1] * 2 != MX_BLOCK.cols:
            raise unsupported(weight.name, "not in blocks of 16 bytes")
        return Scheme(FP4, MX_BLOCK, parts["scale"].dtype, power_of_two=True, activations="float", packing=COLUMN_PAIRS)

    def unpacked_shape(self, parts: Parts, scheme: Scheme) -> tuple[int, ...]:
        experts, rows, groups, _ = parts["weight"].shape
        return experts, rows, groups * MX_BLOCK.cols

    def float_form(self, layer: Layer) -> FloatForm:
        """It packs experts `[out, in]`, and stores their floats `[in, out]`."""
        name = layer.weight.name
        return FloatForm(name.removesuffix("_blocks"), layer.transposed or name.endswith("_blocks"))

    def claim(self, module: str) -> str | None:
        return "fp4" if expert_of(module) else "float"
