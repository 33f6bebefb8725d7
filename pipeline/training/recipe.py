"""Everything that decides how a tower trains, with the defaults that follow the data."""

import math
from dataclasses import dataclass
from typing import Any

from pipeline.data.shards import Shard
from pipeline.settings import TrainSettings


@dataclass(frozen=True)
class Recipe:
    tower: dict[str, Any]
    train: TrainSettings
    seed: int
    sharding: str
    # Rows in each field's table.
    table_sizes: list[int]
    shards: dict[str, list[Shard]]

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards["train"])

    @property
    def batch_size(self) -> int:
        """By default a power of two that gives an epoch about 100 steps, within 128 to 4096."""
        return self.train.batch_size or min(max(2 ** round(math.log2(self.rows / 100)), 128), 4096)

    @property
    def steps(self) -> int:
        """Per epoch. The rows are spread evenly over them, so no last batch is tiny."""
        return math.ceil(self.rows / self.batch_size)

    @property
    def table_l2(self) -> float:
        """By default 0.15 up to 200,000 rows; then it falls with the data, to about 0.00001 at 50 million."""
        if self.train.table_l2 is not None:
            return self.train.table_l2
        return 0.15 * min(200_000 / self.rows, 1) ** 1.75
