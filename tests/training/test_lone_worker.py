import pytest
import torch

from pipeline.dataset.shards import Shard
from pipeline.training import checkpoints
from tests.training.harness import make_engine, make_recipe, make_rows, whole_state, with_lists


def train(recipe, folder):
    engine, lists = make_engine(recipe), len(recipe.schema.lists)
    batches = [make_rows(count, 100 * step) for step, count in enumerate([16, 15, 1, 16])]
    batches = [with_lists(rows, lists) for rows in batches] if lists else batches
    losses = torch.stack(list(engine.train(batches, 16)))
    checkpoints.save(engine.weights(), folder)
    sums = [sums.local_shards()[0].tensor.clone().numpy() for _, _, sums in engine.tables()]
    return losses.numpy(), engine.scores(batches, 16), sums


@pytest.mark.parametrize(
    ("name", "lists", "sharing"), [("afn", 0, ()), ("afn", 2, ()), ("dnn", 4, (1,)), ("din", 2, (2,)), ("can", 2, ())]
)
def test_a_lone_worker_trains_as_torchrecs_pipeline_does(one_worker, folder, name, lists, sharing):
    """Sharded by rows, even a lone worker goes through that pipeline."""
    found = []
    for sharding in ("table_wise", "row_wise"):
        overrides = f"cluster.sharding={sharding}", f"towers.{name}.dropout=0"
        recipe = make_recipe(name, {"train": [Shard("only", 48)]}, *overrides, lists=lists, sharing=sharing)
        found.append((one_worker(train, recipe, folder / sharding), whole_state(folder / sharding)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
