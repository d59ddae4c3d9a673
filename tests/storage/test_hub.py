"""`hf://` sources, from a loopback server that misbehaves on request, and from the real hub."""

import itertools
import json
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from email.utils import formatdate

import build
import huggingface_hub
import pytest
import torch
from build import FP8, SMALL_MODEL, cli, files, write
from huggingface_hub import constants
from mock_hub import COMMIT, SIGNATURE, serving

from ckptconv import CkptconvError, convert, inspect, verify
from ckptconv.execution import tasks
from ckptconv.storage import hub_files, retrying, scratch
from ckptconv.storage.files import hub_location, open_folder, read_range
from ckptconv.storage.hub_failures import BadStatus, asked_wait
from ckptconv.storage.samples import samples

TOKEN, MODEL = "hf_secret_token_of_this_test", "hf://org/model"
SHARD = "model-00001-of-00002.safetensors"


def in_turn(mishaps, only=None):
    """A `mishap` that uses up that list."""
    return lambda kind: mishaps.pop(0) if mishaps and only in (None, kind) else None


def point_at(endpoint, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """With no files yet."""
    with serving({}) as hub:
        point_at(hub.endpoint, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(retrying, "FIRST_WAIT_SECONDS", 0.001)
        monkeypatch.setattr(retrying, "_warnings", retrying._Warnings())
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        samples.forget()
        yield hub


@pytest.fixture
def short_ranges(monkeypatch):
    """Memory then holds only a small part of a small model."""
    monkeypatch.setattr(hub_files, "CHUNK_BYTES", 100_000)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A checkpoint's files, and those of its conversion."""
    folder = tmp_path_factory.mktemp("release")
    tensors, config = build.model(hidden=1024, size=1024, layers=1)
    source = write(folder / "source", build.as_fp8(tensors), config, quantization=FP8, shards=2)
    (source / "tokenizer.json").write_text("{}")
    convert(source, folder / "local", "bf16")
    return files(source), files(folder / "local")


@pytest.fixture
def server(hub, release, monkeypatch):
    hub.files, hub.expected = map(dict, release)
    monkeypatch.setattr(hub_files, "CHUNK_BYTES", 300_000)
    return hub


def test_a_streamed_conversion_has_the_local_bytes(server, out, tmp_path):
    convert(f"{MODEL}@main", out, "bf16")
    assert files(out) == server.expected
    assert not list((tmp_path / "cache").rglob("*.safetensors"))
    assert verify(out, against=MODEL).ok


def test_the_token_goes_only_to_the_hub_and_no_log_has_a_secret(server, out, caplog):
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "huggingface_hub")
    logging.getLogger("huggingface_hub").addHandler(caplog.handler)
    server.mishap = in_turn([503, 403, "cut"], "cdn")
    try:
        convert(MODEL, out, "bf16")
    finally:
        logging.getLogger("huggingface_hub").removeHandler(caplog.handler)
    assert server.authorizations == {"api": {f"Bearer {TOKEN}"}, "resolve": {f"Bearer {TOKEN}"}, "cdn": {None}}
    assert TOKEN not in caplog.text
    assert SIGNATURE not in caplog.text


def test_header_commands_fetch_headers_alone(server, out):
    assert inspect(MODEL).tensors == 19
    assert verify(MODEL, headers_only=True).ok
    convert(MODEL, out, "w8a8", dry_run=True)
    cli("plan", MODEL, "--gpu", "h100")
    assert server.sent < 3 * 40_000


def test_small_experts_are_fetched_in_long_ranges_from_one_address(hub, source, out):
    tensors, config = build.model(experts=1, hidden=1024, size=512, layers=1)
    for number, (name, tensor) in itertools.product(range(16), list(tensors.items())):
        tensors[name.replace("experts.0", f"experts.{number}")] = tensor
    tensors["model.layers.0.mlp.gate.weight"] = build.random(16, 1024)
    hub.files = files(write(source, tensors, config | {"num_experts": 16}, shards=2))
    convert(MODEL, out, "w8a8")
    assert set(hub.resolves.values()) == {1}
    assert hub.sent / len(hub.ranges) > 4 << 20
    assert hub.sent_twice == 0


def with_transposed_experts(source):
    tensors, config = build.model(experts=4, hidden=256, size=384)
    for layer in ("model.layers.0.mlp.experts", "model.layers.1.mlp.experts"):
        for stack, leaves in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            experts = ([tensors.pop(f"{layer}.{at}.{leaf}_proj.weight") for leaf in leaves] for at in range(4))
            tensors[f"{layer}.{stack}"] = torch.stack([torch.cat(own).T for own in experts])
    return write(source, tensors, config | {"model_type": "qwen3_vl_moe", "architectures": []}, shards=2)


def with_split_experts(source):
    return write(source, *build.model(experts=12, hidden=256, size=128), shards=2)


def in_awq(source):
    """Its codes are stored `[in, out]`, and are computed from columns as they are read."""
    tensors, config = build.model(hidden=512, size=1024)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        (rows, cols), module = tensors[name].shape, name.removesuffix(".weight")
        words = tensors.pop(name).view(torch.int32).reshape(-1, rows // 8)
        tensors[f"{module}.qweight"], tensors[f"{module}.qzeros"] = words[:cols], words[: cols // 128]
        tensors[f"{module}.scales"] = torch.full((cols // 128, rows), 0.01, dtype=torch.float16)
    return write(source, tensors, config, quantization={"quant_method": "awq", "bits": 4, "group_size": 128})


def dense(source):
    return write(source, *build.model(hidden=512, size=1024), shards=2)


@pytest.mark.parametrize(
    ("make", "to", "options"),
    [
        (dense, "w8a8", {"max_shard_size": 1 << 20}),
        (dense, "fp8-tensor", {}),
        (dense, "nvfp4a16", {}),
        (in_awq, "bf16", {}),
        (with_transposed_experts, "fp8-block", {"experts": "split"}),
        (with_split_experts, "bf16", {"experts": "stacked", "engine": "transformers"}),
    ],
)
def test_no_conversion_fetches_a_byte_twice(hub, short_ranges, source, tmp_path, monkeypatch, make, to, options):
    monkeypatch.setattr(tasks, "TASK_BYTES", 150_000)
    hub.files = files(make(source))
    convert(source, tmp_path / "local", to, **options)
    convert(MODEL, tmp_path / "streamed", to, threads=3, **options)
    assert files(tmp_path / "streamed") == files(tmp_path / "local")
    assert hub.sent_twice == 0


@pytest.mark.parametrize("remote", ["source", "output"])
def test_a_comparison_fetches_no_byte_twice(hub, short_ranges, source, out, remote):
    convert(dense(source), out, "w8a8")
    hub.files = files(source if remote == "source" else out)
    assert (verify(out, against=MODEL) if remote == "source" else verify(MODEL, against=source)).ok
    assert hub.sent_twice == 0


def test_a_reference_gives_its_scales_and_not_its_weights(server, source, out):
    tensors, config = build.model(hidden=1024, size=1024, layers=1)
    convert(write(source, build.as_float(build.as_fp8(tensors)), config), out, like=MODEL)
    assert server.sent < 100_000


def test_with_no_room_on_disk_bytes_are_fetched_again(hub, short_ranges, source, tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "MOST_BYTES", 0)
    hub.files = files(dense(source))
    convert(source, tmp_path / "local", "fp8-tensor")
    convert(MODEL, tmp_path / "streamed", "fp8-tensor", threads=1)
    assert files(tmp_path / "streamed") == files(tmp_path / "local")
    assert hub.sent_twice > 0


@pytest.mark.parametrize(
    ("mishaps", "only"),
    [
        ([429, 503, None, None, 429, 500, 502], None),
        ([503] * 30, "cdn"),
        ([None, "cut"] * 12, None),
        ([None, 403, 403, None, None, None, 403], "cdn"),
        (["ignore range"] * 6, "cdn"),
    ],
)
def test_passing_failures_are_retried(server, out, mishaps, only):
    server.mishap = in_turn(left := list(mishaps), only)
    convert(MODEL, out, "bf16", threads=1)
    assert (files(out), left) == (server.expected, [])


def test_an_expired_address_is_replaced_once_for_all_threads(server, out):
    def expire(done, total):
        if not done:
            server.signatures.clear()

    convert(MODEL, out, "bf16", progress=expire, threads=4)
    assert files(out) == server.expected
    assert server.resolves[SHARD] == 2


def test_an_address_at_a_server_that_is_down_is_replaced(server, out):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        working, server.cdn = server.cdn, f"http://127.0.0.1:{closed.getsockname()[1]}"

        def recover(kind):
            if kind == "resolve" and max(server.resolves.values()) > 1:
                server.cdn = working

        server.mishap = recover
        convert(MODEL, out, "bf16")
    assert files(out) == server.expected


def test_a_hub_behind_a_mirror_is_not_taken_for_a_cdn(server):
    server.mishap = lambda kind: (403, {"X-Error-Code": "GatedRepo"}) if kind == "cdn" else None
    with pytest.raises(CkptconvError, match="the repository is gated"):
        inspect(MODEL)


def test_a_token_with_a_stray_character_is_named(server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", f"\u201c{TOKEN}\u201d")
    with pytest.raises(CkptconvError, match="the token holds a character"):
        inspect(MODEL)


def test_a_pickle_is_fetched_once(hub, source, out):
    tensors, config = build.model()
    source.mkdir()
    torch.save(tensors, source / "pytorch_model.bin")
    hub.files = files(source) | {"config.json": json.dumps(config).encode()}
    convert(MODEL, out, "w8a8")
    assert hub.sent > 0 and hub.sent_twice == 0


def test_a_server_may_send_files_itself(server, out):
    server.redirects = lambda name: False
    convert(MODEL, out, "bf16")
    assert files(out) == server.expected


def test_ten_minutes_of_outage_are_ridden_out_with_a_word_on_why(server, out, monkeypatch):
    waits = []
    monkeypatch.setattr(retrying, "FIRST_WAIT_SECONDS", 1.0)
    monkeypatch.setattr(retrying, "pause", waits.append)
    monkeypatch.setattr(retrying, "time", type("Clock", (), {"monotonic": lambda: sum(waits)}))
    limited = 429, {"RateLimit": '"api";r=0;t=200'}
    server.mishap = lambda kind: limited if not waits else 503 if sum(waits) < 599 else None
    warned = cli("convert", MODEL, out, "--to", "bf16").stderr
    assert files(out) == server.expected
    assert waits[0] >= 200
    assert "warning: cannot read hf://org/model: the hub is limiting the rate of requests (HTTP 429)" in warned
    assert 3 < warned.count("warning: cannot read") < 20


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": formatdate(0, usegmt=True)}, 0),
        ({"Retry-After": "soon"}, 0),
        ({"RateLimit": '"resolvers";r=0;t=55'}, 55),
        ({"RateLimit": '"resolvers";r=10;t=55'}, 0),
    ],
)
def test_the_wait_that_a_server_asks_for(headers, seconds):
    assert asked_wait(BadStatus(429, headers, is_from_cdn=False)) == seconds


@pytest.mark.parametrize(
    ("mishap", "words"),
    [(503, "CDN answers HTTP 503"), (403, "CDN refuses the address"), ("ignore range", "hf download org/model")],
)
def test_a_lasting_failure_is_named_and_the_run_resumes(server, out, small_bands, monkeypatch, mishap, words):
    monkeypatch.setattr(retrying, "OUTAGE_SECONDS", 0.05)
    monkeypatch.setattr(hub_files, "CHUNK_BYTES", 50_000)
    server.mishap = lambda kind: mishap if kind == "cdn" and server.sent > 4 << 20 else None
    with pytest.raises(CkptconvError, match=words) as caught:
        convert(MODEL, out, "bf16", threads=1)
    assert SIGNATURE not in str(caught.value)
    server.mishap = lambda kind: None
    assert convert(MODEL, out, "bf16").bytes_resumed > 0
    assert files(out) == server.expected


def test_no_network_at_the_start_is_said_at_once(hub, monkeypatch):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        point_at(f"http://127.0.0.1:{unheard.getsockname()[1]}", monkeypatch)
        with pytest.raises(CkptconvError, match="Connection refused"):
            inspect(MODEL)


def test_a_listing_that_hangs_times_out(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2)
    server.mishap = lambda kind: "hang"
    with pytest.raises(CkptconvError, match="did not answer in time"):
        inspect(MODEL)
    server.mishap = in_turn([None, "hang"])
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    assert inspect(MODEL).tensors == 19


@pytest.mark.parametrize(
    ("when", "mishap"),
    [
        ("listing", "hang"),
        ("headers", (429, {"Retry-After": 300})),
        ("weights", (429, {"Retry-After": 300})),
        ("weights", "stall"),
    ],
)
def test_sigterm_does_not_wait_for_the_server(server, out, tmp_path, when, mishap):
    is_stuck = threading.Event()

    def get_stuck(kind):
        of_shards = sum(kind == "cdn" and path.endswith(".safetensors") for kind, path in server.requests)
        if of_shards >= {"listing": 0, "headers": 1, "weights": 3}[when]:
            is_stuck.set()
            return mishap

    server.mishap = get_stuck
    settings = {"HF_ENDPOINT": server.endpoint, "HF_HOME": str(tmp_path), "HF_HUB_DOWNLOAD_TIMEOUT": "300"}
    command = [sys.executable, "-m", "ckptconv", "convert", MODEL, out, "--to", "bf16"]
    with subprocess.Popen(command, env=os.environ | settings, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert is_stuck.wait(120)
            time.sleep(0.1)
            process.send_signal(signal.SIGTERM)
            assert "Interrupted" in process.communicate(timeout=60)[1]
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("org/gated", "is gated"),
        ("org/absent", "does not exist"),
        ("org/model@old", "no such revision"),
        ("org/model/nothing", "no file or folder nothing"),
        ("org/model/no/thing", "no such file or folder"),
        ("org/model/../other", "has . or .."),
        ("datasets/org/model", "only models"),
        ("model", "not a repository"),
    ],
)
def test_a_repository_that_cannot_be_read_never_shows_the_token(server, caplog, name, words):
    caplog.set_level(logging.INFO)
    result = cli("verify", f"hf://{name}", "--json", code=2)
    assert words in result.stderr
    assert TOKEN not in result.output + caplog.text


@pytest.mark.parametrize(
    ("location", "revision", "asked"),
    [
        ("models/org/model/", None, "/api/models/org/model"),
        ("org/model@feature%2Fone", "feature/one", "/api/models/org/model/revision/feature/one"),
        ("org/model@refs/pr/3/config.json", "refs/pr/3", "/api/models/org/model/revision/refs/pr/3"),
    ],
)
def test_locations_are_read_as_huggingface_hub_reads_them(server, location, revision, asked):
    assert hub_location(f"hf://{location}")[:2] == ("org/model", revision)
    assert "config.json" in open_folder(f"hf://{location}").files
    assert server.requests[0] == ("api", asked)


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("folder", ["fp8", "runs/step 9"])
def test_a_subfolder_or_one_file_is_a_source(server, out, request, monkeypatch, folder, offline):
    server.files = {f"{folder}/{name}": data for name, data in server.files.items()} | {f"{folder}-not/a.json": b"{}"}
    if offline:
        request.getfixturevalue("cache")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    convert(f"{MODEL}@main/{folder}", out, "bf16")
    assert files(out) == server.expected
    one = open_folder(f"{MODEL}/{folder}/{SHARD}")
    assert (one.only, set(one.files)) == (SHARD, {SHARD, "config.json"})


def test_reading_a_file_changes_neither_its_fingerprint_nor_what_a_worker_is_sent(server):
    server.swap = lambda name, _: (server.files[name], "of-a-mirror")
    file = open_folder(MODEL).files[SHARD]
    before = json.dumps(file, default=vars)
    read_range(file, 0, 8)
    assert json.dumps(file, default=vars) == before
    assert SIGNATURE.encode() not in pickle.dumps(file)
    copy = pickle.loads(pickle.dumps(file))
    assert (copy, hash(copy)) == (file, hash(file))
    server.swap = lambda name, _: (server.files[name], "another")
    with pytest.raises(CkptconvError, match="ETag changed"):
        read_range(copy, 8, 8)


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
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    for name, data in server.files.items():
        (path := repository / "snapshots" / COMMIT / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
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
    assert (files(out), server.sent, bool(server.requests)) == (server.expected, 0, not offline)


def test_a_real_repository_streams_to_the_same_bytes(small_model, tidy, monkeypatch):
    convert(small_model, tidy / "local", "w8a8")
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: None)
    convert(f"hf://{SMALL_MODEL}", tidy / "streamed", "w8a8")
    for name in ("model.safetensors", "config.json", "tokenizer.json"):
        assert (tidy / "streamed" / name).read_bytes() == (tidy / "local" / name).read_bytes()
