import os
import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

if not torch.cuda.is_available():
    if os.environ.get("CKPTCONV_REQUIRE_GPU"):
        raise pytest.UsageError(
            "these tests need a GPU, and torch sees none; `make test` runs them under the interpreter"
        )
    os.environ["TRITON_INTERPRET"] = "1"
os.environ.pop("GITHUB_ACTIONS", None)
# Else huggingface_hub, when its cache is cold, asks the endpoint for a list to report its caller by.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# No test may find this machine's own keys, ask a metadata service for any, or reach a real store.
for _name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "AZURE_"))]:
    del os.environ[_name]
os.environ.update(AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull, AWS_EC2_METADATA_DISABLED="true")
# obstore asks a metadata service when it has no keys, and it signs writes to Google's store even if told not to.
os.environ.update(AZURE_SKIP_SIGNATURE="true", GOOGLE_BEARER_TOKEN="token-of-these-tests")

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def fixtures():
    folder = os.environ.get("CKPTCONV_FIXTURES")
    if not folder:
        pytest.skip("CKPTCONV_FIXTURES does not name a folder of other tools' checkpoints")
    return Path(folder)


@pytest.fixture(scope="session")
def small_model():
    from build import SMALL_MODEL
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(SMALL_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    except Exception as error:
        pytest.skip(f"{SMALL_MODEL} cannot be downloaded: {type(error).__name__}")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(architecture, sizes)` is the folder of a small model that transformers saved. Tests must not change it."""
    from loaders import tiny_models

    work = tmp_path_factory.mktemp("tiny")
    return lambda architecture, sizes="aligned": tiny_models.cached(architecture, sizes, work)


@pytest.fixture
def tidy(tmp_path):
    """For tests that write hundreds of megabytes."""
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.fixture
def small_bands(monkeypatch):
    """Tiny bands and tasks, so that small tensors take the paths of huge ones."""
    from ckptconv.checkpoint import bands
    from ckptconv.execution import tasks
    from ckptconv.kernels.cpu import Cpu

    monkeypatch.setattr(Cpu, "band_elements", 3000)
    monkeypatch.setattr(bands, "LARGEST_BAND", 128 * 128)
    monkeypatch.setattr(tasks, "TASK_BYTES", 40_000)
