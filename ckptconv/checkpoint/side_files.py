"""Which of a checkpoint's other files belong in its conversion."""

from __future__ import annotations

import fnmatch
import re
from pathlib import Path

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.formats.calibration_file import SMOOTHING_RECORD
from ckptconv.formats.modelslim import ROTATION_FILE
from ckptconv.model.config import CONFIG_NAME
from ckptconv.storage.files import File
from ckptconv.storage.shards import PICKLES, SUFFIX

_WEIGHTS = (SUFFIX, *PICKLES, ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data", ".ot", ".tflite", ".mlmodel", ".keras")
_STALE = re.compile(
    "|".join(
        fnmatch.translate(pattern)
        for pattern in (
            CONFIG_NAME,
            "*.index.json",
            "quantization_config.json",
            "quantize_config.json",
            "quant_config.json",
            "hf_quant_config.json",
            "quant_model_description*.json",
            "recipe.yaml",
            "*_best_practice.yaml",
            "params.json",  # it would send vLLM looking for Mistral's own weight files
        )
    )
)
_HUB_BLOB = re.compile(r"/blobs/(?:[^/]+|[0-9a-f]{2}/[0-9a-f]{64})$")  # of one repository, or shared by the cache
_TEXT_AND_VOCABULARY = (".json", ".txt", ".model", ".jinja", ".py", ".tiktoken")


def side_files(checkpoint: Checkpoint) -> tuple[dict[str, File], list[str]]:
    """The files to copy, and those left behind that a user might miss."""
    folder = checkpoint.folder
    if folder.only:
        return {}, []
    homes = _homes(checkpoint)
    copied, left = {}, []
    for name, file in folder.files.items():
        if name in checkpoint.shards.files or ("/" not in name and _STALE.fullmatch(name)):
            continue
        is_weights = name.endswith((*_WEIGHTS, ".index.json")) and name not in (ROTATION_FILE, SMOOTHING_RECORD)
        if is_weights or (folder.root and _leads_elsewhere(folder.root / name, homes)):
            left.append(name)
        else:
            copied[name] = file
    return copied, left


def real_paths(checkpoint: Checkpoint) -> list[Path]:
    """Where its files truly are, behind any links."""
    root = checkpoint.folder.root
    return [(root / name).resolve() for name in checkpoint.folder.files] if root else []


def _homes(checkpoint: Checkpoint) -> set[Path]:
    root = checkpoint.folder.root
    if root is None:
        return set()
    return {root.resolve()} | {(root / name).resolve().parent for name in checkpoint.shards.files}


def _leads_elsewhere(path: Path, homes: set[Path]) -> bool:
    """A cloned repository can link to any of the user's files, and the output may well be published."""
    real = path.resolve()
    if not homes.isdisjoint(real.parents) or _HUB_BLOB.search(real.as_posix()):
        return False
    return not (real.name == path.name and real.suffix in _TEXT_AND_VOCABULARY and (real.parent / CONFIG_NAME).exists())
