"""Runs `fit` and `retrain` through `ray job submit` on several hosts, and takes hosts away in mid-epoch.

    unshare --net python -m tests.host_drills

A host is a network and mount namespace, with its own address and /tmp. They share only an S3 server, for which they
have the credentials of one prefix. It takes a quarter of an hour, root, iproute2, and `weed` on the PATH.
"""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pyarrow.parquet as pq

from tests.daily_log import date, day_rows
from tests.jobs.commands import environment
from tests.s3_server import TEAM, S3Server, client
from tests.servers import await_port, await_true, kill_tree

SUBNET, PROGRAMS = "10.77.0", Path(sys.executable).parent
HEAD = f"{SUBNET}.2"
DATA = f"data.train=s3://{TEAM}/log", "data.label=click", "data.date=dt", "towers=[dnn]", "train.epochs=1"
CLUSTER = "cluster.workers=2", "train.batch_size=64", "run.checkpoint_seconds=3"


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


class Host:
    def __init__(self, number, folder, variables):
        self._link, address = f"host{number}", f"{SUBNET}.{number}"
        (scratch := folder / self._link).mkdir()
        # With this file in its home, Ray's head asks no cloud metadata address.
        (scratch / "ray_bootstrap_config.yaml").write_text("{}")
        role = (
            ["--head", "--num-cpus=0", f"--dashboard-host={HEAD}"]
            if address == HEAD
            else [f"--address={HEAD}:6379", "--num-cpus=1"]
        )
        script = f"""
            mount --bind "$0" /tmp && mount -t tmpfs tmpfs /dev/shm && cd /tmp && echo && read -r _ &&
            ip link set lo up && ip address add {address}/24 dev eth0 && ip link set eth0 up && exec "$@" >log 2>&1
        """
        ray = ["ray", "start", "--block", f"--node-ip-address={address}", "--object-store-memory=200000000", *role]
        self._process = psutil.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", script, scratch, *ray],
            env=variables | {"HOME": "/tmp", "GLOO_SOCKET_IFNAME": "eth0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._process.stdout.readline()
        ip(f"link add {self._link} type veth peer name eth0 netns {self._process.pid}")
        ip(f"link set {self._link} master switch up")
        self._process.stdin.write(b"\n")
        self._process.stdin.flush()
        # The Jobs API, or a node's agent.
        await_port(8265 if address == HEAD else 52365, self._process, address)

    def kill(self):
        """Its link goes first, so that no peer is told."""
        if self._process.poll() is None:
            ip(f"link set {self._link} down")
            kill_tree(self._process)


class Drill:
    def __init__(self, folder, server, stack):
        self._folder, self._stack, self._hosts, self._store = folder, stack, 1, client(server.environment())
        self._variables = environment(
            **server.environment("team"),
            PATH=f"{PROGRAMS}:{os.environ['PATH']}",
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(16),
            RAY_USAGE_STATS_ENABLED="0",
        )
        for day in (1, 2, 3):
            with self._store.open(f"{TEAM}/log/dt={date(day)}/part-0.parquet", "wb") as stream:
                pq.write_table(day_rows(day, 60_000), stream)

    def add_host(self):
        self._hosts += 1
        self._stack.callback((host := Host(self._hosts, self._folder, self._variables)).kill)
        return host

    def submit(self, job, *overrides):
        command = ["ray", "job", "submit", f"--address=http://{HEAD}:8265", "--", "python", "-u", "-m", f"jobs.{job}"]
        with (self._folder / "output").open("w") as output:
            return subprocess.Popen(
                [*command, *DATA, *CLUSTER, *overrides], env=self._variables, stdout=output, stderr=output
            )

    def said(self):
        return (self._folder / "output").read_text()

    def await_words(self, job, words):
        await_true(lambda: words in self.said() or job.poll() is not None, seconds=600)
        assert words in self.said(), self.said()
        print(next(line for line in self.said().splitlines() if words in line), flush=True)

    def await_mid_epoch(self, job, run):
        def is_saved():
            assert job.poll() is None, self.said()
            return self._store.glob(f"{TEAM}/{run}/towers/dnn/checkpoints/state-1-step-*/index.json")

        await_true(is_saved, seconds=600, pause=0.5)

    def await_success(self, job):
        assert job.wait(900) == 0, self.said()

    def metrics(self, run):
        return json.loads(self._store.cat(f"{TEAM}/{run}/metrics.json"))

    def run(self):
        self.add_host()
        job = self.submit("fit", f"run.dir=s3://{TEAM}/unbroken")
        self.await_words(job, "for room for 1 task of 1 CPU")
        self.add_host()
        self.await_words(job, "for room for 2 workers of 1 CPU")
        second = self.add_host()
        self.await_success(job)
        print("A fit that was submitted to a bare head waited for its hosts, and finished.", flush=True)

        job = self.submit("fit", f"run.dir=s3://{TEAM}/broken")
        self.await_mid_epoch(job, "broken")
        second.kill()
        self.await_words(job, "for room for 2 workers of 1 CPU")
        second = self.add_host()
        self.await_success(job)
        assert self.metrics("broken") == self.metrics("unbroken")
        print("A fit that lost a host went on when another came, to the metrics of an unbroken one.", flush=True)

        daily = f"registry=s3://{TEAM}/models", "window=1"
        self.await_success(self.submit("retrain", *daily, f"date={date(2)}", "train.batch_size=1024"))
        job = self.submit("retrain", *daily, f"date={date(3)}", "cluster.wait_minutes=1")
        self.await_mid_epoch(job, "models/work/*")
        second.kill()
        self.await_words(job, "Gave up waiting")
        assert job.wait(120) != 0
        self.add_host()
        self.await_success(job := self.submit("retrain", *daily, f"date={date(3)}"))
        assert "warm start" in self.said()
        assert "Preparing" not in self.said()
        self.await_words(job, "is promoted")
        print("A retrain that lost a host gave up, and the same command finished it.", flush=True)


def main():
    if socket.if_nameindex() != [(1, "lo")]:
        sys.exit("Run this in a network namespace of its own, with `unshare --net`.")
    ip("link set lo up", "link add switch type bridge", f"address add {SUBNET}.1/24 dev switch", "link set switch up")
    with TemporaryDirectory() as name, ExitStack() as stack:
        (folder := Path(name, "s3")).mkdir()
        server = stack.enter_context(S3Server(shutil.which("weed"), folder, f"{SUBNET}.1"))
        Drill(Path(name), server, stack).run()


if __name__ == "__main__":
    main()
