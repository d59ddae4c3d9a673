"""`python -m loaders.worker ENGINE CARD`, in the engines' venv: it answers `judge.py`, in lines of JSON.

The engine is imported once. Each model is then loaded in a fork, which takes requests until it is told to end.
"""

import functools
import gc
import importlib
import json
import logging
import os
import resource
import sys
import traceback
import warnings
from contextlib import nullcontext, suppress
from pathlib import Path

from loaders import pretence

pretence.stay_on_this_machine()

import torch  # noqa: E402
from safetensors import safe_open  # noqa: E402

from loaders import comparing  # noqa: E402

IS_VERBOSE = bool(os.environ.get("LOADERS_VERBOSE"))
MOST_BYTES = 5 << 30  # an engine that misses a tiny config's sizes builds the real model


def describe(error):
    if IS_VERBOSE:
        traceback.print_exception(error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error!s:.300} ({frame.filename.rpartition('site-packages/')[2]}:{frame.lineno})"


class Rank:
    def __init__(self, engine, place):
        """`place` is the number of ranks, whether they share out whole experts, and which of them this is."""
        self._engine, self._place = engine, place
        self._source = functools.cache(self._load_source)

    def _filled(self, load):
        model = load.build()
        if model is not None:
            comparing.poison(model)
        return load.fill(model)

    def trace(self, folder):
        load, spy = self._engine.Load(folder, self._place, {}), self._engine.spy()
        with load.scope(), spy.watching():
            return spy.report(self._filled(load))

    def measure(self, folder, gauge, flags):
        load = self._engine.Load(folder, self._place, flags)
        with load.scope():
            return importlib.import_module(f"loaders.{gauge}").measure(load, self._filled(load))

    def check(self, folder, source, flags, floats, limit=None):
        """Whether it `loads`, `refuses` or `misreads` it. `floats` are built unquantized whatever the config says."""
        shared = tuple((flag, value) for flag, value in flags.items() if flag != "quantization")
        weights, can_finish = self._source(source, shared)
        wrong, is_comparing = {}, False
        try:
            load = self._engine.Load(folder, self._place, flags)
            with load.scope(), self._engine.spy().watching(floats) if floats else nullcontext():
                model = self._filled(load)
                is_comparing = True
                wrong = dict(comparing.differences(model, weights, _stored_names(folder), limit))
                _answer_for_kernels(model)
                is_comparing = False
                if can_finish:
                    load.finish(model)
        except Exception as error:
            if is_comparing or pretence.is_about_what_is_absent(error):
                raise
            return {"outcome": "refuses", "error": describe(error), "wrong": wrong}
        return {"outcome": "misreads" if wrong else "loads", "wrong": wrong, "is_finished": can_finish}

    def _load_source(self, folder, flags):
        """Its weights, and whether the steps after loading run here at all."""
        load = self._engine.Load(folder, self._place, dict(flags))
        with load.scope():
            model = self._filled(load)
            weights = comparing.weights_of(model)
            with suppress(Exception):
                load.finish(model)
                return weights, True
        return weights, False


def _stored_names(folder):
    return [name for file in Path(folder).glob("*.safetensors") for name in safe_open(file, "pt").keys()]  # noqa: SIM118


def _answer_for_kernels(model):
    """MLA expands a quantized kv_b_proj by multiplying an identity matrix with it, in a GPU kernel."""
    for name, module in model.named_modules():
        if name.endswith("kv_b_proj") and hasattr(module, "quant_method"):
            weight, _ = comparing.decoded(model, f"{name}.weight")
            module.quant_method.apply = lambda _, x, bias=None, weight=weight: x @ weight.T.to(x.dtype)


def serve(engine, opening, requests, answer):
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    rank = Rank(engine, opening)
    while request := json.loads(requests.readline() or "null"):
        try:
            action = request.pop("action")
            answer(engine.architectures() if action == "architectures" else getattr(rank, action)(**request))
        except Exception as error:
            answer({"outcome": "no verdict", "error": describe(error)})


def main(name, card):
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # engines print
    requests = os.fdopen(0, "rb", buffering=0)  # so that a fork reads no further than its own

    def answer(value):
        print(json.dumps(value), file=answers, flush=True)

    if not IS_VERBOSE:
        logging.disable(logging.ERROR)
        warnings.simplefilter("ignore")
    engine = importlib.import_module(f"loaders.in_{name.replace('-', '_')}")
    engine.pose(card)
    torch.set_grad_enabled(False)
    gc.freeze()
    while opening := json.loads(requests.readline() or "null"):
        if (child := os.fork()) == 0:
            serve(engine, opening, requests, answer)
            os._exit(0)
        answer({"ended": os.waitpid(child, 0)[1]})


if __name__ == "__main__":
    main(*sys.argv[1:])
