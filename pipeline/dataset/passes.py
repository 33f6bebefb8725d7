"""What one task does in each pass of `prepare`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from pipeline.dataset import group_shuffle, shuffle
from pipeline.dataset.classes import classes_of, past_amounts
from pipeline.dataset.coverage import count_gaps
from pipeline.dataset.periods import OrderedRates
from pipeline.dataset.rows import Rows
from pipeline.dataset.shards import Shard, write_shard
from pipeline.dataset.splits import CATCH_UP, HELD_OUT, SPLITS, TRAIN
from pipeline.dataset.staging import StagedBlock
from pipeline.dataset.targets import Targets, TargetSummary
from pipeline.features.crosses import with_crosses
from pipeline.features.encoder import Encoded, Encoder, shares_ids
from pipeline.features.fields import Field
from pipeline.features.growth import Grown, grow_field, grow_past
from pipeline.features.inference import InferredColumn, fit_column, fit_shared
from pipeline.features.inputs import INPUTS, Input, Uses, collect_texts, infer_input, read_texts
from pipeline.features.leaks import Leak
from pipeline.features.past_rates import PastRate
from pipeline.features.profile import ColumnBlock
from pipeline.features.vectors import Vector, fit_vector
from pipeline.formats.parquet import write_parquet
from pipeline.models.labels import Label
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells
from pipeline.readers.parts import Part, blaming_cells, read_blocks
from pipeline.readers.times import DAY
from pipeline.settings.data import DataSettings
from pipeline.storage import fingerprint

SPILLS = "_spills"


def stage(
    work: tuple[str, Part], features: Sequence[str], form: CellFormat, data: DataSettings, folder: UPath
) -> tuple[list[StagedBlock], TargetSummary]:
    """Reads the raw rows, which no later pass does."""
    (source, part), staged, summary = work, list[StagedBlock](), TargetSummary()
    names = list(dict.fromkeys([*data.targets.values(), *features]))
    for number, block in enumerate(read_blocks(part, names)):
        table = block.read_by(form)
        with blaming_cells(block.spans):
            columns = {
                name: Cells.read(name, (table if name in features else block.table)[name], form) for name in names
            }
            summary.observe(Targets.read(columns, data), block.spans)
        path = folder / f"{part[0].index}-{part[0].start}-{number}.cells"
        staged.append(StagedBlock.write(path, source, block.spans, form, with_crosses(columns, form).values(), data))
    return staged, summary


def fit(
    feature: tuple[str, str | None], blocks: Sequence[StagedBlock], data: DataSettings, is_split_by_time: bool
) -> InferredColumn:
    name, role = feature

    def column() -> Iterator[ColumnBlock]:
        return ((block.cells(name), block.roles(), block.spans) for block in blocks)

    return fit_column(name, role, column, data, is_split_by_time)


def share(names: Sequence[str], blocks: Sequence[StagedBlock], data: DataSettings) -> InferredColumn:
    return fit_shared(
        names, ((block.cells(name), block.roles(), block.spans) for block in blocks for name in names), data
    )


def grow(
    field: Field,
    blocks: Sequence[StagedBlock],
    form: CellFormat,
    decay: float,
    labels: Sequence[Label],
    data: DataSettings,
    in_catch_up: bool,
) -> Grown:
    # A cross that was chosen for its past rates is not staged.
    names = [field.column] if field.column in blocks[0].extents else form.derived[field.column]
    roles = ((block, own) for block in blocks if ((own := block.roles(in_catch_up)) < 2).any())
    if isinstance(field, PastRate):
        past = partial(past_amounts, labels=labels, place=field.place, data=data)
        rows = ((block.crossed(names).row_keys()[own < 2], past(block)[own < 2]) for block, own in roles)
        return grow_past(field, rows, decay, data)
    sources = [[name] for name in form.sharing(field.column)] if shares_ids(field, form) else [names]
    return grow_field(
        field, ((block.crossed(one), own, block.spans) for block, own in roles for one in sources), decay, data
    )


def leaking_labels(
    field: Field, blocks: Sequence[StagedBlock], labels: Sequence[Label], data: DataSettings
) -> list[str]:
    """Of several labels, those that the field all but predicts."""

    def column(place: int) -> Iterator[ColumnBlock]:
        for block in blocks:
            truth, is_training = block.targets(data).truth, block.roles() < 2
            classes = classes_of(truth, labels)[place]
            yield (
                block.cells(field.column),
                np.where(is_training & ~np.isnan(truth.labels[:, place]), classes, 2),
                block.spans,
            )

    def leak(place: int) -> Leak:
        if isinstance(field, Vector):
            return fit_vector(field.column, len(field.means), partial(column, place))[1]
        return grow_field(field, column(place), 1, data).gives_label_away

    return [label.column for place, label in enumerate(labels) if leak(place) == Leak.PREDICTS]


def describe_input(
    work: tuple[Uses, Input | None, bool],
    blocks: Sequence[StagedBlock],
    base: UPath | None,
    encoders: UPath,
    limit: int,
) -> Input:
    """Writes the column's texts. A warm start keeps its base's input, which servers rely on."""
    uses, given, is_typed_as_text = work

    def column() -> Iterator[Cells]:
        return (block.cells(uses.name) for block in blocks)

    given = given or infer_input(uses, column, is_typed_as_text)
    texts = collect_texts(uses, given, column(), read_texts(base or encoders, given), limit)
    if name := f"{fingerprint(uses.name)}.parquet" if len(texts) else None:
        write_parquet(encoders / INPUTS / name, texts, write_statistics=False)
    return replace(given, texts=name)


@dataclass(frozen=True)
class Encoding:
    """How rows are encoded. A row's numbers always come from rows that are not held out with it."""

    # Fitted on the training rows; and the exported model's, which also knows the catch-up's rows.
    first: Encoder
    final: Encoder
    # The training rows' own past rates, where `first` has counted their labels.
    ordered: Sequence[OrderedRates]
    # Whether the test rows, which are then the user's own files, are scored after the catch-up.
    tests_last: bool
    mean_weights: NDArray
    is_dated: bool


def encode(
    block: StagedBlock, encoding: Encoding, data: DataSettings, folder: UPath
) -> tuple[list[tuple[str, Shard, int]], NDArray[np.int64]]:
    """Each file that it writes, with its split and its number of list items; and the fields' gaps.

    Only the rows that train need a shuffle.
    """
    encoder = encoding.final if encoding.tests_last and block.source == "test" else encoding.first
    columns, splits = with_crosses(block.all_cells(), encoder.cell_format), block.roles() // 2
    with blaming_cells(block.spans):
        encoded = encoder.encode(columns)
    gaps, truth = count_gaps(encoder, columns, encoded, splits), Targets.read(columns, data).truth
    truth = replace(truth, groups=columns[data.group].row_keys() if data.group else None)
    numbers = [_identity(field) for field in encoder.fields if field.feature_kind == "number"]
    for rates in encoding.ordered:
        for field, values in zip(rates.fields, rates.values(block), strict=True):
            encoded.values[numbers.index(_identity(field)), splits == TRAIN] = values

    def as_rows(encoded: Encoded, splits: NDArray | int) -> Rows:
        means = encoding.mean_weights[splits]
        scaled = replace(truth, weights=truth.weights / np.where(means > 0, means, 1))
        return Rows.of(encoded, block.row_numbers(), scaled, bool(data.weight))

    def write(name: str, rows: Rows, chosen: NDArray[np.intp]) -> tuple[str, Shard, int]:
        if name in HELD_OUT:
            days = (block.get("seconds")[chosen] // DAY).astype(np.int32) if encoding.is_dated else None
            shard = write_shard(folder / name, replace(rows[chosen], day=days))
        elif data.ranks:
            shard = group_shuffle.spill(folder / SPILLS / name, rows[chosen], data.seed)
        else:
            shard = shuffle.spill(folder / SPILLS / name, rows, chosen, data.seed)
        return name, shard, sum(int(lengths[chosen].sum()) for _, lengths in encoded.lists)

    rows, chosen = (
        as_rows(encoded, splits),
        {name: np.flatnonzero(splits == index) for index, name in enumerate(SPLITS)},
    )
    written = [write(name, rows, own) for name, own in chosen.items() if len(own)]
    if len(caught_up := np.flatnonzero(block.roles(in_catch_up=True) < 2)):
        grown = encoding.final.with_new_ids(encoded, columns)
        written.append(write(CATCH_UP, as_rows(grown, TRAIN), caught_up))
    return written, gaps


def _identity(field: Field) -> tuple[str, str, int]:
    return field.column, field.kind, field.place if isinstance(field, PastRate) else 0


def gather(work: tuple[str, list[shuffle.Chunk]], seed: int, folder: UPath) -> tuple[str, Shard]:
    split, chunks = work
    return split, write_shard(folder / split, shuffle.gather(folder / SPILLS / split, chunks, seed))
