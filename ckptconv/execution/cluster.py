"""Running work as Ray tasks over a shared file system: a plan, with one for each output shard, or any other items."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

from ckptconv import __version__
from ckptconv.checkpoint.workers import thread_count
from ckptconv.errors import CkptconvError, Code, Fault, raise_if_any, refusal
from ckptconv.execution.run import Done, Work, run_locally
from ckptconv.kernels import devices
from ckptconv.planning.plan import Job, TensorJob
from ckptconv.storage.files import File, LocalFile, io_failure, read_range
from ckptconv.storage.headers import Tensor
from ckptconv.storage.staging import sync

_PROBE_SECONDS = 120
_RETRIES = 5  # of a task whose worker died; writing the same bytes again is harmless
_SHARE_PATHS = "mount the source and the output's folder at the same paths on every node"
Worker = Callable[[Any, str, int], Any]  # takes an item, a device and a number of threads


@contextmanager
def private_ray() -> Iterator[None]:
    """Ray nodes started within this listen on loopback alone, and run no dashboard process."""
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    from ray._private import node, ray_constants

    # Even with statistics and the dashboard off, the dashboard's process starts and queries cloud metadata addresses.
    before = node.Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER
    node.Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER = lambda *_, **__: None, False
    try:
        yield
    finally:
        node.Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER = before
        del os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    # Else, under `uv run`, Ray uploads the current folder, with any checkpoints in it.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    if ray.is_initialized():  # the caller's own connection stays as it is
        yield ray
        return
    quiet = {"log_to_driver": False, "logging_level": logging.ERROR}
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        if address == "local":
            with private_ray():
                ray.init("local", include_dashboard=False, object_store_memory=256 << 20, **quiet)
        else:
            ray.init(address, **quiet)
    except (OSError, RuntimeError, ValueError) as error:
        message = f"cannot reach Ray at {address}: {error!s:.200}"
        hint = "give HOST:PORT as `ray start --head` printed it, `auto`, or `local`"
        raise refusal(Code.CLUSTER, address, message, hint) from error
    try:
        if on_termination is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_termination)  # Ray replaces the program's handler with its own
        yield ray
    finally:
        ray.shutdown()


class _Cluster(NamedTuple):
    ray: Any
    resources: dict[str, int]  # that each task takes
    most_tasks: int  # at once
    device: str
    threads: int


@contextmanager
def _cluster(
    works: list[Work], address: str, device: str, threads: int | None, shares_output: bool = True
) -> Iterator[_Cluster]:
    """Connected, and known to reach the files."""
    resource = "GPU" if device.startswith("cuda") else "CPU"
    device = "cuda" if resource == "GPU" else device  # Ray picks each task's GPU
    with _connected(address) as ray:
        nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource, 0) >= 1]
        if not nodes:
            raise refusal(Code.CLUSTER, address, f"no node of the cluster has a {resource}", "add workers to it")
        try:
            _check_nodes(ray, nodes, works, shares_output)
            cores = min(thread_count(threads), *(int(node["Resources"].get("CPU", 0)) for node in nodes))
            each = 1 if resource == "GPU" else cores
            most = sum(int(node["Resources"][resource]) // each for node in nodes)
            yield _Cluster(ray, {"num_cpus": cores, "num_gpus": int(resource == "GPU")}, most, device, threads or cores)
        except ray.exceptions.RayError as error:
            message = f"a Ray task failed: {str(error).strip().splitlines()[-1]:.300}"
            hint = "check that every node has this ckptconv, and run the same command again"
            raise refusal(Code.CLUSTER, address, message, hint) from error


def _results(ray: Any, started: Iterator[Any], most_running: int | None = None) -> Generator[Any, None, None]:
    """Of tasks that return their errors, in the order that they end."""
    running: list[Any] = []
    try:
        while running := running + list(itertools.islice(started, most_running and most_running - len(running))):
            finished, running = ray.wait(running)
            result = ray.get(finished[0])
            if isinstance(result, CkptconvError):
                raise result
            yield result
    finally:
        for left in running:  # nothing may write once the output's lock is released
            ray.cancel(left, force=True)
        if running:
            ray.wait(running, num_returns=len(running), timeout=_PROBE_SECONDS)


def run_on_ray(works: list[Work], *, address: str, device: str, threads: int | None) -> Generator[Done, None, None]:
    with _cluster(works, address, device, threads) as cluster:
        task = cluster.ray.remote(**cluster.resources, max_retries=_RETRIES)(_write_shard)
        with closing(
            _results(cluster.ray, (task.remote(it, cluster.device, cluster.threads) for it in works))
        ) as results:
            for result in results:
                yield from result


@contextmanager
def shared_among_workers(
    worker: Worker, works: list[Work], *, address: str, device: str, threads: int | None, shares_output: bool = True
) -> Iterator[Callable[[list[Any]], Iterator[Any]]]:
    """A function that gives each item to `worker` on some machine. Each process keeps one copy of it for all.

    Without `shares_output`, the nodes need to reach only the sources of `works`.
    """
    with _cluster(works, address, device, threads, shares_output) as cluster, ExitStack() as stack:
        # With no limit on its calls, a process outlives a task that used a GPU.
        task = cluster.ray.remote(**cluster.resources, max_retries=_RETRIES, max_calls=0)(_work_on)
        stored = (cluster.ray.put(worker),)  # in a tuple, so that Ray does not unpack it for each task

        def run(items: list[Any]) -> Iterator[Any]:
            started = (task.remote(stored, item, cluster.device, cluster.threads) for item in items)
            return stack.enter_context(closing(_results(cluster.ray, started, 2 * cluster.most_tasks)))

        yield run


@functools.lru_cache(maxsize=1)
def _fetched(reference: Any) -> Any:
    import ray

    return ray.get(reference)


def _work_on(stored: tuple[Any], item: Any, device: str, threads: int) -> Any:
    try:
        return _fetched(stored[0])(item, devices.resolve(device), threads)
    except CkptconvError as error:
        return error


def _inputs(job: Job) -> list[Tensor | None]:
    return [job.source, job.factors] if isinstance(job, TensorJob) else [piece.layer.weight for piece in job.pieces]


def _check_nodes(ray: Any, nodes: list[Any], works: list[Work], shares_output: bool) -> None:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    tensors = (tensor for work in works for job in work.shard.jobs for tensor in _inputs(job))
    files = list({tensor.file for tensor in tensors if tensor and tensor.file})
    # This run's own staged shard, with its size and time, tells a shared folder from one of the same name.
    output = LocalFile.at(works[0].path) if shares_output else None
    probe = ray.remote(num_cpus=0)(_probe)
    places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in nodes]
    probes = [probe.options(scheduling_strategy=place).remote(files, output, __version__) for place in places]
    faults = []
    for node, found in zip(nodes, ray.get(probes, timeout=_PROBE_SECONDS), strict=True):
        if found:
            host, (cause, hint) = node["NodeManagerAddress"], found
            faults.append(Fault(Code.CLUSTER, host, f"node {host} ({node['NodeID'][:8]}) {cause}", hint))
    raise_if_any(faults)


def _probe(files: list[File], output: LocalFile | None, version: str) -> tuple[str, str] | None:
    if version != __version__:
        return f"has ckptconv {__version__}, not {version}", "install the same version on every node"
    remote = [file for file in files if not isinstance(file, LocalFile)]
    for file in [file for file in (*files, output) if isinstance(file, LocalFile)] + remote[:1]:
        try:
            read_range(file, 0, 1)
        except CkptconvError as error:
            return f"cannot see {file.label}", _SHARE_PATHS if isinstance(file, LocalFile) else error.faults[0].hint
    return (f"cannot write {output.label}", _SHARE_PATHS) if output and not os.access(output.label, os.W_OK) else None


def _write_shard(work: Work, device: str, threads: int) -> list[Done] | CkptconvError:
    try:
        done = list(run_locally([work], device=devices.resolve(device), threads=threads))
        sync(work.path)
    except OSError as error:
        return io_failure("write", work.path, error)
    except CkptconvError as error:
        return error
    return done
