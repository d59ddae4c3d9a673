"""The records that say an output's weights were moved on purpose, and the signs of that in other tools' checkpoints.

All are JSON, with `format` and `version`. That of the rounding has `tokens`, and in `fitted`, a checksum for each
linear that was fitted. That of a rotation has `block`, the size of its Hadamard matrix. The mark of another tool's
smoothing has nothing more.
"""

from __future__ import annotations

import re

from ckptconv import limits
from ckptconv.errors import Code, refusal
from ckptconv.storage.file_kinds import FileKind, kind_of_file
from ckptconv.storage.files import File, Folder, read_bytes
from ckptconv.storage.jsonfile import Json, encode_json, read_json

ROUNDING_RECORD, ROTATION_RECORD = "ckptconv/rounding.json", "ckptconv/rotation.json"
_ROUNDING, _ROTATION = "ckptconv-rounding", "ckptconv-rotation"
SMOOTHED_MARK = "ckptconv/smoothed.json"
VERSION = 1
_IN_A_RECIPE = re.compile(rb"GPTQModifier|AutoRoundModifier|(?:method|type): *['\"]?(?:gptq|autoround)")
_SMOOTHING_IN_A_RECIPE = re.compile(rb"(?:AWQ|SmoothQuant|SpinQuant)Modifier|type: *['\"]?\w*(?:smooth|awq)")
_SMOOTHING_IN_SETTINGS = re.compile("awq|smooth|rotation|quarot")


def encode_smoothed_mark() -> bytes:
    return encode_json({"format": "ckptconv-smoothed", "version": VERSION})


def is_smoothed_by_another_tool(folder: Folder, settings: Json) -> bool:
    """By AWQ or SmoothQuant, which move factors between norms and linears; or by a rotation, which is folded in too."""
    declared = " ".join(str(settings.get(key)) for key in ("quant_method", "quant_algo", "algo_config")).lower()
    is_rotated = settings.get("transform_config") or settings.get("spinquant_config")
    is_declared = bool(is_rotated or _SMOOTHING_IN_SETTINGS.search(declared)) or "q_group_size" in settings
    return SMOOTHED_MARK in folder.files or is_declared or _is_in_a_recipe(folder, _SMOOTHING_IN_A_RECIPE)


def encode_record(tokens: int, checksums: dict[str, int]) -> bytes:
    return encode_json({"format": _ROUNDING, "version": VERSION, "tokens": tokens, "fitted": checksums})


def encode_rotation(block: int) -> bytes:
    return encode_json({"format": _ROTATION, "version": VERSION, "block": block})


def read_record(file: File) -> dict[str, int]:
    """The checksum of each linear that was fitted."""
    record = read_json(file)
    if record.get("format") == _ROUNDING and record.get("version") != VERSION:
        message = f"{file.label} has format version {record.get('version')!r:.20}, and this ckptconv reads {VERSION}"
        raise refusal(Code.BAD_CALIBRATION, file.label, message, "upgrade ckptconv")
    fitted = record.get("fitted") if record.get("format") == _ROUNDING else None
    if not (isinstance(fitted, dict) and all(isinstance(checksum, int) for checksum in fitted.values())):
        raise refusal(Code.BAD_CALIBRATION, file.label, f"{file.label} is damaged", "download or copy it again")
    return fitted


def is_fitted_by_another_tool(folder: Folder, settings: Json) -> bool:
    """By GPTQ or AutoRound, as its quantization settings or the tool's own recipe say."""
    groups = settings.get("config_groups")
    weights = (
        it.get("weights") for it in (groups.values() if isinstance(groups, dict) else ()) if isinstance(it, dict)
    )
    if any(isinstance(it, dict) and it.get("actorder") for it in weights):
        return True
    if settings.get("provider") == "auto-round" or "autoround_version" in settings:
        return settings.get("iters") != 0  # with none, it rounds to nearest
    if str(settings.get("quant_method")).lower() == "gptq" or "desc_act" in settings:
        return True
    return _is_in_a_recipe(folder, _IN_A_RECIPE)


def _is_in_a_recipe(folder: Folder, words: re.Pattern[bytes]) -> bool:
    recipes = (file for name, file in folder.files.items() if kind_of_file(name) is FileKind.OTHER_TOOLS)
    return any(file.size <= limits.RECIPE_BYTES and words.search(read_bytes(file)) for file in recipes)
