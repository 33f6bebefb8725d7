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
from pipeline.evaluation.truth import Truth
from pipeline.formats.parquet import read_parquet, write_parquet

SHUFFLED_LOGITS = "logits/shuffled.parquet"


def _as_columns(scores: NDArray) -> dict[str, NDArray]:
    return {"logit": scores} if scores.ndim == 1 else {f"logit-{place}": own for place, own in enumerate(scores.T)}


def _as_scores(table: pa.Table) -> NDArray:
    columns = [table[name].to_numpy() for name in table.column_names if name.startswith("logit")]
    return columns[0] if len(columns) == 1 else np.column_stack(columns)


def write_logits(tower: UPath, split: str, shard: str, rows: NDArray, logits: NDArray) -> None:
    write_parquet(tower / "logits" / split / shard, pa.table({"row": rows, **_as_columns(logits)}))


class Scored(NamedTuple):
    # By tower.
    logits: dict[str, NDArray]
    truth: Truth


def matched_logits(
    prepared: UPath, towers: Mapping[str, UPath], split: str, shards: Sequence[Shard]
) -> Iterator[Scored]:
    """A shard at a time, lined up by row number."""
    for shard in shards:
        table = read_parquet(prepared / split / shard.name, ["row", "label", "weight", "trials", "group"]).sort_by(
            "row"
        )
        rows, logits = Rows.from_table(table), {}
        for name, folder in towers.items():
            path = folder / "logits" / split / shard.name
            scores = read_parquet(path).sort_by("row")
            if not np.array_equal(scores["row"], rows.row):
                raise UserError(f"{path} does not hold each prepared row once. Delete {folder} and train again.")
            logits[name] = _as_scores(scores)
        yield Scored(logits, rows.truth)


def write_shuffled_logits(tower: UPath, logits: Sequence[NDArray]) -> None:
    """Of the rows as they are, and then with each raw column shuffled."""
    write_parquet(tower / SHUFFLED_LOGITS, pa.table(_as_columns(np.concatenate(logits))))


def read_shuffled_logits(tower: UPath, columns: int) -> list[NDArray]:
    return np.split(_as_scores(read_parquet(tower / SHUFFLED_LOGITS)), 1 + columns)
