"""What surrounds training, at the default towers' sizes, against what a user of DeepCTR-Torch would write."""

import pickle
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from benchmarks.common import run_job
from benchmarks.criteo_like import IDS
from benchmarks.prepare import recipe_seconds
from benchmarks.speed import peer
from benchmarks.speed.contest import Contest, apart, seconds_of
from benchmarks.speed.feeding import STREAMED_ROWS
from benchmarks.speed.logs import criteo_log, criteo_overrides, criteo_run, prepared_rows, settings_of, table_rows
from benchmarks.speed.training import BATCH, CPU, join_alone
from pipeline import load_model
from pipeline.dataset.shards import read_slice
from pipeline.dataset.splits import HELD_OUT
from pipeline.features.encoder import Encoder
from pipeline.run.folder import Run
from pipeline.serving.manifest import ModelManifest
from pipeline.stages.combine import blend
from pipeline.stages.evaluate import measure, write_model
from pipeline.storage import locate
from pipeline.training.recipe import Recipe
from pipeline.training.table_rows import TableRows

SMALL_ROWS, PREPARED_ROWS = 10_000, 2_000_000
TOWERS = "afn", "dnn"
STAGES = "Validation", "Checkpoint", "Combine", "Metrics", "Export with metrics", "`load_model`"


def prepare(folder: Path) -> Iterator[Contest]:
    for rows in (SMALL_ROWS, PREPARED_ROWS):
        case, log = f"`afnplus prepare`, {rows:,} rows", criteo_log(folder, rows)
        peers = {"pandas and `LabelEncoder`": apart(_recipe_cost, case, log)}
        yield Contest(partial(job_cost, case, "prepare", *criteo_overrides(log)), peers, "s")


def stages(folder: Path) -> Iterator[Contest]:
    for rows in (SMALL_ROWS, STREAMED_ROWS):
        run = criteo_run(folder, rows, "fit", "train.epochs=1")
        cases = [f"{stage}, log of {rows:,} rows" for stage in STAGES]
        peers = {f"{peer.NAME} and scikit-learn": apart(_peer_costs, cases, run)}
        yield Contest(apart(_our_costs, cases, run, as_worker=True), peers, "s")


def job_cost(case: str, job: str, *overrides: str) -> dict[str, float]:
    with TemporaryDirectory() as folder:
        return {case: run_job(job, f"run.dir={folder}", *overrides)}


def _recipe_cost(case: str, log: Path) -> dict[str, float]:
    return {case: recipe_seconds(log)}


def _our_costs(cases: list[str], run: Run) -> dict[str, float]:
    from pipeline.training.loop import TowerLoop

    join_alone()
    source, towers = partial(map, partial(read_slice, run.prepared.folder)), run.tower_folders(TOWERS)
    with TemporaryDirectory() as folder:
        recipes = {name: Recipe(settings_of([]), name, run.prepared.finished()) for name in TOWERS}
        table_rows = partial(TableRows.load, run.prepared.folder)
        loops = [TowerLoop(recipes[name], table_rows, source, locate(folder) / name, CPU) for name in TOWERS]
        made_from = ModelManifest.of(run.model).made_from

        def checkpoint() -> None:
            for loop in loops:
                loop.recovery.save_position(loop._start_of(1))

        actions = [
            lambda: [loop._validate(loop._stream(loop._scoring_slices("valid"))) for loop in loops],
            checkpoint,
            lambda: blend(run, towers),
            lambda: measure(run, towers, run.combiner.finished().combiner),
            lambda: write_model(run, made_from),
            lambda: load_model(str(run.model)),
        ]
        return dict(zip(cases, map(seconds_of, actions), strict=True))


def _peer_costs(cases: list[str], run: Run) -> dict[str, float]:
    """Its rows and logits are in memory already, where ours are read from the run folder."""
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss, roc_auc_score
    from sklearn.preprocessing import LabelEncoder

    sizes, valid, settings = table_rows(run), prepared_rows(run, "valid"), settings_of([]).towers
    models = [peer.build(name, settings[name], sizes) for name in TOWERS]
    for model in models:
        peer.fit(model, peer.inputs_of(valid[:64]), valid.label[:64], 64)
    fields = Encoder.load(run.model / "encoders").fields[: len(IDS)]
    encoders = [LabelEncoder().fit(np.char.mod("%08x", np.arange(len(one.counts))).astype(object)) for one in fields]
    scored = []
    for split in HELD_OUT:
        blocks = list(run.tower_logits(run.tower_folders(TOWERS), split))
        logits = np.concatenate([np.column_stack(list(block[0].values())) for block in blocks])
        scored.append((logits, np.concatenate([block.truth.labels for block in blocks])))
    combiner = LogisticRegression().fit(*scored[0])

    def metrics() -> None:
        for logits, labels in scored:
            for scores in (*(1 / (1 + np.exp(-logits.T))), combiner.predict_proba(logits)[:, 1]):
                roc_auc_score(labels, scores), log_loss(labels, scores)

    with TemporaryDirectory() as folder:
        weights, pickled = Path(folder, "weights"), Path(folder, "encoders")

        def save() -> None:
            torch.save([model.state_dict() for model in models], weights)
            pickled.write_bytes(pickle.dumps((encoders, combiner)))
            metrics()

        def load() -> None:
            pickle.loads(pickled.read_bytes())
            for name, state in zip(TOWERS, torch.load(weights), strict=True):
                peer.build(name, settings[name], sizes).load_state_dict(state)

        actions = [
            lambda: [model.evaluate(peer.inputs_of(valid), valid.label, BATCH) for model in models],
            lambda: torch.save([(one.state_dict(), one.optim.state_dict()) for one in models], Path(folder, "state")),
            lambda: LogisticRegression().fit(*scored[0]),
            metrics,
            save,
            load,
        ]
        return dict(zip(cases, map(seconds_of, actions), strict=True))
