"""Each id's click rate and count in earlier rows, as two numeric fields."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from pipeline.features.fields import VALUE_FLOOR, Field, find, most_frequent
from pipeline.features.histograms import LabelCounts, Totals, sum_runs
from pipeline.readers.values import MISSING_KEY

# A rate starts from the overall one, with the weight of five rows if half are clicks, and of more if fewer are.
PRIOR_INFORMATION = 1.25
# An id is dropped once its count has decayed to this.
FORGOTTEN_COUNT = 0.1
# For each period of a log that is fitted at once. It is what `retrain` has for a day, by default.
DECAY = 1 - 1 / 14
CHUNK_ROWS = 2**22
RECORD = np.dtype([("key", np.int64), ("others", np.float32), ("clicks", np.float32), ("period", np.int8)])


@dataclass(frozen=True)
class PastRate(Field):
    """It has ids of its own, since one that is too rare for a table row still has a past."""

    kind = "past rate"
    feature_kind = "number"

    # Ascending; and [keys, 2], the non-clicks and clicks of each, of which older ones count for less.
    keys: NDArray[np.int64]
    amounts: NDArray[np.float32]
    # The non-clicks and clicks of all rows, when the field was first fitted.
    overall: NDArray
    # Its one item is the place of its label, if that is not the first.
    label: NDArray[np.int64] | None = None

    @property
    def place(self) -> int:
        return 0 if self.label is None else self.label.item()

    @classmethod
    def empty(cls, column: str, overall: NDArray, rows: int, place: int = 0) -> Self:
        nothing = np.array([MISSING_KEY]), np.zeros((1, 2), "f4")
        return cls(column, "id", np.array([rows]), *nothing, overall, np.array([place]) if place else None)

    def rows(self, readings: NDArray) -> NDArray:
        return np.zeros(len(readings), np.int32)

    def scales(self, readings: NDArray) -> NDArray:
        return self.scaled(self.amounts_of(readings))

    def amounts_of(self, readings: NDArray) -> NDArray:
        slots, is_known = find(self.keys, readings)
        return self.amounts.take(slots, axis=0) * is_known[:, None]

    def scaled(self, amounts: NDArray) -> NDArray:
        """A half for the overall rate, which is also that of an id without a past."""
        shares = self.overall / self.overall.sum()
        others, clicks = (amounts / shares + PRIOR_INFORMATION / shares.prod()).T
        return (clicks / (clicks + others)).clip(min=VALUE_FLOOR)

    def with_rows(self, totals: Totals, decay: float, limit: int) -> Self:
        keys, amounts = np.append(self.keys, totals[0]), np.vstack([self.amounts * decay, totals[1]], dtype="f4")
        order = keys.argsort(kind="stable")
        keys, amounts = sum_runs(keys[order], amounts.take(order, axis=0))
        chosen = most_frequent(amounts[:, 0] + amounts[:, 1], FORGOTTEN_COUNT, limit)
        return replace(self, keys=keys[chosen], amounts=amounts.take(chosen, axis=0))


@dataclass(frozen=True)
class PastCount(PastRate):
    kind = "past count"

    def scaled(self, amounts: NDArray) -> NDArray:
        logs = 1 + np.log1p(amounts[:, 0] + amounts[:, 1])
        return logs / (logs + 6)


def fit_in_order(
    fields: Sequence[PastRate], blocks: Iterable[Sequence[NDArray]], periods: int, limit: int, scratch: Path
) -> tuple[list[PastRate], NDArray[np.float32]]:
    """The empty fields of one column, fitted; and [rows, fields], each row's values from earlier periods alone.

    A block is its rows' keys, non-clicks, clicks and periods. The rows stay in `scratch`, so memory follows the ids.
    """
    with (scratch / "rows").open("wb") as stream:
        for block in blocks:
            stream.write(np.rec.fromarrays(block, RECORD).tobytes())
    rows, past = np.memmap(scratch / "rows", RECORD, "r"), fields[0]
    values = np.memmap(scratch / "values", np.float32, "w+", shape=(len(rows), len(fields)))
    for period in range(periods):
        added = LabelCounts()
        for start in range(0, len(rows), CHUNK_ROWS):
            chosen = start + np.flatnonzero(rows["period"][start : start + CHUNK_ROWS] == period)
            keys = rows["key"][chosen]
            amounts = past.amounts_of(keys)
            values[chosen] = np.column_stack([field.scaled(amounts) for field in fields])
            added.add(keys, np.stack([rows["others"][chosen], rows["clicks"][chosen]], axis=1, dtype="f8"))
        past = past.with_rows(added.totals(), DECAY, limit)
    return [replace(field, keys=past.keys, amounts=past.amounts) for field in fields], values
