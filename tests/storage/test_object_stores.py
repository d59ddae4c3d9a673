"""`s3://` as a source and as an output, on a real S3 server."""

import itertools
import json
import os
import random
import subprocess
import sys
import threading
from collections import Counter

import build
import mock_hub
import pytest
import s3_server
import torch
from build import FP8, P, cli, files, write
from s3_server import BUCKET, SECRET, proxy

from ckptconv import CkptconvError, convert, diff, inspect, plan, verify
from ckptconv.errors import Code, refusal
from ckptconv.storage import buckets, retrying, shards

KILLS = int(os.environ.get("CKPTCONV_KILLS", "8"))
SMALL_PARTS = 5 << 20  # the least that S3 takes
# The command line, with short waits and small parts.
HASTY = f"""
from ckptconv.storage import buckets, retrying
retrying.FIRST_WAIT_SECONDS, buckets._PART_BYTES = 0.01, {SMALL_PARTS}
from ckptconv.__main__ import main
main()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with s3_server.serving(tmp_path_factory.mktemp("s3")) as found:
        yield found


@pytest.fixture
def s3(server, monkeypatch):
    for name, value in s3_server.settings(server.endpoint).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(retrying, "FIRST_WAIT_SECONDS", 0.001)
    monkeypatch.setattr(buckets, "_have_worked", {})
    monkeypatch.setattr(buckets, "_PART_BYTES", SMALL_PARTS)
    return server


@pytest.fixture
def place(tmp_path):
    """A prefix of this test's own."""
    return tmp_path.name


@pytest.fixture
def upload(s3, source, tmp_path, place):
    """Converts a release of several shards, with local work in a folder of this test's."""
    release(source)

    def run(to="bf16", **options):
        options = {"max_shard_size": "7MB", "work_dir": tmp_path / "work"} | options
        return convert(source, f"s3://{BUCKET}/{place}", to, **options)

    return run


def release(folder, hidden=768):
    tensors, config = build.model(hidden=hidden, size=hidden, layers=4)
    build.with_tokenizer(write(folder, build.as_fp8(tensors), config, quantization=FP8, shards=2))
    build.fill(folder, ["notes/read me.md"])
    return folder


def locally(source, out, to="bf16", **options):
    convert(source, out, to, max_shard_size="7MB", **options)
    return files(out)


class Stop(BaseException):
    pass


def stop_at(share):
    def progress(done, total):
        if done > share * total:
            raise Stop

    return progress


def test_every_command_reads_a_prefix(s3, source, out, tmp_path, place):
    url = s3.put(f"{place}/a model+%20", files(release(source, 256)) | {".hidden": b""})
    s3.put(f"{place}/a model+%20-2", {"model.safetensors": b"a neighbour"})
    convert(f"{url}/", out, "w8a8")
    convert(source, tmp_path / "local", "w8a8")
    assert files(out) == files(tmp_path / "local")
    assert verify(out, against=url).ok and not diff(url, source).changed
    assert inspect(url).bytes == inspect(source).bytes
    shard = next(name for name in files(source) if name.endswith(".safetensors"))
    assert inspect(f"{url}/{shard}").tensors == inspect(source / shard).tensors
    assert plan(url, "h100").options[0].commands["serve"].endswith("--load-format runai_streamer")
    assert "perplexity" in cli("eval", out, "--against", url, "--text", tmp_path / "text.txt").stdout


@pytest.mark.parametrize("code", [Code.STORE_ERROR, Code.FILE_CHANGED])
def test_a_failing_store_is_no_damaged_shard(s3, source, place, monkeypatch, code):
    def fail(file):
        raise refusal(code, file.label, "the read failed", "run again")

    s3.put(place, files(write(source, *build.model())))
    monkeypatch.setattr(shards, "read_tensors", fail)
    with pytest.raises(CkptconvError, match="the read failed"):
        verify(f"s3://{BUCKET}/{place}")


def test_an_object_that_changes_stops_the_run(s3, source, out, place):
    url, shard = s3.put(place, files(write(source, build.base(), quantization=FP8))), "model.safetensors"
    changed = files(source)[shard][:-1] + b"\x01"
    with pytest.raises(CkptconvError, match="changed while in use"):
        convert(url, out, "bf16", progress=lambda *_: s3.put(place, {shard: changed}))


def test_two_shards_at_most_are_on_the_disk(s3, upload, source, out, tmp_path, place, monkeypatch):
    order, held = [], []

    def watch(method, path):
        held.append(len(list((tmp_path / "work").rglob("*.safetensors"))))
        order.extend([path.partition(f"{place}/")[2]] if method == "PUT" else [])

    with proxy(s3, watch) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        assert upload(dry_run=True).bytes_free is None and not order
        result = upload()
    assert s3.files(place) == locally(source, out)
    assert result.shards > 3 and max(held) == 2 and any("partNumber=2" in path for path in order)
    assert order[-2:] == ["model.safetensors.index.json", "config.json"]
    assert not files(tmp_path / "work") and not s3.unfinished(place)


def test_another_machine_carries_on_and_drops_abandoned_parts(s3, upload, source, out, tmp_path, place):
    with pytest.raises(Stop):
        upload(progress=stop_at(0.95))
    assert not {"config.json", "model.safetensors.index.json"} & set(s3.names(place))
    shards = sorted(name for name in locally(source, out) if name.endswith(".safetensors"))
    s3.put(place, {shards[0]: bytes(len(files(out)[shards[0]]))})
    for name in (shards[-1], "someone else's"):
        s3.client.create_multipart_upload(Bucket=BUCKET, Key=f"{place}/{name}")
    result = upload(work_dir=tmp_path / "elsewhere")
    assert 0 < result.bytes_resumed < result.bytes_written
    assert s3.files(place) == files(out)
    assert s3.unfinished(place) == [f"{place}/someone else's"]


def test_nothing_is_replaced_but_our_own_unfinished_work(s3, upload, source, out, place):
    with pytest.raises(Stop):
        upload(progress=stop_at(0.95))
    with pytest.raises(CkptconvError, match="unfinished work of another conversion"):
        upload("w8a8")
    s3.put(place, {".gitattributes": b"mine"})
    upload("w8a8", overwrite=True)
    assert s3.files(place) == locally(source, out, "w8a8") | {".gitattributes": b"mine"}
    with pytest.raises(CkptconvError, match="is not empty"):
        upload(overwrite=True)
    with pytest.raises(CkptconvError, match="lies inside"):
        convert(f"s3://{BUCKET}/{place}", f"s3://{BUCKET}/{place}/out/", "bf16")
    assert s3.files(place) == files(out) | {".gitattributes": b"mine"}


def test_a_shard_that_is_exchanged_is_noticed_before_the_config_goes(s3, upload, place):
    def meddle(done, total):
        for name, data in s3.files(place).items() if done == total else ():
            if name.startswith("model-00001"):
                s3.put(place, {name: bytes(len(data))})

    with pytest.raises(CkptconvError, match="another program changed"):
        upload(progress=meddle)
    assert "config.json" not in s3.names(place)


def test_a_run_that_was_taken_over_sends_no_more(s3, upload, source, out, tmp_path, place):
    others = []

    def take_over(done, total):
        if done > total / 2 and not others:
            others.append(upload("fp16", overwrite=True, work_dir=tmp_path / "other"))

    with pytest.raises(CkptconvError, match="another program changed"):
        upload(progress=take_over)
    shown = {name: data for name, data in s3.files(place).items() if not name.startswith(".")}
    assert shown == locally(source, out, "fp16")


def test_a_whole_checkpoint_beside_a_stale_plan_is_never_replaced(s3, upload, source, out, place, monkeypatch):
    with proxy(s3, lambda method, path: 501 if path.endswith("?delete") or method == "DELETE" else None) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        upload()
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3.endpoint)
    assert ".ckptconv-partial/plan.json" in s3.names(place)
    with pytest.raises(CkptconvError, match=r"holds config\.json"):
        upload("w8a8", overwrite=True)
    s3.put(place, theirs := locally(source, out, "fp16"))
    with pytest.raises(CkptconvError, match=r"holds config\.json"):
        upload()
    assert theirs.items() < s3.files(place).items()


def test_bad_data_leaves_nothing(s3, upload, source, place):
    build.rewrite(source, lambda it: it[f"{P.replace('.0.', '.3.')}.weight_scale_inv"].fill_(torch.nan))
    with pytest.raises(CkptconvError, match=r"finite|NaN"):
        upload()
    assert not s3.names(place) and not s3.unfinished(place)


def test_a_fit_is_uploaded_once_it_is_whole(s3, source, out, tmp_path, place):
    options = {"text": build.with_tokenizer(write(source, *build.model())), "threads": 1}
    convert(source, f"s3://{BUCKET}/{place}", "int4", work_dir=tmp_path / "work", **options)
    assert s3.files(place) == locally(source, out, "int4", **options)
    assert not files(tmp_path / "work")


def test_ray_workers_upload_their_own_shards(s3, upload, source, out, place):
    upload(ray="local")
    assert s3.files(place) == locally(source, out)


def test_settings_come_from_a_profile(s3, source, tmp_path, monkeypatch, place):
    url = s3.put(place, files(write(source, build.base(), quantization=FP8)))
    for name in ("AWS_ENDPOINT_URL", "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    profile = f"endpoint_url = {s3.endpoint}\naws_access_key_id = {s3_server.KEY}\naws_secret_access_key = {SECRET}"
    (tmp_path / "config").write_text(f"[profile mine]\n{profile}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "mine")
    assert inspect(url).tensors == 2
    assert s3_server.settings(s3.endpoint).items() - buckets.settings_for_workers().items() == {
        ("AWS_EC2_METADATA_DISABLED", "true")
    }
    monkeypatch.setenv("AWS_PROFILE", "mistyped")
    assert "mistyped" in cli("inspect", url, code=2).stderr


def test_errors_give_the_cause_and_no_secret(s3, monkeypatch):
    def failure(url):
        shown = cli("inspect", url, "--json", code=2)
        assert SECRET not in shown.output
        return " ".join(json.loads(shown.stdout)["errors"][0].values())

    assert "does not exist" in failure(f"s3://{BUCKET}/absent")
    assert "HTTP 404" in failure("s3://no-such-bucket/model")
    assert "write s3://bucket/folder" in failure(f"s3://{BUCKET}/a/../b")
    assert "write s3://bucket/folder" in failure(f"s3://key:{SECRET}@{BUCKET}/model")
    for name, value in (("AWS_SESSION_TOKEN", "a\r"), ("AWS_ENDPOINT_URL", f"127.0.0.1:{s3.port}")):
        with monkeypatch.context() as patch:
            patch.setenv(name, value)
            assert name in failure(f"s3://{BUCKET}/model")
    with proxy(s3, lambda *_: 403) as endpoint:
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        assert "HTTP 403" in failure(f"s3://{BUCKET}/model")
    buckets._have_worked.clear()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "so that no connection is kept")
    assert "Connection refused" in failure(f"s3://{BUCKET}/model")


def test_from_the_hub_to_a_store_through_kills_and_outages(s3, source, out, tmp_path, place):
    """Each run is killed at a seeded request to either server, or else ends. One request in six goes wrong."""
    expected, chance, lock = locally(release(source), out), random.Random(0), threading.Lock()
    state, met = {}, Counter()

    def mishap(*request):
        with lock:
            if next(state["requests"]) == state["fatal"]:
                state["run"].kill()
            # Only a CDN's 403 passes; the hub's own is final. Nor does any come twice running.
            kinds = ["cut", 429, 503, *([403] if request[0] not in ("api", "resolve") else [])]
            is_due = chance.random() < 1 / 6 and not state.get(request)
            state[request] = found = chance.choice(kinds) if is_due else None
            met[request[0] in ("api", "resolve", "cdn"), found] += 1
            return found

    with mock_hub.serving(files(source), mishap) as hub, proxy(s3, mishap) as endpoint:
        environment = os.environ | {"HF_ENDPOINT": hub.endpoint, "HF_HOME": str(tmp_path / "hub")}
        kills, points = 0, random.Random(1)
        for number in itertools.count():
            prefix = f"{place}/{number}"
            arguments = "hf://org/model", f"s3://{BUCKET}/{prefix}", "--max-shard-size", "7MB", "--work-dir", tmp_path
            while "config.json" not in (names := s3.names(prefix)) or ".ckptconv-partial/plan.json" in names:
                with lock:
                    state.update(requests=itertools.count(), fatal=points.randrange(8, 90) if kills < KILLS else -1)
                    state["run"] = run = subprocess.Popen(
                        [sys.executable, "-c", HASTY, "fp8-to-bf16", *arguments],
                        env=environment | {"AWS_ENDPOINT_URL": endpoint},
                        stdout=subprocess.DEVNULL,
                        stderr=subprocess.PIPE,
                        text=True,
                    )
                errors = run.communicate(timeout=300)[1]
                assert run.returncode in (0, -9), errors
                kills += run.returncode == -9
                if "config.json" in s3.names(prefix):
                    assert expected.items() <= s3.files(prefix).items()
            assert s3.files(prefix) == expected and not s3.unfinished(prefix)
            if kills >= KILLS:
                break
    assert {"cut", 403, 429, 503} < {found for _, found in met}
