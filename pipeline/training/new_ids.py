"""Ids that a tower has not met: how it learns to score them, and how their own table rows start."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from pipeline.dataset.rows import Rows
from pipeline.dataset.splits import UNSEEN_STREAM, uniform
from pipeline.features.fields import UNSEEN_ROW
from pipeline.models.schema import Schema, Table

if TYPE_CHECKING:
    from pipeline.training.engine import Engine

SAMPLE_ROWS = 2**10


def with_unseen_ids(rows: Rows, schema: Schema, rate: float, seed: int, epoch: int) -> Rows:
    """Hides `rate` of each vocabulary's ids, with their pasts, at most one in a row: so unseen ids are learned."""
    places = np.flatnonzero([schema.features[field].has_unseen_row for field in schema.singles])
    if not (rate and len(places)):
        return rows
    drawn = (uniform(rows.row, seed, UNSEEN_STREAM, epoch) * max(1 / rate, len(places))).astype(np.intp)
    ids, chosen = rows.ids.copy(), np.flatnonzero(drawn < len(places))
    ids[chosen, places[drawn[chosen]]] = UNSEEN_ROW
    values, hidden = rows.values.copy(), [schema.features[schema.singles[place]].column for place in places]
    for index, feature in enumerate(map(schema.features.__getitem__, schema.numbers)):
        if feature.past_of:
            values[chosen[np.isin(hidden, feature.past_of)[drawn[chosen]]], index] = feature.without_past
    return replace(rows, ids=ids, values=values)


@torch.no_grad()
def start_rows(engine: Engine, new_rows: Mapping[int, NDArray[np.int64]]) -> None:
    """Each starts as the row for unseen ids, which has scored its id so far. `new_rows` go by their table's number."""
    tables, dims = engine.tables(), engine.tower.table_dims(engine.network.schema)
    # From a sum of nothing, a row's first step is as long as any, however little its gradient says.
    floor = (
        least_median([_first_rows(sums, table, SAMPLE_ROWS, engine)[:, : dims[table]] for table, _, sums in tables]) / 2
    )
    for table, weights, sums in tables:
        rows = torch.tensor(new_rows.get(table.number, []), dtype=torch.long)
        if len(rows):
            unseen = _first_rows(weights, table, UNSEEN_ROW + 1, engine)[UNSEEN_ROW]
            _set_rows(weights, rows, unseen)
            _set_rows(sums, rows, torch.zeros_like(unseen))
        for shard in _shards(sums):
            shard.tensor.clamp_(min=floor)


def least_median(samples: list[Tensor]) -> float:
    """Without the sums of unused rows, which are nothing or at the last floor, and would let it decay away."""
    positive = [sums[sums > 0] for sums in samples if sums.any()]
    return min((sums[sums > sums.min()].median().item() for sums in positive if sums.max() > sums.min()), default=0.0)


def _shards(sharded: Any) -> list[Any]:
    return [] if sharded is None else sharded.local_shards()


def _first_rows(sharded: Any, table: Table, count: int, engine: Engine) -> Tensor:
    """Of a sharded table, on every worker."""
    rows = torch.zeros(min(count, table.rows), engine.network.widths[table], device=engine.device)
    for shard in _shards(sharded):
        row, column = shard.metadata.shard_offsets
        part = shard.tensor[: max(len(rows) - row, 0)]
        rows[row : row + len(part), column : column + part.shape[1]] = part
    dist.all_reduce(rows)
    return rows


def _set_rows(sharded: Any, rows: Tensor, value: Tensor) -> None:
    for shard in _shards(sharded):
        (row, column), (height, width) = shard.metadata.shard_offsets, shard.tensor.shape
        own = rows[(rows >= row) & (rows < row + height)] - row
        shard.tensor[own] = value[column : column + width].to(shard.tensor.device)
