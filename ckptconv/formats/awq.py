"""AutoAWQ's GEMM layout: `[in, out]` codes, eight outputs to a word. It is only read."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ckptconv.errors import Code, refusal
from ckptconv.formats.dialect import Dialect, check_is_no_conv1d, group_size, settings_in, unsupported
from ckptconv.formats.layer import Part, Parts
from ckptconv.formats.presenting import (
    Members,
    Presented,
    Transposed,
    read_columns,
    replacing,
    rows_of_fields,
    rows_together,
    signed,
)
from ckptconv.kernels.interface import HostArray
from ckptconv.model.config import ModelConfig, section, whole_number, word
from ckptconv.schemes import FLOATS, INT4, OFFSET_COLUMN_PAIRS, Block, Scheme
from ckptconv.storage.computed import computed
from ckptconv.storage.files import Folder
from ckptconv.storage.headers import Tensor
from ckptconv.storage.jsonfile import Json

_SIDECAR = "quant_config.json"
_IS_A_REGEX = re.compile(r"[*+?^$()\[|\\]")
_IN_A_WORD = 8
_FIELD_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


@dataclass(frozen=True)
class _Codes:
    stored: Tensor

    def __call__(self, rows: range) -> HostArray:
        # Transposed, each pair of bytes holds two inputs of two outputs.
        pairs = read_columns(self.stored, range(rows.start // 2, rows.stop // 2), 1).view(np.uint16)
        pairs = pairs.reshape(-1, _IN_A_WORD // 2, pairs.shape[1])
        out = np.empty((len(pairs), _IN_A_WORD, pairs.shape[2]), np.uint8)
        for output, field in enumerate(_FIELD_OF_OUTPUT):
            both = pairs[:, field // 2] >> 4 * (field % 2) & 0x0F0F
            out[:, output] = both | both >> 4
        return out


@dataclass(frozen=True)
class _ZeroPoints:
    stored: Tensor

    def __call__(self, rows: range) -> HostArray:
        words = read_columns(self.stored, range(rows.start // _IN_A_WORD, rows.stop // _IN_A_WORD), 4)
        return signed(rows_of_fields(words, 4), 4).reshape(len(words), _IN_A_WORD, -1)[:, _FIELD_OF_OUTPUT]


def _settings(config: ModelConfig, folder: Folder) -> Json:
    return config.quantization or settings_in(folder, _SIDECAR)


class Awq(Dialect):
    name = "awq"
    suffixes: ClassVar[dict[str, Part]] = {"qweight": "weight", "scales": "scale", "qzeros": "zero_point"}

    def __init__(self, config: ModelConfig, folder: Folder) -> None:
        super().__init__(config, folder)
        self.settings = _settings(config, folder)
        bits = self.settings.get("bits") or self.settings.get("w_bit")
        version = word(self.settings.get("version") or self.settings.get("format")) or "gemm"
        backend = word(self.settings.get("backend"))
        if whole_number(bits) != 4 or version != "gemm" or backend == "llm-awq":
            raise unsupported(
                "config.json", f"for {bits!r:.20}-bit AWQ in the {backend if version == 'gemm' else version:.20} layout"
            )

    @classmethod
    def is_used_by(cls, config: ModelConfig, folder: Folder) -> bool:
        settings = _settings(config, folder)
        return (
            word(settings.get("quant_method")) == cls.name
            or "q_group_size" in settings
            or "awq" in packing_of(settings)
        )

    def presented(self, tensors: dict[str, Tensor]) -> Presented:
        shown = replacing(tensors, (".qweight", ".scales", ".qzeros"), self._linear)
        if scaled := next((name for name in shown.tensors if name.endswith("act.scales")), None):
            raise unsupported(scaled, "a factor on an activation at run time")
        return shown

    def _group_of(self, module: str) -> int:
        settings = with_overrides(self.settings, module)
        return group_size(settings, "q_group_size" if "q_group_size" in settings else "group_size")

    def _linear(self, members: Members) -> Iterator[Tensor]:
        stored = members[".qweight"]
        if stored.dtype != "I32" or len(stored.shape) != 2 or stored.shape[0] % _IN_A_WORD or not stored.numel:
            raise unsupported(stored.name, "not in AWQ's GEMM layout")
        cols, words = stored.shape
        rows, groups = words * _IN_A_WORD, -(-cols // self._group_of(members.module))
        scales = members.checked(".scales", FLOATS, (groups, rows))
        zeros = members.checked(".qzeros", ["I32"], (groups, words))
        together = {"step": _IN_A_WORD, "ahead": rows_together(cols)}
        yield computed(Tensor(stored.name, "I32", (rows, cols // _IN_A_WORD)), stored, _Codes(stored), **together)
        yield computed(Tensor(scales.name, scales.dtype, (rows, groups)), scales, Transposed(scales), **together)
        yield computed(Tensor(zeros.name, "I8", (rows, groups)), zeros, _ZeroPoints(zeros), **together)

    def scheme(self, module: str, parts: Parts) -> Scheme:
        check_is_no_conv1d(module, self.config)
        if not parts["weight"].name.endswith(".qweight"):
            raise unsupported(parts["weight"].name, "not in AWQ's GEMM layout")
        scale_dtype = parts["scale"].dtype
        return Scheme(INT4, Block(1, self._group_of(module)), scale_dtype, False, True, "float", OFFSET_COLUMN_PAIRS)


def packing_of(settings: Json) -> str:
    """AutoRound's own method stores the tensors of AWQ, of GPTQ, or of others."""
    if not word(settings.get("quant_method")).endswith(("auto-round", "auto_round")):
        return ""
    kind = word(settings.get("data_type")) or "int"
    return (
        (word(settings.get("packing_format") or settings.get("backend")) or "auto_gptq")
        if kind.startswith("int")
        else kind
    )


def with_overrides(settings: Json, module: str) -> Json:
    """One linear's settings. GPTQModel overrides them under `dynamic`, and AutoRound under `extra_config`."""
    for key, matches in (("dynamic", re.match), ("extra_config", re.search)):
        table = section(settings, key)
        patterns = (it for it in table if key == "dynamic" or _IS_A_REGEX.search(it))
        try:
            found = (
                module
                if module in table
                else next((it for it in patterns if matches(it.removeprefix("+:"), module)), "")
            )
        except (re.error, OverflowError, RecursionError) as error:
            raise refusal(Code.BAD_CONFIG, key, f"`{key}` holds a bad regex: {error}", "repair the config") from None
        settings = settings | section(table, found)
    return settings
