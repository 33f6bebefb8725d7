from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from pipeline.dataset import shuffle
from pipeline.dataset.rows import Rows, pack_items, unpack_items
from pipeline.dataset.shards import Shard, ShardSlice, read_slice, scoring_rounds, training_slices, write_shard
from pipeline.errors import Damaged
from pipeline.storage import locate
from pipeline.training.position import Position
from tests.training.harness import make_rows, with_lists


def numbered(start, stop, numeric=1):
    row = np.arange(start, stop)
    matrix = np.column_stack([row, row + 1, row + 2])
    return Rows(row, (row % 2).astype(np.int8), matrix.astype(np.int32), np.float32(matrix[:, :numeric]))


@pytest.mark.parametrize("numeric", [0, 2])
def test_rows_survive_arrow_even_when_sliced(numeric):
    rows = numbered(0, 10, numeric)
    np.testing.assert_equal(vars(Rows.from_table(rows.to_table().slice(3, 4))), vars(rows[3:7]))


def test_lists_weights_and_groups_stay_with_their_rows(tmp_path):
    plain = numbered(0, 10)
    lengths = np.int32(plain.row % 3 + 1)
    lists = [pack_items(np.int32(plain.row.repeat(lengths)), lengths)]
    rows = replace(plain, weight=np.float32(plain.row), group=-plain.row, lists=lists)
    shard = write_shard(locate(str(tmp_path / "train")), rows)
    stored = read_slice(locate(str(tmp_path)), ShardSlice("train", shard.name, 2, 9, seed=(1,)))

    joined = Rows.concatenate([stored[1:], rows[4:6]])
    items, lengths = unpack_items(joined[1:].lists[0])
    assert items.tolist() == joined.row[1:].repeat(joined.row[1:] % 3 + 1).tolist()
    assert joined.weight.tolist() == (-joined.group).tolist() == joined.row.tolist()


@pytest.mark.parametrize("workers", [1, 2, 3, 7, 200])
def test_workers_take_each_row_once_in_equal_shares(workers):
    stored = {"a": numbered(0, 50), "b": numbered(50, 51), "c": numbered(51, 101)}
    shards = [Shard(name, len(rows)) for name, rows in stored.items()]

    def taken(slices):
        return [row for part in slices if part for row in part.cut(stored[part.shard]).row.tolist()]

    def share(epoch, rank):
        return taken(training_slices(shards, 0, epoch, Position(epoch, 3, [(0, 101)], workers).remaining(rank)))

    shares = [share(1, rank) for rank in range(workers)]
    assert sorted(row for share in shares for row in share) == list(range(101))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    assert shares != [share(2, rank) for rank in range(workers)]

    rounds = [list(scoring_rounds("valid", shards, rank, workers)) for rank in range(workers)]
    assert sorted(taken(part for dealt in rounds for part, _ in dealt)) == list(range(101))
    assert len({tuple(largest for _, largest in dealt) for dealt in rounds}) == 1


def test_the_shuffle_mixes_a_sorted_log_and_keeps_every_row(tmp_path):
    folder, bounds = locate(str(tmp_path)), [0, 1, 5, *range(20_000, 400_001, 20_000)]
    spills = [shuffle.spill(folder, numbered(*pair), np.arange(pair[1] - pair[0]), 0) for pair in pairwise(bounds)]
    shards = [shuffle.gather(folder, chunks, 0) for chunks in shuffle.deal(spills, 100_000, 0)]

    everything = Rows.concatenate(shards)
    np.testing.assert_equal(vars(everything[np.argsort(everything.row)]), vars(numbered(0, 400_000)))
    assert [len(shard) for shard in shards] == pytest.approx([100_000] * 4, abs=shuffle.CHUNK_ROWS)
    for shard in shards:
        assert len(np.unique(shard.row[:500] // 20_000)) >= 18


def test_no_flipped_bit_in_a_shard_reads_back_as_other_rows(tmp_path):
    folder, rows = locate(str(tmp_path)), with_lists(make_rows(40), 1)
    shard = write_shard(folder / "train", rows)
    content, refused = (path := folder / "train" / shard.name).read_bytes(), 0
    for place, bit in enumerate(np.random.default_rng(0).integers(0, 8, len(content))):
        path.write_bytes(content[:place] + bytes([content[place] ^ 1 << bit]) + content[place + 1 :])
        try:
            assert read_slice(folder, ShardSlice("train", shard.name, 0, 40)).to_table().equals(rows.to_table())
        except Damaged:
            refused += 1
    assert refused > len(content) / 2
