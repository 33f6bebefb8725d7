"""Everything that decides how a tower trains, with the defaults that follow the data."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pipeline.dataset.manifest import Prepared
from pipeline.dataset.splits import CATCH_UP
from pipeline.formats.migrations import without_log_bound
from pipeline.models.schema import Schema
from pipeline.settings.fit import ClusterSettings, FitSettings, TrainSettings

if TYPE_CHECKING:
    from pipeline.models.tower import Tower

# By default a batch holds at least so many clicks, if it can.
CLICKS_PER_BATCH = 8
# Of a default batch, for all CPU workers together or for each GPU. A larger one must leave an epoch so many steps.
MOST_BATCH_ROWS, LEAST_STEPS = 4096, 1000
# Without clicks enough to validate on, training takes so many epochs, or more if those have fewer steps than this.
BLIND_EPOCHS, BLIND_STEPS = 2, 24


@dataclass(frozen=True)
class Recipe:
    settings: FitSettings
    # Of its tower in the settings.
    name: str
    prepared: Prepared
    # Whose rows train.
    split: str = "train"
    most_batch_rows: int = MOST_BATCH_ROWS
    finds_importance: bool = True

    @property
    def tower(self) -> dict[str, Any]:
        """Data that an earlier release prepared may have checkpoints of that release's towers."""
        tower = self.settings.towers[self.name]
        return without_log_bound(tower) if self.prepared.click_rate is None else tower

    @property
    def train(self) -> TrainSettings:
        return self.settings.train

    def new_tower(self) -> Tower:
        # Deferred, so that Ray's controller does not import torch.
        from pipeline.models.tower import build_tower

        return build_tower(self.tower, self.schema, len(self.prepared.labels))

    @property
    def label_weights(self) -> list[float]:
        """With a mean of 1."""
        given = self.train.label_weights or [1.0] * len(self.prepared.labels)
        return [weight * len(given) / sum(given) for weight in given]

    @property
    def schema(self) -> Schema:
        return self.prepared.feature_schema

    @cached_property
    def rows(self) -> int:
        return self.prepared.rows(self.split)

    @property
    def is_continued(self) -> bool:
        """Whether trained weights go on to new rows. They see those once: more would wear the rest away."""
        return self.split == CATCH_UP or self.prepared.warm_start is not None

    @property
    def epochs(self) -> int:
        if self.is_continued:
            return 1
        blind = max(BLIND_EPOCHS, math.ceil(BLIND_STEPS / self.steps))
        return self.train.epochs if self.prepared.can_validate else min(self.train.epochs, blind)

    @property
    def counted_rows(self) -> float:
        """The rows that the tables' counts come from, which after a warm start go back before this run."""
        return self._first_rows + (self.rows if self.split == CATCH_UP else 0)

    @cached_property
    def _first_rows(self) -> float:
        return self.prepared.rows("train") + (self.prepared.warm_start.rows if self.prepared.warm_start else 0)

    @property
    def spread(self) -> float:
        """The labels' standard deviation, as a share of the most that it can be."""
        rate = self.prepared.click_rate or 0.5
        return 2 * math.sqrt(rate * (1 - rate))

    @property
    def batch_size(self) -> int:
        """By default a power of two that gives an epoch from scratch about 100 steps, within limits."""
        wanted = max(self._first_rows / 100, 4 * CLICKS_PER_BATCH / self.spread**2)
        most = min(max(2 ** round(math.log2(self._first_rows / LEAST_STEPS)), MOST_BATCH_ROWS), self.most_batch_rows)
        return self.train.batch_size or min(max(2 ** round(math.log2(wanted)), 128), most)

    @property
    def steps(self) -> int:
        """Per epoch. The rows are spread evenly over them, so no last batch is tiny."""
        return math.ceil(self.rows / self.batch_size)

    @property
    def batch_rows(self) -> float:
        return self.rows / self.steps

    @property
    def table_l2(self) -> float:
        """By default 0.15 up to 200,000 rows; then it falls with the data, to about 0.00001 at 50 million."""
        if self.train.table_l2 is not None:
            return self.train.table_l2
        # Rare clicks give small gradients, which the same L2 would drown.
        return 0.15 * self.spread * min(200_000 / (self.counted_rows * self.prepared.trials_per_row), 1) ** 1.75

    @property
    def average_power(self) -> int:
        """Trained weights' first steps are worth as much as their last, since they remember more of earlier rows."""
        return 1 if self.is_continued else 6


def most_batch_rows(cluster: ClusterSettings) -> int:
    return MOST_BATCH_ROWS * (cluster.workers if cluster.gpus else 1)
