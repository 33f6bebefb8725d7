"""What the pipeline asks of a model."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from pipeline.models import segments
from pipeline.models.layers import Logit
from pipeline.models.schema import Schema, Table

# The constructor arguments that come from the data, and are no settings.
FROM_DATA = ("fields", "columns", "tables", "labels")
# A projection counts this many times `init_std`, so that Adam moves it at about the pace of the tower's tables.
PROJECTION_GAIN = 30


class Bounds:
    """Limits on a constructor argument. Settings are checked against them, by pydantic's protocol."""

    def __init__(self, **limits: float) -> None:
        self.limits = limits

    def __get_pydantic_core_schema__(self, source: type, handler: Callable[[type], dict]) -> dict:
        return {**handler(source), **self.limits}


Size = Annotated[int, Bounds(ge=1)]
Sizes = Annotated[list[Size], Bounds(min_length=1)]
Positive = Annotated[float, Bounds(gt=0)]
Rate = Annotated[float, Bounds(ge=0, lt=1)]
Pairs = Annotated[list[Annotated[list[str], Bounds(min_length=2, max_length=2)]], Bounds(min_length=1)]


class Items(NamedTuple):
    """One field's ids in a batch, in order and without padding."""

    # [ids, the table's width]
    vectors: Tensor
    # [ids]: the row of the batch that each is in.
    owners: Tensor

    def total(self, terms: Tensor, rows: int) -> Tensor:
        """[ids, width] -> [rows, width]"""
        return segments.total(terms.to(self.vectors.dtype), self.owners, rows)

    def spread(self, rows: Tensor) -> Tensor:
        """[rows, width] -> [ids, width]"""
        return segments.gather(rows, self.owners)


class Tower(nn.Module):
    """Maps one table row per field to a logit. The pipeline owns, shards and trains the tables.

    A subclass's constructor takes its settings and, if it wants them, `fields` (their number), `columns` (a Column
    for each) and `tables` (the number of each one's table). It raises ValueError for data that it does not suit.
    One that takes `labels`, their number, gives [rows, labels] for several. Any other is copied for each.
    """

    def __init__(self, embedding_dim: int, init_std: float) -> None:
        super().__init__()
        self.embedding_dim = embedding_dim
        self.init_std = init_std
        # The fields that `forward` also gets as Items, in this order, each with its table's width: at least `dim`.
        self.itemised: dict[int, int] = {}
        # From each vector to an embedding. The pipeline applies them.
        self.vector_projections = nn.ParameterList()

    def table_dim(self, field: int) -> int:
        return self.itemised.get(field, self.embedding_dim)

    def table_dims(self, schema: Schema) -> dict[Table, int]:
        return {table: max(map(self.table_dim, fields)) for table, fields in schema.tables.items()}

    def forward(self, embeddings: Tensor, values: Tensor, *items: Items) -> Tensor:
        """embeddings [rows, fields, dim], values [rows, fields] -> logits [rows].

        A list's embedding is its items' mean. A numeric field's value is in (0, 1]; any other field's is 1.
        """
        raise NotImplementedError

    def suit_to_data(self, spread: float, numbers: Sequence[int]) -> None:
        """Scales the first weights. `numbers` are the numeric fields.

        With `spread` near 0, clicks are too few to unlearn random first logits.
        """
        for layer in self.modules():
            if isinstance(layer, Logit):
                layer.weight.data *= spread
                layer.bias.data *= spread

    def snapshot(self) -> dict[str, list[float]]:
        """A few numbers about the weights, which are recorded after each epoch."""
        return {}


def tower_class(target: str) -> type[Tower]:
    found = pkgutil.resolve_name(target)
    if not (isinstance(found, type) and issubclass(found, Tower)):
        raise ValueError(f"{target} is not a subclass of {Tower.__module__}.Tower")
    return found


class PerLabel(Tower):
    """A tower for each label. Each has its own columns of the tables, unless it lays them out itself."""

    def __init__(self, towers: Sequence[Tower]) -> None:
        first = towers[0]
        super().__init__(first.embedding_dim * (1 if first.itemised else len(towers)), first.init_std)
        self.towers, self.itemised = nn.ModuleList(towers), first.itemised

    def forward(self, embeddings: Tensor, values: Tensor, *items: Items) -> Tensor:
        parts = [embeddings] * len(self.towers) if items else embeddings.chunk(len(self.towers), dim=2)
        return torch.stack(
            [tower(own.contiguous(), values, *items) for tower, own in zip(self.towers, parts, strict=True)], dim=1
        )


def build_tower(settings: Mapping[str, Any], schema: Schema, labels: int = 1) -> Tower:
    arguments, tables = dict(settings), [feature.table.number for feature in schema.features]
    kind: Callable[..., Tower] = tower_class(arguments.pop("_target_"))
    offered = zip(FROM_DATA, (len(tables), schema.columns, tables, labels), strict=True)
    arguments |= {key: value for key, value in offered if key in inspect.signature(kind).parameters}
    is_whole = labels == 1 or "labels" in arguments
    tower = kind(**arguments) if is_whole else PerLabel([kind(**arguments) for _ in range(labels)])
    for field in schema.vectors:
        weights = torch.randn(schema.features[field].length, tower.embedding_dim)
        tower.vector_projections.append(weights / PROJECTION_GAIN)
    return tower
