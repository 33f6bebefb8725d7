"""What the pipeline adds to a tower: Ray Data, collating and TorchRec."""

import logging
import time
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch.nn.functional import pad
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.speed import peer
from benchmarks.speed.contest import Contest, apart, seconds_of
from benchmarks.speed.logs import criteo_run, prepared_rows, settings_of, table_rows
from benchmarks.speed.training import BATCH, BEST, CPU, join_alone, our_costs
from pipeline.dataset.rows import Rows
from pipeline.dataset.shards import training_slices
from pipeline.models.ops.tuning import tuned
from pipeline.models.tower import build_tower
from pipeline.run.folder import Run
from pipeline.runtime.embedded import embedded_ray
from pipeline.runtime.groups import MOST_READERS
from pipeline.training.recipe import Recipe
from pipeline.training.table_rows import TableRows

# More than one of the windows in which Ray Data reads.
STREAMED_ROWS = 600_000
TIMED_STEPS, FED_EPOCHS = 50, 20
PLAIN = "Batches in memory, a sparse `nn.Embedding`"


def feeding(folder: Path) -> Iterator[Contest]:
    run = criteo_run(folder, STREAMED_ROWS)
    recipe = Recipe(settings_of([]), "dnn", run.prepared.finished())
    in_memory = partial(apart, as_worker=True)

    given = (case := "`dnn` through Ray Data and TorchRec"), run, recipe, BATCH
    peers = {"Batches in memory, TorchRec": in_memory(_engine_cost, *given), PLAIN: in_memory(_plain_cost, *given)}
    # With a third epoch, the second also pays for reading ahead.
    yield Contest(partial(our_costs, run, {case: "dnn"}, ["towers=[dnn]", "train.epochs=3"]), peers)

    given = "`dnn` on batches of 16 in memory: a step's fixed cost", run, recipe, 16
    yield Contest(in_memory(_engine_cost, *given), {PLAIN: in_memory(_plain_cost, *given)})

    case = "Shards to batches, without a model"
    yield Contest(apart(_feed_cost, case, run, recipe), {f"{peer.NAME}'s loader": apart(_loader_cost, case, run)})


def _engine_cost(case: str, run: Run, recipe: Recipe, size: int) -> dict[str, float]:
    from pipeline.training.engine import Engine

    join_alone()
    engine, rows = Engine(recipe, TableRows.load(run.prepared.folder, recipe), CPU), prepared_rows(run)
    batches = (rows[start : start + size] for start in range(0, len(rows), size))
    return {case: _timed(engine.train(batches, size)) / size}


def _plain_cost(case: str, run: Run, recipe: Recipe, size: int) -> dict[str, float]:
    """All fields in one table with sparse Adagrad, and neither L2 nor averaging."""
    rows, tower = prepared_rows(run)[: 2 * TIMED_STEPS * size], tuned(build_tower(recipe.tower, recipe.schema))
    table = torch.nn.Embedding(sum(table_rows(run)), tower.embedding_dim, sparse=True)
    optimizers = torch.optim.Adam(tower.parameters(), fused=True), torch.optim.Adagrad(table.parameters())
    offsets = torch.tensor([0, *table_rows(run)[:-1]]).cumsum(0)
    columns = (
        torch.tensor(rows.ids) + offsets,
        pad(torch.tensor(rows.values), (len(offsets) - rows.values.shape[1], 0), value=1.0),
    )
    torch.sparse.check_sparse_tensor_invariants.disable()

    def step(ids: torch.Tensor, values: torch.Tensor, labels: torch.Tensor) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=BEST == "bf16"):
            logits = tower(table(ids), values)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    batches = (part.split(size) for part in (*columns, torch.tensor(rows.label).float()))
    return {case: _timed(map(step, *batches, strict=True)) / size}


def _timed(steps: Iterator[object]) -> float:
    """Seconds a step, after as many to warm up."""
    return seconds_of(lambda: list(islice(steps, TIMED_STEPS)), 1e-9) / TIMED_STEPS


def _feed_cost(case: str, run: Run, recipe: Recipe) -> dict[str, float]:
    logging.disable(logging.WARNING)
    with embedded_ray():
        from pipeline.runtime.datasets import prepared_dataset, stream_rows
        from pipeline.training.batches import RowStream, collate

        counts = TableRows.load(run.prepared.folder, recipe)
        whole, steps = [(0, recipe.rows)], recipe.rows // BATCH
        epochs = (training_slices(recipe.prepared.shards["train"], 0, epoch, whole) for epoch in range(FED_EPOCHS))
        blocks = stream_rows(
            prepared_dataset().iterator(),
            run.prepared.folder,
            len(table_rows(run)),
            MOST_READERS,
            [one for epoch in epochs for one in epoch],
        )
        stream, ends = RowStream(blocks, Rows.empty(recipe.schema)), []
        for _ in range(FED_EPOCHS):
            for _ in range(steps):
                collate(recipe.prepared, counts, stream.take(BATCH), BATCH)
            ends.append(time.perf_counter())
        list(blocks)
    # Ray Data has started by the end of the third epoch, and nothing is read ahead in the last two.
    timed = ends[2:-2]
    return {case: (timed[-1] - timed[0]) / ((len(timed) - 1) * steps * BATCH)}


def _loader_cost(case: str, run: Run) -> dict[str, float]:
    """As its `fit` makes it, from rows in memory."""
    rows = prepared_rows(run)
    loader = DataLoader(TensorDataset(torch.tensor(rows.ids), torch.tensor(rows.label)), BATCH, shuffle=True)
    return {case: _timed(iter(loader)) / BATCH}
