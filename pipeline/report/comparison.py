"""From single trials to a row for each model and setting, over its seeds."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import mean, stdev
from typing import Any

from pipeline.dataset.splits import HELD_OUT
from pipeline.formats.document import Document
from pipeline.objectives.task import Task


class Trial(Document):
    FORMAT = "trial"

    time: float
    model: str
    seed: int
    settings: dict[str, Any]
    # By split.
    metrics: dict[str, dict[str, Any]]
    epochs: list[int]
    parameters: dict[str, int]
    rows_per_second: float


def summarise(trials: Sequence[Trial], task: Task) -> list[dict[str, Any]]:
    """A model that was tried under several settings is named with those that differ."""
    groups: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    for trial in trials:
        groups[trial.model, json.dumps(trial.settings, sort_keys=True)].append(trial)
    rows = []
    for (model, _), seeds in groups.items():
        first, rivals = seeds[0], [trial.settings for trial in trials if trial.model == model]
        varied = {
            key.removeprefix(f"towers.{model}."): value
            for key, value in first.settings.items()
            if any(rival.get(key) != value for rival in rivals)
        }
        row = {
            "name": " ".join([model, *(f"{key}={_shown(value)}" for key, value in varied.items())]),
            "model": model,
            "varied": varied,
            "seeds": sorted(trial.seed for trial in seeds),
            "parameters": first.parameters,
            "rows_per_second": mean(trial.rows_per_second for trial in seeds),
        }
        for split in HELD_OUT:
            row[split] = {key: _spread([trial.metrics[split][key] for trial in seeds]) for key in task.shown(2)}
        rows.append(row)
    return rows


def header(task: Task) -> list[str]:
    figures = [
        *(f"valid {title}" for title in task.shown(1).values()),
        *(f"test {title}" for title in task.shown(2).values()),
    ]
    return ["model", "seeds", *figures, "parameters", "of them in tables", "rows/s"]


def cells(row: Mapping[str, Any], task: Task) -> list[str]:
    figures = [*map(row["valid"].get, task.shown(1)), *map(row["test"].get, task.shown(2))]
    return [
        row["name"],
        str(len(row["seeds"])),
        *(f"{one['mean']:.4f}" + ("" if one["spread"] is None else f" +- {one['spread']:.4f}") for one in figures),
        f"{sum(row['parameters'].values()):,}",
        f"{row['parameters']['tables']:,}",
        f"{row['rows_per_second']:,.0f}",
    ]


def _spread(values: Sequence[float]) -> dict[str, float | None]:
    return {"mean": mean(values), "spread": stdev(values) if len(values) > 1 else None}


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)
