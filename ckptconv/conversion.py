"""`convert`: open, plan, check, execute, and with a text, fit."""

from __future__ import annotations

import functools
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from ckptconv import __version__
from ckptconv.checkpoint.completeness import open_whole
from ckptconv.checkpoint.opening import Checkpoint, open_checkpoint
from ckptconv.checkpoint.rotation import rotated
from ckptconv.checkpoint.workers import thread_count
from ckptconv.errors import Code, refusal, require_extra
from ckptconv.execution.destination import Destination, is_within
from ckptconv.execution.run import Done, Machines, Progress, Runner, locked, run_locally
from ckptconv.execution.summary import Conversion, summarize_formats, with_errors
from ckptconv.formats.catalog import FORMATS
from ckptconv.kernels import devices
from ckptconv.planning import recipe as recipes
from ckptconv.planning.budget import budget_for
from ckptconv.planning.plan import Plan
from ckptconv.planning.planner import Request, make_plan
from ckptconv.planning.recipe import Recipe, TypedRules, read_recipe
from ckptconv.planning.static import DEFAULT_MAX_STATIC_ERROR
from ckptconv.storage.files import Location, local_path
from ckptconv.units import parse_size

DEFAULT_TOKENS = 32768


def convert(
    source: Location,
    output: Location,
    to: str | None = None,
    *,
    like: Location | None = None,
    adapter: Location | None = None,
    recipe: Location | None = None,
    size: int | str | None = None,
    save_recipe: Location | None = None,
    keep: Iterable[str] = (),
    rules: TypedRules = (),
    dialect: str | None = None,
    block: str | tuple[int, int] | None = None,
    experts: str | None = None,
    engine: str | None = None,
    gpu: str | None = None,
    tp: int | None = None,
    ep: int | None = None,
    signed_scales: bool = False,
    input_scale: float | None = None,
    kv_dtype: str | None = None,
    expert_grid: str | None = None,
    text: Location | None = None,
    max_tokens: int = DEFAULT_TOKENS,
    rotate: bool = False,
    calibration: Location | None = None,
    smooth: bool = True,
    max_static_error: float = DEFAULT_MAX_STATIC_ERROR,
    device: str = "auto",
    threads: int | None = None,
    max_shard_size: int | str = "5GB",
    partial: bool = False,
    dry_run: bool = False,
    overwrite: bool = False,
    work_dir: Location | None = None,
    ray: str | None = None,
    progress: Progress | None = None,
    layer_progress: Callable[[str, int, int], None] | None = None,
) -> Conversion:
    """Convert the checkpoint at `source` into `output`, a folder or an s3:// prefix, which loads whole or not at all.

    Give a format (`to`), a checkpoint to imitate (`like`) or a TOML `recipe`. A LoRA `adapter` is merged first. The
    other arguments are the options of `ckptconv convert`; `rules` maps globs to formats. `progress` is called with
    the bytes written and the total.
    With a `text`, `layer_progress` is called with "Ranking", "Measuring" or "Fitting", the layers done and the total.
    Raises `CkptconvError` for bad input. After an interruption, the same call carries on.
    """
    started = time.perf_counter()
    stored = read_recipe(recipe) if recipe else Recipe()
    wanted = stored.extended(to, keep, rules, dialect, block, experts, engine, gpu, tp, ep)
    wanted = wanted.extended(
        signed_scales=signed_scales, input_scale=input_scale, rotate=rotate, kv_dtype=kv_dtype, size=size
    )
    _check_choices(wanted, like, calibration, text, max_static_error)
    if text is None and max_tokens != DEFAULT_TOKENS:
        raise refusal(Code.BAD_OPTION, "--max-tokens", "--max-tokens has no text to limit", "pass --text FILE too")
    shard_size = parse_size(max_shard_size)
    thread_count(threads)
    if ray:
        from ckptconv.execution.cluster import check_address

        check_address(ray)
    resolved = str(device) if ray else devices.resolve(device)  # a cluster's GPUs are on its workers

    checkpoint = open_whole(source, expert_grid, partial=partial, takes_an_adapter=adapter is not None)
    reference = None if like is None else open_checkpoint(like, expert_grid)
    checkpoints = [checkpoint, reference] if reference else [checkpoint]
    inputs = [path for path in (recipe, calibration, text) if path]
    if adapter is not None:
        from ckptconv.tuning.merging import merged

        checkpoint = merged(checkpoint, adapter)
    place = Destination(output, work_dir, checkpoints, inputs, checkpoint.merged, overwrite=overwrite)
    locations = tuple(os.fspath(it) for it in (source, like, adapter, output) if it is not None)
    machines = Machines(str(device), threads, ray, locations)
    request = Request(wanted, reference, calibration, smooth, max_static_error, expert_grid, shard_size, partial)
    samples, original = None, checkpoint
    if text is not None:
        from ckptconv.compensation.samples import Samples  # torch is slow to import

        checkpoint = rotated(original) if wanted.rotate else original
        samples = Samples(checkpoint, text, max_tokens, machines)
        request = request._replace(text=samples.digest)
    if save_recipe is not None:
        _check_saving(wanted, save_recipe, checkpoint, output, like)
    budget = budget_for(checkpoint, request) if wanted.size else None

    def planned(request: Request) -> tuple[Request, Plan]:
        return budget.spent(request) if budget else (request, make_plan(checkpoint, request))

    request, plan = budget.first if budget else planned(request)
    staging, free, notes = place.prepared(plan, dry_run=dry_run)
    done, resumed = list[Done](), 0
    if not dry_run:
        runner = _runner(checkpoint, plan, machines._replace(device=resolved))
        with locked(staging):
            if samples:
                samples.check_model(original)
            if samples and budget:
                budget.take(samples.costs(budget.schemes, staging, plan.fingerprint(__version__), layer_progress))
                request, plan = planned(request)
            if samples and request.lacks_calibration(checkpoint):
                measured = samples.calibration(staging, plan.fingerprint(__version__), layer_progress)
                request, plan = planned(request._replace(calibration=measured))
            staging.incoming = plan.incoming
            refine = functools.partial(samples.refine, plan, staging, runner, layer_progress) if samples else None
            done, resumed = place.execute(plan, staging, runner, machines, progress, refine)
    elif samples and budget and save_recipe is not None:
        budget.take(samples.costs(budget.schemes, None, "", layer_progress))
        request, plan = planned(request)
    elif samples and budget:
        notes.append("The text is not measured in a dry run, unless it saves a recipe. The real choice will differ.")
    is_static = any(it.scheme.is_static for it in request.recipe.quantized_formats.values())
    if dry_run and is_static and request.lacks_calibration(checkpoint):
        notes.append(
            "The text is not measured in a dry run. A layer whose static error turns out high will be dynamic."
        )
    if save_recipe is not None:
        recipes.save_recipe(request.recipe, save_recipe)
    return Conversion(
        source=os.fspath(source),
        output=os.fspath(output),
        dry_run=dry_run,
        dialect=plan.dialect,
        device=resolved,
        tensors=plan.tensor_count,
        shards=len(plan.model_shards),
        bytes_read=checkpoint.shard_bytes,
        bytes_written=plan.output_bytes,
        bytes_free=free,
        bytes_resumed=resumed,
        seconds=time.perf_counter() - started,
        formats=summarize_formats(plan, done),
        layers=with_errors(plan, done),
        engines=list(plan.engines),
        notes=[*plan.notes, *notes, *(samples.notes if samples else ())],
        rounding=samples.rounding if samples else None,
    )


def _check_choices(
    wanted: Recipe, like: Location | None, calibration: Location | None, text: Location | None, max_error: float
) -> None:
    if like is not None and (wanted != Recipe().for_serving(wanted.serving) or calibration or text is not None):
        message = "--like takes every choice from its reference, so it cannot go with a format, rules or calibration"
        raise refusal(Code.BAD_OPTION, "--like", message, "give only one of them")
    if like is None and wanted.to is None and not wanted.size:
        hint = "pass --to FORMAT, --like REF, or a recipe that sets `to`"
        raise refusal(Code.BAD_OPTION, "--to", "no target format is given", hint)
    if wanted.size and wanted.to and not (wanted.to in FORMATS and FORMATS[wanted.to].scheme.packing):
        message = f"--size chooses between 4 and 8 bits, and {wanted.to} is no 4-bit format"
        raise refusal(Code.BAD_OPTION, "--size", message, "leave --to out, or give one such as int4")
    if text is not None and not (wanted.quantized_formats or wanted.size):
        raise refusal(Code.BAD_OPTION, "--text", "a float target has no codes to fit", "leave --text out")
    if wanted.rotate and (text is None or calibration):
        message = "--rotate needs --text, on which the rotated model is checked and measured"
        raise refusal(Code.BAD_OPTION, "--rotate", message, "pass --text FILE, and no --calibration")
    if not max_error >= 0:
        message = f"{max_error} is no error limit"
        raise refusal(Code.BAD_OPTION, "--max-static-error", message, "give a fraction, like 0.05")


def _check_saving(wanted: Recipe, path: Location, source: Checkpoint, output: Location, like: Location | None) -> None:
    if like is not None:
        raise refusal(Code.BAD_OPTION, "--save-recipe", "a recipe cannot hold --like", "leave --save-recipe out")
    homes = {"source": None if source.folder.only else source.folder.root, "output": Path(output).expanduser()}
    for role, home in homes.items():
        if home and is_within(local_path(path).resolve(), home.resolve()):
            raise refusal(Code.OUTPUT_OVERLAPS, path, f"{path} lies inside the {role}", "name a file outside it")
    recipes.check_can_save(wanted, path)


def _runner(source: Checkpoint, plan: Plan, machines: Machines) -> Runner:
    if not machines.ray:
        is_remote = source.folder.is_remote
        searches = machines.device == "cpu" and not is_remote and plan.searches
        count = thread_count(machines.threads, mostly_waits=is_remote, mostly_computes=searches)
        return functools.partial(run_locally, device=machines.device, threads=count)
    from ckptconv.execution.cluster import run_on_ray

    require_extra("--ray", "ray")
    return functools.partial(run_on_ray, machines=machines)
