"""A real Ray cluster of three nodes on loopback: a head with the Jobs API and no CPU, and two with one each."""

import secrets
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil
import requests

from tests.jobs.commands import environment
from tests.servers import await_port, free_ports, kill_tree

PROGRAMS = Path(sys.executable).parent
# Held to loopback, `ray start` joins no cluster. Let go, it swaps 127.0.0.1 for the machine's routable address.
RAY_ON_LOOPBACK = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main

ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda address=None: "127.0.0.1"
main()
"""


@contextmanager
def three_nodes(variables):
    """Gives the environment of a client, in which RAY_API_SERVER_ADDRESS names the Jobs API."""
    with (
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True) as home,
        ExitStack() as stack,
    ):
        # With this file in its home, Ray's head asks no cloud metadata address.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        gcs, dashboard, client, *agents = free_ports(6)
        shared = environment(
            **variables,
            HOME=home,
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(16),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            GLOO_SOCKET_IFNAME="lo",
        )
        shared["PATH"] = f"{PROGRAMS}:{shared['PATH']}"
        head = ["--head", f"--port={gcs}", f"--dashboard-port={dashboard}", "--dashboard-host=127.0.0.1"]
        head += [f"--ray-client-server-port={client}", "--disable-usage-stats", "--num-cpus=0"]
        log = stack.enter_context(Path(home, "log").open("w"))
        for role, agent in zip((head, *[[f"--address=127.0.0.1:{gcs}", "--num-cpus=1"]] * 2), agents, strict=True):
            command = [sys.executable, "-c", RAY_ON_LOOPBACK, "start", "--block", *role]
            command += [f"--dashboard-agent-listen-port={agent}", "--min-worker-port=0", "--max-worker-port=0"]
            # Nodes that shared a folder would unpack a working directory over each other's.
            command += ["--object-store-memory=200000000", f"--temp-dir={home}/{agent}"]
            node = psutil.Popen(command, env=shared, cwd=home, stdout=log, stderr=subprocess.STDOUT)
            stack.callback(kill_tree, node)
            await_port(agent, node)
        yield shared | {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{dashboard}"}


def ask(client, path):
    headers = {"Authorization": f"Bearer {client['RAY_AUTH_TOKEN']}"}
    return requests.get(f"{client['RAY_API_SERVER_ADDRESS']}/api/{path}", headers=headers, timeout=30).json()


def jobs(client):
    submitted = (job for job in ask(client, "jobs/") if job["type"] == "SUBMISSION")
    return sorted(submitted, key=lambda job: job["start_time"])


def nodes_of_training_workers(client):
    actors = ask(client, "v0/actors?limit=1000")["data"]["result"]["result"]
    return [actor["node_id"] for actor in actors if actor["class_name"] == "RayTrainWorker"]


def newest_job(client, kind, **fields):
    """The nodes of the last job's tasks or actors that have these fields."""
    job, found = jobs(client)[-1]["job_id"], ask(client, f"v0/{kind}?limit=10000")["data"]["result"]["result"]
    return {one["node_id"] for one in found if one.items() >= (fields | {"job_id": job}).items()}
