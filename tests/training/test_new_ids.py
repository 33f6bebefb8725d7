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


def test_a_hidden_id_has_no_past_alone_or_in_a_cross():
    features = [Feature(name, "id", Table(number, 9), True) for number, name in enumerate("ab")]
    features += [Feature(name, "number", Table(2 + len(name), 1), False, tuple(name), 0.5) for name in ("a", "ab")]
    rows = Rows(np.arange(500), np.zeros(500), np.ones((500, 4), np.int32), np.ones((500, 2), np.float32))
    hidden = with_unseen_ids(rows, Schema(features), 0.1, 0, 1)
    a, b = (hidden.ids[:, :2] == 0).T
    assert a.any()
    assert (hidden.values == np.where(np.column_stack([a, a | b]), 0.5, 1)).all()


@pytest.mark.parametrize(("clicks", "batch", "epochs"), [(1500, 512, 16), (6, 4096, 2)])
def test_with_rare_clicks_batches_are_large_and_validation_decides_nothing(clicks, batch, epochs):
    splits = {"valid": {"rows": 6000, "clicks": clicks}}
    recipe = make_recipe("dnn", {"train": [Shard("only", 48_000)]}, click_rate=clicks / 6000, splits=splits)
    assert (recipe.batch_size, recipe.epochs) == (batch, epochs)
