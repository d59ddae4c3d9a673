"""The command that serves a model."""

from __future__ import annotations

from collections.abc import Iterable

from ckptconv.engines.catalog import SGLANG, TRANSFORMERS, Engine
from ckptconv.engines.verdicts import Verdict
from ckptconv.formats.dialect import Dialect
from ckptconv.model.parallel import Parallel

FROM_A_STORE = ("--load-format", "runai_streamer")
_PASS_IT = "pass it "  # how the hint of a rule starts if a flag is the whole way out


def flag_for(verdict: Verdict) -> list[str]:
    hint = verdict.hint or ""
    return hint.removeprefix(_PASS_IT).split() if hint.startswith(_PASS_IT) else []


def needed_flags(dialect: type[Dialect], verdicts: Iterable[Verdict]) -> list[str]:
    flags = dict.fromkeys(tuple(flag_for(verdict)) for verdict in verdicts)
    return [*(["--quantization", "ascend"] if dialect.is_for_npu else []), *(word for flag in flags for word in flag)]


def serving_command(engine: Engine, model: str, parallel: Parallel, context: int, kv_dtype: str) -> list[str]:
    if engine is TRANSFORMERS:
        return ["transformers", "serve", model]
    if engine is SGLANG:
        command = ["sglang", "serve", "--model-path", model]
        ranks, groups = ["--tp-size", str(parallel.tp)], ["--ep-size", str(parallel.ep)]
        length, fp8 = "--context-length", "fp8_e4m3"
    else:
        command = [engine.name.removesuffix("-ascend"), "serve", model]
        ranks, groups = ["--tensor-parallel-size", str(parallel.tp)], ["--enable-expert-parallel"]
        length, fp8 = "--max-model-len", "fp8"
    command += [*(ranks if parallel.tp > 1 else []), *(groups if parallel.ep > 1 else []), length, str(context)]
    return [*command, "--kv-cache-dtype", fp8] if kv_dtype == "fp8" else command
