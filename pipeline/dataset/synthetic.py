"""A seeded synthetic click log: skewed ids, numeric fields, planted third-order crosses and ads that come and go."""

from dataclasses import dataclass
from datetime import date
from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from upath import UPath

from pipeline.dataset.staging import Tasks
from pipeline.formats.parquet import write_parquet
from pipeline.settings.data import DataSettings

LABEL, DATE, FIRST_DAY = "click", "dt", date(2026, 3, 1)
NOTICE = "This is the built-in SYNTHETIC click log; data.train and data.label choose your own."
# In a log of days, each id of this column lives for two. This share of its cells is of the day's new ones.
SHORT_LIVED, NEW_SHARE = "ad", 0.6
# Each chunk has its own random stream, so chunks can be made in any order, on any worker.
CHUNK_ROWS = 2**17


@dataclass(frozen=True)
class LogShape:
    # Distinct ids of each categorical column.
    categorical: dict[str, int]
    numeric: tuple[str, ...]
    # Triples of columns whose joint effect no pair of them explains.
    crosses: tuple[tuple[str, str, str], ...]


# Orders of magnitude as in Criteo's Kaggle set: from a handful of ids to ten million.
_CRITEO_SIZES = [1500, 600, 10**7, 2 * 10**6, 300, 24, 12000, 600, 3, 10**5, 6000, 8 * 10**6, 3000]
_CRITEO_SIZES += [27, 15000, 5 * 10**6, 10, 6000, 2000, 4, 7 * 10**6, 18, 15, 3 * 10**5, 100, 150000]

SHAPES = {
    "small": LogShape(
        {"user": 2000, "ad": 500, "site": 40, "topic": 12, "device": 4, "slot": 6, "region": 10, "daypart": 4},
        ("price", "recency"),
        (("topic", "device", "region"), ("site", "slot", "daypart")),
    ),
    "criteo": LogShape(
        {f"C{index}": size for index, size in enumerate(_CRITEO_SIZES, 1)},
        tuple(f"I{index}" for index in range(1, 14)),
        (("C6", "C9", "C17"), ("C14", "C20", "C22")),
    ),
}


def chunk_count(rows: int) -> int:
    return -(-rows // CHUNK_ROWS)


def generate_chunk(shape_name: str, total_rows: int, seed: int, chunk: int, days: int = 0) -> pa.Table:
    shape, rows = SHAPES[shape_name], min(CHUNK_ROWS, total_rows - chunk * CHUNK_ROWS)
    random = np.random.default_rng([seed, 1, chunk])
    spread = (len(shape.categorical) + len(shape.numeric)) ** -0.5
    columns, signs, logits = {}, {}, np.full(rows, -1.8)
    day = (chunk * CHUNK_ROWS + np.arange(rows)) * days // total_rows
    for index, (name, size) in enumerate(shape.categorical.items()):
        # Log-uniform draws follow Zipf's law.
        ids = ((size + 1) ** random.random(rows)).astype(np.int64) - 1
        if days and name == SHORT_LIVED:
            ids += size * (day + (random.random(rows) < NEW_SHARE))
        effects = _effects(seed, index)
        logits += spread * effects[ids % len(effects)]
        # The signs + - - + repeat; under Zipf's law they nearly balance, so lower orders learn little.
        signs[name] = np.where((ids + 1) & 2, -1, 1)
        columns[name] = pa.array(ids, mask=random.random(rows) < 0.02 if index % 4 == 1 else None)
    for index, name in enumerate(shape.numeric):
        latent = random.standard_normal(rows)
        logits += (-1) ** index * spread * latent
        # Heavy-tailed, and every second one also zero and negative, with gaps.
        numbers = np.sinh(2 * latent) if index % 2 else np.exp(latent + 1)
        columns[name] = pa.array(numbers.round(2), mask=random.random(rows) < 0.1 if index % 2 else None)
    for cross in shape.crosses:
        logits += np.prod([signs[name] for name in cross], axis=0)
    columns |= {DATE: pa.array(np.datetime64(FIRST_DAY) + day.astype("timedelta64[D]"))} if days else {}
    return pa.table({LABEL: (random.random(rows) < 1 / (1 + np.exp(-logits))).astype(np.int8), **columns})


def write_log(folder: UPath, data: DataSettings, run_tasks: Tasks) -> None:
    def write(chunk: int) -> None:
        table = generate_chunk(data.synthetic.shape, data.synthetic.rows, data.seed, chunk, data.synthetic.days)
        write_parquet(folder / f"part-{chunk:06d}.parquet", table)

    list(run_tasks(range(chunk_count(data.synthetic.rows)), write))


def reading(folder: UPath, data: DataSettings) -> DataSettings:
    """The settings that read the log there."""
    return data.model_copy(update={"train": str(folder), "label": LABEL, "date": DATE if data.synthetic.days else None})


@cache
def _effects(seed: int, column: int) -> NDArray[np.float64]:
    """What each id adds to the logit. Ids beyond the prime length reuse effects."""
    return np.random.default_rng([seed, 0, column]).standard_normal(65521)
