"""Mergeable summaries of raw rows, from which the schema is inferred and encoders are fitted."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.data.splits import SplitRule, shuffle_keys
from pipeline.data.values import Cells, is_supported
from pipeline.settings import DataSettings

SAMPLE_SIZE = 2**14


@dataclass
class KeyCounts:
    """Exact until there are more than twice `capacity` keys; then the rarest are forgotten."""

    capacity: int
    pieces: list[tuple[NDArray[np.int64], NDArray[np.int64]]] = field(default_factory=list)

    def merge(self, other: "KeyCounts") -> None:
        self.pieces += other.pieces
        sizes = [len(keys) for keys, _ in self.pieces]
        # Merging only once the new pieces outweigh the first keeps the total work near linear.
        if len(sizes) > 1 and sum(sizes[1:]) >= sizes[0]:
            self.pieces = [self.most_frequent(2 * self.capacity)]

    def most_frequent(self, limit: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Ascending keys and their counts."""
        keys, counts = (np.concatenate(column) for column in zip(*self.pieces, strict=True))
        keys, positions = np.unique(keys, return_inverse=True)
        counts = np.bincount(positions, counts).astype(np.int64)
        if len(keys) > limit:
            kept = np.sort(np.argsort(-counts, kind="stable")[:limit])
            keys, counts = keys[kept], counts[kept]
        return keys, counts


@dataclass
class ColumnProfile:
    """One column over training rows."""

    counts: KeyCounts
    unsupported_type: str | None = None
    # The first cell of text that is no number, and how many there are.
    non_number: str | None = None
    non_numbers: int = 0
    has_fractions: bool = False
    # Counting is skipped where a block looks numeric.
    is_fully_counted: bool = True
    numbers_present: int = 0
    # [shuffle key, number] for the numbers with the smallest keys: a uniform sample.
    sample: NDArray[np.float64] = field(default_factory=lambda: np.empty((0, 2)))

    def merge(self, other: "ColumnProfile") -> None:
        self.counts.merge(other.counts)
        self.unsupported_type = self.unsupported_type or other.unsupported_type
        self.non_number = self.non_number or other.non_number
        self.non_numbers += other.non_numbers
        self.has_fractions |= other.has_fractions
        self.is_fully_counted &= other.is_fully_counted
        self.numbers_present += other.numbers_present
        self.sample = _smallest(np.concatenate([self.sample, other.sample]))


@dataclass
class Profile:
    # Rows by split and label, as the label was written: 1, 0 or -1.
    labels: Counter[tuple[str, int]] = field(default_factory=Counter)
    columns: dict[str, ColumnProfile] = field(default_factory=dict)

    def merge(self, other: "Profile") -> None:
        self.labels += other.labels
        for name, column in other.columns.items():
            if name in self.columns:
                self.columns[name].merge(column)
            else:
                self.columns[name] = column

    def rows(self, split: str) -> int:
        return sum(self.labels[split, label] for label in (-1, 0, 1))

    def clicks(self, split: str) -> int:
        return self.labels[split, 1]


def profile_block(rows: NDArray[np.int64], table: pa.Table, rule: SplitRule, data: DataSettings) -> Profile:
    profile, masks = Profile(), rule.masks(rows)
    labels = Cells(data.label_column, table[data.label_column]).labels()
    for split, mask in masks.items():
        profile.labels.update({(split, label): int((labels[mask] == label).sum()) for label in (-1, 0, 1)})
    if masks["train"].any():
        training = table.drop_columns(data.label_column).filter(masks["train"])
        profile.columns = dict(_profile_columns(training, shuffle_keys(rows[masks["train"]], data.seed), data))
    return profile


def _profile_columns(
    table: pa.Table, sample_keys: NDArray[np.float64], data: DataSettings
) -> Iterator[tuple[str, ColumnProfile]]:
    for name, values in zip(table.column_names, table.columns, strict=True):
        column = ColumnProfile(KeyCounts(data.max_vocabulary))
        if is_supported(values.type) or name in data.categorical + data.numeric:
            _observe(column, Cells(name, values), sample_keys, data)
        else:
            column.unsupported_type = str(values.type)
        yield name, column


def _observe(column: ColumnProfile, cells: Cells, sample_keys: NDArray[np.float64], data: DataSettings) -> None:
    must_be_numeric = cells.name in data.numeric
    if cells.name not in data.categorical:
        if must_be_numeric:
            numbers = cells.numbers()
        else:
            numbers, column.non_number, column.non_numbers = cells.numbers_and_text()
        present = np.column_stack([sample_keys, numbers])[~np.isnan(numbers)]
        column.has_fractions = bool((present[:, 1] != np.floor(present[:, 1])).any())
        column.numbers_present, column.sample = len(present), _smallest(present)
    if must_be_numeric or (column.has_fractions and not column.non_numbers):
        column.is_fully_counted = False
    else:
        column.counts.pieces.append(np.unique(cells.keys(), return_counts=True))


def _smallest(sample: NDArray[np.float64]) -> NDArray[np.float64]:
    if len(sample) <= SAMPLE_SIZE:
        return sample
    return sample[np.argpartition(sample[:, 0], SAMPLE_SIZE)[:SAMPLE_SIZE]]
