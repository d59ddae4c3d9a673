"""Asking an engine, in its own venv, what it makes of a checkpoint."""

import hashlib
import json
import os
import subprocess
import tempfile
import zlib
from pathlib import Path

HERE = Path(__file__).parent
PYTHON = Path(os.environ.get("CKPTCONV_ENGINES", HERE.parents[2] / ".venv-engines"), "bin", "python")
CAPABILITIES = {"a100": "80", "h100": "90", "b200": "100"}
_ENVIRONMENT = {
    "PYTHONPATH": str(HERE.parent),
    "PYTHONDONTWRITEBYTECODE": "",
    "TRITON_INTERPRET": "0",
    # Freed tensors stay with the process, which halves the time of a load.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(1 << 30),
}


class Judge:
    """One engine on one card. With `memory`, a folder, it keeps its answers, for as long as the files are the same."""

    def __init__(self, engine, card=None, memory=None):
        self.engine, self.card, self._memory = engine, card, memory
        self._process = self._opened = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process:
            self._process.stdin.close()
            self._process.wait()
            self._log.close()

    def check(self, folder, source, tp=1, ep=False, flags=None, floats=()):
        """Its `outcome` is "loads", "refuses", "misreads", or "no verdict" if even the source did not load.

        It is that of the last rank, whose slices start furthest in.
        """
        request = {"folder": str(folder), "source": str(source), "flags": flags or {}, "floats": sorted(floats)}
        return self._ask(source, tp, ep, action="check", **request)

    def check_every_rank(self, folder, decoded, tp, ep=False):
        """Each rank's answer, where `decoded` is the same weights in BF16, so that only that rounding may differ."""
        request = {"action": "check", "folder": str(folder), "source": str(decoded), "flags": {}, "floats": []}
        return [self._answer((decoded, tp, ep, rank), request | {"limit": 2**-8}) for rank in range(tp)]

    def trace(self, folder, source, tp=1):
        return self._ask(source, tp, False, action="trace", folder=str(folder))

    def measure(self, folder, gauge, tp=1, ep=False, flags=None):
        """What `measure(load, model)` in the module `loaders.<gauge>` gives, once the last rank is filled."""
        return self._ask(folder, tp, ep, action="measure", folder=str(folder), gauge=gauge, flags=flags or {})

    def architectures(self):
        return self._ask(None, 1, False, action="architectures")

    def _ask(self, model, tp, ep, **request):
        if not self._memory:
            return self._answer((model, tp, ep, tp - 1), request)
        contents = request | {key: _digest(request[key]) for key in ("folder", "source") if key in request}
        name = hashlib.sha256(json.dumps([self.card, tp, ep, contents]).encode()).hexdigest()
        path = Path(self._memory, self.engine, name)
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(self._answer((model, tp, ep, tp - 1), request)))
        return json.loads(path.read_text())

    def _answer(self, opening, request):
        self._process = self._process or self._start()
        if self._opened != opening:
            if self._opened:
                self._send(None)
                self._receive()
            self._send(opening[1:])
            self._opened = opening
        self._send(request)
        answer = self._receive()
        if "ended" in answer:
            self._opened = None
            return {"outcome": "no verdict", "error": f"the engine died, with status {answer['ended']}"}
        return answer

    def _start(self):
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        return subprocess.Popen(
            [PYTHON, "-m", "loaders.worker", self.engine, CAPABILITIES.get(self.card, self.card or "cpu")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=None if os.environ.get("LOADERS_VERBOSE") else self._log,
            env=os.environ | _ENVIRONMENT,
            text=True,
        )

    def _send(self, value):
        print(json.dumps(value), file=self._process.stdin, flush=True)

    def _receive(self):
        if line := self._process.stdout.readline():
            return json.loads(line)
        self._log.seek(0)
        raise RuntimeError(f"{self.engine} did not start:\n{self._log.read()[-3000:]}")


def _digest(folder):
    return [[path.name, zlib.crc32(path.read_bytes())] for path in sorted(Path(folder).iterdir())]
