"""A log's last days, and a model's metrics on one of them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from upath import UPath

from pipeline.daily.days import DayFiles, days_of, list_days
from pipeline.dataset.staging import Tasks
from pipeline.dataset.targets import Targets
from pipeline.features.encoder import StoredEncoder
from pipeline.objectives.task import Task, TaskMetrics
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells
from pipeline.readers.files import TextFormat, inspect_files, with_rows
from pipeline.readers.listing import Listed
from pipeline.readers.parts import Block, Part, blaming_cells, read_blocks, split_into_parts
from pipeline.serving.manifest import ModelManifest
from pipeline.serving.model import cached_model
from pipeline.settings.data import DataSettings
from pipeline.settings.fit import ENSEMBLE


def logged_days(data: DataSettings, run_tasks: Tasks) -> list[int]:
    """In order. A log without date partitions is read for them."""
    files = list_days(data, None)
    if None not in files:
        return sorted(filter(None, files))
    return sorted(set().union(*run_tasks(_parts(files[None], data, ()), _days_in, data)))


def measure_day(model: UPath, day: int, data: DataSettings, run_tasks: Tasks) -> dict[str, dict[str, float]]:
    """Each tower's metrics and the blend's, or none if the day lacks a class."""
    totals, columns = _totals(ModelManifest.of(model).task), StoredEncoder.of(model).columns
    for partition, files in DayFiles.find(data, [day]).files.items():
        for found in run_tasks(_parts(files, data, columns), _measure, model, partition, day, data):
            for name, metrics in found.items():
                totals[name].merge(metrics)
    return {name: metrics.result() for name, metrics in totals.items() if metrics.is_defined}


def _totals(task: Task) -> dict[str, TaskMetrics]:
    return defaultdict(partial(TaskMetrics, task))


def _parts(listed: dict[UPath, Listed], data: DataSettings, features: Sequence[str]) -> list[Part]:
    files = inspect_files(listed, TextFormat.of(data, features))
    for file in with_rows(files):
        file.require(list(data.targets.values()), "named in the data settings")
        file.require(list(features), "a feature of the live model")
    return split_into_parts(files)


def _with_targets(part: Part, features: Sequence[str], data: DataSettings) -> Iterator[tuple[Block, Targets]]:
    form, names = CellFormat(time_format=data.time_format, time_zone=data.time_zone), data.targets.values()
    for block in read_blocks(part, list(dict.fromkeys([*names, *features]))):
        with blaming_cells(block.spans):
            targets = Targets.read({name: Cells.read(name, block.table[name], form) for name in names}, data)
        yield block, targets


def _days_in(part: Part, data: DataSettings) -> set[int]:
    return {day for _, targets in _with_targets(part, (), data) for day in np.unique(days_of(None, targets)).tolist()}


def _measure(part: Part, folder: UPath, partition: int | None, day: int, data: DataSettings) -> dict[str, TaskMetrics]:
    # A version never changes, so its path is its version.
    totals = _totals((model := cached_model(folder, "")).task)
    for block, targets in _with_targets(part, model.columns, data):
        if (chosen := days_of(partition, targets) == day).any():
            with blaming_cells(block.spans):
                logits = model.tower_logits(block.table.filter(pa.array(chosen)))
            for name, values in {**logits, ENSEMBLE: model.combiner.logits(logits)}.items():
                totals[name].add(values, targets.truth[chosen])
    return totals
