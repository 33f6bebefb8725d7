"""`afnplus prepare` against the usual pandas and LabelEncoder recipe, in turns on the same Criteo-shaped file.

Ours is the whole process, from starting Ray to shuffled shards on disk. The recipe is timed from its first
read to its split in memory: without its imports, and without writing anything.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import pandas as pd
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import LabelEncoder, MinMaxScaler

from benchmarks.common import describe_machine, run_job
from benchmarks.criteo_like import IDS, NUMBERS, write_log


def recipe(frame: pd.DataFrame, ids: list[str], numbers: list[str]) -> list[pd.DataFrame]:
    """Encodes the frame, and gives its training and held-out rows."""
    for name in ids:
        frame[name] = LabelEncoder().fit_transform(frame[name].fillna("-1"))
    frame[numbers] = MinMaxScaler().fit_transform(frame[numbers].fillna(0))
    return train_test_split(frame, test_size=0.2, random_state=0)


def recipe_seconds(path: Path) -> float:
    started = time.perf_counter()
    if path.suffix == ".parquet":
        frame = pd.read_parquet(path)
    else:
        frame = pd.read_csv(path, sep="\t", names=["label", *NUMBERS, *IDS], dtype=dict.fromkeys(IDS, str))
    recipe(frame, IDS, NUMBERS)
    return time.perf_counter() - started


def our_seconds(path: Path) -> float:
    with TemporaryDirectory() as folder:
        return run_job("prepare", "data=criteo", f"data.root={path.parent}", f"data.train={path}", f"run.dir={folder}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--formats", nargs="+", default=["txt", "txt.gz", "parquet"])
    arguments = parser.parse_args()
    print(describe_machine())
    for suffix in arguments.formats:
        with TemporaryDirectory() as folder:
            path, ours, theirs = Path(folder, f"train.{suffix}"), [], []
            write_log(path, arguments.rows)
            for _ in range(arguments.repeats):
                ours.append(our_seconds(path))
                with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                    theirs.append(pool.submit(recipe_seconds, path).result())
        print(
            f"{suffix:<8} afnplus {median(ours):.1f} s  pandas {median(theirs):.1f} s  "
            f"ratio {median(theirs) / median(ours):.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
