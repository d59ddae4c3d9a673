"""Whether a conversion's config still describes the source's model."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ckptconv.checkpoint.opening import Checkpoint
from ckptconv.errors import Fault
from ckptconv.storage.jsonfile import Json

# What tools rewrite as they save, and which does not change what the model computes.
_INCIDENTAL = ("dtype", "torch_dtype", "transformers_version", "use_cache", "auto_map", "architectures")
_OFTEN_TUNED = re.compile(r"_token_id$|max_position_embeddings$|rope_(?:scaling|parameters)(?!\.rope_theta)")


def compare_settings(checkpoint: Checkpoint, source: Checkpoint) -> Iterator[Fault]:
    """Only settings that both state are compared: a newer transformers adds defaults, and drops or moves old keys."""
    found, wanted = (each.config.rewritten(source.dtype, None) for each in (checkpoint, source))
    for key, ours, theirs in _differences(found, wanted, ""):
        message = f"config.json has `{key}` {ours!r:.40}, but the source's has {theirs!r:.40}"
        is_mild = _OFTEN_TUNED.search(key) or ours is None or theirs is None  # saving clears settings that are unused
        hint = "restore it, unless the change is meant"
        yield Fault("config-tuned" if is_mild else "config-differs", key, message, hint)


def _differences(found: Json, wanted: Json, prefix: str) -> Iterator[tuple[str, object, object]]:
    for key, theirs in wanted.items():
        ours = found.get(key, theirs)
        if isinstance(ours, dict) and isinstance(theirs, dict):
            yield from () if key in _INCIDENTAL else _differences(ours, theirs, f"{prefix}{key}.")
        elif ours != theirs and repr(ours) != repr(theirs) and key not in _INCIDENTAL and not key.startswith("_"):
            yield prefix + key, ours, theirs  # by its repr, NaN equals itself
