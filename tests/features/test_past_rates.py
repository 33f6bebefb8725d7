import numpy as np
import pytest

from pipeline.features import past_rates
from pipeline.features.past_rates import DECAY, PastCount, PastRate, fit_in_order

OVERALL = np.array([750, 250])


def fit(keys, labels, periods, folder, limit=1000):
    fields = [kind.empty("ad", OVERALL, 1000) for kind in (PastRate, PastCount)]
    blocks = zip(*(np.array_split(array, 3) for array in (keys, 1 - labels, labels, periods)), strict=True)
    fields, values = fit_in_order(fields, blocks, 4, limit, folder)
    return fields, np.array(values)


@pytest.fixture
def log():
    random = np.random.default_rng(0)
    return random.integers(0, 30, 300), random.random(300) < 0.25, random.integers(0, 4, 300)


def test_a_row_gets_the_decayed_rate_of_earlier_periods_and_the_model_that_of_all(log, tmp_path, monkeypatch):
    monkeypatch.setattr(past_rates, "CHUNK_ROWS", 64)
    (keys, labels, periods), (fields, values) = log, fit(*log, tmp_path)

    def expected(key, period):
        weights = (keys == key) * (periods < period) * DECAY ** (period - 1.0 - periods)
        rate = (weights @ labels + 0.25 * 20 / 3) / (weights.sum() + 20 / 3)
        odds, count = 3 * rate / (1 - rate), 1 + np.log1p(weights.sum())
        return odds / (1 + odds), count / (count + 6)

    np.testing.assert_allclose(values, list(map(expected, keys, periods, strict=True)), rtol=1e-5)
    stored = np.column_stack([field.scales(np.array([3, 99])) for field in fields])
    np.testing.assert_allclose(stored, [expected(3, 4), (0.5, 1 / 7)], rtol=1e-5)


def test_no_label_reaches_a_row_of_its_own_period(log, tmp_path):
    keys, labels, periods = log
    before, after = (fit(keys, own, periods, tmp_path)[1] for own in (labels, labels ^ (periods == 2)))
    assert (before[periods <= 2] == after[periods <= 2]).all()
    assert (before[periods == 3] != after[periods == 3]).any()


def test_the_ids_are_bounded_and_idle_ones_are_forgotten(log, tmp_path):
    [field, _], _ = fit(*log, tmp_path, limit=10)
    assert len(field.keys) == 10
    assert field.with_rows((np.array([77]), np.array([[1, 0]])), 0.001, 10).keys.tolist() == [77]
