"""From the rows that a batch finds in the tables to a tower's inputs. Training, scoring and the report all go by it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from pipeline.models.schema import Schema
from pipeline.models.tower import Items, Tower

# A table of more stays where it is, which may be in a file that many processes map.
STACKED_VALUES = 2**21


class FeatureEmbedding(nn.Module):
    """It holds no table: TorchRec looks rows up in training, and `LocalTables` elsewhere."""

    order: Tensor | None
    numbers: Tensor

    def __init__(self, schema: Schema, tower: Tower) -> None:
        super().__init__()
        self.schema, self.dim, self.itemised = schema, tower.embedding_dim, tower.itemised
        found = torch.tensor([*schema.lists, *schema.singles])
        self.register_buffer("order", None if found.diff().gt(0).all() else found.argsort(), persistent=False)
        self.register_buffer("numbers", torch.tensor(schema.numbers, dtype=torch.long), persistent=False)

    def forward(
        self, singles: Tensor, whole: Mapping[int, Tensor], lengths: Sequence[Tensor], numbers: Tensor
    ) -> tuple[Tensor, Tensor, *tuple[Items, ...]]:
        """The arguments of the tower's `forward`.

        `singles` is [rows, features of one id, dim], and `numbers` [rows, numeric features]. `whole` has the table
        row of every id of each list or itemised feature, and `lengths` the items in each row of each list.
        """
        rows, items, means = numbers.shape[0], {}, []
        for field, counts in zip(self.schema.lists, lengths, strict=True):
            vectors = whole[field][:, : self.itemised.get(field, self.dim)]
            items[field] = Items(vectors, torch.repeat_interleave(counts.long(), output_size=vectors.shape[0]))
            means.append((items[field].total(vectors[:, : self.dim], rows) / counts[:, None])[:, None])
        for field in self.itemised.keys() - items.keys():
            items[field] = Items(whole[field][:, : self.itemised[field]], torch.arange(rows, device=numbers.device))
        embeddings = torch.cat([*means, singles], dim=1) if means else singles
        if self.order is not None:
            embeddings = embeddings.index_select(1, self.order)
        values = numbers.new_ones(rows, len(self.schema.features)).index_copy_(1, self.numbers, numbers)
        return embeddings, values, *(items[field] for field in self.itemised)


class LocalTables(nn.Module):
    """A tower's tables in one process. The small ones are stacked, so that a batch's ids in them are one look-up."""

    stacked: Tensor
    offsets: Tensor
    is_stacked: Tensor

    def __init__(self, schema: Schema, tower: Tower, weights: Iterable[Tensor]) -> None:
        """`weights` are in the order of the schema's tables."""
        super().__init__()
        self.embedding, dim = FeatureEmbedding(schema, tower), tower.embedding_dim
        tables = dict(zip(schema.tables, weights, strict=True))
        small = {table: weight[:, :dim] for table, weight in tables.items() if weight.numel() <= STACKED_VALUES}
        # The first row stands in for those of the large tables.
        self.register_buffer("stacked", torch.cat([torch.zeros(1, dim), *small.values()]))
        starts = dict(zip(small, accumulate([1, *map(len, small.values())]), strict=False))
        singles = [schema.features[field].table for field in schema.singles]
        self.register_buffer("offsets", torch.tensor([starts.get(table, 0) for table in singles], dtype=torch.long))
        self.register_buffer("is_stacked", self.offsets > 0)
        self.large = {place: tables[table] for place, table in enumerate(singles) if table not in small}
        self.whole = {field: tables[schema.features[field].table] for field in {*schema.lists, *tower.itemised}}

    def forward(
        self, ids: Tensor, items: Sequence[Tensor], lengths: Sequence[Tensor], numbers: Tensor
    ) -> tuple[Tensor, Tensor, *tuple[Items, ...]]:
        """`ids` is [rows, features of one id]. `items` has the ids of each list, end to end."""
        schema = self.embedding.schema
        listed = dict(zip(schema.lists, items, strict=True))
        whole = {
            field: torch.embedding(table, listed[field] if field in listed else ids[:, schema.singles.index(field)])
            for field, table in self.whole.items()
        }
        singles = torch.embedding(self.stacked, (ids * self.is_stacked if self.large else ids) + self.offsets)
        for place, table in self.large.items():
            singles[:, place] = torch.embedding(table, ids[:, place])[:, : self.embedding.dim]
        return self.embedding(singles, whole, lengths, numbers)
