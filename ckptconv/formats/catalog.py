"""The table of dialects and formats."""

from __future__ import annotations

from typing import NamedTuple

from ckptconv.errors import refusal, unknown_name
from ckptconv.formats.compressed_tensors import CompressedTensors, CompressedTensorsWriter
from ckptconv.formats.dialect import SEE_FORMATS, Dialect, Writer
from ckptconv.formats.fp8 import Fp8, Fp8Writer, Undeclared
from ckptconv.formats.gpt_oss import GptOss
from ckptconv.formats.layer import Layer
from ckptconv.formats.modelopt import ModelOpt
from ckptconv.formats.modelslim import TYPES, ModelSlim, ModelSlimWriter, type_of
from ckptconv.model.config import ModelConfig
from ckptconv.schemes import (
    BF16,
    DEFAULT_BLOCK,
    E4M3,
    F16,
    F32,
    FP4,
    INT8,
    MX_BLOCK,
    NV_BLOCK,
    PER_ROW,
    PER_TENSOR,
    Element,
    Scheme,
)
from ckptconv.storage.files import Folder

# The first that claims a checkpoint reads it.
DIALECTS: tuple[type[Dialect], ...] = (ModelSlim, ModelOpt, CompressedTensors, Fp8, GptOss, Undeclared)
WRITERS: dict[str, Writer] = {
    writer.name: writer for writer in (Fp8Writer(), CompressedTensorsWriter(), ModelSlimWriter())
}

FLOAT_FORMATS = {"bf16": BF16, "fp16": F16, "fp32": F32}
FLOAT_NAMES = {element: name for name, element in FLOAT_FORMATS.items()}
_MODEL = "model"  # scales are rounded to the model's dtype, as loaders would otherwise do behind our back
_EITHER, _CT, _ASCEND = ("fp8", "compressed-tensors"), ("compressed-tensors",), ("modelslim",)


class Format(NamedTuple):
    scheme: Scheme
    dialects: tuple[str, ...]  # the first is the default
    dynamic: str | None = None  # what a layer gets where a static input scale would hurt

    def scheme_for(self, model_dtype: Element) -> Scheme:
        follows_model = self.scheme.scale_dtype == _MODEL
        return self.scheme._replace(scale_dtype=model_dtype.dtype) if follows_model else self.scheme


def _ascend(kind: str, dynamic: str | None = None) -> Format:
    return Format(TYPES[kind]._replace(scale_dtype=_MODEL), _ASCEND, dynamic)


FORMATS = {
    "fp8-block": Format(Scheme(E4M3, DEFAULT_BLOCK), _EITHER),
    "fp8-block-ue8m0": Format(Scheme(E4M3, DEFAULT_BLOCK, power_of_two=True), _EITHER),
    "fp8-channel": Format(Scheme(E4M3, PER_ROW, _MODEL), _CT),
    "fp8-tensor": Format(Scheme(E4M3, PER_TENSOR, _MODEL), _CT),
    "fp8-static": Format(Scheme(E4M3, PER_TENSOR, _MODEL, activations="static"), _CT, "fp8-tensor"),
    "mxfp8": Format(Scheme(E4M3, MX_BLOCK, "U8", power_of_two=True), _CT),
    "w8a8": Format(Scheme(INT8, PER_ROW, _MODEL), _CT),
    "w8a8-static": Format(Scheme(INT8, PER_ROW, _MODEL, activations="static"), _CT, "w8a8"),
    "ascend-w8a8-dynamic": _ascend("W8A8_DYNAMIC"),
    "ascend-w8a8": _ascend("W8A8", "ascend-w8a8-dynamic"),
    "ascend-w8a8-mix": _ascend("W8A8_MIX", "ascend-w8a8-dynamic"),
    "ascend-w8a16": _ascend("W8A16"),
    "ascend-mxfp8": Format(TYPES["W8A8_MXFP8"], _ASCEND),
}
READ_ONLY = {
    "other FP8": "e4m3fnuz, e5m2 and e5m2fnuz weights; `quant_method: mxfp8`; ModelOpt FP8",
    "other INT8": "asymmetric, per-tensor or per-group weights; ModelSlim's older layout",
    "mxfp4": "compressed-tensors, gpt-oss, DeepSeek V4's experts",
    "nvfp4": "compressed-tensors, ModelOpt",
    "int4": "compressed-tensors' symmetric packed INT4, as in Kimi",
    "ascend-w4a8": "ModelSlim's W4A8_DYNAMIC",
}


def format_name(typed: str) -> str:
    """A format as this table spells it."""
    name = typed.strip().lower().replace("_", "-")
    name = {element.name: short for short, element in FLOAT_FORMATS.items()}.get(name, name)
    if name not in FORMATS and name not in FLOAT_FORMATS:
        if usual := {"int8": "w8a8", "fp8": "fp8-block"}.get(name):
            hint = f"did you mean {usual}? `ckptconv formats` lists all"
            raise refusal("bad-option", typed, f"{typed!r} is not one format", hint)
        raise unknown_name("format", typed, [*FLOAT_FORMATS, *FORMATS])
    return name


def dialect_of(config: ModelConfig, folder: Folder) -> Dialect:
    for dialect in DIALECTS:
        if dialect.is_used_by(config, folder):
            return dialect(config, folder)
    method = config.quantization.get("quant_method")
    message = f"config.json has `quant_method` {method!r:.60}, which is not supported"
    raise refusal("unsupported", "config.json", message, SEE_FORMATS)


def format_of(layer: Layer, dialect: str) -> str:
    """The name of the format that a stored layer is in."""
    scheme = layer.scheme
    if scheme is None:
        return FLOAT_NAMES[layer.element]
    if dialect == ModelSlim.name:
        kind = type_of(scheme)
        return next(
            (n for n, f in FORMATS.items() if f.dialects == _ASCEND and type_of(f.scheme) == kind), "ascend-w4a8"
        )
    if scheme.packing:
        return "int4" if scheme.packing != FP4 else "nvfp4" if scheme.block == NV_BLOCK else "mxfp4"
    if scheme.element.is_integer:
        return {"static": "w8a8-static", "float": "w8a16"}.get(scheme.activations, "w8a8")
    if scheme.block == PER_TENSOR:
        name = "fp8-static" if scheme.is_static else "fp8-tensor"
    elif scheme.block == PER_ROW:
        name = "fp8-channel"
    elif scheme.power_of_two:
        name = "mxfp8" if scheme.block == MX_BLOCK else "fp8-block-ue8m0"
    else:
        name = "fp8-block"
    return name if scheme.element == E4M3 else f"{name}-{scheme.element.name.removeprefix('float8_')}"
