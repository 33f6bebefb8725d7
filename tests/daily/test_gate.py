from functools import cache

import numpy as np
import pytest

from pipeline.daily.gate import compare
from pipeline.evaluation.metrics import sigmoid
from pipeline.evaluation.truth import Truth
from pipeline.models.labels import Label
from pipeline.objectives.task import Task
from tests.support import settings

CLICK = Task([Label()])


@cache
def gate(*overrides):
    return settings("registry=r", "data.train=a", "data.label=y", "data.date=dt", *overrides, job="retrain").gate


def sample(seed, rows, noise=0.4, shift=0.0):
    """Two models that each see the truth through noise of their own."""
    random = np.random.default_rng(seed)
    truth = random.normal(-1.5, 1, rows)
    logits = truth + shift + random.normal(0, noise, rows), truth + random.normal(0, 0.4, rows)
    known = Truth(random.random(rows) < sigmoid(truth), random.integers(0, 3, rows).astype(float))
    return lambda: [(*(own[part::3] for own in logits), known[part::3]) for part in range(3)]


@pytest.mark.parametrize("rows", [200, 5000])
def test_an_equal_model_is_hardly_ever_rejected_however_few_the_rows(rows):
    defaults = gate()
    assert sum(not all(one.passes for one in compare(sample(seed, rows), CLICK, defaults)) for seed in range(200)) <= 2


def test_the_standard_errors_are_the_spread_over_samples():
    one_error = gate("gate.auc=0", "gate.logloss=0", "gate.standard_errors=1")
    results = np.array(
        [
            [(one.worse_by, one.allowed) for one in compare(sample(seed, 2000), CLICK, one_error)[:2]]
            for seed in range(300)
        ]
    )
    assert results[..., 1].mean(axis=0) == pytest.approx(results[..., 0].std(axis=0), rel=0.12)


@pytest.mark.parametrize(
    ("change", "failing"),
    [({"noise": 0.55}, {"auc", "logloss"}), ({"shift": 0.3}, {"logloss", "calibration"}), ({"noise": 0.2}, set())],
)
def test_a_worse_model_fails_on_what_it_is_worse_at(change, failing):
    assert {one.metric for one in compare(sample(0, 100_000, **change), CLICK, gate()) if not one.passes} == failing


@pytest.mark.parametrize(("objective", "metric"), [("regression", "rmse"), ("ranking", "ndcg_at_10")])
def test_other_objectives_reject_a_worse_model_by_a_true_standard_error(objective, metric):
    def compared(seed, noise, *overrides):
        random = np.random.default_rng(seed)
        means = random.normal(2, 1, 2000)
        truth = Truth(
            (means + random.normal(0, 1, 2000)).clip(0, 4).round(), np.ones(2000), groups=np.arange(2000) // 8
        )
        blocks = [(means + random.normal(0, noise, 2000), means + random.normal(0, 0.4, 2000), truth)]
        return compare(blocks.copy, Task([Label("y", objective)]), gate(*overrides))[0]

    gate_ = "gate.rmse=0", "gate.ndcg=0", "gate.standard_errors=1"
    gaps, errors = np.transpose(
        [(one.worse_by, one.allowed) for one in (compared(seed, 0.4, *gate_) for seed in range(150))]
    )
    assert errors.mean() == pytest.approx(gaps.std(), rel=0.15)
    assert (compared(0, 1.2).metric, compared(0, 1.2).passes, compared(0, 0.4).passes) == (metric, False, True)
