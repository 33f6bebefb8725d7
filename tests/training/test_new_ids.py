import numpy as np
import pytest

from pipeline.dataset.rows import Rows
from pipeline.dataset.shards import Shard
from pipeline.models.schema import Feature, Schema, Table
from pipeline.training.new_ids import with_unseen_ids
from tests.training.harness import make_recipe


def test_ids_of_vocabularies_alone_are_hidden_by_the_row_and_the_epoch():
    schema = Schema([Feature(str(field), "id", Table(field, 9), field != 1) for field in range(3)])
    rows = Rows(np.arange(50_000), np.zeros(50_000), np.ones((50_000, 3), np.int32), np.empty((50_000, 0)))
    first, second = (with_unseen_ids(rows, schema, 0.05, 0, epoch).ids == 0 for epoch in (1, 2))
    assert first.mean(axis=0) == pytest.approx([0.05, 0, 0.05], abs=0.003)
    assert (first & second).mean() < 0.003
    assert ((with_unseen_ids(rows[700:900], schema, 0.05, 0, 1).ids == 0) == first[700:900]).all()


@pytest.mark.parametrize(("clicks", "batch", "epochs"), [(1500, 512, 16), (6, 4096, 2)])
def test_with_rare_clicks_batches_are_large_and_validation_decides_nothing(clicks, batch, epochs):
    splits = {"valid": {"rows": 6000, "clicks": clicks}}
    recipe = make_recipe("dnn", {"train": [Shard("only", 48_000)]}, click_rate=clicks / 6000, splits=splits)
    assert (recipe.batch_size, recipe.epochs) == (batch, epochs)
