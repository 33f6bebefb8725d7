"""`fit` with its defaults, from a file to a model and its report."""

import io
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import pipeline
from benchmarks.common import run_job, run_module
from benchmarks.speed import peer
from benchmarks.speed.contest import Contest, apart, seconds_of
from benchmarks.speed.stages import SMALL_ROWS, job_cost
from pipeline.dataset.synthetic import LABEL, generate_chunk
from pipeline.report.findings import write_report
from pipeline.run.folder import Run
from pipeline.storage import locate

WIDE, NARROW = 1000, 250


def startup(folder: Path) -> Iterator[Contest]:
    cases = f"`afnplus fit`, {SMALL_ROWS:,} rows, whole process", "A second `pipeline.fit` on them, in one process"
    pq.write_table(generate_chunk("small", SMALL_ROWS, 0, 0), log := folder / "small.parquet")

    def ours() -> dict[str, float]:
        first = job_cost(cases[0], "fit", f"data.train={log}", f"data.label={LABEL}")
        return {**first, **apart(_second_fit_cost, cases[1], log)()}

    def script() -> dict[str, float]:
        return dict.fromkeys(cases, run_module("benchmarks.speed.peer_script", str(log)))

    yield Contest(ours, {f"A {peer.NAME} script": script}, "s")


def trees(folder: Path, data: Path | None) -> Iterator[Contest]:
    if not data:
        print("KuaiRand is left out, for want of --data.", file=sys.stderr)
        return
    from benchmarks.next_day.logs import kuairand

    log, case = kuairand(data), "`afnplus fit`, KuaiRand, whole process"
    log.rows.to_parquet(path := folder / "kuairand.parquet")
    ours = partial(job_cost, case, "fit", f"data.train={path}", "data.label=click")
    yield Contest(ours, {"CatBoost's `fit` alone, with its defaults": apart(_cat_boost_cost, case, data)}, "s")


def report(folder: Path) -> Iterator[Contest]:
    """A ratio of 1 or more means that it is linear in the columns."""
    case = f"The report on {WIDE:,} columns"
    wide, narrow = (apart(_report_cost, case, _wide_run(folder, count), WIDE // count) for count in (WIDE, NARROW))
    yield Contest(wide, {f"{WIDE // NARROW} times that on {NARROW}": narrow}, "s")


def _second_fit_cost(case: str, log: Path) -> dict[str, float]:
    def fit() -> None:
        with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()):
            pipeline.fit(log, LABEL, [f"run.dir={folder}"])

    return {case: seconds_of(fit, 1e-9)}


def _cat_boost_cost(case: str, data: Path) -> dict[str, float]:
    from catboost import CatBoostClassifier

    from benchmarks.next_day.logs import kuairand
    from benchmarks.next_day.peers import for_trees

    log = kuairand(data)
    (frame, ids), started = for_trees(log), time.perf_counter()
    CatBoostClassifier(cat_features=ids, verbose=False, allow_writing_files=False).fit(frame, log.rows["click"])
    return {case: time.perf_counter() - started}


def _wide_run(folder: Path, columns: int) -> Run:
    random, run = np.random.default_rng(0), Run(locate(str(folder / f"wide-{columns}")), overwrite=False)
    ids = random.integers(20, size=(columns, SMALL_ROWS))
    named = {f"c{number}": np.char.mod("v%d", own) for number, own in enumerate(ids)}
    log = folder / f"wide-{columns}.parquet"
    pq.write_table(pa.table(named | {LABEL: random.random(SMALL_ROWS) < ids[0] / 20}), log)
    run_job(
        "fit", f"run.dir={run.folder}", f"data.train={log}", f"data.label={LABEL}", "towers=[afn]", "train.epochs=1"
    )
    return run


def _report_cost(case: str, run: Run, times: int) -> dict[str, float]:
    return {case: times * seconds_of(partial(write_report, run), 1e-9)}
