"""Fitted maps from raw columns to table rows and values."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from safetensors.numpy import load, save
from upath import UPath

from pipeline.data.values import Cells
from pipeline.storage import read_json, write_json

UNSEEN_ROW = 0
# The smallest value that a numeric field takes: its logarithm must stay moderate.
VALUE_FLOOR = 0.001
QUANTILES = 1024


@dataclass(frozen=True)
class Categorical:
    """Row 0 serves rare and unseen ids. Each other row serves one key; missing is a key like any other."""

    name: str
    # Ascending; keys[i] has row i + 1.
    keys: NDArray[np.int64]
    # Training occurrences of each row.
    counts: NDArray[np.int64]

    def encode(self, cells: Cells) -> NDArray:
        # Searching for distinct keys in order spares a large vocabulary most cache misses.
        encoded = pa.array(cells.keys()).dictionary_encode()
        keys = encoded.dictionary.to_numpy()
        order = np.argsort(keys)
        slots = np.empty_like(order)
        slots[order] = np.searchsorted(self.keys, keys[order]).clip(max=len(self.keys) - 1)
        return np.where(self.keys[slots] == keys, slots + 1, UNSEEN_ROW)[encoded.indices.to_numpy()]


@dataclass(frozen=True)
class Numeric:
    """Row 1 serves numbers, scaled by their rank among training values. Row 0 serves missing cells.

    Ranks keep the order of zero, negative and huge inputs, and are positive, as a logarithm needs.
    """

    name: str
    # The rank map is linear between these ascending points, and flat outside them.
    knots: NDArray[np.float64]
    ranks: NDArray[np.float64]
    counts: NDArray[np.int64]

    @classmethod
    def fit(cls, name: str, sample: NDArray[np.float64], present: int, missing: int) -> "Numeric":
        ordered = np.sort(_squash(sample))
        knots = np.unique(ordered[np.linspace(0, len(ordered) - 1, QUANTILES).round().astype(int)])
        middle = (np.searchsorted(ordered, knots, "left") + np.searchsorted(ordered, knots, "right")) / 2
        ranks = VALUE_FLOOR + (1 - VALUE_FLOOR) * middle / len(ordered)
        return cls(name, knots, ranks, np.array([missing, present]))

    def encode(self, cells: Cells) -> tuple[NDArray, NDArray]:
        numbers = cells.numbers()
        is_present = ~np.isnan(numbers)
        values = np.where(is_present, np.interp(_squash(numbers), self.knots, self.ranks), 0.5)
        # A field that was never missing in training has learned nothing for that row.
        return is_present | (self.counts[0] == 0), values


def _squash(numbers: NDArray[np.float64]) -> NDArray[np.float64]:
    """Monotone, and small enough that no difference between two results overflows."""
    return np.arcsinh(numbers).clip(-1e3, 1e3)


@dataclass(frozen=True)
class Encoder:
    categorical: Sequence[Categorical]
    numeric: Sequence[Numeric]

    @property
    def fields(self) -> list[Categorical | Numeric]:
        """In the order that towers see them."""
        return [*self.categorical, *self.numeric]

    @property
    def columns(self) -> list[str]:
        return [field.name for field in self.fields]

    def encode(self, table: pa.Table) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        """Table rows [rows, fields] and values [rows, numeric fields]."""
        ids = np.empty((len(self.fields), table.num_rows), np.int32)
        values = np.empty((len(self.numeric), table.num_rows), np.float32)
        for index, field in enumerate(self.fields):
            cells = Cells(field.name, table[field.name])
            if isinstance(field, Categorical):
                ids[index] = field.encode(cells)
            else:
                ids[index], values[index - len(self.categorical)] = field.encode(cells)
        return np.ascontiguousarray(ids.T), np.ascontiguousarray(values.T)

    def save(self, folder: UPath) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        for index, field in enumerate(self.fields):
            arrays = {key: value for key, value in vars(field).items() if key != "name"}
            (folder / f"field-{index}.safetensors").write_bytes(save(arrays))
        names = {kind: [field.name for field in fields] for kind, fields in vars(self).items()}
        write_json(folder / "fields.json", names)

    @staticmethod
    def saved_columns(folder: UPath) -> list[str]:
        names = read_json(folder / "fields.json")
        return names["categorical"] + names["numeric"]

    @classmethod
    def load(cls, folder: UPath) -> "Encoder":
        names = read_json(folder / "fields.json")
        count = len(cls.saved_columns(folder))
        arrays = (load((folder / f"field-{index}.safetensors").read_bytes()) for index in range(count))
        return cls(
            [Categorical(name, **next(arrays)) for name in names["categorical"]],
            [Numeric(name, **next(arrays)) for name in names["numeric"]],
        )
