"""A Ray inside this job, which no other host or user can reach and which calls no outside address.

This is the only file that uses Ray's private parts, and each of them has a test.
"""

import os
import secrets
import socket
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

import psutil

from pipeline.run.background import in_background
from pipeline.runtime.standby import dismiss_all
from pipeline.temporary import temporary_folder

# Set to Ray's own folder while it runs.
FOLDER_VARIABLE = "AFNPLUS_EMBEDDED_RAY"
ENVIRONMENT = {
    # Despite its name, this makes every Ray process bind to loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Or a thread that outlives the shutdown would start a new Ray, with none of these precautions.
    "RAY_ENABLE_AUTO_CONNECT": "0",
    # Nothing preempts or scrapes this Ray.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    # How soon a trainer is seen to have ended. Each look interrupts its workers.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # Importing Ray Data again in a new process costs more than an idle one does.
    "RAY_idle_worker_killing_time_threshold_ms": "600000",
    # Other users of the machine share its loopback.
    "RAY_AUTH_MODE": "token",
    # Given one, Ray writes none to the home folder. It reads it once, so a sweep's jobs share it.
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}
# Ray's sockets lie about 70 characters below its folder, and a socket's path has at most 107.
MAX_TEMP_FOLDER_LENGTH = 20
CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


@contextmanager
def embedded_ray(for_tasks: bool = True, prints_logs: bool = True) -> Iterator[Callable[[], object]]:
    """Gives a function that begins to stop it in the background, which takes two seconds."""
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) <= MAX_TEMP_FOLDER_LENGTH else "/tmp"
    with temporary_folder(parent) as folder, socket.socket() as closed:
        # Ray Train would wait 12 s for the dashboard at each trainer's end. A port that refuses spares it that.
        closed.bind(("127.0.0.1", 0))
        dashboard = f"http://127.0.0.1:{closed.getsockname()[1]}"
        variables = {FOLDER_VARIABLE: folder, "RAY_TMPDIR": folder, "RAY_API_SERVER_ADDRESS": dashboard}
        # Each idle process interrupts training, which then loses about 1% of its speed.
        variables["RAY_prestart_worker_first_driver"] = str(int(for_tasks))
        with patch.dict(os.environ, ENVIRONMENT | variables), _started(prints_logs) as stop:
            yield stop


@contextmanager
def _started(prints_logs: bool) -> Iterator[Callable[[], object]]:
    import ray

    others, own, stopping = set(psutil.Process().children()), set[psutil.Process](), list[Future[None]]()

    def stop() -> None:
        started = list(own or set(psutil.Process().children()) - others)
        for process in started.copy():
            with suppress(psutil.NoSuchProcess):
                started += process.children(recursive=True)
        dismiss_all()
        ray.shutdown()
        for process in started:
            with suppress(psutil.NoSuchProcess):
                process.kill()

    try:
        with (
            # Even with the dashboard off, its process starts and asks three cloud metadata addresses.
            patch("ray._private.node.Node.start_api_server"),
            # If Ray has been imported before, it has not seen the variable that keeps it to loopback.
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        ):
            ray.init(address="local", num_cpus=_cpus(), include_dashboard=False, log_to_driver=prints_logs)
        # A script's later processes are its own.
        own |= set(psutil.Process().children()) - others
        yield cache(lambda: stopping.append(in_background(stop)))
    finally:
        (stopping[0].result if stopping else stop)()


def _cpus() -> int | None:
    """Ray heeds a container's limit by itself, but not the cores that this process is pinned to."""
    pinned = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = map(int, CPU_LIMIT.read_text().split())
        return max(min(pinned, quota // period), 1)
    return None if pinned == os.cpu_count() else pinned
