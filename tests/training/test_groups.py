"""A group to rank stays whole through the shuffle, the shards, the workers' batches and a resume."""

from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import accumulate

import numpy as np
import pytest

from pipeline.dataset import group_shuffle
from pipeline.dataset.shards import read_slice, training_slices, write_shard
from pipeline.models.labels import Label
from pipeline.storage import locate
from pipeline.training.batches import GroupStream
from pipeline.training.position import Position
from pipeline.training.progress import Progress
from tests.features.fitting import data_settings
from tests.training.harness import make_recipe, make_rows, run_epochs, run_loop

ROWS = 3000
# Of 1 to 200 rows, and scattered over the log.
GROUPS = (np.random.default_rng(0).random(ROWS) ** 2 * 250).astype(np.int64)
SIZES = Counter(GROUPS.tolist())


def in_process(items, function, *shared):
    return (function(item, *shared) for item in items)


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.setattr(group_shuffle, "MAX_RANGES", 3)
    monkeypatch.setattr(group_shuffle, "CHUNK_ROWS", 16)
    rows, folders = replace(make_rows(ROWS), group=GROUPS), (locate(f"{tmp_path}/spills"), locate(f"{tmp_path}/train"))
    spills = [group_shuffle.spill(folders[0], rows[start : start + 300], 0) for start in range(0, ROWS, 300)]
    shards, largest = zip(*group_shuffle.shuffle(spills, 400, folders, data_settings(), in_process), strict=True)
    assert (max(largest), len(shards) > 5, (tmp_path / "spills" / "1").exists()) == (max(SIZES.values()), True, True)
    return list(shards)


def batches(folder, shards, start, rank, steps):
    slices = training_slices(shards, 0, start.epoch, start.remaining(rank))
    slices = [
        replace(part, place=place) for part, place in zip(slices, accumulate(map(len, slices), initial=0), strict=False)
    ]
    stream = GroupStream(map(partial(read_slice, folder), slices), make_rows(0))
    return [stream.take(rows) for rows in start.batch_sizes(rank)[:steps]]


def test_each_group_trains_once_in_one_batch_also_across_a_resume_on_other_workers(shards, tmp_path):
    first, folder = Position(1, 20, [(0, ROWS)], 3), locate(str(tmp_path))
    second = replace(first, step=7).for_workers(2)
    found = [one for rank in range(3) for one in batches(folder, shards, first, rank, 7)]
    found += [one for rank in range(2) for one in batches(folder, shards, second, rank, 20)]
    assert sorted(np.concatenate([batch.row for batch in found])) == list(range(ROWS))
    assert all(SIZES[group] == size for batch in found for group, size in Counter(GROUPS[batch.row].tolist()).items())
    assert max(map(len, found)) <= second.largest_batch + max(SIZES.values())


def test_two_workers_learn_to_rank_and_resume_as_if_unbroken(two_workers, shards, tmp_path):
    folder, held_out = locate(str(tmp_path)), replace(make_rows(600, ROWS), group=np.arange(600) // 10)
    splits = {"train": shards, **{split: [write_shard(folder / split, held_out)] for split in ("valid", "test")}}
    known = {"labels": [Label("y", "ranking")], "largest_group": max(SIZES.values())}
    short, whole = (
        make_recipe("dnn", splits, f"train.epochs={epochs}", "train.batch_size=128", **known) for epochs in (1, 3)
    )
    two_workers(run_loop, whole, folder, folder / "unbroken")
    two_workers(run_epochs, short, folder, folder / "resumed")
    two_workers(run_loop, whole, folder, folder / "resumed")
    unbroken, resumed = (
        [epoch.valid for epoch in Progress.read(folder / name).finished] for name in ("unbroken", "resumed")
    )
    assert resumed == unbroken
    assert unbroken[-1]["group_auc"] > 0.75
