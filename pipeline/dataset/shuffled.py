"""Validation rows with a column shuffled, as a tower would get them. The loss in its score is that column's importance.

A cross of a shuffled column changes too. So the rows are stored several times: as they are, and then with each
feature's first raw column shuffled, with its second, and so on. Any one column's shuffle is a mix of those.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from upath import UPath

from pipeline.dataset.rows import Rows
from pipeline.dataset.shards import Shard, write_shard
from pipeline.dataset.splits import SPLITS, shuffled_order
from pipeline.dataset.staging import StagedBlock
from pipeline.dataset.targets import Targets
from pipeline.features.crosses import with_crosses
from pipeline.features.encoder import Encoder
from pipeline.models.schema import Schema
from pipeline.readers.cells import Cells
from pipeline.settings.data import DataSettings

SHUFFLED = "shuffled"
SAMPLE_ROWS, SAMPLE_CELLS, SAMPLED_BLOCKS = 2**14, 2**20, 8
LEAST_ROWS = 256


def write_shuffled(blocks: Sequence[StagedBlock], encoder: Encoder, data: DataSettings, folder: UPath) -> Shard:
    """`blocks` have validation rows."""
    form, schema = encoder.cell_format, encoder.schema
    count = int(np.clip(SAMPLE_CELLS // (len(schema.features) + schema.vector_values), LEAST_ROWS, SAMPLE_ROWS))
    table = _sample(blocks, list(dict.fromkeys([*encoder.columns, *data.targets.values()])), count, data)
    plain = {name: Cells.read(name, table[name], form) for name in table.column_names}
    order, targets = np.random.default_rng(data.seed).permutation(len(table)), Targets.read(plain, data)
    moved, versions = {name: cells.of_rows(order) for name, cells in plain.items()}, [with_crosses(plain, form)]
    for place in range(max(len(feature.raw_columns) for feature in schema.features)):
        versions.append(dict(moved))
        for made, names in form.derived.items():
            if set(names) <= plain.keys():
                parts = {name: (moved if index == place else plain)[name] for index, name in enumerate(names)}
                versions[-1][made] = with_crosses(parts, form)[made]
    groups, mean = plain[data.group].row_keys() if data.group else None, targets.truth.weights.mean() or 1
    truth = replace(targets.truth, weights=targets.truth.weights / mean, groups=groups)
    rows = [Rows.of(encoder.encode(columns), np.arange(len(table)), truth, bool(data.weight)) for columns in versions]
    return write_shard(folder / SHUFFLED, Rows.concatenate(rows))


def _sample(blocks: Sequence[StagedBlock], names: list[str], count: int, data: DataSettings) -> pa.Table:
    """In random order, but for the rows of a group to rank, which come together."""
    parts = []
    for block in blocks[:: -(-len(blocks) // SAMPLED_BLOCKS)]:
        rows = np.flatnonzero(block.roles() // 2 == SPLITS.index("valid"))
        units = block.cells(str(data.group)).row_keys() if data.ranks else block.row_numbers()
        rows = rows[shuffled_order(units[rows], data.seed)[:count]]
        parts.append((pa.table({name: block.cells(name).of_rows(rows).to_array() for name in names}), units[rows]))
    schema = max((table for table, _ in parts), key=len).schema
    tables, keys = zip(*(part for part in parts if part[0].schema == schema), strict=True)
    return pa.concat_tables(tables).take(shuffled_order(np.concatenate(keys), data.seed)[:count])


def versions_of(stored: Rows, count: int) -> list[Rows]:
    """The first rows of each."""
    size = int(stored.row.max()) + 1
    return [stored[start : start + min(count, size)] for start in range(0, len(stored), size)]


def with_shuffled(versions: Sequence[Rows], schema: Schema, column: str | None) -> Rows:
    plain = versions[0]
    ids, values, lists = plain.ids.copy(), plain.values.copy(), list(plain.lists)
    for field, feature in enumerate(schema.features):
        if column in feature.raw_columns:
            moved = versions[1 + feature.raw_columns.index(column)]
            if feature.kind == "list":
                lists[schema.lists.index(field)] = moved.lists[schema.lists.index(field)]
            else:
                ids[:, schema.singles.index(field)] = moved.ids[:, schema.singles.index(field)]
            if field in schema.value_places:
                values[:, schema.value_places[field]] = moved.values[:, schema.value_places[field]]
    return replace(plain, ids=ids, values=values, lists=lists)
