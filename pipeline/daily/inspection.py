"""One task's look at a staged block: its days' totals, and the live model's scores."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from upath import UPath

from pipeline.daily.checks import DayTotals
from pipeline.daily.days import days_of
from pipeline.dataset.logits import write_logits
from pipeline.dataset.shards import shard_name
from pipeline.dataset.splits import SPLITS, uniform
from pipeline.dataset.staging import StagedBlock
from pipeline.dataset.targets import Targets
from pipeline.errors import CellError
from pipeline.models.labels import Label
from pipeline.objectives.task import Task, TaskMetrics
from pipeline.readers.cells import Cells
from pipeline.readers.parts import blaming_cells
from pipeline.serving.model import cached_model
from pipeline.settings.data import DataSettings

# Of each block, beside all the rows of the newest day.
SAMPLE_ROWS = 2**13


@dataclass(frozen=True)
class Inspection:
    data: DataSettings
    # The day that the block's files are of, if they are in a day's folder.
    partition: int | None
    newest: int
    days: Collection[int]
    features: Collection[str]
    # The live model, if it is to score.
    live: UPath | None
    # Whether the candidate takes over the live model's fields, which must then read every cell.
    is_warm: bool
    # Those of the live model, if it is to score.
    labels: Sequence[Label]


def inspect(block: StagedBlock, task: Inspection) -> dict[int, DayTotals]:
    columns = block.all_cells()
    targets = Targets.read(columns, task.data)
    days, truth = days_of(task.partition, targets), targets.truth
    is_wanted, is_scored = np.isin(days, list(task.days)), days == task.newest
    units = np.arange(len(days)) if truth.groups is None else truth.groups
    is_scored |= is_wanted & (uniform(units, 0) * is_wanted.sum() < SAMPLE_ROWS)
    logits = np.zeros(truth.labels.shape)
    if task.live and is_scored.any():
        with blaming_cells(block.spans):
            logits[is_scored] = _live_logits(columns, np.flatnonzero(is_scored), task.live, task.is_warm)
        block.put("live", logits)

    missing = {name: columns[name].is_missing() for name in [*sorted(task.features), *task.data.label_columns]}
    found = {}
    for day in np.unique(days[is_wanted]).tolist():
        chosen = days == day
        gaps = Counter({name: int(np.count_nonzero(flags & chosen)) for name, flags in missing.items()})
        found[day] = DayTotals(TaskMetrics(Task(task.labels)), missing=gaps)
        found[day].count(truth[chosen], task.data.label_columns)
        if task.live:
            sample = chosen & is_scored
            found[day].live.add(logits[sample], truth[sample])
    return found


def write_test_logits(block: StagedBlock, folder: UPath) -> None:
    """The live model's, as a tower's are stored."""
    if (is_test := block.roles() // 2 == SPLITS.index("test")).any():
        rows = block.row_numbers()[is_test]
        write_logits(folder, "test", shard_name(rows), rows, block.get("live")[is_test])


def _live_logits(columns: dict[str, Cells], rows: np.ndarray, folder: UPath, is_warm: bool) -> np.ndarray:
    # A version never changes, so its path is its version.
    model = cached_model(folder, f"{is_warm=}")
    if not is_warm:
        # The candidate may be the remedy for times that have gained or lost their zone.
        model.encoder = replace(model.encoder, cell_format=replace(model.encoder.cell_format, zonings={}))
    else:
        for field in model.encoder.fields:
            field.read(columns[field.column])
        for name in model.encoder.id_columns:
            columns[name].refuse_rounded_ids()
    # A column that is gone, and in data.ignore, is missing for the live model as it would be in service.
    table = {
        name: columns[name].to_array().take(rows) if name in columns else pa.nulls(len(rows)) for name in model.columns
    }
    try:
        return model.logits(pa.table(table))
    except CellError as error:
        raise CellError(
            f"For the live model: {error} With gate.enabled=false and checks.enabled=false, it scores nothing.",
            int(rows[error.row]),
        ) from error
