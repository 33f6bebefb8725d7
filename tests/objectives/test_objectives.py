"""Each objective's label check, loss, metrics and blend, against plain forms of them."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from sklearn.metrics import mean_absolute_error, ndcg_score, r2_score, roc_auc_score, root_mean_squared_error

from pipeline.dataset.targets import Targets, TargetSummary
from pipeline.errors import UserError
from pipeline.evaluation import ranking
from pipeline.evaluation.truth import Truth
from pipeline.models.labels import Label
from pipeline.models.losses import listwise
from pipeline.objectives.base import BlendContext
from pipeline.objectives.task import Task, TaskMetrics
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells
from pipeline.readers.parts import Span
from tests.features.fitting import data_settings

RANKING = "objective=ranking", "data.group=g"


def measured(label, scores, truth):
    """By two workers, in blocks that cut through groups."""
    workers = TaskMetrics(Task([label])), TaskMetrics(Task([label]))
    for index, block in enumerate(np.array_split(np.random.default_rng(0).permutation(len(scores)), 5)):
        workers[index % 2].add(scores[block], truth[block])
    workers[0].merge(workers[1])
    return workers[0].result()


def read(columns, *overrides):
    cells = {name: Cells.read(name, pa.array(values), CellFormat()) for name, values in columns.items()}
    return Targets.read(cells, data_settings(*overrides))


def test_regression_metrics_are_scikit_learns_far_from_zero():
    random = np.random.default_rng(0)
    labels, weights = 1e9 + random.standard_normal(500), random.integers(0, 3, 500).astype(float)
    scores = labels + random.normal(0.1, 0.5, 500)
    result = measured(Label("y", "regression", threshold=1e9), scores, Truth(labels, weights))
    for key, metric in {"rmse": root_mean_squared_error, "mae": mean_absolute_error, "r2": r2_score}.items():
        assert result[key] == pytest.approx(metric(labels, scores, sample_weight=weights))


def test_ranking_metrics_are_scikit_learns_with_ties_and_groups_of_no_relevant_row(monkeypatch):
    random = np.random.default_rng(0)
    groups, labels = np.arange(3000) // 15, random.choice(3, 3000, p=[0.9, 0.07, 0.03]).astype(float)
    scores, truth = labels + random.normal(0, 1, 3000), Truth(labels, np.ones(3000), groups=groups)
    lists = [(y, s) for y, s in zip(labels.reshape(-1, 15), scores.reshape(-1, 15), strict=True) if y.any()]
    result, tied = (measured(Label("y", "ranking"), own, truth) for own in (scores, scores.round()))
    assert result["groups"] == len(lists) < 200
    assert result["mrr"] == pytest.approx(np.mean([1 / (1 + (y[np.argsort(-s)] > 0).argmax()) for y, s in lists]))
    assert result["group_auc"] == pytest.approx(np.mean([roc_auc_score(y > 0, s) for y, s in lists]))
    assert tied["ndcg_at_10"] == pytest.approx(np.mean([ndcg_score([2**y - 1], [s.round()], k=10) for y, s in lists]))
    monkeypatch.setattr(ranking, "MAX_ROWS", 1000)
    sampled = measured(Label("y", "ranking"), scores, truth)
    assert (sampled["rows"], 20 < sampled["groups"] <= 1000 / 15) == (3000, True)
    assert sampled["ndcg_at_10"] == pytest.approx(result["ndcg_at_10"], abs=3 * sampled["ndcg_at_10_error"])


def test_aggregated_rows_measure_as_their_impressions_do():
    random = np.random.default_rng(0)
    trials, scores, weights = random.integers(0, 30, 200), random.normal(-1, 1, 200), random.random(200)
    clicks = random.binomial(trials, 1 / (1 + np.exp(-scores)))
    labels = np.concatenate([np.arange(n) < k for n, k in zip(trials, clicks, strict=True)]).astype(float)
    expected = measured(Label(), scores.repeat(trials), Truth(labels, weights.repeat(trials)))
    rates = [k / n if n else None for n, k in zip(trials, clicks, strict=True)]
    for column in (clicks, rates):
        truth = read({"y": column, "n": trials, "w": weights}, "data.trials=n", "data.weight=w").truth
        assert measured(Label(), scores, truth) == pytest.approx(expected)


def test_the_listwise_loss_is_each_groups_cross_entropy():
    scores, groups = (
        torch.tensor([50.0, 51, 49, 1, 2, 7, 7, 3], requires_grad=True),
        torch.tensor([0, 0, 0, 1, 1, 2, 2, 3]),
    )
    labels, weights = torch.tensor([2.0, 1, 0, 0, 0, 1, 5, 0]), torch.tensor([2.0, 2, 2, 1, 1, 1, 0, 0])
    loss = listwise(scores, labels * (weights > 0), weights, groups)
    torch.testing.assert_close(loss, -2 * torch.tensor([1, 1 / 3, 0]) @ scores[:3].log_softmax(0))
    assert torch.autograd.grad(loss, scores)[0].isfinite().all()


def test_an_amounts_blend_has_the_mean_of_all_rows_unless_the_newest_differ_beyond_chance():
    random = np.random.default_rng(0)
    means = (means := random.lognormal(0, 1, 5000)) / means.mean()
    labels, towers = (
        means * (random.random(5000) < 0.05) * 20,
        {"high": 1.3 * means - 0.3, "noise": np.tile([0.0, 2], 2500)},
    )
    [objective] = Task([Label("y", "regression", labels.std() / 2, floor=0)]).objectives

    def total(factor):
        blocks = [(towers, Truth(factor * labels, np.ones(5000)))].copy
        blend = objective.blend(list(towers), blocks, BlendContext(10**6, 1.0, 1.0, True, True, False))
        return objective.predictions(blend.logits(towers)).mean()

    assert total(1.1 / labels.mean()) == pytest.approx(1, abs=0.005)
    # It falls short of these rows' mean by the square of two standard errors, over the difference.
    error = (3 * labels / labels.mean() - 3 * means).std() / np.sqrt(5000)
    assert total(3 / labels.mean()) == pytest.approx(3 - (2 * error) ** 2 / 2, abs=0.02)


def test_a_blend_keeps_a_mean_that_the_features_explain():
    random = np.random.default_rng(0)
    means = random.normal(1, 10, 100)
    blocks = [({"exact": means}, Truth(means + random.normal(0, 0.1, 100), np.ones(100)))].copy
    blend = (
        Task([Label("y", "regression", 5)])
        .objectives[0]
        .blend(["exact"], blocks, BlendContext(10**6, 0, 0, True, True, False))
    )
    assert blend.logits({"exact": means}) == pytest.approx(means, abs=0.1)


def test_a_rankings_blend_is_no_worse_than_its_best_tower():
    random = np.random.default_rng(0)
    labels = (random.random(2000) < 0.2).astype(float)
    towers = {"good": labels + random.normal(0, 1, 2000), "loud": random.normal(0, 50, 2000)}
    blocks = [(towers, Truth(labels, np.ones(2000), groups=np.arange(2000) // 10))].copy
    assert ranking.fit_blend(list(towers), blocks).weights == {"good": 1, "loud": 0}


@pytest.mark.parametrize(
    ("columns", "overrides", "message"),
    [
        ({"y": [0, 3.5]}, (), "holds 3.5; .*objective=regression; for grades, objective=ranking; .*data.trials"),
        ({"y": [0, 2]}, (), "holds 2;"),
        ({"y": [1, None]}, (), "holds an empty cell;"),
        ({"y": ["no", "maybe"]}, (), "holds 'maybe';"),
        ({"y": ["yes", "no"]}, ("objective=regression",), "give objective=binary"),
        ({"y": [1.0, np.inf]}, ("objective=regression",), "holds inf"),
        ({"y": [1.0, None]}, ("objective=regression",), "may be null only if there are several"),
        ({"y": [0, 250], "g": [1, 1]}, RANKING, "give objective=regression"),
        ({"y": [0, 1], "g": [1, None]}, RANKING, "needs a group in every row"),
        ({"y": [0] * 10_001, "g": [7] * 10_001}, RANKING, "holds 7 in 10,001 rows"),
        ({"y": [5, 1], "n": [4, 9]}, ("data.trials=n",), "5 clicks in a row of 4 trials"),
        ({"y": [0], "n": [-1]}, ("data.trials=n",), "trials are finite numbers"),
        ({}, ("objective=ranking",), "needs data.group"),
        ({}, ("objective=rank",), "objective=rank is none of binary, regression, ranking"),
        ({}, ("objective=[binary,regression]",), "objective has 2 entries"),
        ({}, ("data.label=[y,z]", "data.numeric=[z]"), r"'z' is in both data.numeric and data.label"),
        ({}, ("data.label=[y,z]", "train.label_weights=[1]"), "one number for each label"),
        ({}, ("objective=regression", "data.negative_rate=0.5"), "needs one binary label"),
    ],
)
def test_a_label_that_does_not_fit_is_refused_with_what_would(columns, overrides, message):
    with pytest.raises(UserError, match=message):
        read(columns, *overrides)


def test_rates_in_one_file_and_counts_in_another_are_refused():
    first, second = TargetSummary(), TargetSummary()
    for summary, name, labels in ((first, "a", [0.5, 1]), (second, "b", [0, 1])):
        summary.observe(read({"y": labels, "n": [4, 4]}, "data.trials=n"), [Span(0, name, 2)])
    with pytest.raises(UserError, match="both rates and counts of clicks, in a and b"):
        first.merge(second, data_settings("data.trials=n"))


@pytest.mark.parametrize(
    "pair", [[1, 0], [1, -1], [1.0, 0.0], [True, False], ["1.0", "0"], ["TRUE", "false"], ["Yes", "NO"], ["+1", "0"]]
)
def test_label_spellings(pair):
    assert read({"y": pair}).truth.labels.tolist() == [1, 0]
