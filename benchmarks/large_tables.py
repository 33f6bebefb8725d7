"""`fit`, two days of `retrain` and `predict` with 8 GB of tables on two workers: memory and disk, beside `plan`'s.

Memory is what a process has of its own, without mapped files and shared memory. It needs 16 GB, and 60 GB of disk.
"""

import argparse
import shutil
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import describe_machine, run_job
from pipeline.evaluation.metrics import sigmoid
from pipeline.settings.plan import GB

DIM, TOWERS, DAY_ROWS = 64, ("afn", "dnn"), 200_000


def write_day(log: Path, day: int) -> None:
    random = np.random.default_rng(day)
    user, ad = random.integers(0, 10**6, DAY_ROWS), random.integers(0, 50, DAY_ROWS)
    (folder := log / f"dt=2026-03-{day:02}").mkdir(parents=True)
    click = random.random(DAY_ROWS) < sigmoid(ad % 5 / 2 - 2.0)
    pq.write_table(pa.table({"user": user, "ad": ad, "click": click}), folder / "part-0.parquet")


def measure(case: str, folder: Path, job: str, *overrides: str) -> None:
    """Prints the peaks of the driver, of any training worker, of any other process, and of the folder's growth."""
    peaks, is_over, before = Counter[str](), threading.Event(), _size(folder)

    def watch() -> None:
        while not is_over.wait(0.1):
            peaks["disk"] = max(peaks["disk"], _size(folder) - before)
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    is_worker, memory = "RayTrainWorker" in "".join(process.cmdline()), process.memory_info()
                    role = "driver" if process.ppid() == psutil.Process().pid else "worker" if is_worker else "task"
                    peaks[role] = max(peaks[role], memory.rss - memory.shared)

    (watcher := threading.Thread(target=watch)).start()
    try:
        seconds = run_job(job, *overrides)
    finally:
        is_over.set()
        watcher.join()
    figures = "  ".join(f"{role} {peaks[role] / GB:5.2f}" for role in ("driver", "worker", "task", "disk"))
    print(f"{case:<14}{seconds:5.0f} s  GB: {figures}  kept {(_size(folder) - before) / GB:5.2f}", flush=True)


def _size(folder: Path) -> int:
    total = 0
    for parent, _, names in folder.walk():
        for name in names:
            with suppress(FileNotFoundError):
                total += (parent / name).stat().st_size
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=8, help="of both towers' tables together")
    rows = int(parser.parse_args().gigabytes * GB / (4 * DIM * len(TOWERS)))
    print(describe_machine())
    with TemporaryDirectory() as name:
        folder = Path(name)
        for day in (1, 2):
            write_day(folder / "log", day)
        given = [f"data.train={folder}/log", "data.label=click", "data.date=dt", "data.hashed=[user]"]
        given += [f"data.hash_rows={rows}", *(f"towers.{tower}.embedding_dim={DIM}" for tower in TOWERS)]
        given += ["train.epochs=2", "cluster.workers=2", "cluster.sharding=row_wise", "cluster.side_by_side=false"]
        measure("fit", folder, "fit", *given, f"run.dir={folder}/run")
        plan = [sys.executable, "-m", "jobs.plan", *given, f"run.dir={folder}/run"]
        print(subprocess.check_output(plan, text=True), flush=True)
        shutil.rmtree(folder / "run")
        for case, day in (("first retrain", 1), ("warm retrain", 2)):
            measure(case, folder, "retrain", *given, f"registry={folder}/models", f"date=2026-03-{day:02}")
        measure(
            "predict", folder, "predict", f"model={folder}/models", f"input={folder}/log", f"output={folder}/scores"
        )


if __name__ == "__main__":
    main()
