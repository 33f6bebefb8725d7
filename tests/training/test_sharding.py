from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn.functional import binary_cross_entropy_with_logits

from pipeline.dataset.rows import unpack_items
from pipeline.dataset.shards import Shard
from pipeline.models.tower import Items, build_tower
from pipeline.training import checkpoints
from pipeline.training.network import ADAGRAD_EPS
from pipeline.training.sharding import local_shards
from tests.training.harness import (
    TABLE_SIZES,
    log_counts,
    make_engine,
    make_recipe,
    make_rows,
    whole_state,
    with_lists,
)

# Rows for each of two workers in each step: equal, unequal, one row and none.
STEPS = [(16, 16), (16, 15), (16, 1), (0, 16), (16, 16)]
ROWS = sum(map(sum, STEPS))


def batch(recipe, step, rank):
    rows = make_rows(STEPS[step][rank], first=100 * step + 50 * rank)
    rows = with_lists(rows, len(recipe.schema.lists)) if recipe.schema.lists else rows
    # One step in which no row has any weight.
    return replace(rows, weight=0 * rows.weights) if recipe.schema.lists and step == 1 else rows


def train_sharded(recipe, folder):
    engine = make_engine(recipe)
    checkpoints.save(engine.weights(), folder / "before")
    losses = list(engine.train((batch(recipe, step, dist.get_rank()) for step in range(len(STEPS))), 16))
    checkpoints.save(engine.weights(), folder / "after")
    shapes = {table.number: tuple(weights.shape) for table, _, weights in local_shards(engine.network)}
    return [loss.item() for loss in losses], shapes


def read_weights(recipe, folder):
    tower = build_tower(recipe.tower, recipe.schema)
    checkpoints.read_tower(folder, tower)
    return tower, [
        torch.tensor(np.concatenate(list(table.pieces)))
        for table in checkpoints.read_tables(folder, tower.table_dims(recipe.schema))
    ]


def look_up(rows, schema, tables, dim):
    """Each field's mean row, its items, and the sum over all ids of their rows' squares over their counts."""
    fields = [(items, lengths.tolist()) for items, lengths in map(unpack_items, rows.lists)]
    fields += [(ids, [1] * len(rows)) for ids in rows.ids.T]
    means, items, squares = [], [], 0
    for feature, (ids, lengths) in zip(schema.features, fields, strict=True):
        found = (table := tables[list(schema.tables).index(feature.table)])[ids.copy()]
        means.append((torch.stack([part.mean(0) for part in found.split(lengths)]) if lengths else found)[:, :dim])
        items.append(Items(found, torch.repeat_interleave(torch.tensor(lengths, dtype=torch.long))))
        squares += (found.square().sum(1) / torch.tensor(log_counts(len(table))[ids]).float().exp()).sum()
    return torch.stack(means, dim=1), items, squares


def train_unsharded(recipe, tower, tables):
    """Plain torch. As on real workers, BatchNorm sees each worker's rows apart, with its own running statistics."""
    optimizers = [
        torch.optim.Adam(tower.parameters(), recipe.train.learning_rate),
        torch.optim.Adagrad([t.requires_grad_() for t in tables], recipe.train.table_learning_rate, eps=ADAGRAD_EPS),
    ]
    buffers = [{name: buffer.clone() for name, buffer in tower.named_buffers()} for _ in range(2)]
    losses = [[], []]
    for step in range(len(STEPS)):
        for rank in range(2):
            rows = batch(recipe, step, rank)
            embeddings, items, squares = look_up(rows, recipe.schema, tables, tower.embedding_dim)
            inputs = (
                embeddings,
                torch.cat(
                    [torch.ones(len(rows), len(TABLE_SIZES) - rows.values.shape[1]), torch.tensor(rows.values)], 1
                ),
                *map(items.__getitem__, tower.itemised),
            )
            logits = torch.func.functional_call(tower.train(len(rows) > 1), buffers[rank], inputs)
            targets = torch.tensor(rows.label).float(), torch.tensor(rows.weights)
            logloss = binary_cross_entropy_with_logits(logits, *targets, reduction="sum")
            ((logloss + recipe.table_l2 / 2 * ROWS * squares) / (ROWS / recipe.steps)).backward()
            losses[rank].append(logloss.item())
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return losses


@pytest.mark.parametrize(
    ("name", "lists", "sharing"),
    [
        ("afn", 0, ()),
        ("dnn", 0, (1, 2)),
        ("afn", 2, ()),
        ("dnn", 4, (1,)),
        ("ffm", 1, ()),
        ("din", 2, (2,)),
        ("can", 2, ()),
        ("can", 2, (2,)),
    ],
)
@pytest.mark.parametrize(
    ("sharding", "first_table"),
    [("table_wise", {None, (53, 12)}), ("row_wise", {(27, 12), (26, 12)}), ("column_wise", {(53, 4)})],
)
def test_two_workers_equal_the_unsharded_model(two_workers, folder, name, lists, sharing, sharding, first_table):
    """The fields in `sharing` use the first one's table."""
    overrides = f"cluster.sharding={sharding}", "train.batch_size=32", *[f"towers.{name}.dropout=0"] * (name != "ffm")
    recipe = make_recipe(name, {"train": [Shard("only", ROWS)]}, *overrides, lists=lists, sharing=sharing)
    losses, shapes = zip(*two_workers(train_sharded, recipe, folder), strict=True)
    assert {held.get(0) for held in shapes} == first_table or (name == "can" and sharing)

    tower, tables = read_weights(recipe, folder / "before")
    expected_losses = train_unsharded(recipe, tower, tables)
    trained, trained_tables = read_weights(recipe, folder / "after")
    torch.testing.assert_close(list(losses), expected_losses, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(trained_tables, tables, rtol=0, atol=1e-5)
    torch.testing.assert_close(dict(trained.named_parameters()), dict(tower.named_parameters()), rtol=0, atol=1e-5)


def save_initial(recipe, folder):
    checkpoints.save(make_engine(recipe).weights(), folder)


def test_tables_start_the_same_under_any_sharding(one_worker, two_workers, folder):
    starts = []
    for sharding, group in [("auto", one_worker), ("row_wise", two_workers), ("column_wise", two_workers)]:
        recipe = make_recipe("dnn", {"train": [Shard("only", ROWS)]}, f"cluster.sharding={sharding}")
        group(save_initial, recipe, folder / sharding)
        starts.append(torch.cat(read_weights(recipe, folder / sharding)[1]))
    assert all(torch.equal(start, starts[0]) for start in starts)
    assert len(starts[0].unique(dim=0)) == sum(TABLE_SIZES)
    assert starts[0].std().item() == pytest.approx(0.01, rel=0.1)


def save_state(recipe, folder, loaded_from=None):
    engine = make_engine(recipe)
    if loaded_from:
        checkpoints.load(engine.state(), loaded_from)
    else:
        list(engine.train([batch(recipe, 0, dist.get_rank())], 16))
    checkpoints.save(engine.state(), folder)


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise"])
def test_weights_and_optimizer_state_survive_a_change_of_workers(one_worker, two_workers, folder, sharding):
    recipe = make_recipe("afn", {"train": [Shard("only", ROWS)]}, f"cluster.sharding={sharding}", lists=1)
    two_workers(save_state, recipe, folder / "two")
    one_worker(save_state, recipe, folder / "one", folder / "two")
    two_workers(save_state, recipe, folder / "two again", folder / "one")

    original = whole_state(folder / "two")
    assert {bool(tensor.any()) for key, tensor in original.items() if key.endswith("exp_avg_sq")} == {True}
    assert [tensor.any() for key, tensor in original.items() if key.startswith("adagrad")] == [True] * 4
    torch.testing.assert_close(whole_state(folder / "two again"), original, rtol=0, atol=0)


def train_afn_beside_dnn(recipes):
    afn, dnn = (make_engine(recipe) for recipe in recipes)
    before = [[weights.clone() for weights in engine.local_weights()] for engine in (afn, dnn)]
    list(afn.train([make_rows(16)], 16))
    unchanged = [
        list(map(torch.equal, e.local_weights(), b, strict=True)) for e, b in zip((afn, dnn), before, strict=True)
    ]
    storages = [{w.untyped_storage().data_ptr() for w in engine.local_weights()} for engine in (afn, dnn)]
    return unchanged, storages


def test_towers_share_no_parameter(one_worker):
    recipes = [make_recipe(name, {"train": [Shard("only", 16)]}) for name in ("afn", "dnn")]
    [((afn_unchanged, dnn_unchanged), (afn_storages, dnn_storages))] = one_worker(train_afn_beside_dnn, recipes)
    assert not afn_storages & dnn_storages
    assert not any(afn_unchanged[-len(TABLE_SIZES) :])
    assert all(dnn_unchanged)
