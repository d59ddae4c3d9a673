"""`quant_method: blockwise_int8` and `w8a8_int8`, for GPUs with no FP8. They are only read."""

from __future__ import annotations

from ckptconv.formats.dialect import unsupported
from ckptconv.formats.fp8 import Fp8
from ckptconv.formats.layer import Parts
from ckptconv.model.config import ModelConfig, word
from ckptconv.schemes import FLOATS, INT8, PER_ROW, Scheme
from ckptconv.storage.files import Folder


class Int8(Fp8):
    name = "int8"
    has_fp8_linears = False

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        return word(config.quantization.get("quant_method")) in ("blockwise_int8", "w8a8_int8")

    def scheme(self, module: str, parts: Parts) -> Scheme:
        weight, scale = parts["weight"], parts["scale"]
        if weight.dtype != INT8.dtype or scale.dtype not in FLOATS:
            raise unsupported(weight.name, f"{weight.dtype} with {scale.dtype} scales under a config for INT8")
        return Scheme(INT8, self.block or PER_ROW, scale.dtype)

    def claim(self, module: str) -> str | None:
        return "float" if super().claim(module) == "float" else None
