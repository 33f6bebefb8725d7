"""From the rows that a batch finds in the tables to a tower's inputs. Training, scoring and the report all go by it."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from pipeline.models.schema import Schema
from pipeline.models.tower import PROJECTION_GAIN, Items, Tower

# A table of more stays where it is, which may be in a file that many processes map.
STACKED_VALUES = 2**21


class FeatureEmbedding(nn.Module):
    """It holds no table: TorchRec looks rows up in training, and `LocalTables` elsewhere."""

    order: Tensor | None
    value_places: Tensor
    vectors: Tensor

    def __init__(self, schema: Schema, tower: Tower) -> None:
        super().__init__()
        self.schema, self.dim, self.itemised = schema, tower.embedding_dim, tower.itemised
        self.projections = tower.vector_projections
        self.scale = PROJECTION_GAIN * tower.init_std
        found = torch.tensor([*schema.lists, *schema.unpooled, *schema.pooled])
        self.register_buffer("order", None if found.diff().gt(0).all() else found.argsort(), persistent=False)
        # Each field's place among a 1 and the numbers.
        places = torch.zeros(len(schema.features), dtype=torch.long)
        places[schema.numbers] = 1 + torch.arange(len(schema.numbers))
        self.register_buffer("value_places", places, persistent=False)
        self.register_buffer("vectors", torch.tensor(schema.vectors, dtype=torch.long), persistent=False)

    @property
    def whole_fields(self) -> list[int]:
        return sorted({*self.schema.lists, *self.schema.unpooled, *self.itemised})

    def forward(
        self, pooled: Tensor, whole: Mapping[int, Tensor], lengths: Sequence[Tensor], numbers: Tensor
    ) -> tuple[Tensor, Tensor, *tuple[Items, ...]]:
        """The arguments of the tower's `forward`.

        `pooled` is [rows, pooled features, dim], and `numbers` [rows, the schema's values]. `whole` has the table
        row of every id of each of `whole_fields`, and `lengths` the items in each row of each list.
        """
        schema, rows, items, parts = self.schema, numbers.shape[0], {}, []
        for field, counts in zip(schema.lists, lengths, strict=True):
            vectors = whole[field][:, : self.itemised.get(field, self.dim)]
            items[field] = Items(vectors, torch.repeat_interleave(counts.long(), output_size=vectors.shape[0]))
            parts.append((items[field].total(vectors[:, : self.dim], rows) / counts[:, None])[:, None])
        for field in self.itemised.keys() - items.keys():
            items[field] = Items(whole[field][:, : self.itemised[field]], torch.arange(rows, device=numbers.device))
        parts += [whole[field][:, None, : self.dim] for field in schema.unpooled]
        embeddings = torch.cat([*parts, pooled], dim=1) if parts else pooled
        if self.order is not None:
            embeddings = embeddings.index_select(1, self.order)
        if schema.vectors:
            pairs = zip(schema.vectors, self.projections, strict=True)
            terms = [
                numbers[:, schema.value_places[field]] @ weight * (self.scale / len(weight) ** 0.5)
                for field, weight in pairs
            ]
            embeddings = embeddings.index_add(1, self.vectors, torch.stack(terms, dim=1))
        values = nn.functional.pad(numbers, (1, 0), value=1.0).index_select(1, self.value_places)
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
        singles = [schema.features[field].table for field in schema.pooled]
        self.register_buffer("offsets", torch.tensor([starts.get(table, 0) for table in singles], dtype=torch.long))
        self.register_buffer("is_stacked", self.offsets > 0)
        self.large = {place: tables[table] for place, table in enumerate(singles) if table not in small}
        self.whole = {field: tables[schema.features[field].table] for field in self.embedding.whole_fields}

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
        ids = ids[:, list(map(schema.singles.index, schema.pooled))] if schema.unpooled else ids
        singles = torch.embedding(self.stacked, (ids * self.is_stacked if self.large else ids) + self.offsets)
        for place, table in self.large.items():
            singles[:, place] = torch.embedding(table, ids[:, place])[:, : self.embedding.dim]
        return self.embedding(singles, whole, lengths, numbers)
