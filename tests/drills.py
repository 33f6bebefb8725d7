"""Breaks `afnplus retrain` on purpose, and checks that the live model survives and the same command then finishes.

    python -m tests.drills [--seed 0] [--kills 20]

It takes half an hour. The full disk is a tmpfs, which takes root to mount; S3 takes `weed` on the PATH.
"""

import argparse
import os
import shutil
import subprocess
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

import numpy as np
import psutil

from pipeline import load_model
from pipeline.daily.registry import Registry
from pipeline.storage import copy_into, locate
from tests.daily_log import date, day_rows, write_day
from tests.jobs.commands import AFNPLUS, environment
from tests.s3_server import BUCKET, S3Server
from tests.servers import await_true

PROBE = day_rows(3, 500)
KINDS = ["kills", "preemption", "disk", "s3"]
# How each shows in the registry.
MOMENTS = {
    "as Ray starts": lambda registry: any(registry.glob("work/*/logs/ray.log")),
    "in prepare": lambda registry: any(registry.glob("work/*/.prepare.partial/*")),
    "in training": lambda registry: any(
        '"running": {' in path.read_text() for path in registry.glob("work/*/towers/afn/progress.json")
    ),
    "in the export": lambda registry: any(registry.glob("work/*/metrics.json")),
}


class Drill:
    def __init__(self, folder):
        self.folder, self.first = folder, folder / "first"
        for day in (1, 2):
            write_day(folder / "log", day, day_rows(day, 20_000))
        assert self.start(self.first, day=1).wait() == 0
        self.old = load_model(self.first).predict(PROBE)
        whole, started = self.copy(folder / "unbroken"), time.monotonic()
        assert self.start(whole).wait() == 0
        self.seconds, self.new = time.monotonic() - started, load_model(whole).predict(PROBE)
        self.size = sum(path.stat().st_size for path in self.first.rglob("*"))

    def copy(self, registry):
        copy_into(locate(str(self.first)), locate(str(registry)))
        return registry

    def start(self, registry, *overrides, day=2):
        command = [
            AFNPLUS,
            "retrain",
            f"data.train={self.folder}/log",
            "data.label=click",
            "data.date=dt",
            "train.epochs=2",
            "towers=[afn]",
        ]
        command += [f"date={date(day)}", f"registry={registry}", "run.checkpoint_seconds=0", *overrides]
        with (self.folder / "output").open("w") as output:
            return psutil.Popen(command, env=environment(), stdout=output, stderr=output)

    def check(self, name, registry):
        scores = load_model(registry).predict(PROBE)
        assert (scores == self.old).all() or np.allclose(scores, self.new, atol=1e-6)
        assert self.start(registry).wait() == 0, (self.folder / "output").read_text()
        gap = np.abs(load_model(registry).predict(PROBE) - self.new).max()
        assert gap < 1e-6
        assert len(Registry(locate(str(registry))).records()) == 2
        live = "old" if (scores == self.old).all() else "new"
        print(f"{name}: the {live} model was live, and the same command finished as an unbroken run does", flush=True)

    def kill(self, number, random):
        """Every other kill falls in the short time in which the version is stored and promoted."""
        registry = self.copy(self.folder / f"kill-{number}")
        job = self.start(registry)
        if number % 2:
            await_true(lambda: any(registry.glob("work/*/metrics.json")), pause=0.005)
            await_true(lambda: any(registry.glob(f"versions/{date(2)}*")), pause=0.005)
        delay = random.uniform(0, 0.3 if number % 2 else self.seconds)
        time.sleep(delay)
        is_whole_cluster, others = random.random() < 0.5, []
        with suppress(psutil.NoSuchProcess):
            others = job.children(recursive=True)
        for process in [job, *(others if is_whole_cluster else [])]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        job.wait()
        moment = f"{delay:.2f} s after {'storing began' if number % 2 else 'the start'}"
        self.check(f"SIGKILL to the {'cluster' if is_whole_cluster else 'driver'} {moment}", registry)
        return others

    def preempt(self, moment, is_due):
        registry = self.copy(self.folder / f"preempted {moment}")
        # Small batches, so that an epoch lasts, and no checkpoint falls due by itself.
        job = self.start(registry, "run.checkpoint_seconds=600", *["train.batch_size=8"] * (moment == "in training"))
        await_true(lambda: is_due(registry), pause=0.02)
        job.terminate()
        code, said = job.wait(), (self.folder / "output").read_text()
        assert (code, said.splitlines()[-1]) == (143, "afnplus: Terminated. The same command resumes."), (code, said)
        if moment == "in training":
            assert "afn has saved a checkpoint." in said, said
            assert any(registry.glob("work/*/towers/afn/checkpoints/state-1-step-*"))
        self.check(f"SIGTERM {moment}", registry)

    def fill_disk(self, times):
        (disk := self.folder / f"disk-{times}").mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={int(times * self.size)}", "tmpfs", disk], check=True)
        try:
            code = self.start(registry := self.copy(disk / "models")).wait()
            said = (self.folder / "output").read_text()
            assert code == 1, (code, said)
            assert said.splitlines()[-1].startswith("afnplus: Storage failed"), said
            assert "Traceback" not in said, said
            assert "goes on from its checkpoint" not in said, said
            subprocess.run(["mount", "-o", "remount,size=1g", disk], check=True)
            self.check(f"A full disk (exit code {code}, {said.splitlines()[-1][:150]!r})", registry)
        finally:
            subprocess.run(["umount", disk], check=True)

    def lose_s3(self):
        (self.folder / "s3").mkdir()
        with S3Server(shutil.which("weed"), self.folder / "s3") as server:
            os.environ |= server.environment()
            job = self.start(registry := self.copy(f"s3://{BUCKET}/models"))
            await_true(lambda: "epoch" in (self.folder / "output").read_text(), seconds=300)
            server.kill()
            started, code = time.monotonic(), job.wait()
            said, seconds = (self.folder / "output").read_text().splitlines()[-1][:150], time.monotonic() - started
            assert code == 1, (code, said)
            assert said.startswith("afnplus: Storage failed"), said
            server.start()
            self.check(f"S3 going away (exit code {code} after {seconds:.0f} s, {said!r})", registry)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--only", choices=KINDS, nargs="+", default=KINDS)
    arguments = parser.parse_args()
    with TemporaryDirectory() as folder:
        drill, random = Drill(Path(folder)), np.random.default_rng(arguments.seed)
        kills = range(arguments.kills * ("kills" in arguments.only))
        orphans = [process for number in kills for process in drill.kill(number, random)]
        # Ray's agents outlive a killed driver until they give up on it.
        await_true(lambda: not any(one.is_running() and one.status() != psutil.STATUS_ZOMBIE for one in orphans))
        assert not any(Path(gettempdir()).glob("afnplus-*/.held")), "a killed job's temporary folder is left"
        for moment, is_due in MOMENTS.items() if "preemption" in arguments.only else ():
            drill.preempt(moment, is_due)
        for times in (1.5, 3) * ("disk" in arguments.only):
            drill.fill_disk(times)
        if "s3" in arguments.only:
            drill.lose_s3()


if __name__ == "__main__":
    main()
