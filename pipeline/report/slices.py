"""The blend's metrics on parts of the held-out rows, and with each column shuffled."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.dataset.logits import SHUFFLED_LOGITS, read_shuffled_logits
from pipeline.dataset.rows import Rows
from pipeline.dataset.shards import ShardSlice, read_slice
from pipeline.dataset.shuffled import SHUFFLED
from pipeline.dataset.splits import HELD_OUT
from pipeline.evaluation.combiner import Combiner
from pipeline.features.fields import UNSEEN_ROW
from pipeline.models.schema import Schema
from pipeline.objectives.task import TaskMetrics
from pipeline.readers.times import DAY, describe_time
from pipeline.run.folder import Run

# Those with the most unseen ids.
SLICED_COLUMNS = 5


def importance(run: Run, combiner: Combiner) -> dict[str, Any] | None:
    """On the rows that every tower has scored."""
    if not (prepared := run.prepared.finished()).shuffled:
        return None
    names, task, folders = prepared.feature_schema.raw_columns, prepared.task, run.tower_folders(combiner.weights)
    if not all(SHUFFLED_LOGITS in run.tower(name).finished().files for name in folders):
        return None
    towers = {name: read_shuffled_logits(folder, len(names)) for name, folder in folders.items()}
    count = min(len(logits[0]) for logits in towers.values())
    truth = read_slice(run.prepared.folder, ShardSlice(SHUFFLED, prepared.shuffled.name, 0, count)).truth
    plain, *shuffled = (
        combiner.logits({name: own[index][:count] for name, own in towers.items()}) for index in range(1 + len(names))
    )
    places = [place for place, metrics in enumerate(TaskMetrics(task).add(plain, truth).parts) if metrics.is_defined]
    columns = []
    for name, logits in zip(names, shuffled, strict=True) if places else ():
        found: dict[str, Any] = {"column": name}
        for place in places:
            for gap in task.gaps([(logits, plain, truth)].copy, place)[:2]:
                key = task.prefixes[place] + gap.metric
                found |= {key: gap.worse_by, f"{key}_error": gap.error}
        columns.append(found)
    return {"rows": count, "columns": sorted(columns, key=lambda one: -list(one.values())[1])} if columns else None


def sliced_metrics(run: Run, combiner: Combiner) -> dict[str, list[dict[str, Any]]]:
    """By day; and, of the test rows, for seen and unseen ids."""
    prepared = run.prepared.finished()
    by_day, by_ids = (defaultdict[Any, TaskMetrics](partial(TaskMetrics, prepared.task)) for _ in range(2))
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
                metrics.add(logits[chosen], rows.truth[chosen])
    days = sorted(by_day, key=lambda key: key[0])
    return {
        "by_day": [
            {"day": describe_time(DAY * int(day)), "split": split, **by_day[day, split].result()} for day, split in days
        ],
        "by_ids": [{"column": name, "ids": ids, **own.result()} for (name, ids), own in by_ids.items() if own.rows],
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
