"""Scores each log's last days with `afnplus backtest`, warm and from scratch, with `fit`, and with the peers."""

import argparse
import json
from collections.abc import Iterator, Sequence
from datetime import date, timedelta
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from benchmarks.common import describe_machine, run_job
from benchmarks.next_day.logs import LABEL, LOGS, Log
from benchmarks.next_day.peers import PEERS
from pipeline import load_model
from pipeline.evaluation.metrics import Metrics
from pipeline.evaluation.truth import Truth

SIDES = ("warm", "scratch", "fit", "peers")
# Warm starts begin so many days before the first that is reported, so that what they lose can add up.
LEAD_DAYS = 2
HEADER = "| Log | Model | AUC | Logloss | Calibration | Its DNN's AUC | Reported AUC | Training rows |"


def date_of(day: int) -> date:
    return date(2026, 1, 1) + timedelta(day)


def written(log: Log, last_day: int, folder: str) -> list[str]:
    """The settings that read its days up to that one."""
    for day, rows in log.rows[log.days <= last_day].groupby(log.days):
        (partition := Path(folder, "log", f"dt={date_of(day)}")).mkdir(parents=True)
        rows.to_parquet(partition / "part-0.parquet", index=False)
    return [f"data.train={folder}/log", f"data.label={LABEL}", "data.date=dt", f"run.dir={folder}/run"]


def fitted(log: Log, day: int, overrides: Sequence[str]) -> dict:
    """On all earlier days, in the form of a backtest's day."""
    with TemporaryDirectory() as folder:
        own = (override for override in log.overrides if override.startswith("data."))
        run_job("fit", *written(log, day - 1, folder), *own, *overrides)
        model, reported = load_model(f"{folder}/run/model"), json.loads(Path(folder, "run", "metrics.json").read_text())
    logits = model.tower_logits(pa.Table.from_pandas(log.rows[log.days == day]))
    logits["ensemble"] = model.combiner.logits(logits)
    return {
        "metrics": {name: measured(values, log, day) for name, values in logits.items()},
        "reported_auc": reported["ensemble"]["test"]["auc"],
        "training_rows": int((log.days < day).sum()),
    }


def replayed(log: Log, days: range, is_warm: bool, overrides: Sequence[str]) -> list[dict]:
    with TemporaryDirectory() as folder:
        run_job(
            "backtest",
            *written(log, days[-1], folder),
            *(f"date={date_of(days[-1])}", f"days={min(len(days) + LEAD_DAYS * is_warm, days[-1])}"),
            *(f"from_scratch={not is_warm}", *log.overrides, *overrides),
        )
        return json.loads(Path(folder, "run", "backtest.json").read_text())["days"][-len(days) :]


def ours(side: str, log: Log, days: range, overrides: Sequence[str]) -> list[dict]:
    is_fit = side == "fit"
    scored = [fitted(log, day, overrides) for day in days] if is_fit else replayed(log, days, side == "warm", overrides)
    for day, one in zip(days, scored, strict=True):
        print(side, day, f"{one['reported_auc']:.4f}", *_figures(one["metrics"]), one.get("problem") or "", flush=True)
    return scored


def _figures(metrics: dict[str, dict]) -> Iterator[str]:
    return (
        f" {name} {one['auc']:.4f} / {one['logloss']:.4f} / {one['calibration']:.2f}" for name, one in metrics.items()
    )


def peer(name: str, log_name: str, log: Log, day: int, cache: Path) -> dict[str, float]:
    if not (path := cache / f"{log_name}-{day}-{name}.npy").exists():
        np.save(path, PEERS[name](log, day, 1))
    probabilities = np.load(path)
    return measured(np.log(probabilities / (1 - probabilities)), log, day)


def measured(logits: NDArray, log: Log, day: int) -> dict[str, float]:
    metrics = Metrics()
    metrics.add(logits, Truth(log.rows[LABEL][log.days == day].to_numpy(), np.ones(len(logits))))
    return metrics.result()


def line(log: str, model: str, results: Sequence[dict], *others: str) -> str:
    calibrations = [result["calibration"] for result in results]
    means = (f"{mean(result[key] for result in results):.4f}" for key in ("auc", "logloss"))
    return f"| {' | '.join([log, model, *means, f'{min(calibrations):.2f} to {max(calibrations):.2f}', *others])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="the folder of the public data")
    parser.add_argument("--logs", nargs="+", choices=list(LOGS), default=list(LOGS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument(
        "--earlier", type=int, help="score so many days before the reported ones, to choose defaults on"
    )
    parser.add_argument("--cache", type=Path, default=Path("runs/peers"), help="keeps the peers' slow predictions")
    parser.add_argument("--overrides", nargs="*", default=[])
    arguments, lines = parser.parse_args(), []
    print(describe_machine())
    for name in arguments.logs:
        log = LOGS[name](arguments.root)
        days = log.reported_days
        days = range(days.start - arguments.earlier, days.start) if arguments.earlier else days
        for side in (side for side in SIDES[:-1] if side in arguments.sides):
            scored = ours(side, log, days, arguments.overrides)
            others = (
                f"{mean(day['metrics']['dnn']['auc'] for day in scored):.4f}",
                f"{mean(day['reported_auc'] for day in scored):.4f}",
                f"{sum(day['training_rows'] for day in scored):,}",
            )
            lines.append(line(name, f"afnplus, {side}", [day["metrics"]["ensemble"] for day in scored], *others))
        for model in PEERS if "peers" in arguments.sides else ():
            arguments.cache.mkdir(parents=True, exist_ok=True)
            lines.append(line(name, model, [peer(model, name, log, day, arguments.cache) for day in days], "", "", ""))
    print(HEADER, "|---" * 8 + "|", *lines, sep="\n")


if __name__ == "__main__":
    main()
