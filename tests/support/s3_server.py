"""An S3 server on loopback, and a proxy before it that misbehaves on request."""

import http.client
import json
import logging
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.session import Session

KEY, SECRET, BUCKET = "test-key", "secret-of-this-test", "models"
OPEN_BUCKET = "open"  # SeaweedFS lets anyone use it
WEED = shutil.which("weed", path=f"{Path(__file__).parents[2] / '.seaweedfs' / 'bin'}{os.pathsep}{os.environ['PATH']}")
_PORTS = [f"{role}.port{kind}" for role in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


def settings(endpoint):
    """Fixed keys, and nothing that would be looked up elsewhere."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class Server:
    def __init__(self, port):
        self.port, self.endpoint = port, f"http://127.0.0.1:{port}"
        config = Config(retries={"total_max_attempts": 1}, request_checksum_calculation="when_required")
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        self.client = Session().create_client("s3", "us-east-1", endpoint_url=self.endpoint, config=config, **keys)

    def put(self, prefix, files):
        for name, data in files.items():
            self.client.put_object(Bucket=BUCKET, Key=f"{prefix}/{name}", Body=data)
        return f"s3://{BUCKET}/{prefix}"

    def names(self, prefix):
        found = self.client.list_objects_v2(Bucket=BUCKET, Prefix=f"{prefix}/").get("Contents", ())
        return [it["Key"].removeprefix(f"{prefix}/") for it in found if not it["Key"].endswith("/")]

    def files(self, prefix):
        return {
            name: self.client.get_object(Bucket=BUCKET, Key=f"{prefix}/{name}")["Body"].read()
            for name in self.names(prefix)
        }

    def unfinished(self, prefix):
        found = self.client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", ())
        return [it["Key"] for it in found if it["Key"].startswith(f"{prefix}/")]


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextmanager
def _seaweedfs(folder):
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    anyone = {"name": "anonymous", "actions": [f"{action}:{OPEN_BUCKET}" for action in ("Read", "Write", "List")]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity, anyone]}))
    ports = dict(zip(_PORTS, _free_ports(len(_PORTS)), strict=True))
    options = ports | {"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "s3.ip.bind": "127.0.0.1"}
    options |= {"s3.config": folder / "s3.json", "s3.port.iceberg": 0, "master.telemetry": "false"}
    options |= {"master.volumeSizeLimitMB": 2048, "volume.max": 32, "volume.minFreeSpace": "100MiB"}
    command = [WEED, "server", "-s3", *(f"-{key}={value}" for key, value in options.items())]
    with (folder / "log").open("wb") as log, subprocess.Popen(command, stdout=log, stderr=log, cwd=folder) as process:
        try:
            yield ports["s3.port"]
        finally:
            process.kill()


@contextmanager
def _moto(_):
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    try:
        yield server.get_host_and_port()[1]
    finally:
        server.stop()


@contextmanager
def serving(folder):
    """SeaweedFS if `make .seaweedfs` or the PATH has it, and else moto."""
    with (_seaweedfs if WEED else _moto)(folder) as port:
        server, deadline = Server(port), time.monotonic() + 120
        while True:
            try:
                with suppress(server.client.exceptions.BucketAlreadyOwnedByYou):
                    server.client.create_bucket(Bucket=BUCKET)
                server.put("ready", {"ready": bytes(1 << 20)})
                break
            except (BotoCoreError, ClientError):
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.2)
        yield server


class _Forwarding(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def forward(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        mishap = self.server.mishap(self.command, self.path)
        if isinstance(mishap, int):
            status, data = mishap, f"<Error><Code>Mishap</Code><Echo>{SECRET}</Echo></Error>".encode()
            headers = [("Content-Length", len(data))]
        else:
            if self.headers.get("Authorization", "").startswith("Bearer"):  # Google's kind, which S3 does not know
                del self.headers["Authorization"]
            connection = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            connection.request(self.command, self.path, body, dict(self.headers))  # with the Host that was signed
            answer = connection.getresponse()
            status, data = answer.status, answer.read()
            headers = [it for it in answer.getheaders() if it[0].lower() not in ("connection", "transfer-encoding")]
            headers += [] if answer.getheader("Content-Length") else [("Content-Length", len(data))]
            connection.close()
        self.close_connection = mishap == "cut"
        if mishap == "cut" and len(data) < 2:
            return
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else data[: len(data) // 2] if mishap == "cut" else data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward


@contextmanager
def proxy(server, mishap):
    """Its endpoint. `mishap(method, path)` gives None, a status, or "cut" to lose the answer to what was done."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Forwarding) as front:
        front.upstream, front.mishap, front.handle_error = server.port, mishap, lambda *_: None
        threading.Thread(target=front.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{front.server_port}"
        finally:
            front.shutdown()
