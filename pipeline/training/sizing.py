"""Trying a tower on its data before any worker starts."""

import torch

from pipeline.errors import UserError
from pipeline.training.recipe import Recipe


def count_parameters(name: str, recipe: Recipe) -> dict[str, int]:
    """Of the tower and of its tables. Refuses a tower that does not suit the data."""
    if len(recipe.label_weights) != len(recipe.prepared.labels):
        raise UserError(f"train.label_weights needs one number for each of the {len(recipe.prepared.labels)} labels.")
    try:
        with torch.random.fork_rng(devices=[]):
            tower = recipe.new_tower()
    except ValueError as error:
        raise UserError(f"towers.{name}: {error}") from error
    return {
        "tower": sum(weights.numel() for weights in tower.parameters() if weights.requires_grad),
        "tables": sum(table.rows * dim for table, dim in tower.table_dims(recipe.schema).items()),
    }
