"""From a stream of prepared rows to TorchRec batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from pipeline.dataset.manifest import Prepared
from pipeline.dataset.rows import Rows, unpack_items
from pipeline.training.table_rows import TableRows


@dataclass
class Batch(Pipelineable):
    """Ids are padded with empty bags to the size that all workers share. The rest holds real rows only."""

    numbers: Tensor
    labels: Tensor
    weights: Tensor
    # Of the pooled fields, if there are any; `shares` of L2 are [rows, those fields].
    ids: KeyedJaggedTensor | None
    shares: Tensor
    # Of the lists and then the unpooled fields, if there are any: each one's distinct ids, and their shares of L2.
    items: KeyedJaggedTensor | None = None
    item_shares: Tensor | None = None
    # [2, items]: each item's place among its field's distinct ids, and the order that sorts a field's places.
    item_places: Tensor | None = None
    # How many items each row has, as [lists, rows]; and each field.
    item_lengths: Tensor | None = None
    item_totals: Sequence[int] = ()
    # To rank: each row's group, numbered from 0.
    groups: Tensor | None = None

    def to(self, device: torch.device, non_blocking: bool = False) -> Batch:
        return self._map(lambda part: part.to(device, non_blocking=non_blocking))

    def record_stream(self, stream: torch.Stream) -> None:
        self._map(lambda part: part.record_stream(stream))

    def pin_memory(self) -> Batch:
        return self._map(lambda part: part.pin_memory())

    def _map(self, function: Callable[[Any], Any]) -> Batch:
        parts = {name: part for name, part in vars(self).items() if isinstance(part, Tensor | KeyedJaggedTensor)}
        return replace(self, **{name: function(part) for name, part in parts.items()})


def feature_name(field: int) -> str:
    return f"field{field}"


def collate(prepared: Prepared, table_rows: TableRows, rows: Rows, size: int) -> Batch:
    """An amount becomes what a tower is to give: its distance from the mean, in units of its scale."""
    schema, labels, weights = prepared.feature_schema, rows.label, rows.weights
    if (is_amount := np.array([label.objective == "regression" for label in prepared.labels])).any():
        labels = (labels - is_amount * prepared.base_logit) / [label.scale for label in prepared.labels]
    if rows.trials is not None:
        weights = (weights * rows.trials / prepared.trials_per_row).astype(np.float32)
    pooled, unpooled = rows.ids, list(map(schema.singles.index, schema.unpooled))
    pooled = np.delete(pooled, unpooled, axis=1) if unpooled else pooled
    ones = np.ones(pooled.T.shape, np.int32)
    batch = Batch(
        torch.tensor(rows.values),
        torch.from_numpy(labels.astype(np.float32)),
        torch.tensor(weights),
        _jagged(schema.pooled, pooled.T.flatten(), ones, size) if schema.pooled else None,
        table_rows.shares(pooled, schema.pooled),
    )
    if prepared.task.ranks:
        groups = np.empty(0, np.int64) if rows.group is None else rows.group
        batch.groups = torch.from_numpy(np.unique(groups, return_inverse=True)[1])
    if schema.lists:
        alone = ((rows.ids[:, place], np.ones(len(rows), np.int32)) for place in unpooled)
        items, lengths = zip(*map(unpack_items, rows.lists), *alone, strict=True)
        _add_items(batch, [*schema.lists, *schema.unpooled], items, table_rows, size)
        batch.item_lengths = torch.from_numpy(np.stack(lengths[: len(schema.lists)]))
    return batch


def _add_items(batch: Batch, fields: list[int], items: Sequence[NDArray], table_rows: TableRows, size: int) -> None:
    """Histories repeat their popular ids, and each id that is sent costs its exchange and its update."""
    encoded = [pa.array(ids).dictionary_encode() for ids in items]
    distinct, places = [one.dictionary.to_numpy() for one in encoded], [one.indices.to_numpy() for one in encoded]
    # Any bags would do. A GPU works on even ones at once.
    lengths = np.diff(np.outer(list(map(len, distinct)), np.arange(size + 1)) // size)
    batch.items = _jagged(fields, np.concatenate(distinct), lengths, size)
    batch.item_shares = torch.cat(
        [
            table_rows.shares(ids, field) * torch.from_numpy(np.bincount(own).astype(np.float32))
            for field, ids, own in zip(fields, distinct, places, strict=True)
        ]
    )
    # numpy sorts 16-bit numbers in linear time.
    orders = [
        own.astype(np.min_scalar_type(len(ids))).argsort(kind="stable")
        for ids, own in zip(distinct, places, strict=True)
    ]
    batch.item_places = torch.from_numpy(np.stack([np.concatenate(places), np.concatenate(orders)]))
    batch.item_totals = list(map(len, items))


def _jagged(fields: Sequence[int], ids: NDArray, lengths: NDArray, size: int) -> KeyedJaggedTensor:
    padded = np.zeros((len(lengths), size), np.int32)
    padded[:, : lengths.shape[1]] = lengths
    return KeyedJaggedTensor(
        list(map(feature_name, fields)),
        torch.from_numpy(ids),
        lengths=torch.from_numpy(padded.ravel()),
        stride=size,
        length_per_key=lengths.sum(axis=1).tolist(),
    )


class RowStream:
    """Hands out exact numbers of rows, however the source has cut them into blocks."""

    def __init__(self, blocks: Iterator[Rows], empty: Rows) -> None:
        self._blocks = blocks
        self._buffer = empty

    def take(self, count: int) -> Rows:
        parts = []
        while count > len(self._buffer):
            if len(self._buffer):
                parts.append(self._buffer)
                count -= len(self._buffer)
            block = next(self._blocks, None)
            if block is None:
                raise RuntimeError("The prepared shards hold fewer rows than their manifest lists.")
            self._buffer = block
        taken, self._buffer = self._buffer[:count], self._buffer[count:]
        return Rows.concatenate([*parts, taken]) if parts else taken


class GroupStream(RowStream):
    """Hands out the groups that end within the next so many rows."""

    _place = 0

    def take(self, count: int) -> Rows:
        self._place, parts = self._place + count, []
        while True:
            stop = 0 if self._buffer.place is None else int(self._buffer.place.searchsorted(self._place))
            parts += [self._buffer[:stop]] if stop else []
            self._buffer = self._buffer[stop:]
            if len(self._buffer) or (block := next(self._blocks, None)) is None:
                return Rows.concatenate(parts) if parts else self._buffer[:0]
            self._buffer = block
