"""Time and peak memory of prepare, one epoch and predict, on two sizes of a Criteo-shaped log.

Memory is the proportional set size of all the job's processes. Ray's object store, which is shared
memory, is counted apart. Net memory also leaves out the tables: three copies in training (weights,
Adagrad's state and the average), and one that the scoring processes share.
"""

import argparse
import threading
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pyarrow.parquet as pq

from benchmarks.common import describe_machine, run_job
from benchmarks.criteo_like import write_log
from pipeline.run.folder import Run
from pipeline.settings.plan import GB
from pipeline.storage import locate

DIM = 4
TOWER = "towers=[dnn]", f"towers.dnn.embedding_dim={DIM}", "towers.dnn.hidden=[32]", "train.epochs=1"
UNIFORM_IDS = 20_000_000


def measured(*jobs: tuple[str, ...]) -> tuple[float, int, int]:
    """Seconds, peak bytes, and the object store's peak bytes."""
    peaks, is_over = np.zeros(2, np.int64), threading.Event()

    def watch() -> None:
        while not is_over.wait(0.25):
            np.maximum(peaks, sum(map(_memory, psutil.Process().children(recursive=True))), out=peaks)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        seconds = sum(run_job(*job) for job in jobs)
    finally:
        is_over.set()
        watcher.join()
    return seconds, int(peaks[0]), int(peaks[1])


def _memory(process: psutil.Process) -> np.ndarray:
    with suppress(OSError, KeyError):
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()[1:]
        sizes = {line.split(":")[0]: 1024 * int(line.split()[1]) for line in lines}
        return np.array([sizes["Pss"] - sizes["Pss_Shmem"], sizes["Pss_Shmem"]])
    return np.zeros(2, np.int64)


def run_size(rows: int, folder: Path, overrides: list[str]) -> tuple[float, float]:
    """Total seconds, and the highest net memory."""
    log, run = folder / "log.parquet", Run(locate(str(folder / "run")), overwrite=False)
    write_log(log, rows, UNIFORM_IDS)
    distinct = len(pq.read_table(log, columns=["C3"])["C3"].unique())
    where = f"run.dir={run.folder}"
    stages = {
        "prepare": measured(("prepare", where, f"data.train={log}", "data.label=label", *overrides)),
        "one epoch": measured(("train", where, *TOWER)),
        "export": measured(("combine", where, *TOWER), ("evaluate", where)),
        "predict": measured(("predict", f"model={run.model}", f"input={log}", f"output={folder / 'scores'}")),
    }
    tables = 4 * DIM * sum(run.prepared.finished().feature_schema.table_rows)
    copies = {"prepare": 0, "one epoch": 3, "export": 0, "predict": 1}
    net = {stage: peak - copies[stage] * tables for stage, (_, peak, _) in stages.items()}
    print(f"{rows:,} rows, {distinct:,} ids in C3, {tables / GB:.2f} GB of tables")
    for stage, (seconds, peak, store) in stages.items():
        print(
            f"  {stage:<10}{seconds:7.1f} s  peak {peak / GB:.2f} GB  net {net[stage] / GB:.2f} GB  "
            f"object store {store / GB:.2f} GB",
            flush=True,
        )
    return sum(seconds for seconds, _, _ in stages.values()), max(net.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs=2, default=[2_000_000, 20_000_000])
    parser.add_argument("overrides", nargs="*", help="for prepare")
    arguments = parser.parse_args()
    print(describe_machine())
    results = []
    for rows in arguments.rows:
        with TemporaryDirectory() as folder:
            results.append(run_size(rows, Path(folder), arguments.overrides))
    time, memory = np.divide(results[1], results[0])
    print(f"time grew {time:.2f} times, and net peak memory {memory:.2f} times")


if __name__ == "__main__":
    main()
