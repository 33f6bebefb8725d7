from contextlib import suppress
from dataclasses import replace
from functools import partial
from unittest.mock import create_autospec, patch

import numpy as np
import pytest
import torch
import torch.distributed as dist

from pipeline.dataset.manifest import WarmStart
from pipeline.dataset.shards import Shard, read_slice
from pipeline.errors import UserError
from pipeline.models.tower import build_tower
from pipeline.serving.folder import write_tower
from pipeline.training import checkpoints, loop, new_ids, warm_start
from pipeline.training.position import Position
from pipeline.training.progress import Progress
from pipeline.training.recovery import Recovery
from tests.support import snapshot
from tests.training.harness import (
    CPU,
    TABLE_SIZES,
    counts_of,
    make_engine,
    make_loop,
    make_recipe,
    make_rows,
    run_loop,
    whole_state,
    write_splits,
)


@pytest.mark.parametrize("seed", range(20))
def test_each_row_is_taken_once_through_any_changes_of_workers(seed):
    random = np.random.default_rng(seed)
    rows, steps = int(random.integers(1, 500)), int(random.integers(1, 30))
    position, taken = Position(1, steps, [(0, rows)], 1), []
    while position.step < steps:
        position = position.for_workers(int(random.integers(1, 6)))
        count = int(random.integers(1, steps - position.step + 1))
        for rank in range(position.workers):
            sizes = position.batch_sizes(rank)
            assert max(sizes) <= position.largest_batch
            taken += [row for span in position.remaining(rank) for row in range(*span)][: sum(sizes[:count])]
        position = replace(position, step=position.step + count)
    assert sorted(taken) == list(range(rows))


class Died(Exception):
    pass


def run_until(recipe, prepared, folder, last_step):
    """The rows of each step that this worker took, up to where it died."""
    tower = make_loop(recipe, prepared, folder)
    train, fed, steps = tower.engine.train, [], []

    def recording(batches, size):
        for loss in train((fed.append(rows.row) or rows for rows in batches), size):
            steps.append(fed[len(steps)])
            if len(steps) == last_step:
                raise Died
            yield loss

    tower.engine.train = recording
    with suppress(Died):
        tower.run()
    dist.barrier()
    return steps


@pytest.mark.parametrize(("before", "after"), [(2, 2), (2, 1), (1, 2)])
def test_a_run_that_dies_in_mid_epoch_loses_and_repeats_no_row(one_worker, two_workers, folder, before, after):
    groups, shards = (
        {1: one_worker, 2: two_workers},
        write_splits(folder, train=[21_001, 19_000], valid=[40_000], test=[50]),
    )
    overrides = "train.epochs=2", "train.batch_size=400"
    recipe = make_recipe("afn", shards, *overrides, "run.checkpoint_seconds=0")
    groups[before](run_loop, make_recipe("afn", shards, *overrides), folder, folder / "unbroken")
    first = groups[before](run_until, recipe, folder, folder / "broken", recipe.steps + 40)
    assert Progress.read(folder / "broken").newest == "2-step-32"
    second = groups[after](run_until, recipe, folder, folder / "broken", None)

    saved = [rows for steps in first for rows in steps[recipe.steps : recipe.steps + 32]]
    assert np.sort(np.concatenate(saved + [rows for steps in second for rows in steps])).tolist() == list(range(40_001))
    resumed, unbroken = (Progress.read(folder / name).finished[-1] for name in ("broken", "unbroken"))
    assert resumed.goal == pytest.approx(unbroken.goal, abs=0 if before == after else 0.001)
    assert resumed.loss == pytest.approx(unbroken.loss, abs=1e-12 if before == after else 0.002)
    assert {path.name for path in (folder / "broken" / "checkpoints").iterdir() if "step" in path.name} == set()


def step_on_a_bad_batch(recipe, folder):
    engine, rows = make_engine(recipe), make_rows(16)
    before = [table.clone() for table in engine.local_weights()[-len(TABLE_SIZES) :]]
    rows.values[3] = np.nan
    [loss] = engine.train([rows], 16)
    with pytest.raises(UserError, match="no longer finite"):
        Recovery(engine, recipe, Progress(folder), {}).save_weights(1)
    return loss.item(), list(map(torch.equal, before, engine.local_weights()[-len(TABLE_SIZES) :], strict=True))


@pytest.mark.parametrize("name", ["afn", "dnn"])
def test_a_loss_that_is_not_finite_reaches_no_table_and_no_checkpoint(one_worker, folder, name):
    [(loss, unchanged)] = one_worker(step_on_a_bad_batch, make_recipe(name, {"train": [Shard("only", 16)]}), folder)
    assert np.isnan(loss)
    assert all(unchanged)
    assert not list(folder.iterdir())


def save_started(recipe, folder, steps):
    engine = make_engine(recipe)
    Recovery(engine, recipe, Progress(folder), {0: np.array([40, 100])})
    list(engine.train([make_rows(200)] * steps, 200))
    checkpoints.save(engine.state(), folder)


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise"])
def test_a_warm_start_carries_weights_and_optimizers_into_grown_tables(one_worker, two_workers, folder, sharding):
    recipe = make_recipe("afn", {"train": [Shard("only", 200)]}, f"cluster.sharding={sharding}")
    one_worker(save_started, recipe, folder / "old", 2)
    checkpoints.read_tower(folder / "old", tower := build_tower(recipe.tower, recipe.schema))
    dims = tower.table_dims(recipe.schema)
    write_tower(
        folder / "model/towers/afn",
        tower,
        zip(recipe.schema.tables, checkpoints.read_tables(folder / "old", dims), strict=True),
    )
    warm_start.store_optimizers(folder / "old", dims, folder / "optimizers/afn")
    grown = partial(
        make_recipe, "afn", recipe.prepared.shards, f"cluster.sharding={sharding}", sizes=[120, *TABLE_SIZES[1:]]
    )
    start = WarmStart(str(folder), 0.5, 0, batch_rows=400)
    two_workers(save_started, grown(), folder / "fresh", 0)
    two_workers(save_started, grown(warm_start=start), folder / "warm", 0)

    old, expected, warm = (whole_state(folder / name) for name in ("old", "fresh", "warm"))
    expected |= {key: tensor for key, tensor in old.items() if key.startswith(("tower", "adam"))}
    stored = [sums[:, :10] for key, sums in old.items() if key.startswith("adagrad")]
    # Half for the days that have passed, and sixteen times for batches of 100 rows.
    scale, least_median = 8, new_ids.least_median(stored)
    for table in dims:
        key, rows = f"tables.{checkpoints.table_key(table)}", [row for row in range(table.rows) if row != 40]
        expected[key][rows, :10] = old[key][rows, :10]
        new_sums, old_sums = (state[f"adagrad.{key}.{table.name}.momentum1"] for state in (expected, old))
        new_sums[rows, :10] = old_sums[rows, :10] * scale
        new_sums.clamp_(min=scale * least_median / 2)
    first = expected["tables.embedding_bags.field0.weight"]
    first[[40, 100]] = first[0].clone()
    torch.testing.assert_close(warm, expected, rtol=0, atol=0)


def test_rows_that_were_never_used_do_not_lower_the_next_floor_of_the_sums():
    sums = torch.cat([torch.zeros(100, 2), torch.full((100, 2), 0.01), torch.tensor([[1, 2], [3, 4], [5, 0.01]])])
    assert new_ids.least_median([sums, 2 * sums]) == 3


def catch_up(recipe, prepared, folder):
    def table_rows(recipe):
        rows = counts_of(recipe)
        rows.new = {0: np.array([60, 119])}
        return rows

    loop.TowerLoop(recipe, table_rows, partial(map, partial(read_slice, prepared)), folder, CPU).run()
    dist.barrier()


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise"])
def test_the_catch_up_follows_the_scores_and_repeats_exactly(two_workers, folder, sharding):
    shards = write_splits(folder, train=[900], valid=[300], test=[50], catch_up=[350])
    overrides = "train.epochs=2", f"cluster.sharding={sharding}"
    plain = {split: shards[split] for split in ("train", "valid", "test")}
    for name, own in (("plain", plain), ("caught up", shards)):
        two_workers(catch_up, make_recipe("dnn", own, *overrides, sizes=[120, 7, 3, 2]), folder, folder / name)
    assert len(snapshot(folder / "plain/logits")) == 2
    assert sorted(snapshot(folder / "plain/logits").values()) == sorted(snapshot(folder / "caught up/logits").values())

    progress = Progress.read(folder / "caught up")
    best, final = (whole_state(progress.weights(name)) for name in (progress.best.number, "catch_up"))
    before, after = (state["tables.embedding_bags.field0.weight"] for state in (best, final))
    assert not torch.equal(before[:53], after[:53])
    assert torch.equal(after[[60, 119]], before[[0, 0]])
    two_workers(catch_up, make_recipe("dnn", shards, *overrides, sizes=[120, 7, 3, 2]), folder, progress.folder)
    torch.testing.assert_close(whole_state(progress.weights("catch_up")), final, rtol=0, atol=0)


def save_in_small_pieces(recipe, folder):
    with patch.object(checkpoints, "PIECE_VALUES", 50):
        save_started(recipe, folder, 0)


@pytest.mark.parametrize("sharding", ["row_wise", "column_wise"])
def test_tables_are_saved_and_exported_in_pieces(one_worker, two_workers, folder, sharding, monkeypatch):
    recipe = make_recipe("dnn", {"train": [Shard("only", 200)]}, f"cluster.sharding={sharding}")
    one_worker(save_started, recipe, folder / "whole", 0)
    two_workers(save_in_small_pieces, recipe, folder / "pieces")
    torch.testing.assert_close(whole_state(folder / "pieces"), whole := whole_state(folder / "whole"), rtol=0, atol=0)
    monkeypatch.setattr(checkpoints, "PIECE_VALUES", 70)
    monkeypatch.setattr(
        checkpoints.Checkpoint,
        "_read",
        read := create_autospec(checkpoints.Checkpoint._read, side_effect=checkpoints.Checkpoint._read),
    )
    [table] = checkpoints.read_tables(folder / "pieces", {recipe.schema.features[0].table: 10})
    assert max(map(len, pieces := list(table.pieces))) == 5
    assert (np.concatenate(pieces) == whole["tables.embedding_bags.field0.weight"][:, :10].numpy()).all()
    assert read.call_count == len({call.args for call in read.call_args_list})


def resume_on_another_kind_of_device(recipe, prepared, folder):
    """A GPU's generator has a state of 16 bytes."""
    with patch.object(Recovery, "_draws", lambda _: {"draws0": torch.zeros(16, dtype=torch.uint8)}):
        run_until(recipe, prepared, folder, 20)
    return len(run_until(recipe, prepared, folder, None))


def test_a_checkpoint_from_within_an_epoch_on_gpus_resumes_on_cpus(one_worker, folder):
    shards = write_splits(folder, train=[20_000], valid=[100], test=[50])
    recipe = make_recipe("dnn", shards, "train.epochs=1", "train.batch_size=400", "run.checkpoint_seconds=0")
    assert one_worker(resume_on_another_kind_of_device, recipe, folder, folder / "tower") == [50 - 16]


def run_when_asked(recipe, prepared, folder):
    """The steps after which a checkpoint was saved. Only the first worker hears of the wish."""
    tower, steps = make_loop(recipe, prepared, folder), []
    tower.recovery.save_position = lambda position: steps.append(position.step)
    tower.run(wants_checkpoint=lambda: dist.get_rank() == 0 and not steps)
    return steps


def test_all_workers_save_a_checkpoint_when_the_job_is_about_to_end(two_workers, folder):
    shards = write_splits(folder, train=[40_000], valid=[100], test=[50])
    recipe = make_recipe("dnn", shards, "train.epochs=1", "train.batch_size=800")
    assert two_workers(run_when_asked, recipe, folder, folder / "tower") == [[16], [16]]
