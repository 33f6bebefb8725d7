"""A model's features and tables. Without torch, which data tasks never import."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from pipeline.errors import did_you_mean

type FeatureKind = Literal["id", "number", "vector", "list"]


class Column(NamedTuple):
    """What a tower knows of a feature. One column may give two fields."""

    name: str
    is_list: bool


@dataclass(frozen=True)
class Table:
    """Each tower has its own weights for it, as wide as that tower asks."""

    number: int
    rows: int

    @property
    def name(self) -> str:
        """Not a column's, which can hold anything."""
        return f"field{self.number}"


@dataclass(frozen=True)
class Feature:
    column: str
    # One id; one id and a number that scales its row; one id and a vector whose projection is added to its row; or
    # any number of ids, whose rows are averaged.
    kind: FeatureKind
    table: Table
    # Whether its table's first row serves the ids that have none of their own.
    has_unseen_row: bool = False
    # Of a past rate or count: the columns of its ids, and its value where one of those has no past.
    past_of: tuple[str, ...] = ()
    without_past: float | None = None
    # Of a vector.
    length: int = 0
    # Of a cross or an intersection: its raw columns.
    made_of: tuple[str, ...] = ()

    @property
    def raw_columns(self) -> tuple[str, ...]:
        return self.made_of or (self.column,)


@dataclass(frozen=True)
class Schema:
    """A feature's index is its field in a tower. A batch holds the features of each kind in this order."""

    features: Sequence[Feature]

    @cached_property
    def singles(self) -> list[int]:
        return self._of_kind("id", "number", "vector")

    @cached_property
    def pooled(self) -> list[int]:
        """The singles that are looked up together. Any other shares a list's table, and is looked up as an item."""
        listed = {self.features[field].table for field in self.lists}
        return [field for field in self.singles if self.features[field].table not in listed]

    @cached_property
    def unpooled(self) -> list[int]:
        return sorted({*self.singles} - {*self.pooled})

    @cached_property
    def vectors(self) -> list[int]:
        return self._of_kind("vector")

    @cached_property
    def value_places(self) -> dict[int, slice]:
        """Each field's columns among a row's values: first the numbers, and then the vectors."""
        widths = dict.fromkeys(self.numbers, 1) | {field: self.features[field].length for field in self.vectors}
        bounds = pairwise(accumulate(widths.values(), initial=0))
        return {field: slice(*pair) for field, pair in zip(widths, bounds, strict=True)}

    @cached_property
    def value_count(self) -> int:
        return max((place.stop for place in self.value_places.values()), default=0)

    @property
    def vector_values(self) -> int:
        return self.value_count - len(self.numbers)

    @cached_property
    def numbers(self) -> list[int]:
        return self._of_kind("number")

    @cached_property
    def lists(self) -> list[int]:
        return self._of_kind("list")

    @cached_property
    def tables(self) -> dict[Table, list[int]]:
        """In the order of their numbers, each with the fields that look rows up in it."""
        fields = defaultdict(list)
        for field, feature in sorted(enumerate(self.features), key=lambda pair: pair[1].table.number):
            fields[feature.table].append(field)
        return dict(fields)

    @property
    def table_rows(self) -> list[int]:
        return [table.rows for table in self.tables]

    @property
    def columns(self) -> list[Column]:
        return [Column(feature.column, feature.kind == "list") for feature in self.features]

    @property
    def raw_columns(self) -> list[str]:
        return list(dict.fromkeys(name for feature in self.features for name in feature.raw_columns))

    def _of_kind(self, *kinds: str) -> list[int]:
        return [field for field, feature in enumerate(self.features) if feature.kind in kinds]


def paired_fields(pairs: Sequence[Sequence[str]], columns: Sequence[Column]) -> list[tuple[int, int]]:
    """Each [target, other] of column names as fields. A column's first field is that of its ids."""
    names = [column.name for column in columns]
    for name in (name for pair in pairs for name in pair if name not in names):
        raise ValueError(f"pairs names {name!r}, which is no column with a field.{did_you_mean(name, names)}")
    for target in (target for target, _ in pairs if columns[names.index(target)].is_list):
        raise ValueError(f"pairs has the list {target!r} first in a pair, where the target's one id belongs.")
    return [(names.index(target), names.index(other)) for target, other in pairs]
