"""The table of dialects and formats."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from ckptconv.errors import Code, refusal, unknown_name
from ckptconv.formats.awq import Awq, packing_of
from ckptconv.formats.bitsandbytes import BitsAndBytes
from ckptconv.formats.compressed_tensors import CompressedTensors, CompressedTensorsWriter
from ckptconv.formats.dialect import SEE_FORMATS, Dialect, Writer
from ckptconv.formats.fp8 import Fp8, Fp8Writer, Undeclared
from ckptconv.formats.gpt_oss import GptOss
from ckptconv.formats.gptq import Gptq
from ckptconv.formats.int8 import Int8
from ckptconv.formats.layer import Layer
from ckptconv.formats.modelopt import ModelOpt, ModelOptWriter
from ckptconv.formats.modelslim import TYPES, ModelSlim, ModelSlimWriter
from ckptconv.formats.quark import Quark
from ckptconv.formats.torchao import TorchAo
from ckptconv.formats.w4afp8 import EXPERTS, W4afp8, W4afp8Writer
from ckptconv.model.config import ModelConfig, section
from ckptconv.schemes import (
    BF16,
    COLUMN_PAIRS,
    DEFAULT_BLOCK,
    E4M3,
    F16,
    F32,
    FP4,
    INT4,
    INT8,
    MX_BLOCK,
    NV_BLOCK,
    OFFSET_COLUMN_PAIRS,
    PER_ROW,
    PER_TENSOR,
    TABLES,
    Block,
    Element,
    Scheme,
    SecondScale,
)
from ckptconv.storage.files import Folder

# The first that claims a checkpoint reads it.
DIALECTS: tuple[type[Dialect], ...] = (
    *(ModelSlim, W4afp8, ModelOpt, CompressedTensors, Fp8, GptOss),
    *(Awq, Gptq, BitsAndBytes, Quark, TorchAo, Int8),
    Undeclared,
)
WRITERS: dict[str, Writer] = {
    writer.dialect.name: writer
    for writer in (Fp8Writer(), CompressedTensorsWriter(), ModelOptWriter(), W4afp8Writer(), ModelSlimWriter())
}

FLOAT_FORMATS = {"bf16": BF16, "fp16": F16, "fp32": F32}
FLOAT_NAMES = {element: name for name, element in FLOAT_FORMATS.items()}
_MODEL = "model"  # scales are rounded to the model's dtype, as loaders would otherwise do behind our back
_EITHER, _CT, _ASCEND = (Fp8, CompressedTensors), (CompressedTensors,), (ModelSlim,)


@dataclass(frozen=True)
class Format:
    """A scheme that `--to` can name."""

    scheme: Scheme
    dialects: tuple[type[Dialect], ...]  # the first is the default
    dynamic: str | None = None  # what a layer gets where it can have no static input scale
    rest: str | None = None  # for a 4-bit one: what a MoE's other linears get, if not their source's own 8 bits
    groups: tuple[Block, ...] = ()  # those that `--block` can choose from, the largest first
    may_be_static: bool = False  # it stores input scales if there are any, and loads without them too

    def __post_init__(self) -> None:
        if not self.scheme.checked().can_be_encoded:
            raise NotImplementedError(f"no kernel writes {self.scheme}")

    def is_that_of(self, scheme: Scheme) -> bool:
        """Whether a stored scheme is this format, whatever the type of its scales and the form of its second one."""
        own = self.scheme
        alike = scheme._replace(
            scale_dtype=own.scale_dtype,
            zero_point=False,
            second_scale=scheme.second_scale and own.second_scale,
            block=own.block if scheme.block in self.groups else scheme.block,
            activations=own.activations if self.may_be_static else scheme.activations,
        )
        return alike == own

    def takes(self, block: Block) -> bool:
        """Whether `--block` can give it that one."""
        return block in self.groups if self.groups else self.scheme.block == DEFAULT_BLOCK

    def scheme_for(self, model_dtype: Element) -> Scheme:
        follows_model = self.scheme.scale_dtype == _MODEL
        return self.scheme._replace(scale_dtype=model_dtype.dtype) if follows_model else self.scheme


def _ascend(kind: str, dynamic: str | None = None, rest: str | None = None) -> Format:
    return Format(TYPES[kind]._replace(scale_dtype=_MODEL), _ASCEND, dynamic, rest)


_INT4_GROUPS = tuple(Block(1, size) for size in (128, 64, 32))
_INT4 = Scheme(INT4, _INT4_GROUPS[0], _MODEL, activations="float", packing=OFFSET_COLUMN_PAIRS)
_NVFP4 = Scheme(FP4, NV_BLOCK, E4M3.dtype, activations="static", packing=COLUMN_PAIRS, second_scale=SecondScale.DIVIDES)
_MXFP4 = Scheme(FP4, MX_BLOCK, "U8", power_of_two=True, activations="float", packing=COLUMN_PAIRS)


FORMATS = {
    "fp8-block": Format(Scheme(E4M3, DEFAULT_BLOCK), _EITHER),
    "fp8-block-ue8m0": Format(Scheme(E4M3, DEFAULT_BLOCK, power_of_two=True), _EITHER),
    "fp8-channel": Format(Scheme(E4M3, PER_ROW, _MODEL), _CT),
    "fp8-tensor": Format(Scheme(E4M3, PER_TENSOR, _MODEL), _CT),
    "fp8-static": Format(Scheme(E4M3, PER_TENSOR, _MODEL, activations="static"), _CT, "fp8-tensor"),
    "mxfp8": Format(Scheme(E4M3, MX_BLOCK, "U8", power_of_two=True), _CT),
    "w8a8": Format(Scheme(INT8, PER_ROW, _MODEL), _CT),
    "w8a8-static": Format(Scheme(INT8, PER_ROW, _MODEL, activations="static"), _CT, "w8a8"),
    "int4": Format(_INT4, _CT, groups=_INT4_GROUPS),
    "nvfp4": Format(_NVFP4, (CompressedTensors, ModelOpt), "nvfp4a16"),
    "nvfp4a16": Format(_NVFP4._replace(activations="float"), (CompressedTensors, ModelOpt)),
    "mxfp4": Format(_MXFP4, _CT),
    "w4afp8": Format(EXPERTS, (W4afp8,), rest="fp8-block", may_be_static=True),
    "ascend-w8a8-dynamic": _ascend("W8A8_DYNAMIC"),
    "ascend-w8a8": _ascend("W8A8", "ascend-w8a8-dynamic"),
    "ascend-w8a8-mix": _ascend("W8A8_MIX", "ascend-w8a8-dynamic"),
    "ascend-w8a16": _ascend("W8A16", "ascend-w8a8-dynamic"),
    "ascend-mxfp8": Format(TYPES["W8A8_MXFP8"], _ASCEND),
    "ascend-w4a8": _ascend("W4A8_DYNAMIC", rest="ascend-w8a8-dynamic"),
    "ascend-mxfp4": Format(TYPES["W4A8_MXFP"], _ASCEND, rest="ascend-mxfp8"),
}
READ_ONLY = {
    "other FP8": "e4m3fnuz and e5m2; `mxfp8`; ModelOpt; Quark; torchao; ComfyUI",
    "other INT8": "asymmetric, or in groups; GPTQ; bitsandbytes; ModelOpt; Quark",
    "other 4-bit": "AWQ; GPTQ; bitsandbytes; Quark; gpt-oss; DeepSeek V4's experts",
}


def format_name(typed: str) -> str:
    """A format as this table spells it."""
    name = typed.strip().lower().replace("_", "-")
    name = {element.name: short for short, element in FLOAT_FORMATS.items()}.get(name, name)
    if name not in FORMATS and name not in FLOAT_FORMATS:
        if usual := {"int8": "w8a8", "fp8": "fp8-block", "w4a16": "int4", "fp4": "nvfp4a16", "w4a8": "w4afp8"}.get(
            name
        ):
            hint = f"did you mean {usual}? `ckptconv formats` lists all"
            raise refusal(Code.BAD_OPTION, typed, f"{typed!r} could mean several formats", hint)
        if name in ("awq", "gptq", "bnb", "bitsandbytes", "nf4", "gguf"):
            hint = "for 4-bit weights that servers load, use int4; `ckptconv formats` lists all"
            raise refusal(Code.BAD_OPTION, typed, f"ckptconv does not write the format {typed!r}", hint)
        raise unknown_name("format", typed, [*FLOAT_FORMATS, *FORMATS])
    return name


def holds(writer: Writer, format: str) -> bool:
    return writer.dialect in FORMATS[format].dialects or format in writer.also_holds


def dialect_of(config: ModelConfig, folder: Folder) -> Dialect:
    if isinstance(own := config.raw.get("quantization"), dict) and "bits" in own:
        raise refusal(
            Code.UNSUPPORTED, "config.json", "config.json is for MLX's format, which is not supported", SEE_FORMATS
        )
    if key := _online_rotation_in(config):
        message = f"config.json has `{key}`, a rotation at run time, which is not supported"
        raise refusal(Code.UNSUPPORTED, "config.json", message, "convert the float model that this one was made from")
    for dialect in DIALECTS:
        if dialect.is_used_by(config, folder):
            return dialect(config, folder)
    method = config.quantization.get("quant_method")
    message = f"config.json has `quant_method` {method!r:.60}, which is not supported"
    if packing := packing_of(config.quantization):
        message = f"config.json is for AutoRound's {packing:.60} layout, which is not supported"
    raise refusal(Code.UNSUPPORTED, "config.json", message, SEE_FORMATS)


def _online_rotation_in(config: ModelConfig) -> str | None:
    """AutoRound adds these keys to whichever dialect it writes, and the tensors need show no sign of them."""
    if config.quantization.get("rotation_config"):
        return "rotation_config"
    spin = section(config.quantization, "spinquant_config") or section(config.raw, "spinquant_config")
    is_online = spin.get("r3") or spin.get("r4") or (spin.get("r1") and spin.get("online_r1_rotation") is not False)
    return "spinquant_config" if is_online else None


def format_of(layer: Layer, dialect: type[Dialect]) -> str:
    """The name of the format that a stored layer is in."""
    return _name_of(layer.scheme, dialect.name) if layer.scheme else FLOAT_NAMES[layer.element]


@functools.cache
def _name_of(scheme: Scheme, dialect: str) -> str:
    for name, found in FORMATS.items():
        if found.is_that_of(scheme) and any(each.name == dialect for each in found.dialects):
            return name
    return "ascend-mxfp4" if dialect == ModelSlim.name else _nearest_name(scheme)


def _nearest_name(scheme: Scheme) -> str:
    """For a scheme that is read, and not written in quite that way."""
    if scheme.element in TABLES.values():
        return scheme.element.name
    if scheme.element == INT4:
        return "int4"
    if scheme.element == FP4:
        return "nvfp4" if scheme.block == NV_BLOCK else "mxfp4"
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
