"""The blend's metrics on parts of the held-out rows, and with each column shuffled."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.dataset.logits import read_shuffled_logits
from pipeline.dataset.rows import Rows
from pipeline.dataset.shards import ShardSlice, read_slice
from pipeline.dataset.shuffled import SHUFFLED
from pipeline.dataset.splits import HELD_OUT
from pipeline.evaluation.combiner import Combiner
from pipeline.evaluation.metrics import Metrics, losses
from pipeline.features.fields import UNSEEN_ROW
from pipeline.models.schema import Schema
from pipeline.readers.times import DAY, describe_time
from pipeline.run.folder import Run

# Those with the most unseen ids.
SLICED_COLUMNS = 5


def importance(run: Run, combiner: Combiner) -> dict[str, Any] | None:
    """On the rows that every tower has scored."""
    if not (prepared := run.prepared.finished()).shuffled:
        return None
    towers = {name: read_shuffled_logits(folder) for name, folder in run.tower_folders(combiner.weights).items()}
    count = min(logits.shape[1] for logits in towers.values())
    rows = read_slice(run.prepared.folder, ShardSlice(SHUFFLED, prepared.shuffled.name, 0, count))
    plain, *shuffled = combiner.logits({name: logits[:, :count] for name, logits in towers.items()})
    if (before := _result(_metrics(plain, rows))).get("auc") is None:
        return None
    columns, shares = [], rows.weights / rows.weights.sum()
    for name, logits in zip(prepared.feature_schema.raw_columns, shuffled, strict=True):
        rises = losses(logits, rows.label) - losses(plain, rows.label)
        columns.append(
            {
                "column": name,
                "auc": before["auc"] - _metrics(logits, rows).result()["auc"],
                "logloss": float(shares @ rises),
                "logloss_error": float(np.linalg.norm(shares * (rises - shares @ rises))),
            }
        )
    return {"rows": count, "columns": sorted(columns, key=lambda one: -one["logloss"])}


def sliced_metrics(run: Run, combiner: Combiner) -> dict[str, list[dict[str, Any]]]:
    """By day; and, of the test rows, for seen and unseen ids."""
    prepared, by_day, by_ids = (
        run.prepared.finished(),
        defaultdict[Any, Metrics](Metrics),
        defaultdict[Any, Metrics](Metrics),
    )
    rates = {field: one.unseen_rate or 0 for field, one in enumerate(prepared.coverage) if one.kind == "categorical"}
    for split in HELD_OUT:
        scored = run.tower_logits(run.tower_folders(combiner.weights), split)
        for shard, (towers, *_) in zip(prepared.shards[split], scored, strict=True):
            rows = read_slice(run.prepared.folder, ShardSlice(split, shard.name, 0, shard.rows))
            rows, logits = rows[rows.row.argsort()], combiner.logits(towers)
            parts = [(by_day[day, split], rows.day == day) for day in ([] if rows.day is None else np.unique(rows.day))]
            if split == "test":
                parts += [(by_ids[key], chosen) for key, chosen in _by_ids(rows, prepared.feature_schema, rates)]
            for metrics, chosen in parts:
                metrics.add(logits[chosen], rows.label[chosen], rows.weights[chosen])
    days = sorted(by_day, key=lambda key: key[0])
    return {
        "by_day": [
            {"day": describe_time(DAY * int(day)), "split": split, **_result(by_day[day, split])} for day, split in days
        ],
        "by_ids": [{"column": name, "ids": ids, **_result(own)} for (name, ids), own in by_ids.items() if own.rows],
    }


def _by_ids(rows: Rows, schema: Schema, rates: dict[int, float]) -> Iterator[tuple[tuple[str | None, str], NDArray]]:
    """No column stands for any."""
    fields = sorted(
        (field for field in rates if rates[field] and not schema.features[field].made_of),
        key=lambda field: -rates[field],
    )
    is_unseen = rows.ids[:, list(map(schema.singles.index, fields))] == UNSEEN_ROW
    columns = [schema.features[field].column for field in fields[:SLICED_COLUMNS]]
    for name, flags in [
        *([(None, is_unseen.any(axis=1))] if len(fields) != 1 else []),
        *zip(columns, is_unseen.T, strict=False),
    ]:
        yield (name, "seen"), ~flags
        yield (name, "unseen"), flags


def _metrics(logits: NDArray, rows: Rows) -> Metrics:
    (metrics := Metrics()).add(logits, rows.label, rows.weights)
    return metrics


def _result(metrics: Metrics) -> dict[str, Any]:
    return metrics.result() if metrics.has_both_classes else {"rows": metrics.rows}
