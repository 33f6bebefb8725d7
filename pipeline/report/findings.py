"""Gathering a finished run's findings, and writing them as report.json and report.html."""

import time
from collections.abc import Callable
from dataclasses import asdict
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from upath import UPath

from pipeline.dataset.rows import Rows, unpack_items
from pipeline.dataset.shards import ShardSlice, read_slice
from pipeline.evaluation import crosses
from pipeline.evaluation.combiner import Combiner
from pipeline.evaluation.metrics import Metrics
from pipeline.features.inference import SET_ASIDE
from pipeline.models.afn import AFN
from pipeline.models.embedding import FeatureEmbedding
from pipeline.models.ops.tuning import tuned
from pipeline.models.schema import Schema
from pipeline.models.tower import tower_class
from pipeline.objectives.task import Task, TaskMetrics
from pipeline.report import curves, slices, summary
from pipeline.run.folder import Run
from pipeline.run.stage import Stage
from pipeline.serving.folder import on_this_machine, read_tables, read_tower
from pipeline.serving.manifest import ModelManifest
from pipeline.settings.fit import ENSEMBLE
from pipeline.storage import write_json
from pipeline.training.progress import Progress

SAMPLE_ROWS, SAMPLED_SHARDS = 1024, 8
# A large AFN gets fewer rows, so that each of the analysis's passes takes about this many multiplications.
PASS_PRODUCTS = 2**30
SILENT_SECONDS = 2


def write_report(run: Run, gate: dict[str, Any] | None = None, say: Callable[[str], object] = bool) -> None:
    """Of the exported model, while the run folder still holds what that was made from."""
    manifest = run.model_manifest()
    assert manifest is not None
    stages: dict[str, Stage] = {"data": run.prepared}
    stages |= {f"tower {name}": run.tower(name) for name in manifest.towers}
    if not all(stage.is_done(manifest.made_from[part]) for part, stage in stages.items()):
        return
    # Deferred, since importing the plotting library takes a second.
    from pipeline.report.page import render

    findings = _findings(run, manifest, say) | {"gate": gate}
    run.report.write_bytes(render(findings, manifest.task).encode())
    write_json(run.findings, findings)


def _findings(run: Run, manifest: ModelManifest, say: Callable[[str], object]) -> dict[str, Any]:
    prepared, towers = run.prepared.finished(), dict[str, dict[str, Any]]()
    for name, settings in manifest.towers.items():
        progress = Progress.read(run.tower(name).folder)
        towers[name] = {"epochs": list(map(asdict, progress.finished)), "kept_epoch": progress.best.number}
        kind = tower_class(settings["_target_"])
        if issubclass(kind, AFN) and (len(manifest.labels) == 1 or "labels" in signature(kind).parameters):
            with on_this_machine(run.model) as model:
                towers[name]["afn"] = _analyse(
                    run, model, manifest, name, prepared.feature_schema, _progress(name, say)
                )
    return {
        "name": run.folder.name,
        "is_synthetic": prepared.is_synthetic,
        "splits": prepared.splits,
        "split_by": prepared.split_by,
        "forward": prepared.forward,
        "notes": list(summary.notes(manifest)),
        "days_left_out": {day: bad.reason for day, bad in prepared.days.bad.items()} if prepared.days else {},
        "metrics": manifest.metrics,
        "combiner": asdict(manifest.combiner),
        "towers": towers,
        "labels": list(map(asdict, manifest.labels)),
        "test_curves": _test_curves(run, manifest.combiner, manifest.task),
        "importance": slices.importance(run, manifest.combiner),
        **slices.sliced_metrics(run, manifest.combiner),
        "fields": list(map(asdict, prepared.coverage)),
        "set_aside": {name: reason for name, kind, reason in prepared.columns if kind == SET_ASIDE},
    }


def _test_curves(run: Run, combiner: Combiner, task: Task) -> dict[str, Any]:
    """Of each binary label."""
    totals = {name: TaskMetrics(task) for name in [*combiner.weights, ENSEMBLE]}
    for logits, truth in run.tower_logits(run.tower_folders(combiner.weights), "test"):
        for name, values in {**logits, ENSEMBLE: combiner.logits(logits)}.items():
            totals[name].add(values, truth)
    parts = (
        (prefix + name, one)
        for name, own in totals.items()
        for prefix, one in zip(task.prefixes, own.parts, strict=True)
    )
    return {
        name: {"roc": curves.roc(one), "calibration": curves.calibration(one)}
        for name, one in parts
        if isinstance(one, Metrics)
    }


def _analyse(
    run: Run, model: UPath, manifest: ModelManifest, name: str, schema: Schema, progress: Callable[[float], None]
) -> dict[str, Any]:
    tower, folder = tuned(read_tower(model, manifest, name, schema)), model / "towers" / name
    assert isinstance(tower, AFN)
    affordable = PASS_PRODUCTS // sum(weights.numel() for weights in tower.parameters())
    rows = _sample(run, min(max(affordable, SAMPLE_ROWS // 4), SAMPLE_ROWS))
    embeddings, values = _embed(folder, tower, schema, rows)
    return crosses.analyse(tower, embeddings, values, [feature.column for feature in schema.features], progress)


def _progress(name: str, say: Callable[[str], object]) -> Callable[[float], None]:
    said = time.monotonic()

    def tell(share: float) -> None:
        nonlocal said
        if time.monotonic() - said >= SILENT_SECONDS:
            said = time.monotonic()
            say(f"Finding the crosses that {name} learned, for the report: {share:.0%}")

    return tell


def _sample(run: Run, count: int) -> Rows:
    """Validation rows, in random order."""
    shards, random = run.prepared.finished().shards["valid"], np.random.default_rng(0)
    chosen = shards[:: -(-len(shards) // SAMPLED_SHARDS)]
    share = min(count / sum(shard.rows for shard in chosen), 1)
    slices = [ShardSlice("valid", shard.name, 0, int(np.ceil(share * shard.rows)), (0,)) for shard in chosen]
    rows = Rows.concatenate([read_slice(run.prepared.folder, part) for part in slices])
    return rows[random.permutation(len(rows))[:count]]


def _embed(folder: UPath, tower: AFN, schema: Schema, rows: Rows) -> tuple[Tensor, Tensor]:
    """Holds one table at a time."""
    lists = list(map(unpack_items, rows.lists))
    ids = dict(zip([*schema.singles, *schema.lists], [*rows.ids.T, *(items for items, _ in lists)], strict=True))
    tables = zip(schema.tables.values(), read_tables(folder, schema.tables), strict=True)
    whole = {field: table[torch.tensor(ids[field])] for fields, table in tables for field in fields}
    singles = torch.cat(
        [torch.empty(len(rows), 0, tower.embedding_dim), *(whole[field][:, None] for field in schema.pooled)], dim=1
    )
    lengths = [torch.tensor(lengths) for _, lengths in lists]
    with torch.no_grad():
        return FeatureEmbedding(schema, tower)(singles, whole, lengths, torch.tensor(rows.values))[:2]
