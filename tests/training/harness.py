"""Real gloo workers, and prepared rows without Ray."""

import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from multiprocessing import get_context

import numpy as np
import torch
import torch.distributed as dist

from pipeline.dataset.manifest import Prepared
from pipeline.dataset.rows import Rows, pack_items
from pipeline.dataset.shards import read_slice, write_shard
from pipeline.evaluation.metrics import sigmoid
from pipeline.models.schema import Feature, Table
from pipeline.training.checkpoints import open_checkpoint
from pipeline.training.engine import Engine
from pipeline.training.loop import TowerLoop
from pipeline.training.recipe import Recipe
from pipeline.training.table_rows import TableRows
from tests.support import settings

CPU = torch.device("cpu")
TABLE_SIZES = [53, 7, 3, 2]
TOWERS = {
    "afn": ["towers.afn.embedding_dim=10", "towers.afn.log_neurons=5", "towers.afn.hidden=[8]"],
    "dnn": ["towers.dnn.embedding_dim=10", "towers.dnn.hidden=[8]"],
    "ffm": ["towers.ffm.embedding_dim=3"],
    "din": ["towers.din.embedding_dim=10", "towers.din.hidden=[8]", "towers.din.pairs=[[field 2,field 0]]"],
    "can": [
        *("towers.can.embedding_dim=10", "towers.can.hidden=[8]", "towers.can.feed_dim=1", "towers.can.unit=[3,2]"),
        "towers.can.pairs=[[field 2,field 0],[field 2,field 3]]",
    ],
}


@contextmanager
def worker_group(size, folder):
    """Gives a function that calls `function(*arguments)` on every worker, and returns their results."""
    pools = [
        ProcessPoolExecutor(1, get_context("spawn"), _join, (rank, size, folder / "store")) for rank in range(size)
    ]

    def run(function, *arguments):
        futures = [pool.submit(function, *arguments) for pool in pools]
        return [future.result(timeout=120) for future in futures]

    try:
        yield run
    finally:
        for pool in pools:
            pool.shutdown(cancel_futures=True)


def _join(rank, size, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=60), size, rank)


def make_rows(count, first=0, centre=0.0):
    random = np.random.default_rng(first)
    ids = random.integers(0, TABLE_SIZES, (count, 4), dtype=np.int32)
    labels = random.random(count) < sigmoid(centre + ids[:, 1] % 2 * 3.0 - 1.5)
    labels[:2] = [0, 1][:count]
    values = random.uniform(0.001, 1, (count, 1)).astype(np.float32)
    return Rows(np.arange(first, first + count), labels.astype(np.int8), ids, values)


def with_lists(rows, fields):
    """The first fields become lists of one to three items, and the rows get weights, some of them zero."""
    random, lists = np.random.default_rng(rows.row[:1]), []
    for size in TABLE_SIZES[:fields]:
        lengths = random.integers(1, 4, len(rows), dtype=np.int32)
        lists.append(pack_items(random.integers(0, size, lengths.sum(), dtype=np.int32), lengths))
    return replace(
        rows,
        ids=rows.ids[:, fields:],
        values=rows.values[:, : len(TABLE_SIZES) - fields],
        weight=random.integers(0, 3, len(rows)).astype(np.float32),
        lists=lists,
    )


def write_splits(folder, centre=0.0, **sizes):
    """`sizes` lists the rows of each split's shards."""
    shards, first = {}, 0
    for split, counts in sizes.items():
        for count in counts:
            shards.setdefault(split, []).append(write_shard(folder / split, make_rows(count, first, centre)))
            first += count
    return shards


def make_recipe(tower, shards, *overrides, lists=0, sizes=TABLE_SIZES, sharing=(), **prepared):
    chosen = settings(f"towers=[{tower}]", *TOWERS[tower], "train.precision=fp32", *overrides)
    kinds = ["list"] * lists + ["id", "id", "id", "number"][lists:]
    features = [Feature(f"field {index}", kinds[index], Table(index, rows)) for index, rows in enumerate(sizes)]
    for field in sharing:
        features[field] = replace(features[field], table=features[0].table)
    return Recipe(chosen, tower, Prepared(features=features, shards=shards, items_per_row=2 * lists, **prepared))


def log_counts(rows):
    return np.log(np.random.default_rng(rows).integers(20, 200, rows)).astype(np.float16)


def counts_of(recipe):
    return TableRows(recipe.schema, list(map(log_counts, recipe.schema.table_rows)))


def make_engine(recipe):
    return Engine(recipe, counts_of(recipe), CPU)


def make_loop(recipe, prepared, folder):
    counts = partial(TableRows.load, prepared) if (prepared / "encoders").exists() else counts_of
    return TowerLoop(recipe, counts, partial(map, partial(read_slice, prepared)), folder, CPU)


def run_loop(recipe, prepared, folder):
    make_loop(recipe, prepared, folder).run()
    dist.barrier()


def run_epochs(recipe, prepared, folder):
    """And dies after the last one's checkpoint."""
    with suppress(ZeroDivisionError):
        make_loop(recipe, prepared, folder).run(lambda epoch: 1 / (epoch.number - recipe.epochs))


def whole_state(folder):
    """By dotted keys."""
    checkpoint = open_checkpoint(folder)
    checkpoint.load(state := {key: torch.empty(shape) for key, shape in checkpoint.shapes.items()})
    return state
