import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from pipeline.evaluation.combiner import fit_cautious_combiner, fit_combiner
from pipeline.evaluation.metrics import sigmoid


def fit(logits, labels, weights=None):
    weights = np.ones(len(labels)) if weights is None else weights
    blocks = np.array_split(np.arange(len(labels)), 3)
    return fit_combiner(
        list(logits), lambda: [({k: v[b] for k, v in logits.items()}, labels[b], weights[b]) for b in blocks]
    )


@pytest.mark.parametrize(("weights", "scale"), [([0.7, 0.2], 2), ([0.5], 2), ([1.0, -0.4, 0.3], 1), ([0.01, 0.02], 90)])
def test_it_finds_logistic_regressions_solution(weights, scale):
    random = np.random.default_rng(0)
    inputs = scale * random.standard_normal((50_000, len(weights)))
    labels = random.random(len(inputs)) < sigmoid(inputs @ weights - 1)
    reference = LogisticRegression(alpha=1e-9, tol=1e-9).fit(inputs, labels)

    combiner = fit({f"tower{index}": column for index, column in enumerate(inputs.T)}, labels)
    assert list(combiner.weights.values()) == pytest.approx(reference.coef_[0], abs=1e-3)
    assert combiner.bias == pytest.approx(reference.intercept_[0], abs=1e-3)


def test_identical_towers_that_separate_the_rows_get_equal_and_moderate_weights():
    logits = np.linspace(-1, 1, 20)
    weights = fit({"a": logits, "b": logits}, logits > 0).weights
    assert weights["a"] == pytest.approx(weights["b"])
    assert 0.5 < weights["a"] < 5


def test_a_weight_counts_as_that_many_rows():
    random = np.random.default_rng(0)
    logits, labels, times = random.standard_normal(500), random.random(500) < 0.3, random.integers(0, 4, 500)
    weighted, repeated = fit({"a": logits}, labels, times), fit({"a": logits.repeat(times)}, labels.repeat(times))
    assert (weighted.weights["a"], weighted.bias) == pytest.approx((repeated.weights["a"], repeated.bias), abs=1e-5)


def test_a_cautious_blend_keeps_the_towers_number_of_clicks_and_is_not_turned_by_a_few():
    random = np.random.default_rng(0)
    logits = {name: random.standard_normal(5000) - 7 for name in "ab"}
    labels = np.isin(np.arange(5000), logits["a"].argsort()[2000:2003])
    combiner = fit_cautious_combiner("ab", lambda: [(logits, labels, np.ones(5000))])
    assert list(combiner.weights.values()) == pytest.approx([0.5, 0.5], abs=0.15)
    assert sigmoid(combiner.logits(logits)).sum() == pytest.approx(sum(map(sigmoid, logits.values())).sum() / 2)
    at_rate = fit_cautious_combiner("ab", lambda: [(logits, labels, np.ones(5000))], 0.004)
    assert sigmoid(at_rate.logits(logits)).mean() == pytest.approx(0.004)
