"""Reading and checking a retrain's days, and fitting or growing its fields.

A bad newest day stops the run. An earlier one is left out, and named, so that it stops no later day.
"""

import math
from collections import defaultdict
from dataclasses import replace
from functools import partial

import numpy as np
from upath import UPath

from pipeline.daily.checks import HISTORY_DAYS, DayTotals, change, collapse
from pipeline.daily.days import day_name, day_number, day_scope
from pipeline.daily.inspection import Inspection, inspect, write_test_logits
from pipeline.daily.plan import RetrainPlan
from pipeline.dataset import passes
from pipeline.dataset.event_times import names_a_time
from pipeline.dataset.manifest import BadDay, Days, WarmStart
from pipeline.dataset.preparation import Fields, StagedData, fit_fields, refuse_leaks, stage_parts
from pipeline.dataset.sources import Sources
from pipeline.dataset.splitting import Splitter
from pipeline.dataset.staging import StagedBlock, Tasks
from pipeline.errors import Damaged, Unavailable, UserError
from pipeline.features.encoder import Encoder
from pipeline.features.inference import SET_ASIDE, InferredColumn
from pipeline.features.past_rates import PastRate
from pipeline.models.labels import Label
from pipeline.objectives.task import Task, TaskMetrics
from pipeline.readers.files import RawFile, TextFormat, inspect_files, with_rows
from pipeline.readers.parts import split_into_parts
from pipeline.serving.manifest import ModelManifest
from pipeline.storage import remove


def _unread(reason: str) -> BadDay:
    """No files have this version, so the next run tries the day again."""
    return BadDay(reason, "unread")


class Window:
    def __init__(self, plan: RetrainPlan, scratch: UPath, live_folder: UPath, run_tasks: Tasks) -> None:
        """`live_folder` gets what the candidate needs to know of the live model."""
        self.task, self.data, self.files = plan, plan.settings.data, plan.listing.files
        self.scratch, self.live_folder, self.run_tasks = scratch, live_folder, run_tasks
        self.model = plan.registry.version(plan.live.name) / "model" if plan.live else None
        scores = plan.rival and (plan.settings.checks.enabled or plan.settings.gate.enabled)
        self.rival = plan.registry.version(plan.rival.name) / "model" if plan.rival and scores else None
        self.encoder = Encoder.load(self.model / "encoders") if self.model else None
        self.bad = {day: _unread(reason) for day, reason in plan.listing.refused.items()} | plan.skipped
        self.rival_task = Task(plan.rival.labels if plan.rival else self.data.labels)
        self.totals: dict[int, DayTotals] = defaultdict(lambda: DayTotals(TaskMetrics(self.rival_task)))
        # By partition.
        self.blocks: dict[int | None, list[StagedBlock]] = {}

    def stage_data(self) -> StagedData:
        task, data = self.task, self.data
        remove(self.live_folder)
        newest = task.day if task.day in self.files else None
        files = self._files(newest)
        # A warm start needs no more of them than the live model's columns.
        sources = Sources.of(
            {"train": with_rows(files)[-1:] if task.base else files}, data, task.live.columns if task.live else ()
        )
        if task.base is None:
            sources.check_crosses(data)
        first_index = 0
        # The newest comes first, since nothing else matters if it is bad.
        for partition in sorted(self.files.keys() & {None, *task.days}, key=lambda day: (day != newest, day or 0)):
            try:
                self._read(partition, files if partition == newest else self._files(partition), sources, first_index)
            except UserError as error:
                if partition in (newest, None) or isinstance(error, Damaged | Unavailable):
                    raise
                self.bad[partition] = _unread(str(error))
            first_index += len(self.files[partition])
        good = self._check()
        # The live model has learned every earlier day, so it can be compared on the newest alone.
        drawn = [task.day] if task.live else good
        partitions = [partition for partition in self.blocks if partition in (None, *good)]
        scopes = {str(partition): partial(day_scope, partition, good, drawn) for partition in partitions}
        blocks = [block for partition in partitions for block in self.blocks[partition]]
        splitter = Splitter(blocks, scopes, sources, data, self.run_tasks, True, len(drawn) == 1)
        # Records of release 0.2 do not name their label.
        kept = task.base and [
            replace(one, column=name) for one, name in zip(task.base.labels, data.label_columns, strict=True)
        ]
        rule, counts, labels = splitter.split(kept or None)
        if self.rival:
            list(self.run_tasks(blocks, write_test_logits, self.live_folder))
        live = self.totals[task.day].live
        forward = live.result() if live.is_defined else None
        staged = partial(
            StagedData, data, self.scratch, blocks, rule, counts, labels, days=self._describe(good), forward=forward
        )
        if task.base is None:
            return staged(fit_fields(blocks, rule, counts, labels, sources, data, self.run_tasks))
        assert self.model
        decay = (1 - 1 / max(task.settings.window, 2)) ** (task.day - day_number(task.base.date))
        version, rows = str(task.registry.version(task.base.name)), decay * task.base.counted_rows
        return staged(
            self._grow(blocks, sources, decay, labels),
            warm_start=WarmStart(version, decay, rows, task.base.batch_rows),
            base_logit=np.subtract(ModelManifest.of(self.model).logit_offset, math.log(data.negative_rate)).tolist(),
        )

    def _files(self, partition: int | None) -> list[RawFile]:
        return inspect_files(
            self.task.files(partition), TextFormat.of(self.data, self.encoder.columns if self.encoder else ())
        )

    def _read(self, partition: int | None, files: list[RawFile], sources: Sources, first_index: int) -> None:
        task, data = self.task, self.data
        known = self.encoder.columns if self.encoder else []
        features = known if task.base else list(sources.features)
        for file in with_rows(files):
            file.require(list(data.targets.values()), "named in the data settings")
            # A day from before a column was added lacks it, and has it read as missing.
            if partition is None or task.live is None or day_name(partition) >= task.live.date:
                file.require([name for name in known if name not in data.ignore], "a feature of the live model")
        everywhere = set.intersection(*(set(file.columns) for file in with_rows(files)))
        # A warm start may be split by a time that is no feature.
        clocks = (
            name
            for name, role in sources.features.items()
            if role == "timestamps" or (role is None and names_a_time(name))
        )
        columns = [*features, *(name for name in (*known, *clocks) if name in everywhere)]
        form = self.encoder.cell_format if self.encoder and task.base else sources.cell_format(data)
        parts = [(str(partition), part) for part in split_into_parts(files, first_index)]
        blocks = stage_parts(parts, columns, form, data, self.scratch, self.run_tasks)

        inspection = Inspection(
            data,
            partition,
            task.day,
            task.days,
            everywhere.intersection(features),
            self.rival,
            bool(task.base),
            self.rival_task.labels,
        )
        for found in list(self.run_tasks(blocks, inspect, inspection)):
            for day, totals in found.items():
                self.totals[day].merge(totals)
        self.blocks[partition] = blocks

    def _check(self) -> list[int]:
        """The days that can be trusted."""
        task, checks = self.task, self.task.settings.checks
        if task.day not in self.totals:
            raise UserError(f"data.train={self.data.train} has no rows for {day_name(task.day)}.")
        # With no history, each day is held against the window as a whole.
        usual, expected = [totals.stats() for totals in self.totals.values()], None
        if task.live and task.is_comparable(task.live):
            usual, expected = list(task.live.days.usual.values()), (task.rival or task.live).expected
        for day, totals in self.totals.items():
            reason = change(totals.stats(), usual, self.data.labels, checks) if checks.enabled else None
            # Turning the checks off vouches for the newest day's labels, and for no other's.
            if expected and (checks.enabled or day != task.day):
                reason = reason or collapse(totals.live, self.rival_task, expected, checks)
            if reason and day != task.base_day:
                if day == task.day:
                    raise UserError(f"{day_name(day)} cannot be trusted: {reason}.")
                self.bad[day] = BadDay(reason, task.listing.version(day))
        began = min([*self.totals, *self.bad, task.base_day or task.day])
        for day in task.days:
            if day > began and day not in self.totals:
                self.bad.setdefault(day, _unread("it has no rows"))
        return sorted(self.totals.keys() - self.bad.keys())

    def _describe(self, good: list[int]) -> Days:
        task, first = self.task, day_name(self.task.window[0])
        # With the checks off, the operator has declared these days to be what is usual now.
        usual = (
            task.live.days.usual if task.live and task.is_comparable(task.live) and task.settings.checks.enabled else {}
        )
        fresh = [day for day in good if day != task.base_day] if task.settings.checks.enabled else [task.day]
        usual = usual | {day_name(day): self.totals[day].stats() for day in fresh}
        seen = {*map(day_name, good), *(task.base.days.seen if task.base else [])}
        return Days(
            first,
            {day_name(day): task.listing.version(day) if day in self.files else None for day in good},
            sorted(day for day in seen if day >= first),
            {day_name(day): bad for day, bad in sorted(self.bad.items())},
            dict(sorted(usual.items())[-HISTORY_DAYS:]),
            list(task.listing.file_versions(task.day).values()),
        )

    def _grow(self, blocks: list[StagedBlock], sources: Sources, decay: float, labels: list[Label]) -> Fields:
        assert self.encoder
        form, stored = self.encoder.cell_format, self.encoder.fields
        grown = list(self.run_tasks(stored, passes.grow, blocks, form, decay, labels, self.data, False))
        leaks = {one.field.column: one.gives_label_away for one in sorted(grown, key=lambda one: one.gives_label_away)}
        refuse_leaks(dict(sorted(leaks.items())), self.encoder, blocks, labels, self.data, self.run_tasks)
        inferred: dict[str, InferredColumn] = {}
        for field, forgotten, new_rows, _ in (one for one in grown if not isinstance(one.field, PastRate)):
            changes = f", {len(new_rows):,} ids new, {forgotten:,} forgotten" if field.kind == "categorical" else ""
            inferred.setdefault(field.column, InferredColumn(field.kind, f"{len(field.counts):,} table rows{changes}"))
        unused = InferredColumn(SET_ASIDE, "not in the live model; from_scratch=true looks at it again")
        inferred |= {name: unused for name in sources.features if name not in inferred}
        # The new rows get the live model's past rates, which have not counted their labels.
        fields = [old if isinstance(old, PastRate) else new.field for old, new in zip(stored, grown, strict=True)]
        return Fields(inferred, Encoder(fields, form), grown=grown)
