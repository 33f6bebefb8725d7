"""Non-clicks and clicks summed by key. No total depends on the order or grouping of what was added."""

import numpy as np
from numpy.typing import NDArray

# [keys], and [keys, 2]: non-clicks and clicks.
type Totals = tuple[NDArray[np.int64], NDArray]

MIN_PENDING = 2**19
SPLITMIX_FACTORS = tuple(map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)))
SPLITMIX_SHIFTS = 30, 27, 31


class LabelCounts:
    def __init__(self) -> None:
        self._keys, self._amounts = np.empty(0, np.int64), np.empty((0, 2), np.int64)
        self._pending: list[Totals] = []
        self._pending_keys = 0

    def __len__(self) -> int:
        """The keys merged so far: at most as many as there are."""
        return len(self._keys)

    def add(self, keys: NDArray[np.int64], amounts: NDArray) -> None:
        if len(keys):
            self._pending.append((keys, amounts))
            self._pending_keys += len(keys)
        # Merging once the new keys are a share of the old keeps the total work near linear.
        if self._pending_keys > max(MIN_PENDING, len(self) // 4):
            self._merge()

    def totals(self) -> Totals:
        """In ascending order of key."""
        if self._pending:
            self._merge()
        return self._keys, self._amounts

    def _merge(self) -> None:
        keys, amounts = (np.concatenate(column) for column in zip(*self._pending, strict=True))
        self._pending, self._pending_keys, order = [], 0, np.argsort(keys)
        keys, amounts = sum_runs(keys[order], amounts.take(order, axis=0))
        if len(self):
            slots = np.searchsorted(self._keys, keys)
            is_known = self._keys[slots.clip(max=len(self) - 1)] == keys
            self._amounts[slots[is_known]] += amounts[is_known]
            keys = np.insert(self._keys, slots[~is_known], keys[~is_known])
            amounts = np.insert(self._amounts, slots[~is_known], amounts[~is_known], axis=0)
        self._keys, self._amounts = keys, amounts


class Histogram(LabelCounts):
    """Exact up to `max_bins` keys. Past that, neighbouring keys share a bin, which goes by the least of them."""

    def __init__(self, max_bins: int) -> None:
        super().__init__()
        self._max_bins, self._dropped_bits = max_bins, 0

    def merge(self, other: Histogram) -> None:
        totals = other.totals()
        self._dropped_bits = max(self._dropped_bits, other._dropped_bits)
        self.add(*totals)

    def _merge(self) -> None:
        super()._merge()
        while len(starts := run_starts(self._keys >> self._dropped_bits)) > self._max_bins:
            self._keys, self._amounts = self._keys[starts], np.add.reduceat(self._amounts, starts)
            self._dropped_bits += 1
        self._keys, self._amounts = self._keys[starts], np.add.reduceat(self._amounts, starts)


def run_starts(keys: NDArray) -> NDArray[np.intp]:
    """Where each run of equal keys begins."""
    return np.flatnonzero(np.append(True, keys[1:] != keys[:-1])[: len(keys)])


def sum_runs(keys: NDArray, amounts: NDArray) -> Totals:
    starts = run_starts(keys)
    return keys[starts], np.add.reduceat(amounts, starts)


def by_label(labels: NDArray, weights: NDArray | None = None) -> NDArray[np.float64]:
    """Each row's amounts: its weight, in the column of its label. A rate divides it between the two."""
    amounts = np.column_stack([1 - labels, labels]).astype(np.float64)
    return amounts if weights is None else amounts * weights[:, None]


def scrambled(keys: NDArray, offset: NDArray | int = 0) -> NDArray[np.uint64]:
    """SplitMix64's output for each key. Stored models hash ids with it, so it can never change."""
    mixed = keys.astype(np.uint64) * SPLITMIX_FACTORS[0] + offset
    mixed = (mixed ^ (mixed >> SPLITMIX_SHIFTS[0])) * SPLITMIX_FACTORS[1]
    mixed = (mixed ^ (mixed >> SPLITMIX_SHIFTS[1])) * SPLITMIX_FACTORS[2]
    return mixed ^ (mixed >> SPLITMIX_SHIFTS[2])


def to_ordered(numbers: NDArray) -> NDArray[np.int64]:
    """Integers that sort as the numbers do."""
    bits = numbers.astype(np.float64).view(np.int64)
    return np.where(bits < 0, -(bits & (2**63 - 1)), bits)


def from_ordered(keys: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.copysign(np.abs(keys).view(np.float64), keys)
