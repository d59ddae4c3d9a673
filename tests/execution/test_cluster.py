"""`--ray`, on a real two-node cluster on loopback."""

import ipaddress
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import build
import mock_hub
import psutil
import pytest
import s3_server
from build import files, write
from huggingface_hub import constants

from ckptconv import CkptconvError, convert
from ckptconv.execution import cluster
from ckptconv.execution.driver_settings import DriverSettings, environment
from ckptconv.execution.run import Machines

TOKEN = "hf_secret_token_of_the_driver"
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


def add_node(nodes, cpus=1):
    return nodes.add_node(
        num_cpus=cpus, include_dashboard=False, object_store_memory=100 << 20, node_ip_address="127.0.0.1"
    )


@contextmanager
def nodes_with(*cpus):
    """The nodes have settings of their own, which lead to a server that has nothing."""
    with cluster.private_ray(), mock_hub.serving({}, lambda _: 404) as decoy:
        from ray.cluster_utils import Cluster

        nodes = Cluster()
        own = {"HF_ENDPOINT": decoy.endpoint, "HF_TOKEN": "hf_of_the_node", "AWS_SESSION_TOKEN": "of-the-node"}
        try:
            with environment(s3_server.settings(decoy.endpoint) | own):
                for count in cpus:
                    add_node(nodes, count)
            yield nodes
        finally:
            nodes.shutdown()


@pytest.fixture(scope="module")
def two_nodes():
    with nodes_with(1, 1) as nodes:
        yield nodes


@pytest.fixture
def address(two_nodes):
    return two_nodes.address


def sharing(worker, address, works=()):
    return cluster.shared_among_workers(
        worker, list(works), Machines("cpu", 1, address, ("hf://a/b", "s3://a", "gs://a", "az://a"))
    )


def test_the_nodes_listen_on_loopback_alone_and_run_no_dashboard(address):
    with sharing(lambda *_: os.environ["RAY_USAGE_STATS_ENABLED"], address) as run:
        assert set(run([0, 1])) == {"0"}
        commands, hosts = [], set()
        for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                commands.append(" ".join(process.cmdline()[:3]))
                for it in process.net_connections():
                    hosts |= {end.ip for end in (it.laddr, it.raddr) if end} if process.pid != os.getpid() else set()
                    hosts |= {it.laddr.ip} if it.status == psutil.CONN_LISTEN else set()
    assert sum("raylet/raylet " in command for command in commands) >= 2
    assert not [command for command in commands if "dashboard.py" in command]
    assert hosts and all(ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts), hosts


def assert_not_kept_by_ray(nodes, secret):
    import ray

    logs = [path for path in Path(nodes.head_node.get_logs_dir_path()).rglob("*") if path.is_file()]
    assert logs and not [path for path in logs if secret.encode() in path.read_bytes()]
    with cluster._connected(nodes.address):
        assert secret not in repr(ray._private.state.jobs())


def test_workers_read_the_hub_with_the_drivers_login(source, out, expected, two_nodes, tmp_path, monkeypatch):
    (login := tmp_path / "token").write_text(TOKEN)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    with mock_hub.serving(files(source)) as hub:
        template = hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        places = {"HF_TOKEN_PATH": str(login), "HF_HUB_CACHE": str(tmp_path / "cache")}
        for name, value in (places | {"ENDPOINT": hub.endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template}).items():
            monkeypatch.setattr(constants, name, value)
        convert("hf://org/model", out, ray=two_nodes.address, **OPTIONS)
    assert files(out) == expected[0]
    assert hub.authorizations["resolve"] == {f"Bearer {TOKEN}"}
    assert_not_kept_by_ray(two_nodes, TOKEN)


def test_a_worker_has_the_drivers_settings_for_one_task_and_errors_hide_them(two_nodes, monkeypatch):
    import ray

    import ckptconv.storage.buckets
    import ckptconv.storage.hub

    def settings(fails=False, *_):
        from huggingface_hub import constants

        if fails:
            raise ValueError(f"bad header {os.environ['HF_TOKEN']}")
        names = "HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AZURE_STORAGE_KEY", "GOOGLE_TOKEN_FILE"
        return *map(os.environ.get, names), constants.HF_HUB_DOWNLOAD_TIMEOUT

    monkeypatch.setattr(ckptconv.storage.buckets, "settings_for_workers", lambda: {"AWS_SECRET_ACCESS_KEY": "found"})
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1234)
    drivers = {"HF_TOKEN": TOKEN, "AWS_SESSION_TOKEN": None, "AZURE_STORAGE_KEY": "a", "GOOGLE_TOKEN_FILE": "/absent"}
    with environment(drivers), sharing(settings, two_nodes.address) as run:
        assert set(run([False] * 4)) == {(TOKEN, "found", None, "a", None, 1234)}
        with pytest.raises(CkptconvError, match="a Ray task failed: ValueError: bad header <HF_TOKEN>"):
            list(run([True]))
        (*left, timeout), *others = set(ray.get([ray.remote(settings).remote() for _ in range(4)]))
    assert (left, others) == (["hf_of_the_node", s3_server.SECRET, "of-the-node", None, None], [])
    assert timeout != 1234
    assert_not_kept_by_ray(two_nodes, TOKEN)


@pytest.mark.parametrize(
    ("locations", "sent"),
    [
        (["model", "out"], set()),
        (["hf://org/model", "out"], {"HF_TOKEN"}),
        (["in", "az://a"], {"AZURE_STORAGE_KEY"}),
    ],
)
def test_only_the_keys_of_a_jobs_own_services_are_handed_out(locations, sent):
    keys = dict.fromkeys(("HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "AZURE_STORAGE_KEY"), TOKEN)
    with environment(keys):
        assert DriverSettings.for_job(locations).variables.keys() & keys == sent


def test_an_empty_cluster_is_waited_for_and_late_nodes_are_checked(
    source, out, tmp_path, expected, caplog, monkeypatch
):
    from ray._raylet import GcsClient

    look, added, deadline = cluster._Cluster._most_submitted, [], time.monotonic() + 180

    def with_an_autoscaler(self):
        if not added:
            assert time.monotonic() < deadline, "the autoscaler saw no demand"
            usage = GcsClient(address=nodes.address).get_all_resource_usage(timeout=60).resource_usage_data
            if any("CPU" in it.shape for it in usage.resource_load_by_shape.resource_demands):
                added.append(add_node(nodes))
        return look(self)

    def meets_other_nodes(works, **_):
        with sharing(lambda *_: None, nodes.address, works) as run:
            nodes.remove_node(added[0])
            (tmp_path / "sitecustomize.py").write_text("import ckptconv; ckptconv.__version__ = '0.0.1'")
            with environment({"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}):
                older = add_node(nodes)
            with pytest.raises(CkptconvError, match=r"node 127\.0\.0\.1 .* has ckptconv 0\.0\.1, not"):
                list(run([0]))
            nodes.remove_node(older)
            (marker,) = tmp_path.glob("*/.run-*")
            marker.unlink()  # as if the next node had a folder of its own there
            add_node(nodes)
            yield from run([0])

    monkeypatch.setattr(cluster, "_LOOK_SECONDS", 0.1)
    monkeypatch.setattr(cluster._Cluster, "_most_submitted", with_an_autoscaler)
    with nodes_with(0) as nodes:
        convert(source, out, ray=nodes.address, **OPTIONS)
        assert (files(out), caplog.text.count("Waiting for one to join")) == (expected[0], 1)
        monkeypatch.setattr(cluster, "run_on_ray", meets_other_nodes)
        with pytest.raises(CkptconvError, match=r"node 127\.0\.0\.1 .* cannot see .*model-00001"):
            convert(source, tmp_path / "second", ray=nodes.address, **OPTIONS)


@pytest.mark.parametrize(("given", "variable"), [("ray://127.0.0.1:10001", None), ("auto", "ray://127.0.0.1:10001")])
def test_ray_client_is_refused_with_the_way_out(source, out, given, variable):
    with environment({"RAY_ADDRESS": variable}):
        build.refused(write(source, *build.model(layers=1)), out, "ray://", "ray job submit", ray=given)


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
