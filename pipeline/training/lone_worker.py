"""Steps of a worker that has every table whole, on a CPU.

It has no ids or rows to exchange, and no copy to overlap with a step. TorchRec's train pipeline would still do both.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.embedding_types import KJTList

from pipeline.models.schema import Table
from pipeline.training.batches import Batch, feature_name
from pipeline.training.network import ADAGRAD_EPS, Network


class _Lookup:
    """A sharded collection's `compute`, without the `input_dist` before it and the `output_dist` after."""

    def __init__(self, collection: Any) -> None:
        self._collection, self._context, self.keys = collection, collection.create_context(), list[str]()

    def __call__(self, ids: KeyedJaggedTensor) -> Tensor:
        if not self.keys:
            # One real exchange fills the context in, and shows the order that the kernels want.
            [exchanged] = self._collection.input_dist(self._context, ids).wait().wait()
            self.keys = exchanged.keys()
        if ids.keys() != self.keys:
            ids = ids.permute(list(map(ids.keys().index, self.keys)))
        [rows] = self._collection.compute(self._context, KJTList([ids]))
        return rows


class _ListTable:
    """Read and updated in place: fbgemm's CPU Adagrad for unpooled ids takes ten times as long."""

    def __init__(self, keys: list[str], weights: Tensor, sums: Tensor, learning_rate: float) -> None:
        self._keys, self._weights, self._sums, self._learning_rate = keys, weights, sums, learning_rate

    def look_up(self, ids: Mapping[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        """Each field's ids are distinct, but fields may have some in common."""
        own = [ids[key].values() for key in self._keys]
        self._ids, places = torch.cat(own).long().unique(return_inverse=True) if own[1:] else (own[0].long(), None)
        self._rows = self._weights.index_select(0, self._ids).requires_grad_()
        parts = [self._rows] if places is None else self._rows.index_select(0, places).split(list(map(len, own)))
        return {
            key: JaggedTensor(part, lengths=ids[key].lengths()) for key, part in zip(self._keys, parts, strict=True)
        }

    @torch.no_grad()
    def step(self) -> None:
        if (gradient := self._rows.grad) is not None:
            sums = self._sums.index_select(0, self._ids).addcmul_(gradient, gradient)
            self._sums.index_copy_(0, self._ids, sums)
            self._rows.addcdiv_(gradient, sums.sqrt_().add_(ADAGRAD_EPS), value=-self._learning_rate)
            self._weights.index_copy_(0, self._ids, self._rows)


class LoneWorker:
    def __init__(
        self,
        network: Network,
        optimizer: torch.optim.Optimizer,
        tables: Sequence[tuple[Table, Any, Any]],
        learning_rate: float,
    ) -> None:
        """`tables` come with their weights and Adagrad's sums."""
        self._network, self._optimizer, schema = network, optimizer, network.schema
        self._tables = None if network.tables is None else _Lookup(network.tables)
        self._lists = [
            _ListTable(
                list(map(feature_name, schema.tables[table])),
                weights.local_tensor(),
                sums.local_tensor(),
                learning_rate,
            )
            for table, weights, sums in tables
            if not set(schema.tables[table]).isdisjoint(schema.lists)
        ]
        self._widths = {feature_name(field): network.widths[one.table] for field, one in enumerate(schema.features)}

    def run(self, batches: Iterable[Batch]) -> Iterator[Tensor]:
        for batch in batches:
            loss, output = self._network.head(self._items(batch.items), self._singles(batch.ids), batch)
            if self._network.training:
                self._optimizer.zero_grad()
                loss.backward()
                self._optimizer.step()
                for table in self._lists:
                    table.step()
            yield output

    def _items(self, ids: KeyedJaggedTensor | None) -> dict[str, JaggedTensor] | None:
        if ids is None:
            return None
        return {key: rows for table in self._lists for key, rows in table.look_up(ids.to_dict()).items()}

    def _singles(self, ids: KeyedJaggedTensor | None) -> KeyedTensor | None:
        if ids is None or self._tables is None:
            return None
        rows, keys = self._tables(ids), self._tables.keys
        return KeyedTensor(keys, list(map(self._widths.__getitem__, keys)), rows)
