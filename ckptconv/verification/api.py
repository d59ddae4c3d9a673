"""`verify`: every finding about a checkpoint, at once."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ckptconv.checkpoint.opening import Checkpoint, examine, open_checkpoint, without_collection
from ckptconv.checkpoint.rotation import rotated_like
from ckptconv.checkpoint.workers import thread_count
from ckptconv.engines.catalog import Engine, engine_named
from ckptconv.engines.deployment import Deployment
from ckptconv.engines.kv_cache import check_cache, kv_dtype_name
from ckptconv.engines.room import check_room, memory_of
from ckptconv.engines.serving import Serving
from ckptconv.engines.splits import check_splits, replicated_heads
from ckptconv.engines.verdicts import check_formats
from ckptconv.errors import CkptconvError, Code, Fault, refusal
from ckptconv.formats.catalog import FLOAT_NAMES, FORMATS
from ckptconv.planning.fitting import working_command
from ckptconv.planning.recipe import Recipe
from ckptconv.storage.files import Location, open_folder
from ckptconv.tuning.merging import merged
from ckptconv.verification.against import comparison
from ckptconv.verification.companions import check_companions, compare_companions, compare_settings
from ckptconv.verification.findings import MEANINGS, Finding
from ckptconv.verification.passes import Unit, run_units
from ckptconv.verification.plausibility import Plausibility
from ckptconv.verification.structure import check_structure
from ckptconv.verification.values import value_units


@dataclass(frozen=True)
class Verification:
    ok: bool  # no finding is an error, nor, if `strict`, a warning
    checkpoint: str
    checks: list[str]  # which of structure, values, against and engine ran
    findings: list[Finding]
    notes: list[str]  # what this run could not see
    strict: bool = False


def verify(
    checkpoint: Location,
    *,
    against: Location | None = None,
    adapter: Location | None = None,
    engine: str | None = None,
    tp: int | None = None,
    ep: int | None = None,
    gpu: str | None = None,
    memory: int | str | None = None,
    kv_dtype: str = "bf16",
    headers_only: bool = False,
    strict: bool = False,
    expert_grid: str | None = None,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Verification:
    """Check a checkpoint's structure and values, compare it with its source, and ask whether an engine will load it.

    A damaged checkpoint gives findings, and under `strict` a warning fails it too. `CkptconvError` is raised only if
    the check cannot run: a wrong option, a path that does not exist, a quantization method that is not known, or a
    source that is itself damaged.
    """
    kv_dtype = kv_dtype_name(kv_dtype)
    serving = Serving.named(engine, gpu, tp, ep)
    room = memory_of(serving.card, memory)
    thread_count(threads)
    folder = open_folder(checkpoint)
    source = None if against is None else open_checkpoint(against, expert_grid)
    if adapter is not None:
        if source is None:
            raise refusal(
                Code.BAD_OPTION, "--adapter", "--adapter has no source to be merged into", "add --against BASE"
            )
        source = merged(source, adapter)
    if source:
        source = rotated_like(source, folder)
    try:
        found = examine(folder, expert_grid)
        with without_collection():
            faults = [("structure", fault) for fault in check_structure(found)]
    except CkptconvError as error:
        if any(fault.code not in MEANINGS or fault.code == Code.UNSUPPORTED for fault in error.faults):
            raise
        return _result(folder.location, ["structure"], [("structure", fault) for fault in error.faults], [], strict)

    checks = ["structure"] if headers_only else ["structure", "values"]
    notes, seen = [], Plausibility(found)
    damaged = list(check_companions(folder, reads_values=not headers_only))
    faults += [("structure", fault) for fault in damaged]
    with without_collection():
        units: dict[str, list[Unit]] = {} if headers_only else value_units(found, seen)
        if source:
            checks.append("against")
            differences, comparisons = comparison(found, source, reads_values=not headers_only)
            reported = {fault.subject for _, fault in faults}
            differences += compare_companions(found, source, reported, reads_values=not headers_only)
            faults += [("against", fault) for fault in (*differences, *compare_settings(found, source))]
            for name, more in comparisons.items():  # side by side, so that the second read finds the page cache warm
                units[name] = _alternating(more, units.get(name, []))
        if serving.is_named or kv_dtype != "bf16" or room:
            server = next(iter(serving.engines_for(type(found.dialect))), engine_named(None))
            checks.append("engine")
            deployment = Deployment.of(found, serving.card)
            in_engine = list(_check_engine(deployment, server, serving._replace(engine=server), kv_dtype))
            if room:
                in_engine += check_room(deployment, server, serving.parallel if tp or ep else None, room)
            faults += [("engine", fault) for fault in in_engine]
            basis = "from running its loader on a CPU, with no kernels" if server.was_run else "from reading its source"
            notes.append(f"What is known of {server} comes {basis}. It was not run on this checkpoint.")
    # With no source there is next to no arithmetic.
    count = thread_count(threads, mostly_waits=source is None or folder.is_remote or source.folder.is_remote)
    in_values = list(run_units([unit for own in units.values() for unit in own], count, progress))
    faults += [("values", fault) for fault in seen.faults()]
    faults += [(check, fault) for check, fault in _one_for_each_file(found, in_values) if not seen.explains(fault)]
    if headers_only:
        notes.append("No values were read, so damage inside a tensor cannot show.")
    elif source is None:
        notes.append("Damage that leaves valid numbers, such as one zeroed row, cannot be seen without --against SRC.")
    return _result(folder.location, checks, faults, notes, strict)


def _one_for_each_file(checkpoint: Checkpoint, faults: list[tuple[str, Fault]]) -> list[tuple[str, Fault]]:
    """Garbage in a shard makes NaN in one tensor after another."""
    names: dict[object, list[str]] = {}
    for _, fault in faults:
        if fault.code == Code.NON_FINITE and (tensor := checkpoint.tensors.get(fault.subject)):
            names.setdefault(tensor.file, []).append(fault.subject)
    more = {first: len(set(rest) - {first}) for first, *rest in names.values()}
    hidden = {name for own in names.values() for name in own} - more.keys()
    kept = []
    for check, fault in faults:
        if fault.code == Code.NON_FINITE and (count := more.get(fault.subject)):
            fault = fault._replace(message=f"{fault.message}, as do {count:,} more tensors of its shard")
        if fault.subject not in hidden:
            kept.append((check, fault))
    return kept


def _alternating(first: list[Unit], second: list[Unit]) -> list[Unit]:
    placed = [(at / len(units), unit) for units in (first, second) for at, unit in enumerate(units)]
    return [unit for _, unit in sorted(placed, key=lambda item: item[0])]


def _check_engine(deployment: Deployment, engine: Engine, serving: Serving, kv_dtype: str) -> Iterator[Fault]:
    checkpoint = deployment.origin

    @functools.cache
    def advice(code: Code) -> str:
        formats = Counter(checkpoint.format_of(layer) for layer in deployment.layers if layer.scheme)
        own = formats.most_common(1)[0][0] if formats else FLOAT_NAMES[checkpoint.dtype]
        wanted = Recipe(own if own in FORMATS or not formats else None)
        command = working_command(checkpoint, wanted.for_serving(serving), code)
        return f"run `{command}`" if command else "`ckptconv plan` lists the formats and splits that load"

    if checkpoint.config.exists and (checkpoint.dialect.settings or not checkpoint.is_quantized):
        for code, subject, message, hint, _ in check_formats(deployment, engine):
            yield Fault(code, subject, message, hint or advice(code))
        yield from check_cache(checkpoint.config, engine, kv_dtype, serving.card)
    else:
        message = f"{engine} needs a config.json that describes the tensors"
        yield Fault(Code.ENGINE_FORMAT, "config.json", message, "restore the one that came with them")
    splits = check_splits(deployment, engine, serving.parallel)
    only_blocks_are_cut = all(fault.code in (Code.SPLIT_CUTS_BLOCK, Code.SPLIT_REFINES_BLOCK) for fault in splits)
    for fault in splits:
        is_helped = only_blocks_are_cut and fault.code is Code.SPLIT_CUTS_BLOCK
        yield fault._replace(hint=f"{fault.hint}; or {advice(fault.code)}") if is_helped else fault
    yield from replicated_heads(checkpoint.config, checkpoint.others, serving.parallel.tp)


def _result(
    location: str, checks: list[str], faults: list[tuple[str, Fault]], notes: list[str], strict: bool
) -> Verification:
    findings: dict[object, Finding] = {}
    for check, fault in faults:  # a tensor that is damaged in many places is reported once
        key = fault.code, fault.subject, None if check in ("values", "against") else fault.message
        findings.setdefault(key, Finding.of(fault, check))
    ordered = sorted(findings.values(), key=lambda finding: finding.severity.rank)
    return Verification(not any(finding.fails(strict) for finding in ordered), location, checks, ordered, notes, strict)
