"""The commands that convert, check and serve one option."""

from __future__ import annotations

import shlex
from pathlib import Path

from ckptconv.advice.options import Hardware, Option
from ckptconv.engines.launch import FROM_A_STORE, serving_command
from ckptconv.engines.serving import Serving
from ckptconv.model.parallel import Parallel
from ckptconv.storage.files import STORE_PREFIXES, Folder, hub_location


def commands_for(option: Option, source: Folder, hardware: Hardware, expert_grid: str | None) -> dict[str, str]:
    engine, card, _, memory, context, kv_dtype = hardware
    split, origin = Parallel(option.tp or 1, option.ep or 1), _as_argument(source.location)
    where = shlex.split(" ".join(Serving(engine, card, split).options))
    where += ["--expert-grid", expert_grid] if expert_grid else []
    checks = [*where, *(["--memory", str(memory)] if memory != card.memory else [])]
    checks += ["--kv-dtype", kv_dtype] if kv_dtype != "bf16" else []
    commands, model, more = {}, origin, option.flags
    if option.is_source:
        commands["verify"] = ["ckptconv", "verify", origin, *checks, *(["--headers-only"] if source.is_remote else [])]
        if source.location.startswith(STORE_PREFIXES):
            more = [*more, *FROM_A_STORE]
        elif source.is_remote:
            model, revision, _ = hub_location(source.location)
            more = [*more, "--revision", revision] if revision else more
    else:
        model, text = _output_for(source, option.format), ["--text", "samples.txt"] if option.needs_text else []
        commands["convert"] = ["ckptconv", "convert", origin, model, "--to", option.format, *text, *where]
        against = [] if source.is_remote else ["--against", origin]  # which would download it once more
        commands["verify"] = ["ckptconv", "verify", model, *against, *checks]
    commands["serve"] = [*serving_command(engine, model, split, context, kv_dtype), *more]
    return {name: shlex.join(words) for name, words in commands.items()}


def _output_for(source: Folder, format: str) -> str:
    """In the current folder, unless that is inside the source."""
    if source.location.startswith(STORE_PREFIXES):
        return _as_argument(f"{source.location.rstrip('/').rpartition('/')[2]}-{format}")
    if source.root is None:
        repository, _, path = hub_location(source.location)
        return _as_argument("-".join(filter(None, (repository.rpartition("/")[2], *path.split("/"), format))))
    root = source.root.resolve()
    is_cached = root.parent.name == "snapshots"  # the hub's cache names that folder by its commit
    name = f"{root.parents[1].name.rpartition('--')[2] if is_cached else root.name}-{format}"
    return str(root.parent / name) if Path.cwd().is_relative_to(root) else _as_argument(name)


def _as_argument(path: str) -> str:
    return f"./{path}" if path.startswith("-") else path
