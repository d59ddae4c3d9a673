"""What to tell a user whose folder holds no model's weights, from what it does hold."""

from __future__ import annotations

import re
import shlex
from contextlib import suppress

from ckptconv import limits
from ckptconv.errors import CkptconvError, Code, refusal
from ckptconv.storage.file_kinds import ADAPTER_CONFIG, PICKLES, SUFFIX
from ckptconv.storage.files import Folder
from ckptconv.storage.jsonfile import read_json

_STEP = re.compile(r"(?:checkpoint|global_step|step|iter|epoch)[-_]?(\d{1,12})")
_MOST_SHOWN = 5


def no_weights(folder: Folder) -> CkptconvError:
    location, inner = folder.location, _subfolders(folder)
    steps = sorted((int(match[1]), name) for name in inner if (match := _STEP.fullmatch(name)))
    message = f"{location} {'is' if folder.only else 'holds'} no {SUFFIX} file"
    hint = "give the folder that holds config.json and the shards; in a hub cache that is snapshots/<commit>"
    pickles = [name for name in folder.files if name.endswith(PICKLES) and "/" not in name]
    if "zero_to_fp32.py" in folder.files:
        message, hint = (
            f"{location} holds only DeepSpeed's partitions",
            "join them with its zero_to_fp32.py, and give the result",
        )
    elif steps:
        shown = ", ".join(name for _, name in steps[-_MOST_SHOWN:])
        message = f"{location} is a training run, whose {'latest ' * (len(steps) > _MOST_SHOWN)}checkpoints are {shown}"
        hint = f"give one of them, such as {_inside(folder, steps[-1][1])}"
    elif "model_index.json" in folder.files and inner:
        message = f"{location} is a pipeline of several models: {', '.join(inner)}"
        hint = f"give one at a time, such as {_inside(folder, 'transformer' if 'transformer' in inner else inner[0])}"
    elif gguf := next((name for name in folder.files if name.endswith(".gguf")), None):
        message, hint = f"{gguf} is a GGUF file, which is not supported", "give the checkpoint that it was made from"
    elif pickles:
        message = f"it is not known which of {', '.join(pickles[:_MOST_SHOWN])} in {location} is the model"
        hint = "name that file, or rename it pytorch_model.bin"
    return refusal(Code.NO_WEIGHTS, location, message, hint)


def only_an_adapter(folder: Folder) -> CkptconvError:
    base = ""
    with suppress(CkptconvError):
        base = str(read_json(folder.files[ADAPTER_CONFIG], limits.CONFIG_BYTES).get("base_model_name_or_path") or "")
    message = f"{folder.location} is an adapter, and no whole model" + (f"; its base is {base:.200}" if base else "")
    hint = f"merge it into its base: `ckptconv convert BASE out/ --adapter {shlex.quote(folder.location)} --to bf16`"
    return refusal(Code.ADAPTER, folder.location, message, hint)


def _subfolders(folder: Folder) -> list[str]:
    if folder.root is None or folder.only:
        return sorted({name.partition("/")[0] for name in folder.files if "/" in name})
    return sorted(path.name for path in folder.root.iterdir() if not path.name.startswith(".") and path.is_dir())


def _inside(folder: Folder, name: str) -> str:
    return (
        f"{name}, once you have downloaded it"
        if folder.is_remote
        else shlex.quote(f"{folder.location.rstrip('/')}/{name}")
    )
