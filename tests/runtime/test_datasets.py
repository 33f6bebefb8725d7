import numpy as np
import pytest

from pipeline.dataset.rows import Rows
from pipeline.dataset.shards import ShardSlice, read_slice
from pipeline.errors import Damaged
from pipeline.runtime import datasets
from pipeline.storage import locate
from tests.support import damage
from tests.training.harness import write_splits


def test_every_row_comes_through_ray_data_whole_and_in_order(shared_ray, tmp_path, monkeypatch):
    folder = locate(str(tmp_path))
    shards = write_splits(folder, train=[30, 7, 50, 1, 20, 9])["train"]
    slices = [ShardSlice("train", shard.name, 0, shard.rows, (1,)) for shard in reversed(shards)]
    expected = Rows.concatenate([read_slice(folder, part) for part in slices])
    monkeypatch.setattr(datasets, "WINDOW_CELLS", 4 * 60)
    monkeypatch.setattr(datasets, "read_slice", lambda *_: pytest.fail("read in this process"))
    dataset = datasets.started(datasets.prepared_dataset().iterator())

    streamed = Rows.concatenate(list(datasets.stream_rows(dataset, folder, 4, 2, slices)))

    np.testing.assert_equal(vars(streamed), vars(expected))
    assert not list(datasets.stream_rows(dataset, folder, 4, 2, []))
    with pytest.raises(RuntimeError, match="fewer rows than their manifest"):
        list(datasets.stream_rows(dataset, folder, 4, 2, [ShardSlice("train", shards[0].name, 0, 31)]))


@pytest.mark.usefixtures("shared_ray")
def test_a_damaged_shard_reaches_the_worker_as_such(tmp_path):
    shards = write_splits(folder := locate(str(tmp_path)), train=[50, 50])["train"]
    damage(folder / "train" / shards[1].name)
    slices = [ShardSlice("train", shard.name, 0, 50) for shard in shards]
    with pytest.raises(Damaged, match=f"{shards[1].name} is damaged"):
        list(datasets.stream_rows(datasets.prepared_dataset().iterator(), folder, 4, 2, slices))
