"""A frozen tower's logits on held-out rows: one file for each prepared shard."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from upath import UPath

from pipeline.dataset.rows import Rows
from pipeline.dataset.shards import Shard
from pipeline.errors import UserError
from pipeline.formats.parquet import read_parquet, write_parquet

SHUFFLED_LOGITS = "logits/shuffled.parquet"


def write_logits(tower: UPath, split: str, shard: str, rows: NDArray, logits: NDArray) -> None:
    write_parquet(tower / "logits" / split / shard, pa.table({"row": rows, "logit": logits}))


class Scored(NamedTuple):
    # By tower.
    logits: dict[str, NDArray]
    labels: NDArray
    weights: NDArray
    groups: NDArray | None


def matched_logits(
    prepared: UPath, towers: Mapping[str, UPath], split: str, shards: Sequence[Shard]
) -> Iterator[Scored]:
    """A shard at a time, lined up by row number."""
    for shard in shards:
        table = read_parquet(prepared / split / shard.name, ["row", "label", "weight", "group"]).sort_by("row")
        truth, logits = Rows.from_table(table), {}
        for name, folder in towers.items():
            path = folder / "logits" / split / shard.name
            scores = read_parquet(path).sort_by("row")
            if not np.array_equal(scores["row"], truth.row):
                raise UserError(f"{path} does not hold each prepared row once. Delete {folder} and train again.")
            logits[name] = scores["logit"].to_numpy()
        yield Scored(logits, truth.label, truth.weights, truth.group)


def write_shuffled_logits(tower: UPath, logits: NDArray) -> None:
    """[1 + raw columns, rows]: of the rows as they are, and with each column shuffled."""
    write_parquet(tower / SHUFFLED_LOGITS, pa.table({str(place): own for place, own in enumerate(logits)}))


def read_shuffled_logits(tower: UPath) -> NDArray:
    return np.stack([column.to_numpy() for column in read_parquet(tower / SHUFFLED_LOGITS).columns])
