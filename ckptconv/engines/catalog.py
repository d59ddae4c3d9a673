"""The engines, and which formats each loads on which cards, at the versions named here."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ckptconv.engines.cards import FIRST_FP8_NPU, FIRST_INT4_NPU, Card
from ckptconv.errors import Code, refusal, unknown_name
from ckptconv.formats.awq import Awq
from ckptconv.formats.bitsandbytes import BitsAndBytes
from ckptconv.formats.compressed_tensors import CompressedTensors
from ckptconv.formats.dialect import Dialect, kind_of
from ckptconv.formats.fp8 import Fp8, Undeclared
from ckptconv.formats.gpt_oss import GptOss
from ckptconv.formats.gptq import Gptq
from ckptconv.formats.int8 import Int8
from ckptconv.formats.modelopt import ModelOpt
from ckptconv.formats.modelslim import ModelSlim
from ckptconv.formats.quark import Quark
from ckptconv.formats.torchao import TorchAo
from ckptconv.formats.w4afp8 import W4afp8
from ckptconv.model.config import word
from ckptconv.schemes import E4M3, FP4, MX_BLOCK, Scheme


class Support(NamedTuple):
    lowest: int = 0  # the oldest GPU that loads it
    native: int = 0  # the oldest that runs it with quantized activations
    highest_nvidia: int = 999
    lowest_amd: int | None = None  # if not the same

    def lowest_for(self, card: Card) -> int:
        return self.lowest_amd if card.gfx and self.lowest_amd else self.lowest


Stored = tuple[type[Dialect], str]  # a dialect, and a kind of element as `stored_as` names it


def stored_as(scheme: Scheme, dialect: type[Dialect]) -> Stored:
    is_mx = scheme.block == MX_BLOCK and scheme.element in (E4M3, FP4)
    return dialect, f"mx{kind_of(scheme)}" if is_mx else kind_of(scheme)


@dataclass(frozen=True, eq=False)
class Engine:
    name: str  # as `--engine` takes it
    title: str
    version: str
    loads: Mapping[Stored, Support]  # it does not load what is absent here
    unread: tuple[Stored, ...] = ()  # but for these its source was not read, so there is no verdict either way
    unread_dialects: tuple[type[Dialect], ...] = ()  # likewise
    unread_families: tuple[str, ...] = ()  # it has a loader of their own for these
    usual_dialects: tuple[type[Dialect], ...] = ()  # `convert` writes these for it, so it heeds its rules for them
    float_modules: Mapping[str, str] = field(default_factory=dict)  # words of names that it wants unquantized, and why
    is_server: bool = True  # by default, an output must be right in those that are
    was_run: bool = True  # its loader was, and `data/` has what it did

    def __str__(self) -> str:
        return f"{self.title} {self.version}"


_FOUR_BIT: tuple[Stored, ...] = (
    (Fp8, "mxfp4"),
    (CompressedTensors, "fp4"),
    (CompressedTensors, "mxfp4"),
    (CompressedTensors, "int4"),
    (ModelOpt, "fp4"),
    (GptOss, "mxfp4"),
)

_W4AFP8: dict[Stored, Support] = {(W4afp8, "fp8"): Support(), (W4afp8, "int4"): Support(90, highest_nvidia=99)}

VLLM = Engine(
    "vllm",
    "vLLM",
    "0.36.0",
    loads={
        (Fp8, "fp8"): Support(75, 89),
        (Fp8, "mxfp8"): Support(80, 100),
        (Fp8, "mxfp4"): Support(80, 100),
        (CompressedTensors, "fp8"): Support(75, 89),
        (CompressedTensors, "int8"): Support(75, highest_nvidia=99),
        (CompressedTensors, "mxfp8"): Support(75, 100),
        (CompressedTensors, "fp4"): Support(75, 100),
        (CompressedTensors, "int4"): Support(75),
        (ModelOpt, "fp8"): Support(80, 89),
        (ModelOpt, "mxfp8"): Support(80, 100),
        (ModelOpt, "fp4"): Support(75, 100),
        (ModelOpt, "int8"): Support(75),
        (CompressedTensors, "mxfp4"): Support(80, 100),
        (GptOss, "mxfp4"): Support(80),
        **_W4AFP8,
    },
    unread_dialects=(Awq, Gptq, Quark, TorchAo, BitsAndBytes),
    usual_dialects=(Undeclared, Fp8, CompressedTensors, ModelOpt, W4afp8),
)
SGLANG = Engine(
    "sglang",
    "SGLang",
    "1.0.1",
    loads={
        (Fp8, "fp8"): Support(80, 89),
        (Fp8, "mxfp8"): Support(100, lowest_amd=90),
        (CompressedTensors, "fp8"): Support(80, 89),
        (CompressedTensors, "int8"): Support(80),
        (CompressedTensors, "mxfp8"): Support(100),
        (CompressedTensors, "fp4"): Support(80, 100),
        (CompressedTensors, "mxfp4"): Support(80),
        (CompressedTensors, "int4"): Support(80),
        (ModelOpt, "fp8"): Support(89),
        (ModelOpt, "fp4"): Support(80, 100),
        **_W4AFP8,
    },
    unread=_FOUR_BIT,
    unread_dialects=(Awq, Gptq, Quark, BitsAndBytes, Int8),
    usual_dialects=(Undeclared, Fp8, CompressedTensors, ModelOpt, W4afp8),
)
TOKENSPEED = Engine(
    "tokenspeed",
    "TokenSpeed",
    "f4d8ec6e",
    loads={(Fp8, "fp8"): Support(90), (Fp8, "mxfp8"): Support(90), (CompressedTensors, "fp8"): Support(90)},
    unread=_FOUR_BIT,
    was_run=False,
)
VLLM_ASCEND = Engine(
    "vllm-ascend",
    "vllm-ascend",
    "0.35.0rc1",
    loads={
        (ModelSlim, "int8"): Support(),
        (ModelSlim, "int4"): Support(FIRST_INT4_NPU),
        (ModelSlim, "mxfp8"): Support(FIRST_FP8_NPU),
        (ModelSlim, "mxfp4"): Support(FIRST_FP8_NPU),
        (CompressedTensors, "int8"): Support(),
        (CompressedTensors, "fp8"): Support(FIRST_FP8_NPU),
        (CompressedTensors, "mxfp8"): Support(FIRST_FP8_NPU),
        (Fp8, "fp8"): Support(FIRST_FP8_NPU),
    },
    unread=(*_FOUR_BIT, (Fp8, "mxfp8"), (ModelOpt, "mxfp8")),
    unread_families=("deepseek_v4",),
    usual_dialects=(ModelSlim,),
    float_modules={
        "kv_b_proj": "vllm-ascend requires it unquantized",
        "indexer": "Ascend's sparse attention takes it unquantized",
    },
)
TRANSFORMERS = Engine(
    "transformers",
    "transformers",
    "5.27.1",
    loads={
        (Fp8, "fp8"): Support(native=89),
        (Fp8, "mxfp8"): Support(),
        (Fp8, "mxfp4"): Support(),
        (GptOss, "mxfp4"): Support(),
        **{(CompressedTensors, kind): Support() for kind in ("fp8", "int8", "mxfp8", "fp4", "mxfp4", "int4")},
    },
    unread_dialects=(Awq, Gptq, Quark, TorchAo, BitsAndBytes),
    usual_dialects=(Undeclared, Fp8, CompressedTensors),
    is_server=False,
)
ENGINES = {engine.name: engine for engine in (VLLM, SGLANG, TOKENSPEED, VLLM_ASCEND, TRANSFORMERS)}


def engine_named(typed: str | None, card: Card | None = None) -> Engine:
    """If none is named, vLLM, or its plugin for an NPU."""
    usual = VLLM_ASCEND if card and card.npu else VLLM
    engine = ENGINES.get(word(typed).replace("_", "-")) if typed else usual
    if engine is None:
        raise unknown_name("engine", str(typed), ENGINES)
    if card and (engine is VLLM_ASCEND) != (usual is VLLM_ASCEND):
        message = f"{engine.title} is not known to run on {card.name}"
        raise refusal(Code.BAD_OPTION, "--gpu", message, f"name another card, or pass --engine {usual.name}")
    return engine


def usual_engines(dialect: type[Dialect]) -> list[Engine]:
    return [engine for engine in ENGINES.values() if dialect in engine.usual_dialects]
