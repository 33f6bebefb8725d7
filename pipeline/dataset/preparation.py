"""Raw files to encoders and shuffled, sharded Parquet."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save
from upath import UPath

from pipeline.dataset import group_shuffle, passes, shuffle
from pipeline.dataset.coverage import describe_fields
from pipeline.dataset.manifest import NEW_ROWS, Days, Prepared, WarmStart
from pipeline.dataset.periods import OrderedRates, Periods, fit_past_rates
from pipeline.dataset.shards import Shard
from pipeline.dataset.shuffled import write_shuffled
from pipeline.dataset.sources import Sources
from pipeline.dataset.split_counts import SplitCounts
from pipeline.dataset.splits import CATCH_UP, DRAWN, HELD_OUT, SPLITS, SplitRule
from pipeline.dataset.splitting import Splitter
from pipeline.dataset.staging import StagedBlock, Tasks, numbered
from pipeline.dataset.targets import Targets, TargetSummary
from pipeline.errors import UserError
from pipeline.features import inputs
from pipeline.features.encoder import Encoder
from pipeline.features.growth import Grown
from pipeline.features.inference import SET_ASIDE, InferredColumn, encoder_of, with_vocabulary
from pipeline.features.leaks import Leak
from pipeline.features.past_rate_choice import choose_rates
from pipeline.features.past_rates import PastRate
from pipeline.features.profile import ID_ROLES
from pipeline.models.labels import Label
from pipeline.objectives.task import Task
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.libsvm import VALUE
from pipeline.readers.parts import Part
from pipeline.settings.data import DataSettings, cross_name
from pipeline.storage import locate, remove

# Ids: about 30 MB.
SHARD_CELLS = 2**22


@dataclass(frozen=True)
class Fields:
    """What was fitted to the training rows, or carried on to them."""

    inferred: dict[str, InferredColumn]
    encoder: Encoder
    ordered: Sequence[OrderedRates] = ()
    # Of a warm start: each field as it has grown, whose past rates `encoder` does not have yet.
    grown: Sequence[Grown] = ()
    # The columns that Parquet files hold as text.
    text_columns: Collection[str] = ()


@dataclass(frozen=True)
class StagedData:
    """Input that has passed every check, staged in `scratch`, and what was fitted to it."""

    data: DataSettings
    scratch: UPath
    blocks: list[StagedBlock]
    rule: SplitRule
    counts: SplitCounts
    labels: list[Label]
    fields: Fields
    # Of a retrain. A warm start keeps its base's logit.
    days: Days | None = None
    warm_start: WarmStart | None = None
    base_logit: float | list[float] | None = None
    forward: dict[str, Any] | None = None

    def write(self, folder: UPath, run_tasks: Tasks) -> Prepared:
        data, encoding = self.data, self._write_encoders(folder, run_tasks)
        shards, items = defaultdict[str, list[Shard]](list), Counter[str]()
        gaps = np.zeros((len(encoding.first.fields), 4), np.int64)
        encoded, blocks = run_tasks(self.blocks, passes.encode, encoding, data, folder), defaultdict(list)
        for block, (written, found) in zip(self.blocks, encoded, strict=True):
            gaps += found
            for split, shard, count in written:
                blocks[split].append(block)
                shards[split].append(shard)
                items[split] += count
        [shuffled] = run_tasks([blocks["valid"]], write_shuffled, encoding.first, data, folder)
        remove(self.scratch)
        items_per_row = items.total() / sum(shard.rows for group in shards.values() for shard in group)
        cells_per_row = len(encoding.first.fields) + items_per_row + encoding.first.schema.vector_values
        shard_rows = max(int(SHARD_CELLS / cells_per_row), shuffle.CHUNK_ROWS)
        spills: dict[str, Any] = {split: shards.pop(split) for split in ("train", CATCH_UP) if split in shards}
        largest_group = 0
        for split, own in spills.items() if data.ranks else ():
            folders = folder / passes.SPILLS / split, folder / split
            for shard, rows in group_shuffle.shuffle(own, shard_rows, folders, data, run_tasks):
                shards[split].append(shard)
                largest_group = max(largest_group, rows)
        if largest_group == 1:
            raise UserError(f"Each row has a {data.group!r} of its own, so objective=ranking has nothing to order.")
        if not data.ranks:
            dealt = [
                (split, part) for split, own in spills.items() for part in shuffle.deal(own, shard_rows, data.seed)
            ]
            for split, shard in run_tasks(dealt, passes.gather, data.seed, folder):
                shards[split].append(shard)
        remove(folder / passes.SPILLS)
        means = list(zip(Task(self.labels).objectives, self.counts.means(), strict=True))
        offsets = np.squeeze([objective.offset(mean) for objective, mean in means]).tolist()
        base_logit = offsets if self.base_logit is None else self.base_logit
        return Prepared(
            features=list(encoding.final.schema.features),
            shards={split: shards[split] for split in (*SPLITS, CATCH_UP) if split in shards},
            items_per_row=items_per_row,
            base_logit=base_logit,
            logit_offset=np.add(base_logit, math.log(data.negative_rate)).tolist(),
            click_rate=min(
                (objective.as_click_rate(mean) for objective, mean in means), key=lambda rate: abs(rate - 0.5)
            ),
            labels=self.labels,
            largest_group=largest_group,
            tests_last=encoding.tests_last,
            sample_file=blocks["test"][-1].spans[-1].path,
            shuffled=shuffled,
            targets={role: name for role, name in data.targets.items() if role != "date"},
            text_format=data.model_dump(include={"delimiter", "backslash_escapes", "columns", "label"}),
            columns=[(name, column.kind, column.description) for name, column in self.fields.inferred.items()],
            split_by=self.rule.describe(data.group),
            splits=self.counts.describe(data),
            coverage=describe_fields(encoding.final, gaps),
            days=self.days,
            forward=self.forward,
            warm_start=self.warm_start,
        )

    def _write_encoders(self, folder: UPath, run_tasks: Tasks) -> passes.Encoding:
        first = final = self.fields.encoder
        first.save(folder / "encoders")
        growth = {"train": self.fields.grown}
        if self.counts.catch_up_rows:
            fields = [one.field for one in self.fields.grown] or first.fields
            growth[CATCH_UP] = list(
                run_tasks(fields, passes.grow, self.blocks, first.cell_format, 1.0, self.labels, self.data, True)
            )
            final = Encoder([one.field for one in growth[CATCH_UP]], first.cell_format)
            final.save(folder / "final_encoders")
        self._write_inputs(final, folder / ("encoders" if final is first else "final_encoders"), run_tasks)
        rows = {f"{split}/{table}": one.new_rows for split, own in growth.items() for table, one in enumerate(own)}
        (folder / NEW_ROWS).write_bytes(save(rows))
        tests_last = final is not first and any(block.source == "test" for block in self.blocks)
        weights, is_dated = self.counts.mean_weights(), bool(self.rule.dated_by)
        return passes.Encoding(first, final, self.fields.ordered, tests_last, weights, is_dated)

    def _write_inputs(self, encoder: Encoder, folder: UPath, run_tasks: Tasks) -> None:
        base = locate(self.warm_start.version) / "model" / "encoders" if self.warm_start else None
        earlier = inputs.Inputs.of(base) if base else None
        if base and not earlier:
            return
        uses = inputs.Uses.of(encoder)
        work = [
            (own, earlier and earlier.columns[name], name in self.fields.text_columns) for name, own in uses.items()
        ]
        found = run_tasks(work, passes.describe_input, self.blocks, base, folder, self.data.max_vocabulary)
        inputs.Inputs(columns=dict(zip(uses, found, strict=True))).write(folder / inputs.INPUTS / inputs.DESCRIPTION)


def stage_data(sources: Sources, data: DataSettings, scratch: UPath, run_tasks: Tasks) -> StagedData:
    """Writes to `scratch` alone, so that a refusal leaves earlier results as they were."""
    columns = [*sources.features, *sources.date_partitions]
    blocks = stage_parts(sources.parts(), columns, sources.cell_format(data), data, scratch, run_tasks)
    scopes = {split: partial(_whole_file, index if split in HELD_OUT else DRAWN) for index, split in enumerate(SPLITS)}
    rule, counts, labels = Splitter(blocks, scopes, sources, data, run_tasks).split()
    fields = fit_fields(blocks, rule, counts, labels, sources, data, run_tasks)
    return StagedData(data, scratch, blocks, rule, counts, labels, fields)


def _whole_file(split: int, targets: Targets) -> NDArray:
    return np.full(len(targets), split)


def stage_parts(
    parts: list[tuple[str, Part]],
    columns: list[str],
    form: CellFormat,
    data: DataSettings,
    scratch: UPath,
    run_tasks: Tasks,
) -> list[StagedBlock]:
    staged, summary = list[StagedBlock](), TargetSummary()
    for blocks, seen in run_tasks(parts, passes.stage, columns, form, data, scratch):
        staged += blocks
        summary.merge(seen, data)
    return numbered(staged)


def fit_fields(
    blocks: list[StagedBlock],
    rule: SplitRule,
    counts: SplitCounts,
    labels: list[Label],
    sources: Sources,
    data: DataSettings,
    run_tasks: Tasks,
) -> Fields:
    form = sources.cell_format(data)
    roles = sources.features | {name: "lists" if form.has_items(name) else None for name in form.derived}
    roles |= {name: "categorical" for name in map(cross_name, data.crosses) if not form.has_items(name)}
    for name in (name for names in data.shared for name in names):
        roles[name] = roles[name] or "categorical"
        if roles[name] not in ID_ROLES:
            raise UserError(f"data.shared names {name!r}, which holds no ids. If it does, list it in data.categorical.")
    fitted = dict(zip(roles, run_tasks(list(roles.items()), passes.fit, blocks, data, bool(rule.cut_by)), strict=True))
    for names, shared in zip(data.shared, run_tasks(data.shared, passes.share, blocks, data), strict=True):
        fitted |= {name: with_vocabulary(name, roles[name], fitted[name], shared) for name in names}
    for made, name in ((made, name) for made, names in form.derived.items() for name in names):
        if fitted[name].fields and not any(field.reading == "id" for field in fitted[name].fields):
            raise UserError(
                f"{made!r} is made of ids, and column {name!r} is of the kind {fitted[name].kind!r}. "
                "If its values are few enough to be ids, list it in data.categorical."
            )
    inferred = _worth_showing(fitted, sources.set_aside)
    encoder = encoder_of(inferred, form)
    if not encoder.fields:
        reasons = "; ".join(f"{name!r}: {column.description}" for name, column in list(inferred.items())[:20])
        raise UserError(f"No column is left to learn from. {reasons}".strip())
    refuse_leaks(
        {name: one.gives_label_away for name, one in inferred.items()}, encoder, blocks, labels, data, run_tasks
    )
    if not (data.past_rates and rule.dated_by):
        return Fields(inferred, encoder, text_columns=sources.text_columns)

    chosen, periods = choose_rates(inferred, form.derived, len(labels)), Periods.of(counts.training_times)
    ordered = list(run_tasks(chosen, fit_past_rates, blocks, periods, labels, data))
    form = replace(encoder.cell_format, crosses=[*form.crosses, *(names for names, _ in chosen if len(names) > 1)])
    encoder = Encoder.arranged([*encoder.fields, *(field for rates in ordered for field in rates.fields)], form)
    return Fields(inferred, encoder, ordered, text_columns=sources.text_columns)


def refuse_leaks(
    found: Mapping[str, Leak],
    encoder: Encoder,
    blocks: Sequence[StagedBlock],
    labels: Sequence[Label],
    data: DataSettings,
    run_tasks: Tasks,
) -> None:
    """`found` are of the first label. A cross of a column that is named, or vouched for, is not named again."""
    least = Leak.ONE_SIDED if data.objectives == ["binary"] and not labels[0].threshold else Leak.PREDICTS
    leaks = {labels[0].column: dict.fromkeys(name for name, leak in found.items() if leak >= least)}
    if len(labels) > 1:
        fields, leaks = [field for field in encoder.fields if not isinstance(field, PastRate)], defaultdict(dict)
        for field, given_away in zip(
            fields, run_tasks(fields, passes.leaking_labels, blocks, labels, data), strict=True
        ):
            for label in given_away:
                leaks[label][field.column] = None
    for label, own in leaks.items():
        excused, derived = {*own, *data.trusted}, encoder.cell_format.derived
        if names := [name for name in own if name not in data.trusted and excused.isdisjoint(derived.get(name, ()))]:
            raise UserError(
                f"The label {label!r} is given away by {', '.join(map(repr, names))}: some values there "
                "all but always go with one class. A column that is not known before the click would make every "
                "metric meaningless, and belongs in data.ignore. If it is known by then, list it in data.trusted."
            )


def _worth_showing(inferred: dict[str, InferredColumn], set_aside: dict[str, str]) -> dict[str, InferredColumn]:
    """In a libsvm file, most fields' values are always 1."""
    shown = {name: column for name, column in inferred.items() if column.fields or not name.endswith(VALUE)}
    return shown | {name: InferredColumn(SET_ASIDE, reason) for name, reason in set_aside.items()}
