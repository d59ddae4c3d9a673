"""`hf://` sources, from a loopback server that misbehaves on request, and from the real hub."""

import hashlib
import json
import logging
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import build
import huggingface_hub
import pytest
from build import FP8, SMALL_MODEL, cli, files, write
from huggingface_hub import constants

from ckptconv import CkptconvError, convert, inspect, verify
from ckptconv.storage import hub

COMMIT, TOKEN, MODEL = "a" * 40, "hf_secret_token_of_this_test", "hf://org/model"
ERRORS = {"gated": (403, "GatedRepo"), "absent": (404, "RepoNotFound"), "old": (404, "RevisionNotFound")}


def git_hash(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", *, cut=False, **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.close_connection = cut
        self.wfile.write(body[: len(body) // 2] if cut else body)

    def do_GET(self):
        server = self.server
        server.authorizations.add(self.headers["Authorization"])
        is_listing = self.path.startswith("/api/")
        for word, (status, code) in ERRORS.items():
            if f"/{word}" in self.path and (word != "gated" or not is_listing):
                return self.reply(status, TOKEN.encode(), X_Error_Code=code, X_Error_Message=TOKEN)
        mishap = server.mishaps.pop(0) if server.mishaps else server.always
        if isinstance(mishap, int):
            return self.reply(mishap)
        if is_listing:
            tree = [
                {"type": "file", "oid": git_hash(data), "path": name, "size": len(data)}
                for name, data in (server.files | {"../escape": b""}).items()
            ]
            return self.reply(
                200, json.dumps(tree if f"/tree/{COMMIT}" in self.path else {"id": "org/model", "sha": COMMIT}).encode()
            )
        name = self.path.partition(f"/resolve/{COMMIT}/")[2]
        first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        data, etag = server.swap(name, last - first) or (server.files[name], git_hash(server.files[name]))
        if etag is None:  # a proxy's own page
            self.send_response(200)
            self.end_headers()
            self.close_connection = True
            return self.wfile.write(data)
        if mishap == "ignore range":
            return self.reply(200, data)
        server.sent += last + 1 - first
        headers = {"Content_Range": f"bytes {first}-{last}/{len(data)}", "ETag": f'"{etag}"'}
        return self.reply(206, data[first : last + 1], cut=mishap == "cut", **headers)


@pytest.fixture
def server(source, tmp_path, monkeypatch):
    tensors, config = build.model(hidden=1024, size=1024, layers=1)
    (write(source, build.as_fp8(tensors), config, quantization=FP8, shards=2) / "tokenizer.json").write_text("{}")
    convert(source, tmp_path / "local", "bf16")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(
            files=files(source),
            expected=files(tmp_path / "local"),
            mishaps=[],
            always=None,
            swap=lambda name, size: None,
            sent=0,
            authorizations=set(),
        )
        server.handle_error = lambda *_: None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(hub, "FIRST_WAIT_SECONDS", 0.001)
        monkeypatch.setattr(hub, "CHUNK_BYTES", 300_000)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_streamed_conversion_has_the_local_bytes(server, out, tmp_path):
    convert(f"{MODEL}@main", out, "bf16")
    assert files(out) == server.expected
    assert server.authorizations == {f"Bearer {TOKEN}"}
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    assert verify(out, against=MODEL).ok


def test_header_commands_fetch_headers_alone(server, out):
    assert inspect(MODEL).tensors == 19
    assert verify(MODEL, headers_only=True).ok
    convert(MODEL, out, "w8a8", dry_run=True)
    assert server.sent < 3 * 40_000


@pytest.mark.parametrize("mishaps", [[429, 503, None, None, 429, 500, 502], [None, "cut"] * 20, ["ignore range"] * 6])
def test_passing_failures_are_retried(server, out, mishaps):
    server.mishaps = list(mishaps)
    convert(MODEL, out, "bf16", threads=1)
    assert (files(out), server.mishaps) == (server.expected, [])


@pytest.mark.parametrize(("mishap", "words"), [(503, "HTTP 503"), ("ignore range", "hf download org/model")])
def test_a_lasting_failure_is_named_and_the_run_resumes(server, out, small_bands, mishap, words):
    def progress(done, total):
        server.always = mishap if done > total / 4 else None

    with pytest.raises(CkptconvError, match=words):
        convert(MODEL, out, "bf16", progress=progress, threads=1)
    server.always = None
    assert convert(MODEL, out, "bf16").bytes_resumed > 0
    assert files(out) == server.expected


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("org/gated", "is gated"),
        ("org/absent", "does not exist"),
        ("org/model@old", "no such revision"),
        ("a/b/c", "not a repository"),
    ],
)
def test_a_repository_that_cannot_be_read_never_shows_the_token(server, caplog, name, words):
    caplog.set_level(logging.INFO)
    result = cli("verify", f"hf://{name}", "--json", code=2)
    assert words in result.stderr
    assert TOKEN not in result.output + caplog.text


@pytest.mark.parametrize(
    ("swapped", "etag", "words"),
    [
        ("tokenizer.json", "the same", "hash that the repository lists"),
        ("tokenizer.json", None, "hash that the repository lists"),
        ("late ranges", "another", "ETag changed"),
        ("late ranges", None, "byte ranges asked for"),
        ("all ranges", "b" * 40, "another file than the one that it lists"),
    ],
)
def test_bytes_that_are_not_the_listed_files_are_refused(server, out, swapped, etag, words):
    def swap(name, size):
        is_shard = name.endswith(".safetensors")
        if name == swapped or (is_shard and (swapped == "all ranges" or (swapped == "late ranges" and size > 50_000))):
            return b" " * len(server.files[name]), etag

    server.swap = swap
    with pytest.raises(CkptconvError, match=words):
        convert(MODEL, out, "bf16")
    assert not out.exists()


def test_a_mirror_may_have_etags_of_its_own(server, out):
    server.swap = lambda name, _: (server.files[name], f"W/{name}-7")
    convert(MODEL, out, "bf16")
    assert files(out) == server.expected


@pytest.fixture
def cache(server, tmp_path):
    repository = tmp_path / "cache" / "models--org--model"
    (repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    for name, data in server.files.items():
        (repository / "snapshots" / COMMIT / name).write_bytes(data)
    return repository


@pytest.mark.parametrize("has_listing", [False, True])
@pytest.mark.parametrize("absent", ["tokenizer.json", "model-00002-of-00002.safetensors"])
def test_a_partial_cache_is_refused_offline(server, cache, out, monkeypatch, has_listing, absent):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    if has_listing:
        (cache / "trees").mkdir()
        listing = {"format_version": 1, "files": {name: {} for name in (*server.files, "onnx/model.onnx", "README.md")}}
        (cache / "trees" / f"{COMMIT}.json").write_text(json.dumps(listing))
    assert verify(MODEL).ok
    (cache / "snapshots" / COMMIT / absent).unlink()
    with pytest.raises(CkptconvError, match=absent[:9]):
        convert(MODEL, out, "bf16")
    assert not verify(MODEL).ok


@pytest.mark.parametrize("offline", [False, True])
def test_cached_files_are_used(server, cache, out, monkeypatch, offline):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    convert(MODEL, out, "bf16")
    assert (files(out), server.sent, bool(server.authorizations)) == (server.expected, 0, not offline)


def test_a_real_repository_streams_to_the_same_bytes(small_model, tidy, monkeypatch):
    convert(small_model, tidy / "local", "w8a8")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    convert(f"hf://{SMALL_MODEL}", tidy / "streamed", "w8a8")
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        assert (tidy / "streamed" / name).read_bytes() == (tidy / "local" / name).read_bytes()
