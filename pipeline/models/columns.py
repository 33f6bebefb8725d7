"""What a tower knows of the data. Without torch, which data tasks never import."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.errors import did_you_mean


class Column(NamedTuple):
    """Where a field comes from. One column may give two fields."""

    name: str
    is_list: bool


def columns_of(names: Sequence[str], list_fields: int) -> list[Column]:
    """List fields come first."""
    return [Column(name, index < list_fields) for index, name in enumerate(names)]


def paired_fields(pairs: Sequence[Sequence[str]], columns: Sequence[Column]) -> list[tuple[int, int]]:
    """Each [target, other] of column names as fields. A column's first field is that of its ids."""
    names = [column.name for column in columns]
    for name in (name for pair in pairs for name in pair if name not in names):
        raise ValueError(f"pairs names {name!r}, which is no column with a field.{did_you_mean(name, names)}")
    for target in (target for target, _ in pairs if columns[names.index(target)].is_list):
        raise ValueError(f"pairs has the list {target!r} first in a pair, where the target's one id belongs.")
    return [(names.index(target), names.index(other)) for target, other in pairs]
