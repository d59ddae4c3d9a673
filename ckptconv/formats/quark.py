"""AMD Quark's FP8, INT8 and MXFP4. They are only read."""

from __future__ import annotations

import fnmatch
from typing import ClassVar

from ckptconv.errors import Code, Fault
from ckptconv.formats.dialect import SEE_FORMATS, Dialect, code_element, config_block, unsupported
from ckptconv.formats.layer import Part, Parts
from ckptconv.model.config import ModelConfig, section, word
from ckptconv.schemes import COLUMN_PAIRS, EXPONENT_DTYPES, FP4, PER_ROW, PER_TENSOR, Activations, Block, Scheme
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.jsonfile import Json

_ELEMENT_WORDS = ("fp8_e4m3", "fp8_e5m2", "int8")
_OBSTACLES = {
    **dict.fromkeys(("input_rotation", "output_rotation"), "rotates at run time"),
    "bias_scale": "belongs to a quantized bias",
}


class Quark(Dialect):
    name = "quark"
    suffixes: ClassVar[dict[str, Part]] = {
        "weight": "weight",
        "weight_scale": "scale",
        "weight_scale_inv": "scale",
        "weight_zero_point": "zero_point",
        "input_scale": "input_scale",
        "input_zero_point": "input_zero_point",
    }

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        return word(config.quantization.get("quant_method")) == cls.name

    def _settings_of(self, module: str) -> Json:
        by_name, by_type = (section(self.settings, f"layer{it}_quant_config") for it in ("", "_type"))
        glob = module if module in by_name else next((it for it in by_name if fnmatch.fnmatchcase(module, it)), "")
        return section(by_name, glob) or section(by_type, "Linear") or section(self.settings, "global_quant_config")

    def scheme(self, module: str, parts: Parts) -> Scheme:
        weight, scale, settings = parts["weight"], parts["scale"], self._settings_of(module)
        args, inputs = settings.get("weight"), settings.get("input_tensors")
        if not isinstance(args, dict):
            raise unsupported(weight.name, "quantized by Quark in several stages")
        kind, is_exponent = word(args.get("dtype")), scale.dtype in EXPONENT_DTYPES
        if is_exponent and (form := word(args.get("scale_format"))) not in ("", "e8m0"):  # E5M3 is in bytes too
            raise unsupported(weight.name, f"Quark's {kind:.20} with {form:.20} scales")
        is_mxfp4 = kind == "fp4" and weight.dtype == "U8" and is_exponent
        if not (is_mxfp4 or kind in _ELEMENT_WORDS):
            raise unsupported(weight.name, f"Quark's {kind:.20} with {scale.dtype} scales")
        activations: Activations = "static" if "input_scale" in parts else "dynamic" if inputs else "float"
        element, packing = (FP4, COLUMN_PAIRS) if is_mxfp4 else (code_element(weight), None)
        is_asymmetric = args.get("symmetric") is False and element.is_integer
        return Scheme(element, _block(args, weight), scale.dtype, is_exponent, is_asymmetric, activations, packing)

    def obstacles(self, tensors: dict[str, Tensor]) -> list[Fault]:
        found = {what: name for name in tensors if (what := _OBSTACLES.get(name.rpartition(".")[2]))}
        return [
            Fault(Code.UNSUPPORTED, name, f"{name} {what}, which is not supported", SEE_FORMATS)
            for what, name in found.items()
        ]


def _block(args: Json, weight: Tensor) -> Block:
    strategy, axis, block = word(args.get("qscheme")), args.get("ch_axis"), None
    if strategy == "per_tensor":
        block = PER_TENSOR
    elif strategy == "per_channel" and axis in (None, 0, -2):
        block = PER_ROW
    elif strategy == "per_group" and axis in (None, 1, -1):
        block = config_block({"group_size": [1, args.get("group_size")]}, "group_size")
    elif strategy == "per_block":
        block = config_block(args, "block_size")
    if block is None:
        raise unsupported(weight.name, f"quantized {strategy:.20} along axis {axis!r:.10}")
    return block
