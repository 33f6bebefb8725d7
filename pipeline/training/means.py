"""Shifting a tower's amounts to the right mean. With a heavy tail, a few rows of the last steps move it by percents."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from pipeline.dataset.manifest import Prepared
from pipeline.dataset.rows import Rows
from pipeline.dataset.shuffled import versions_of
from pipeline.training.checkpoints import gathered
from pipeline.training.engine import Engine

SAMPLE_ROWS = 2**19


class Means:
    """Every method is collective."""

    def __init__(self, engine: Engine, prepared: Prepared) -> None:
        self._engine, self._prepared = engine, prepared
        self._is_amount = np.array([label.objective == "regression" for label in prepared.labels])
        self.is_needed, self.rows = self._is_amount.any(), min(prepared.rows("train"), SAMPLE_ROWS)

    def centre(self, batches: Iterable[Rows], size: int) -> None:
        """On training rows, whose mean label is far better known than that of the validation rows."""
        self._shift(self._prepared.splits["train"]["means"] - self._mean(batches, size))

    @contextmanager
    def kept(self, shuffled: Rows, size: int) -> Iterator[None]:
        """Whatever is learned inside, the sample of validation rows keeps the mean that the blend is fitted to."""
        if not self.is_needed:
            yield
            return
        rows = versions_of(shuffled, len(shuffled))[0]
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        before = self._mean(batches, size)
        yield
        self._shift(before - self._mean(batches, size))

    def _mean(self, batches: Iterable[Rows], size: int) -> NDArray:
        """For each label, over the rows that have it."""
        sums = np.zeros((2, len(self._is_amount)))
        for rows in batches:
            shape = len(rows), len(self._is_amount)
            weights = rows.weights[:, None] * ~np.isnan(rows.label.reshape(shape))
            sums += (weights * self._engine.scores([rows], size).reshape(shape)).sum(axis=0), weights.sum(axis=0)
        totals, weight = sum(gathered(sums), np.zeros_like(sums))
        return totals / np.where(weight > 0, weight, np.nan)

    def _shift(self, amounts: NDArray) -> None:
        self._engine.offset = (np.squeeze(np.nan_to_num(amounts) * self._is_amount) + self._engine.offset).tolist()
