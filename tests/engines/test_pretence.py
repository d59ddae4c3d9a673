"""The guard that keeps the engines on this machine. No connection is made: it is shown the events of one."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("event", "is_allowed"),
    [
        ("'socket.connect', None, ('127.0.0.1', 1)", True),
        ("'socket.connect', None, '/some/socket'", True),
        ("'socket.connect', None, ('192.0.2.1', 80)", False),
        ("'socket.getaddrinfo', 'engine.invalid', 80, 0, 0, 0", False),
    ],
)
def test_only_loopback_is_allowed(event, is_allowed):
    code = f"import sys; from loaders import pretence; pretence.stay_on_this_machine(); sys.audit({event})"
    done = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1] / "support", capture_output=True)
    assert (done.returncode == 0, b"tried to reach" in done.stderr) == (is_allowed, not is_allowed)
