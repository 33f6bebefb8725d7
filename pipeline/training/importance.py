"""Scoring the shuffled validation rows, while a tower has not yet learned them."""

import torch.distributed as dist
from upath import UPath

from pipeline.dataset.logits import write_shuffled_logits
from pipeline.dataset.rows import Rows
from pipeline.dataset.shuffled import LEAST_ROWS, versions_of, with_shuffled
from pipeline.training import checkpoints
from pipeline.training.engine import Engine
from pipeline.training.recipe import Recipe

# It may take this many multiplications, about a second's; or as many as scoring this share of the training rows.
PRODUCTS, TRAINING_SHARE = 2**35, 0.1
FEWEST_ROWS = 64


def score_shuffled(engine: Engine, recipe: Recipe, stored: Rows, folder: UPath, batch_rows: int) -> None:
    """The workers share the columns out."""
    columns, rank, workers = [None, *recipe.schema.raw_columns], dist.get_rank(), dist.get_world_size()
    affordable = max(
        PRODUCTS / sum(weights.numel() for weights in engine.tower.parameters()), TRAINING_SHARE * recipe.rows
    )
    # Few rows tell little, so it takes more; but time would then grow with the square of the columns.
    count = int(max(affordable, min(LEAST_ROWS * len(columns), recipe.rows)) / len(columns))
    if count < FEWEST_ROWS:
        return
    versions, logits = versions_of(stored, count), {}
    for place in range(rank, rank + len(columns) + -len(columns) % workers, workers):
        rows = with_shuffled(versions, recipe.schema, columns[place]) if place < len(columns) else stored[:0]
        batches = (rows[start : start + batch_rows] for start in range(0, len(versions[0]), batch_rows))
        logits[place] = engine.scores(batches, batch_rows)
    for others in checkpoints.gathered(logits):
        logits |= others
    if rank == 0:
        write_shuffled_logits(folder, [logits[place] for place in range(len(columns))])
