"""Replays MovieLens 100K by month through `afnplus retrain`, with warm starts and from scratch.

Each month stands for one day of a partitioned log. After each, the live model scores the whole next month.
The checks and the gate are off, so that both sides have a new model every month.
"""

import argparse
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
from sklearn.metrics import roc_auc_score

from benchmarks.common import describe_machine, run_job
from pipeline import load_model
from pipeline.registry import Registry
from pipeline.storage import locate

MODES = {"warm": "from_scratch=false", "scratch": "from_scratch=true"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ratings", type=Path, help="Parquet, with the columns `time` and `liked`")
    parser.add_argument("--modes", nargs="+", choices=list(MODES), default=list(MODES))
    parser.add_argument("--overrides", nargs="*", default=[])
    arguments = parser.parse_args()
    ratings = pq.read_table(arguments.ratings)
    month_of = pc.strftime(ratings["time"], "%Y-%m")
    months = {month: ratings.filter(pc.equal(month_of, month)) for month in sorted(month_of.unique().to_pylist())}
    print(describe_machine())
    results: dict[str, list[tuple[float, int, float]]] = {mode: [] for mode in arguments.modes}
    with TemporaryDirectory() as folder:
        for index, (month, following) in enumerate(zip(months, list(months.values())[1:], strict=False)):
            day = date(2026, 1, 1) + timedelta(index)
            (partition := Path(folder, "log", f"dt={day}")).mkdir(parents=True)
            pq.write_table(months[month], partition / "part-0.parquet")
            for mode, found in results.items():
                registry = Registry(locate(f"{folder}/{mode}"))
                given = f"data.train={folder}/log", "data.label=liked", "data.date=dt", f"date={day}", MODES[mode]
                run_job(
                    "retrain",
                    *given,
                    f"registry={registry.folder}",
                    "checks.enabled=false",
                    "gate.enabled=false",
                    *arguments.overrides,
                )
                record = registry.records()[-1]
                rows, epochs = record["splits"]["train"]["rows"], np.mean(list(record["epochs"].values()))
                auc = roc_auc_score(following["liked"], load_model(str(registry.folder)).predict(following))
                found.append((auc, rows, rows * epochs))
                print(
                    f"{month} {mode:<8} next month's AUC {auc:.4f}  {rows:,} training rows, {epochs:g} epochs",
                    flush=True,
                )
    for mode, found in results.items():
        aucs, rows, passes = np.array(found).T
        print(
            f"{mode:<8} mean AUC {aucs.mean():.4f}  {rows.sum():,.0f} training rows, {passes.sum():,.0f} in all epochs"
        )


if __name__ == "__main__":
    main()
