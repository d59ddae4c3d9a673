"""`--ray`, on a real two-node cluster on loopback."""

import os
import signal
import subprocess
import sys

import build
import pytest
from build import files, write

from ckptconv import CkptconvError, convert
from ckptconv.execution import cluster

OPTIONS = {"to": "fp8-tensor", "max_shard_size": "300KB"}


@pytest.fixture
def expected(source, tmp_path):
    result = convert(write(source, *build.model(experts=2)), tmp_path / "local", **OPTIONS)
    return files(tmp_path / "local"), result.formats


def test_an_embedded_cluster_writes_the_local_bytes(source, out, expected):
    command = [
        sys.executable,
        "-m",
        "ckptconv",
        "convert",
        source,
        out,
        "--to",
        "fp8-tensor",
        "--max-shard-size",
        "300KB",
        "--ray",
        "local",
        "--json",
    ]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.startswith('{"ok": true')
    assert files(out) == expected[0]


@pytest.fixture(scope="module")
def address():
    with cluster.private_ray():
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        for _ in range(2):
            nodes.add_node(
                num_cpus=1, include_dashboard=False, object_store_memory=100 << 20, node_ip_address="127.0.0.1"
            )
        yield nodes.address
        nodes.shutdown()


def test_two_nodes_agree_on_a_global_scale_whose_group_spans_shards(source, out, tmp_path, address):
    options = {"to": "nvfp4a16", "max_shard_size": "50KB"}
    convert(write(source, *build.model(layers=1)), tmp_path / "local", **options)
    convert(source, out, ray=address, **options)
    assert files(out) == files(tmp_path / "local")


def test_two_nodes_survive_a_killed_worker(source, out, tmp_path, expected, address, monkeypatch):
    marks, shown = tmp_path / "marks", []
    marks.mkdir()

    def dies_once(work, *arguments):
        import ray

        from ckptconv.execution.cluster import _write_shard

        (marks / ray.get_runtime_context().get_node_id()).touch()
        if "00003" in work.shard.name and not (marks / "killed").exists():
            (marks / "killed").touch()
            with open(work.path, "r+b") as half_written:
                half_written.seek(-1000, os.SEEK_END)
                half_written.write(b"x" * 1000)
            os.kill(os.getpid(), signal.SIGKILL)
        return _write_shard(work, *arguments)

    monkeypatch.setattr(cluster, "_write_shard", dies_once)
    result = convert(source, out, ray=address, progress=lambda done, total: shown.append(done / total), **OPTIONS)
    assert (files(out), result.formats) == expected
    assert len(list(marks.iterdir())) == 3
    assert (shown == sorted(shown), shown[-1]) == (True, 1)


def test_a_node_that_cannot_see_the_paths_stops_the_run_before_it_starts(source, out, expected, address):
    private = f"/proc/self/fd/{(handle := os.open(source, os.O_RDONLY))}"  # a path that only this process has
    with pytest.raises(CkptconvError, match=r"node 127\.0\.0\.1 .* cannot see /proc/self"):
        convert(private, out, ray=address, **OPTIONS)
    os.close(handle)
    assert not list(out.parent.glob("*out*"))


def test_bad_data_on_a_worker_is_named(source, out, address):
    write(source, {f"{build.P}.weight": build.random(8, 8) / 0})
    build.refused(source, out, f"{build.P}.weight holds NaN", to="w8a8", ray=address)


def test_two_nodes_share_a_layers_experts_and_fit_the_local_bytes(source, out, tmp_path, address, monkeypatch):
    text = build.with_tokenizer(write(source, *build.model(experts=4, hidden=128, size=128)), 1024)
    options, marks = {"to": "int4", "text": text, "threads": 1}, tmp_path / "marks"
    wanted = convert(source, tmp_path / "local", **options)
    marks.mkdir()

    def marked(*arguments):
        import ray

        from ckptconv.execution.cluster import _work_on

        (marks / ray.get_runtime_context().get_node_id()).touch()
        return _work_on(*arguments)

    monkeypatch.setattr(cluster, "_work_on", marked)
    assert convert(source, out, ray=address, **options).rounding == wanted.rounding
    assert (files(out), len(list(marks.iterdir()))) == (files(tmp_path / "local"), 2)
