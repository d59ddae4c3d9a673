"""Running work as Ray tasks: a plan, with one for each output shard, or any other items."""

from __future__ import annotations

import functools
import itertools
import logging
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from ckptconv import __version__
from ckptconv.checkpoint.workers import thread_count
from ckptconv.errors import CkptconvError, Code, raise_if_any, refusal
from ckptconv.execution.driver_settings import DriverSettings, environment
from ckptconv.execution.node_checks import Needs, needs_of
from ckptconv.execution.run import Done, Machines, Work, run_locally
from ckptconv.kernels import devices
from ckptconv.storage.files import io_failure
from ckptconv.storage.staging import sync

_PROBE_SECONDS = 120
_LOOK_SECONDS = 5.0  # between looks at the cluster's size
_FEWEST_SUBMITTED = 16  # an autoscaler adds nodes for the tasks that wait
_RETRIES = 5  # of a task whose worker died; writing the same bytes again is harmless
_RUN_AGAIN = "check that every node has this ckptconv, and run the same command again"
_log = logging.getLogger(__name__)
Worker = Callable[[Any, str, int], Any]  # takes an item, a device and a number of threads
_Stored = tuple[Any, Any]  # references to a run's needs, and to its worker
_Answer = tuple[str, str | None, Any]  # a node's name, its version of ckptconv, and a task's result


@contextmanager
def private_ray() -> Iterator[None]:
    """Ray nodes started within this listen on loopback alone, and run no dashboard process."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with environment({"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}):
        from ray._private import node, ray_constants

        # With statistics and the dashboard off, the dashboard's process still starts and queries cloud metadata.
        before = node.Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER
        node.Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER = lambda *_, **__: None, False
        try:
            yield
        finally:
            node.Node.start_api_server, ray_constants.ENABLE_RAY_CLUSTER = before


def check_address(address: str) -> None:
    """Ray Client ends a job soon after its connection drops, and its driver seldom sees the nodes' files."""
    actual = os.environ.get("RAY_ADDRESS", address) if address == "auto" else address
    if "://" in actual:
        scheme = actual.partition("://")[0]
        message = f"--ray cannot use a {scheme}:// address: ckptconv must run on a machine of the cluster"
        hint = "run it on the head with `--ray auto`, or from here with `ray job submit -- ckptconv ... --ray auto`"
        raise refusal(Code.CLUSTER, "--ray", message, hint + ("" if actual == address else "; unset RAY_ADDRESS there"))


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    # Else, under `uv run`, Ray uploads the current folder, with any checkpoints in it.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    import ray

    if ray.is_initialized():  # the caller's own connection stays as it is
        yield ray
        return
    check_address(address)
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


def _task_failure(subject: str, trace: str) -> CkptconvError:
    return refusal(Code.CLUSTER, subject, f"a Ray task failed: {trace.strip().splitlines()[-1]:.300}", _RUN_AGAIN)


class _Cluster:
    """One run's use of a cluster whose nodes come and go."""

    def __init__(self, ray: Any, machines: Machines, worker: Worker, needs: Needs) -> None:
        device, _, self._address, self._locations = machines
        self._ray = ray
        self._resource = "GPU" if device.startswith("cuda") else "CPU"
        self._device = "cuda" if self._resource == "GPU" else device  # Ray picks each task's GPU
        self._needs, self._worker = ray.put(needs), ray.put(worker)
        # With no limit on its calls, a process outlives a task that used a GPU.
        self._task = ray.remote(max_retries=_RETRIES, max_calls=0)(_entry_point())
        self._threads, self._each_takes = 1, {"num_cpus": 1, "num_gpus": int(self._resource == "GPU")}
        self._is_waiting = False

    def prepare(self, shards: int, threads: int | None) -> None:
        """Wait for a node, check all that there are, and size the tasks to fit the smallest."""
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        while not (nodes := self._nodes()):
            demand = (self._start(_check, **self._each_takes) for _ in range(max(shards, 1)))
            with closing(self._results(demand)) as results:
                next(results)
        # Softly, since an idle node may be taken away just now.
        places = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=True) for node in nodes]
        checks = [self._start(_check, num_cpus=0, scheduling_strategy=place) for place in places]
        errors = filter(None, map(_result_of, self._ray.get(checks, timeout=_PROBE_SECONDS)))
        raise_if_any(fault for error in errors for fault in error.faults)
        cores = min(thread_count(threads), *(int(node["Resources"].get("CPU", 0)) for node in nodes))
        self._threads, self._each_takes["num_cpus"] = threads or cores or 1, cores

    def results_of(self, items: list[Any]) -> Generator[Any, None, None]:
        task = functools.partial(self._start, _work_on, **self._each_takes)
        return self._results(task(item, self._device, self._threads) for item in items)

    def _nodes(self) -> list[Any]:
        nodes = [it for it in self._ray.nodes() if it["Alive"] and it["Resources"].get(self._resource, 0) >= 1]
        if not nodes and self._address == "local":
            message = f"Ray finds no {self._resource} on this machine"
            raise refusal(Code.CLUSTER, self._address, message, "leave --device out, or give a cluster's address")
        if not (nodes or self._is_waiting):
            _log.warning("No node of the Ray cluster has a %s. Waiting for one to join.", self._resource)
        self._is_waiting = not nodes
        return nodes

    def _most_submitted(self) -> int:
        """Twice what can run. More would only hold memory, and credentials that may expire."""
        each = 1 if self._resource == "GPU" else self._each_takes["num_cpus"]
        return max(2 * sum(int(it["Resources"][self._resource]) // each for it in self._nodes()), _FEWEST_SUBMITTED)

    def _start(self, function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        settings = DriverSettings.for_job(self._locations)
        call = self._ray.cloudpickle.dumps((_with_settings, settings, function, arguments))
        # In a tuple, Ray does not fetch the objects for each task.
        return self._task.options(**options).remote(__version__, call, (self._needs, self._worker))

    def _results(self, started: Iterator[Any]) -> Generator[Any, None, None]:
        """Of tasks that return their errors, in the order that they end."""
        ray, running, next_look = self._ray, list[Any](), 0.0
        try:
            while True:
                if time.monotonic() >= next_look:
                    most, next_look = self._most_submitted(), time.monotonic() + _LOOK_SECONDS
                for task in itertools.islice(started, max(most - len(running), 0)):
                    running.append(task)  # at once, so that it is cancelled if the next cannot start
                if not running:
                    return
                finished, running = ray.wait(running, timeout=_LOOK_SECONDS)
                for result in map(_result_of, ray.get(finished)):
                    if isinstance(result, CkptconvError):
                        raise result
                    yield result
        finally:
            for left in running:  # nothing may write once the output's lock is released
                ray.cancel(left, force=True)
            if running:
                ray.wait(running, num_returns=len(running), timeout=_PROBE_SECONDS)


def run_on_ray(works: list[Work], machines: Machines) -> Generator[Done, None, None]:
    with shared_among_workers(_write_shard, works, machines) as run:
        for done in run(works):
            yield from done


@contextmanager
def shared_among_workers(
    worker: Worker, works: list[Work], machines: Machines, *, shares_output: bool = True
) -> Iterator[Callable[[list[Any]], Iterator[Any]]]:
    """A function that gives each item to `worker` on some machine. Each process keeps one copy of it for all.

    Without `shares_output`, the nodes need to reach only the sources of `works`.
    """
    address = machines.ray
    assert address
    with _connected(address) as ray, needs_of(works, shares_output=shares_output) as needs:
        try:
            cluster = _Cluster(ray, machines, worker, needs)
            cluster.prepare(len(works), machines.threads)
            with ExitStack() as stack:
                yield lambda items: stack.enter_context(closing(cluster.results_of(items)))
        except ray.exceptions.RayError as error:
            raise _task_failure(address, str(error)) from error


def _entry_point() -> Callable[..., _Answer]:
    """A nested function is sent as code, so it runs on a node with any ckptconv, or with none."""

    def ckptconv_task(wanted: str, call: bytes, stored: _Stored) -> _Answer:
        import ray

        node = f"{ray.util.get_node_ip_address()} ({ray.get_runtime_context().get_node_id()[:8]})"
        try:
            from ckptconv import __version__ as version
        except ImportError:
            return node, None, None
        if version != wanted:
            return node, version, None
        function, *arguments = pickle.loads(call)
        return node, version, function(node, stored, *arguments)

    return ckptconv_task


def _result_of(answer: _Answer) -> Any:
    node, version, result = answer
    if version == __version__:
        return result
    cause = f"has ckptconv {version}, not {__version__}" if version else "has no ckptconv"
    return _unfit_node(node, cause, "install the same version on every node")


def _unfit_node(node: str, cause: str, hint: str) -> CkptconvError:
    return refusal(Code.CLUSTER, node.split()[0], f"node {node} {cause}", hint)


def _with_settings(
    node: str, stored: _Stored, settings: DriverSettings, function: Callable[..., Any], arguments: tuple[Any, ...]
) -> Any:
    """Errors are returned, since Ray would log one that is raised, with any secret that a library put in it."""
    try:
        with settings.applied():
            return function(node, stored, *arguments)
    except CkptconvError as error:
        faults = (fault._replace(message=settings.without_secrets(fault.message)) for fault in error.faults)
        return CkptconvError(*faults)
    except Exception as error:
        return _task_failure(node, settings.without_secrets("".join(traceback.format_exception_only(error))))


@functools.lru_cache(maxsize=1)  # once a run in each process, so a node that joins late is checked too
def _check(node: str, stored: _Stored) -> None:
    import ray

    if unfit := ray.get(stored[0]).unmet():
        raise _unfit_node(node, *unfit)


@functools.lru_cache(maxsize=1)
def _fetched(reference: Any) -> Any:
    import ray

    return ray.get(reference)


def _work_on(node: str, stored: _Stored, item: Any, device: str, threads: int) -> Any:
    _check(node, stored)
    return _fetched(stored[1])(item, devices.resolve(device), threads)


def _write_shard(work: Work, device: str, threads: int) -> list[Done]:
    try:
        done = list(run_locally([work], device=device, threads=threads))
        sync(work.path)
    except OSError as error:
        raise io_failure("write", work.path, error) from error
    return done
