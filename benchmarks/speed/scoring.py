"""Scoring: our AFN+ from raw rows, against DeepCTR-Torch's AFN alone on ids that are already encoded."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.common import run_job
from benchmarks.speed import peer
from benchmarks.speed.contest import Contest, apart, seconds_of
from benchmarks.speed.logs import criteo_log, criteo_run, prepared_rows, rows_for, table_rows, tower_overrides
from benchmarks.speed.training import BATCH
from benchmarks.steps import CRITEO
from pipeline import load_model
from pipeline.dataset.synthetic import generate_chunk
from pipeline.run.folder import Run
from pipeline.serving.onnx.check import open_session
from pipeline.storage import locate

SIZES = 1, 100


def predict(folder: Path) -> Iterator[Contest]:
    models = {"Criteo shape": (tower_overrides(CRITEO), 1_000_000), "default sizes": ([], 2_000_000)}
    for model, (overrides, rows) in models.items():
        run = criteo_run(folder, rows_for(6, BATCH), "fit", "train.epochs=1", *overrides)
        job, call = f"`afnplus predict`, {model}, {rows:,} rows", f"`Model.predict`, {model}, 30,000 rows"
        ours = partial(_our_bulk_costs, job, call, run, criteo_log(folder, rows))
        yield Contest(ours, {peer.NAME: apart(_peer_bulk_costs, [job, call], run)})


def latency(folder: Path, data: Path | None) -> Iterator[Contest]:
    """Without Frappe, on the built-in log, which has as many columns."""
    run = Run(locate(str(folder / "latency")), overwrite=False)
    frappe = data and data / "frappe"
    preset = ["data=frappe", f"data.root={frappe}"] if frappe else []
    run_job("fit", f"run.dir={run.folder}", "train.epochs=1", *preset)
    run_job("export", f"model={run.model}", f"output={run.folder}/onnx")
    rows = csv.read_csv(frappe / "test.csv") if frappe else generate_chunk("small", 20_000, 1, 0)
    yield Contest(apart(_our_latencies, run, rows), {peer.NAME: apart(_peer_latencies, run)}, "s")


def _our_bulk_costs(job: str, call: str, run: Run, log: Path) -> dict[str, float]:
    with TemporaryDirectory() as output:
        seconds = run_job("predict", f"model={run.model}", f"input={log}", f"output={output}")
    return {job: seconds / pq.read_metadata(log).num_rows, **apart(_call_cost, call, run, log)()}


def _call_cost(case: str, run: Run, log: Path) -> dict[str, float]:
    model, rows = load_model(str(run.model)), next(pq.ParquetFile(log).iter_batches(30_000))
    return {case: seconds_of(lambda: model.predict(rows), 2) / len(rows)}


def _peer_model(run: Run) -> Any:
    return peer.build("afn", run.tower("afn").finished().tower, table_rows(run))


def _peer_bulk_costs(cases: list[str], run: Run) -> dict[str, float]:
    """At the better of its default batch size and the paper's."""
    model, rows = _peer_model(run), prepared_rows(run)[: 3 * BATCH]
    seconds = min(seconds_of(partial(model.predict, peer.inputs_of(rows), size), 2) for size in (256, BATCH))
    return dict.fromkeys(cases, seconds / len(rows))


def _cases(size: int) -> list[str]:
    rows = f"{size} row{'s' * (size > 1)}"
    return [
        *(f"`Model.predict`, {rows}, {form}" for form in ("Arrow", "pandas", "Arrow text")),
        f"ONNX Runtime, {rows}",
    ]


def _our_latencies(run: Run, rows: pa.Table) -> dict[str, float]:
    model, costs = load_model(str(run.model)), {}
    forms = rows, rows.to_pandas(), rows.cast(pa.schema(dict.fromkeys(rows.column_names, pa.string())))
    for size in SIZES:
        costs[_cases(size)[-1]] = _onnx_latency(run, rows, size)
        for case, table in zip(_cases(size), forms, strict=False):
            calls = map(model.predict, cycle([table[start : start + size] for start in range(0, 20_000, 100)]))
            costs[case] = seconds_of(partial(next, calls))
    return costs


def _onnx_latency(run: Run, rows: pa.Table, size: int) -> float:
    """On one thread."""
    session = open_session(Path(run.folder.path, "onnx", "model.onnx"), threads=1)
    starts, names = range(0, 20_000, 100), [given.name for given in session.get_inputs()]
    feeds = ({name: rows[name][start : start + size].fill_null(0).to_numpy() for name in names} for start in starts)
    return seconds_of(partial(next, map(partial(session.run, None), cycle(list(feeds)))))


def _peer_latencies(run: Run) -> dict[str, float]:
    model, rows = _peer_model(run), prepared_rows(run)
    seconds = {size: seconds_of(partial(model.predict, peer.inputs_of(rows[:size]))) for size in SIZES}
    return {case: seconds[size] for size in SIZES for case in _cases(size)}
