"""NVIDIA ModelOpt's FP8 and NVFP4. Read only."""

from __future__ import annotations

from typing import ClassVar

from ckptconv import limits
from ckptconv.errors import Code, Fault
from ckptconv.formats.dialect import SEE_FORMATS, Dialect, code_element, evident_block, unsupported
from ckptconv.formats.fp8 import SkipList
from ckptconv.formats.layer import Part, Parts
from ckptconv.model.config import ModelConfig, names, section, word
from ckptconv.schemes import (
    COLUMN_PAIRS,
    DEFAULT_BLOCK,
    E4M3,
    EXPONENT_DTYPES,
    FP4,
    MX_BLOCK,
    NV_BLOCK,
    Activations,
    Scheme,
    SecondScale,
)
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.jsonfile import read_json

_SIDECAR = "hf_quant_config.json"


class ModelOpt(Dialect):
    name = "modelopt"
    sidecars = (_SIDECAR,)
    suffixes: ClassVar[dict[str, Part]] = {
        "weight": "weight",
        "weight_scale": "scale",
        "weight_scale_inv": "scale",
        "weight_scale_2": "second_scale",
        "input_scale": "input_scale",
    }

    def __init__(self, config: ModelConfig, folder: Folder) -> None:
        super().__init__(config, folder)
        if _SIDECAR in folder.files:
            self.settings = self.settings | section(
                read_json(folder.files[_SIDECAR], limits.CONFIG_BYTES), "quantization"
            )
        self._algorithm = word(self.settings.get("quant_algo"))
        self._skipped = SkipList(names(self.settings, "exclude_modules") + names(self.settings, "ignore"))

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        method = word(config.quantization.get("quant_method"))
        return (
            method.startswith("modelopt")
            or "quant_algo" in config.quantization
            or (_SIDECAR in folder.files and not method)
        )

    def scheme(self, module: str, parts: Parts) -> Scheme:
        weight, scale = parts["weight"], parts["scale"]
        activations: Activations = "static" if "input_scale" in parts else "dynamic"
        is_exponent = scale.dtype in EXPONENT_DTYPES
        second = SecondScale.MULTIPLIES if "second_scale" in parts else None
        if weight.dtype == "U8" and scale.dtype == E4M3.dtype:
            return Scheme(FP4, NV_BLOCK, scale.dtype, packing=COLUMN_PAIRS, second_scale=second)
        if weight.dtype in ("U8", "I8"):
            raise unsupported(weight.name, f"ModelOpt {self._algorithm.upper()}")
        block = MX_BLOCK if is_exponent else evident_block(weight, scale) or DEFAULT_BLOCK
        return Scheme(
            code_element(weight), block, scale.dtype, is_exponent, activations=activations, second_scale=second
        )

    def claim(self, module: str) -> str | None:
        return "float" if module in self._skipped else {"fp8": "fp8", "nvfp4": "fp4"}.get(self._algorithm)

    def obstacles(self, tensors: dict[str, Tensor]) -> list[Fault]:
        found = [name for name in tensors if name.endswith("pre_quant_scale")][:1]
        return [
            Fault(Code.UNSUPPORTED, name, f"{name} scales inputs at run time, which is not supported", SEE_FORMATS)
            for name in found
        ]
