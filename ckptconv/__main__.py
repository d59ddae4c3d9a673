"""The process around a command."""

import gc
import io
import os
import sys

from ckptconv.cli import COULD_NOT_RUN, INTERRUPTED


def main() -> None:
    # Imports and plans allocate much and free little, so collecting during them, and at exit, is wasted time.
    if not any(argument.startswith("--text") for argument in sys.argv):  # a model's code may leave tensors in cycles
        gc.set_threshold(3_000_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # nothing here uses NumPy's BLAS, whose threads spin at import
    for name in ("stdin", "stdout", "stderr"):  # a closed one would give its number to the next file opened
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        from ckptconv.cli.main import app

        app(prog_name="ckptconv")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
    except Exception:  # Python would exit 1, and so pass a bug of ours off as a fault in the checkpoint
        sys.excepthook(*sys.exc_info())
        sys.exit(COULD_NOT_RUN)
    finally:
        if "torch" not in sys.modules:  # its extensions report what was never collected as a leak
            gc.freeze()


if __name__ == "__main__":
    main()
