import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from pipeline.evaluation import metrics as module
from pipeline.evaluation.metrics import Metrics, sigmoid
from pipeline.evaluation.truth import Truth


def sample(rows, centre, spread):
    random = np.random.default_rng(0)
    logits = (centre + spread * random.standard_normal(rows)).astype(np.float32)
    return logits, (random.random(rows) < sigmoid(logits)).astype(np.int8)


def over_two_workers(logits, labels, blocks, weights=None):
    weights = np.ones(len(labels)) if weights is None else weights
    workers = Metrics(), Metrics()
    for index, block in enumerate(np.array_split(np.arange(len(labels)), blocks)):
        workers[index % 2].add(logits[block], Truth(labels[block], weights[block]))
    workers[0].merge(workers[1])
    return workers[0]


@pytest.mark.parametrize(
    ("rows", "centre", "spread"),
    [(101, 0, 2), (100_003, -7.4, 1), (10_007, -1, 1e-6), (10_007, 0, 0), (3_000_017, -7.4, 1)],
    ids=["few rows", "0.1% clicks", "scores nearly tied", "all tied", "more scores than bins"],
)
def test_metrics_match_scikit_learn(rows, centre, spread):
    logits, labels = sample(rows, centre, spread)
    predicted = sigmoid(logits)
    loss = log_loss(labels, predicted)

    result = over_two_workers(logits, labels, 7).result()
    assert {key: value for key, value in result.items() if not key.endswith("_error")} == pytest.approx(
        {
            "auc": roc_auc_score(labels, logits),
            "logloss": loss,
            "normalized_entropy": loss / log_loss(labels, np.full(rows, labels.mean())),
            "calibration": predicted.sum() / labels.sum(),
            "rows": rows,
        },
        abs=1e-6,
    )


@pytest.mark.parametrize(("non_click_weight", "weight_spread"), [(1, 0), (100, 0), (1, 1)])
def test_the_error_of_auc_is_its_spread_over_samples(non_click_weight, weight_spread):
    logits, labels = (array.reshape(400, -1) for array in sample(400_000, -1.5, 1))
    weights = np.where(labels, 1, non_click_weight) * np.random.default_rng(1).lognormal(0, weight_spread, labels.shape)
    samples = [over_two_workers(logits[index], labels[index], 2, weights[index]) for index in range(400)]
    spread = np.std([one.result()["auc"] for one in samples])
    assert np.mean([one.auc_error() for one in samples]) == pytest.approx(spread, rel=0.1)


def test_weighted_metrics_match_scikit_learn():
    logits, labels = sample(5003, -1, 1)
    weights = np.random.default_rng(1).exponential(size=5003) * (np.arange(5003) > 1000)
    result = over_two_workers(logits, labels, 7, weights).result()
    assert result["auc"] == pytest.approx(roc_auc_score(labels, logits, sample_weight=weights))
    assert result["logloss"] == pytest.approx(log_loss(labels, sigmoid(logits), sample_weight=weights))
    assert result["calibration"] == pytest.approx(weights @ sigmoid(logits) / (weights @ labels))
    assert result["rows"] == 5003


def test_memory_is_bounded_and_grouping_does_not_matter(monkeypatch):
    monkeypatch.setattr(module, "MAX_BINS", 4096)
    logits, labels = sample(200_000, 0, 1)
    merged = over_two_workers(logits, labels, 100)

    assert len(merged.scores.totals()[0]) <= 4096
    assert merged.result()["auc"] == over_two_workers(logits[::-1], labels[::-1], 3).result()["auc"]
    assert merged.result()["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-5)


def test_certain_and_wrong_scores_cost_a_finite_loss():
    metrics = Metrics()
    metrics.add(np.array([-3e38, 3e38, -0.0, 0.0], np.float32), Truth(np.array([1, 0, 1, 0]), np.ones(4)))
    assert metrics.result()["logloss"] == pytest.approx(1.5e38)
    assert metrics.result()["auc"] == 0.125


def test_standard_errors_are_the_spread_over_fresh_samples():
    random, results = np.random.default_rng(0), []
    for _ in range(400):
        logits, metrics = random.standard_normal(1000) - 1, Metrics()
        metrics.add(logits, Truth(random.random(1000) < sigmoid(logits), random.integers(1, 4, 1000).astype(float)))
        results.append(metrics.result())
    for key in ("auc", "logloss", "calibration"):
        spread = np.std([result[key] for result in results])
        assert np.mean([result[f"{key}_error"] for result in results]) == pytest.approx(spread, rel=0.1)
