import numpy as np
import pytest

from pipeline.dataset.splits import SplitRule, cut_by_time


def test_a_split_depends_on_the_row_and_the_seed_alone():
    def assign(rows, seed):
        return SplitRule([(0.8, 0.1, 0.1)], [], seed).assign(rows, None)

    rows = np.arange(100_000)
    splits = assign(rows, 0)
    assert np.bincount(splits) / len(rows) == pytest.approx([0.8, 0.1, 0.1], abs=0.005)
    assert (assign(rows[777::3], 0) == splits[777::3]).all()
    assert ((assign(rows, 1) == 2) & (splits == 2)).mean() == pytest.approx(0.01, abs=0.002)


@pytest.mark.parametrize(("shares", "sizes"), [((0.8, 0.1, 0.1), [800, 100, 100]), ((0.9, 0.0, 0.1), [900, 0, 100])])
def test_by_time_each_split_follows_the_one_before(shares, sizes):
    seconds = np.random.default_rng(0).permutation(1000) * 60
    rule = SplitRule(*cut_by_time(np.sort(seconds), np.ones(1000), shares), 0)
    splits = rule.assign(np.arange(1000), seconds)
    assert splits[np.argsort(seconds)].tolist() == np.repeat([0, 1, 2], sizes).tolist()


def test_a_few_late_rows_never_become_the_whole_training_split():
    shares = 0.8, 0.1, 0.1
    assert cut_by_time(np.arange(2), np.array([50, 50_000]), shares) is None
    assert cut_by_time(np.arange(3), np.array([50, 20_000, 20_000]), shares) == ([(1, 0, 0), (0, 0.5, 0.5)], [2])
