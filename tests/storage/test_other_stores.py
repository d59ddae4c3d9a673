"""`az://` on Azurite, `gs://` on SeaweedFS, and the settings of both."""

import base64
import hmac
import http.client
import os
import shutil
import socket
import subprocess
import time
from email.utils import formatdate
from types import SimpleNamespace

import build
import pytest
import s3_server
from build import FP8, files, write
from obstore.exceptions import GenericError
from s3_server import KEY, OPEN_BUCKET, SECRET, proxy

from ckptconv import CkptconvError, convert, inspect, verify
from ckptconv.errors import Code
from ckptconv.storage import bucket_clients, buckets, retrying
from ckptconv.storage.files import read_bytes

ACCOUNT, ACCOUNT_KEY = "account", base64.b64encode(SECRET.encode()).decode()
SIGNED = {"AZURE_STORAGE_ACCOUNT_KEY": None, "AZURE_STORAGE_SAS_TOKEN": f"sv=2023-11-03&sig={SECRET}"}


class Stop(BaseException):
    pass


@pytest.fixture
def point_at(monkeypatch):
    """Sets fixed keys and an endpoint for both stores, and then any changes. None removes a variable."""
    monkeypatch.setattr(retrying, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(buckets, "_have_worked", {})
    monkeypatch.setattr(buckets, "_PART_BYTES", 5 << 20)

    def point(endpoint, **changes):
        usual = {
            "AZURE_STORAGE_ENDPOINT": f"{endpoint}/{ACCOUNT}",
            "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
            "AZURE_STORAGE_ACCOUNT_KEY": ACCOUNT_KEY,
            "AZURE_SKIP_SIGNATURE": "false",
            "AZURE_ALLOW_HTTP": "true",
            "GOOGLE_BASE_URL": endpoint,
            "GOOGLE_BEARER_TOKEN": SECRET,
            "GOOGLE_ALLOW_HTTP": "true",
        }
        for name, value in (usual | changes).items():
            if value is None:
                monkeypatch.delenv(name, raising=False)
            else:
                monkeypatch.setenv(name, value)

    return point


@pytest.fixture
def denier():
    """A server that answers 403, and the requests that it got."""
    asked = []
    with proxy(SimpleNamespace(port=None), lambda *request: asked.append(request) or 403) as endpoint:
        yield SimpleNamespace(endpoint=endpoint, asked=asked)


def create_container(port):
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    path, lines = f"/{ACCOUNT}/{OPEN_BUCKET}", map(":".join, headers.items())
    signed = "\n".join(["PUT", *[""] * 11, *lines, f"/{ACCOUNT}{path}", "restype:container"])
    signature = base64.b64encode(hmac.digest(SECRET.encode(), signed.encode(), "sha256")).decode()
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    headers["Authorization"] = f"SharedKey {ACCOUNT}:{signature}"
    connection.request("PUT", f"{path}?restype=container", headers=headers)
    assert connection.getresponse().status == 201
    connection.close()


@pytest.fixture
def az(tmp_path):
    if not (program := shutil.which("azurite-blob")):
        pytest.skip("azurite-blob is not on the PATH; it comes with the npm package azurite")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--disableTelemetry", "--silent"]
    environment = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}
    with subprocess.Popen([*command, "--inMemoryPersistence"], env=environment, cwd=tmp_path) as process:
        try:
            deadline = time.monotonic() + 120
            while True:
                try:
                    create_container(port)
                    break
                except ConnectionRefusedError:
                    assert process.poll() is None and time.monotonic() < deadline
                    time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.fixture
def gs(tmp_path_factory):
    """Google's XML API is close to S3's. The proxy takes any token."""
    if not s3_server.WEED:
        pytest.skip("SeaweedFS is absent; `make .seaweedfs` installs it")
    with s3_server.serving(tmp_path_factory.mktemp("gs")) as server, proxy(server, lambda *_: None) as endpoint:
        server.client.create_bucket(Bucket=OPEN_BUCKET)
        yield endpoint


def fault(url):
    with pytest.raises(CkptconvError) as caught:
        inspect(url)
    assert SECRET not in repr(caught.value.faults)
    return caught.value.faults[0]


@pytest.mark.parametrize("scheme", ["az", "gs"])
def test_a_conversion_carries_on_and_is_read_back(scheme, request, point_at, source, out, tmp_path):
    def stop(done, total):
        if done > 0.95 * total:
            raise Stop

    point_at(request.getfixturevalue(scheme))
    tensors, config = build.model(hidden=768, size=768, layers=4)
    write(source, build.as_fp8(tensors), config, quantization=FP8)
    build.fill(source, ["notes/read me.md"])
    url, options = f"{scheme}://{OPEN_BUCKET}/a model", {"max_shard_size": "7MB", "work_dir": tmp_path / "work"}
    with pytest.raises(Stop):
        convert(source, url, "bf16", progress=stop, **options)
    assert convert(source, url, "bf16", **options).bytes_resumed
    convert(source, out, "bf16", max_shard_size="7MB")
    assert {name: read_bytes(it) for name, it in buckets.Prefix.at(url).objects().items()} == files(out)
    assert verify(url, against=source).ok


@pytest.mark.parametrize(("scheme", "name"), [("az", "AZURE_ALLOW_HTTP"), ("gs", "GOOGLE_ALLOW_HTTP")])
def test_plain_http_is_refused_at_once_unless_allowed(scheme, name, point_at, denier, monkeypatch):
    point_at(denier.endpoint, **SIGNED)
    assert "HTTP 403" in fault(f"{scheme}://models/a").message
    denier.asked.clear()
    monkeypatch.delenv(name)
    monkeypatch.setattr(retrying, "pause", lambda _: pytest.fail("it was tried again"))
    found = fault(f"{scheme}://models/a")
    assert found.code == Code.BAD_OPTION and f"{name}=true" in found.hint and not denier.asked


def test_an_unknown_failure_is_worded_without_its_url():
    url = f"https://{KEY}:{SECRET}@127.0.0.1/models?sig={SECRET}"
    error = GenericError(f"Generic error: Error performing GET {url} in 1ms - HTTP error: lost {url}\n\nuri: {url}")
    message = buckets._failure("read", "az://models/a", "az", error).faults[0].message
    assert message == "cannot read az://models/a: HTTP error: lost ..."


def test_a_denied_delete_on_azure_is_no_outage(point_at, denier, monkeypatch):
    def delete(_):  # the denial comes inside the answer to a batch, and obstore words it so
        raise GenericError("Generic MicrosoftAzure error: Bulk delete request failed for key a: No right. (code: 403)")

    point_at(denier.endpoint)
    monkeypatch.setattr(retrying, "OUTAGE_SECONDS", 5)
    with pytest.raises(CkptconvError, match="cannot delete az://models/a: HTTP 403"):
        buckets.Prefix.at("az://models").call("delete", "a", delete)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("AZURE_STORAGE_ACCOUNT_NAME", None, "Account must be specified"),
        ("AZURE_STORAGE_ACCOUNT_KEY", SECRET, "Invalid Access Key"),
        ("AZURE_STORAGE_ENDPOINT", f"localhost:1?sig={SECRET}", "AZURE_STORAGE_ENDPOINT is not a URL"),
        ("AZURE_TIMEOUT", "soon", "failed to parse AZURE_TIMEOUT"),
        ("GOOGLE_BASE_URL", "127.0.0.1:1", "GOOGLE_BASE_URL is not a URL"),
        ("GOOGLE_BEARER_TOKEN", f"{SECRET}\n", "GOOGLE_BEARER_TOKEN holds a line break"),
        ("GOOGLE_SERVICE_ACCOUNT_KEY", f'"{SECRET}"', "Unable to decode service account file"),
        ("GOOGLE_SERVICE_ACCOUNT", f'{{"private_key": "{SECRET}"}}', "file from GOOGLE_SERVICE_ACCOUNT"),
    ],
)
def test_a_bad_setting_is_named_and_not_shown(name, value, words, point_at, denier):
    point_at(denier.endpoint, **{name: value})
    found = fault("az://models/a" if name.startswith("AZURE_") else "gs://models/a")
    assert found.code == Code.BAD_OPTION and words in found.message and not denier.asked


def test_another_store_leaves_the_workers_their_s3_settings(point_at, denier):
    point_at(denier.endpoint, **s3_server.settings(denier.endpoint))
    bucket_clients.clients_for("s3", "models")
    bucket_clients.clients_for("az", "models")
    assert buckets.settings_for_workers()["AWS_SECRET_ACCESS_KEY"] == SECRET
