"""Measuring the towers and their blend on held-out rows, and exporting the model."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from pipeline import exported
from pipeline.combiner import Combiner
from pipeline.data.encoders import Encoder
from pipeline.data.splits import HELD_OUT
from pipeline.metrics import Metrics
from pipeline.models.tower import build_tower
from pipeline.settings import ENSEMBLE
from pipeline.stages.combine import read_combiner, tower_logits
from pipeline.stages.run import Run
from pipeline.storage import move_into, remove
from pipeline.training import checkpoints
from pipeline.training.progress import Progress


def measure(run: Run, combiner: Combiner) -> dict[str, dict[str, Any]]:
    results: dict[str, dict[str, Any]] = {name: {} for name in [*combiner.weights, ENSEMBLE]}
    for split in HELD_OUT:
        metrics = {name: Metrics() for name in results}
        for logits, labels in tower_logits(run, combiner.weights, split):
            for name, values in {**logits, ENSEMBLE: combiner.logits(logits)}.items():
                metrics[name].add(values, labels)
        for name in results:
            results[name][split] = metrics[name].result()
    return results


def export(run: Run, made_from: Mapping[str, str]) -> None:
    """An earlier model stays whole until the new one is ready to move in."""
    combiner, prepared = read_combiner(run), run.finished(run.prepared, "prepare")
    sizes, staging = prepared["table_sizes"], run.folder / ".model.partial"
    towers = {name: run.finished(run.tower(name), "train")["tower"] for name in combiner.weights}
    remove(staging)
    Encoder.load(run.prepared.folder / "encoders").save(staging / "encoders")
    for name, settings in towers.items():
        progress = Progress.read(run.tower(name).folder)
        best, tower = progress.weights(progress.best.number), build_tower(settings, len(sizes))
        checkpoints.read_tower(best, tower)
        tables = map(partial(checkpoints.read_table, best, tower), range(len(sizes)), sizes)
        exported.write_tower(staging, name, tower, tables)
    metrics = measure(run, combiner)
    for path in (run.metrics, run.model / exported.MANIFEST, run.model):
        remove(path)
    move_into(staging, run.model)
    exported.write_manifest(run.model, towers, combiner, metrics=metrics, made_from=made_from)
