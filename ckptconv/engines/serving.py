"""Where a model is to be served, as `--engine`, `--gpu`, `--tp` and `--ep` say, and what the engine makes of it."""

from __future__ import annotations

import shlex
from typing import NamedTuple

from ckptconv.engines.cards import FIRST_BF16_GPU, FIRST_FP8_GPU, Card, card_named
from ckptconv.engines.catalog import VLLM, VLLM_ASCEND, Engine, engine_named, usual_engines
from ckptconv.engines.deployment import Deployment
from ckptconv.engines.splits import check_splits
from ckptconv.engines.verdicts import Verdict, check_formats
from ckptconv.formats.catalog import FLOAT_FORMATS, FORMATS
from ckptconv.formats.dialect import Dialect
from ckptconv.model.parallel import Parallel


class Serving(NamedTuple):
    engine: Engine | None = None
    card: Card | None = None
    parallel: Parallel = Parallel()

    @classmethod
    def named(cls, engine: str | None, gpu: str | None, tp: int | None = None, ep: int | None = None) -> Serving:
        parallel = Parallel.checked(1 if tp is None else tp, 1 if ep is None else ep)
        card = card_named(gpu) if gpu else None
        return cls(engine_named(engine, card) if engine else None, card, parallel)

    @property
    def is_named(self) -> bool:
        return self != Serving()

    def engines_for(self, dialect: type[Dialect]) -> list[Engine]:
        """The first is the one that a card or a split is taken to be about."""
        if self.engine:
            return [self.engine]
        if self.card and (self.card.npu or dialect.is_for_npu):
            return [engine_named(None, self.card)]
        usual = usual_engines(dialect)
        return ([engine for engine in usual if engine.is_server] or [VLLM]) if self.is_named else usual

    def implied_by(self, format: str | None) -> Serving:
        """Whoever asks for an NPU's format has an NPU, unless they name another card."""
        is_for_npu = format in FORMATS and FORMATS[format].dialects[0].is_for_npu
        return self._replace(engine=VLLM_ASCEND) if is_for_npu and not (self.engine or self.card) else self

    def formats_like(self, wanted: str | None) -> list[str]:
        """What to try there in place of a format, the best first. The last is a float format."""
        level = self.card.level if self.card else FIRST_FP8_GPU
        quantized = ["fp8-channel", "fp8-block", "w8a8"] if level >= FIRST_FP8_GPU else ["w8a8", "fp8-channel"]
        if self.engine is VLLM_ASCEND or (self.card and self.card.npu):
            quantized = ["ascend-w8a8-dynamic", "w8a8"]
        if wanted in FORMATS and FORMATS[wanted].scheme.packing:
            quantized.insert(0, "ascend-w4a8" if FORMATS[quantized[0]].dialects[0].is_for_npu else "int4")
        return [*([] if wanted in FLOAT_FORMATS else quantized), "bf16" if level >= FIRST_BF16_GPU else "fp16"]

    def verdicts(self, deployment: Deployment, engine: Engine) -> list[Verdict]:
        splits = check_splits(deployment, engine, self.parallel)
        return [*check_formats(deployment, engine), *(Verdict(*fault) for fault in splits)]

    @property
    def options(self) -> list[str]:
        """As they are typed."""
        tp, ep = (str(count) if count > 1 else None for count in self.parallel)
        typed = {"engine": self.engine and self.engine.name, "gpu": self.card and self.card.name, "tp": tp, "ep": ep}
        return [f"--{option} {shlex.quote(value)}" for option, value in typed.items() if value]
