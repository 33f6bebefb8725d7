"""What cells do not say about themselves. A model stores it, so that scoring reads cells as training did."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from pipeline.settings.data import MAX_LIST_LENGTH, cross_name, intersection_names

# Types whose values other files spell in another way.
type SourceType = Literal["float32", "float64", "decimal", "uuid", "bytes"]
# Times without a zone, and times in another zone than UTC.
type Zoning = Literal["naive", "local"]


@dataclass(frozen=True)
class CellFormat:
    lists: Sequence[str] = ()
    sequences: Sequence[str] = ()
    sequence_length: int = MAX_LIST_LENGTH
    list_separator: str = "|"
    time_format: str | None = None
    time_zone: str | None = None
    # Partitions of whole numbers, such as hour=05, which other readers give as 5.
    padded: Sequence[str] = ()
    crosses: Sequence[Sequence[str]] = ()
    intersections: Sequence[Sequence[str]] = ()
    # What training had, by column.
    source_types: Mapping[str, SourceType] = field(default_factory=dict)
    zonings: Mapping[str, Zoning] = field(default_factory=dict)
    # The model format that these rules came with. Vocabularies hold only keys, so a model keeps its rules for good.
    revision: int = 3
    vectors: Sequence[str] = ()
    # Columns of one vocabulary.
    shared: Sequence[Sequence[str]] = ()

    @property
    def reads_exponents(self) -> bool:
        """Whether 1.2345678E7 is the id 12345678."""
        return self.revision >= 2

    @property
    def is_canonical(self) -> bool:
        """Whether a value means the same in every type and spelling."""
        return self.revision >= 3

    @cached_property
    def derived(self) -> dict[str, Sequence[str]]:
        """The columns that are made of others, with those others."""
        shared = {name: pair for pair in self.intersections for name in intersection_names(*pair)}
        return {cross_name(names): names for names in self.crosses} | shared

    @cached_property
    def _with_items(self) -> set[str]:
        raw = {*self.lists, *self.sequences}
        crosses = {cross_name(names) for names in self.crosses if raw.intersection(names)}
        return raw | crosses | {intersection_names(*pair)[0] for pair in self.intersections}

    def has_items(self, column: str) -> bool:
        return column in self._with_items

    def sharing(self, column: str) -> Sequence[str]:
        """The columns of its vocabulary, itself among them."""
        return next((names for names in self.shared if column in names), [column])

    def raw_columns(self, columns: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(raw for name in columns for raw in self.derived.get(name, [name])))
