import numpy as np
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from pipeline.dataset.logits import matched_logits
from pipeline.errors import UserError
from pipeline.evaluation.metrics import sigmoid
from pipeline.training.averaging import WeightAverage
from pipeline.training.progress import Epoch, Progress
from tests.training.harness import make_recipe, run_loop, write_splits


def scores(folder, name, shards, split="valid"):
    blocks = list(matched_logits(folder, {name: folder / name}, split, shards[split]))
    return np.concatenate([block.logits[name] for block in blocks]), np.concatenate(
        [block.truth.labels for block in blocks]
    )


@pytest.mark.parametrize(
    ("valid", "centre"),
    [([5003, 2500, 2504], 0), ([10_007], 0), ([60_000, 40_003], -7.8)],
    ids=["uneven shards", "a worker with no rows", "0.1% clicks"],
)
def test_validation_on_a_prime_number_of_rows_matches_scikit_learn(two_workers, folder, valid, centre):
    shards = write_splits(folder, centre, train=[1009], valid=valid, test=[2049])
    two_workers(run_loop, make_recipe("afn", shards, "train.epochs=2"), folder, folder / "afn")

    logits, labels = scores(folder, "afn", shards)
    measured = Progress.read(folder / "afn").best.valid
    assert measured["rows"] == len(labels) == sum(valid)
    assert measured["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-7)
    assert measured["logloss"] == pytest.approx(log_loss(labels, sigmoid(logits)), abs=1e-7)


@pytest.mark.parametrize("name", ["afn", "dnn"])
@pytest.mark.parametrize(("rows", "batch"), [(65, 64), (5, 4), (3, 4), (1, 4)])
def test_batches_of_one_row_and_of_none_neither_crash_nor_hang(one_worker, two_workers, folder, name, rows, batch):
    shards = write_splits(folder, train=[rows], valid=[2049], test=[1])
    recipe = make_recipe(name, shards, "train.epochs=2", f"train.batch_size={batch}")
    for tower, group in (("one", one_worker), ("two", two_workers)):
        group(run_loop, recipe, folder, folder / tower)
        assert np.isfinite(scores(folder, tower, shards)[0]).sum() == 2049
        assert np.isfinite(scores(folder, tower, shards, "test")[0]).sum() == 1


def train_in_two_runs(folder, shards, first, second, *overrides):
    first(run_loop, make_recipe("afn", shards, "train.epochs=1", *overrides), folder, folder / "resumed")
    second(run_loop, make_recipe("afn", shards, "train.epochs=3", *overrides), folder, folder / "resumed")
    return Progress.read(folder / "resumed").finished


@pytest.mark.parametrize("average", [True, False])
def test_a_resumed_run_equals_an_unbroken_one(two_workers, folder, average):
    shards, override = (
        write_splits(folder, train=[900, 1100], valid=[500], test=[50]),
        f"train.average_weights={average}",
    )
    two_workers(run_loop, make_recipe("afn", shards, "train.epochs=3", override), folder, folder / "unbroken")
    resumed = train_in_two_runs(folder, shards, two_workers, two_workers, override)

    unbroken = Progress.read(folder / "unbroken").finished
    assert len(resumed) == 3
    assert [(epoch.loss, epoch.valid) for epoch in resumed] == [(epoch.loss, epoch.valid) for epoch in unbroken]


@pytest.mark.parametrize("order", [1, -1], ids=["one to two", "two to one"])
def test_a_run_resumes_on_another_number_of_workers(one_worker, two_workers, folder, order):
    shards = write_splits(folder, train=[8000], valid=[500], test=[50])
    epochs = train_in_two_runs(folder, shards, *[one_worker, two_workers][::order], "cluster.sharding=column_wise")
    assert epochs[1].loss < epochs[0].loss - 0.02
    assert epochs[-1].goal > 0.75


def test_training_stops_early_and_scores_with_the_best_epoch(one_worker, folder):
    shards = write_splits(folder, train=[300], valid=[1000], test=[50])
    overrides = "train.epochs=50", "train.table_l2=0", "train.batch_size=16", "train.learning_rate=0.02"
    one_worker(run_loop, make_recipe("dnn", shards, *overrides), folder, folder / "dnn")

    progress = Progress.read(folder / "dnn")
    best, last = progress.best.number, len(progress.finished)
    assert best < last < 50
    assert roc_auc_score(*scores(folder, "dnn", shards)[::-1]) == pytest.approx(progress.best.goal, abs=1e-9)
    kept = {path.name for path in (folder / "dnn" / "checkpoints").iterdir()}
    assert kept == {f"weights-{best}", f"weights-{last}", f"state-{last}"}


def test_divergence_is_an_error_and_leaves_no_checkpoint(one_worker, folder):
    shards = write_splits(folder, train=[1000], valid=[100], test=[50])
    with pytest.raises(UserError, match="no longer finite"):
        one_worker(run_loop, make_recipe("dnn", shards, "train.table_learning_rate=1e38"), folder, folder / "dnn")
    assert not (folder / "dnn" / "checkpoints").exists()


@pytest.mark.parametrize(
    ("aucs", "stalled"),
    [([0.7, 0.6], False), ([0.7, 0.6, 0.69], True), ([0.7, 0.6, 0.71], False), ([0.7, 0.70001, 0.70002], True)],
)
def test_patience(folder, aucs, stalled):
    epochs = [Epoch(number, 1, 1, 1, {"auc": auc}) for number, auc in enumerate(aucs, 1)]
    assert Progress(folder, epochs).has_stalled(2) == stalled


@pytest.mark.parametrize(
    ("aucs", "kept", "stalled"),
    [([0.7, 0.704, 0.708], 1, True), ([0.7, 0.706, 0.712], 3, False), ([0.7, 0.72, 0.725], 2, False)],
)
def test_an_epoch_with_a_margin_is_kept_only_if_it_gains_that_on_the_kept_one(folder, aucs, kept, stalled):
    progress = Progress(
        folder, [Epoch(number, 1, 1, 1, {"auc": auc, "margin": 0.01}) for number, auc in enumerate(aucs, 1)]
    )
    assert (progress.best.number, progress.has_stalled(2)) == (kept, stalled)


@pytest.mark.parametrize("power", [1, 6])
def test_the_average_follows_its_weighting_and_swaps_back(power):
    weights = torch.zeros(3, 2)
    average = WeightAverage([weights], 0, power, lambda: None)
    for step in range(1, 1001):
        weights.fill_(step)
        average.after_step(step, 1000)
    with average.swapped_in():
        assert weights.mean().item() == pytest.approx(1000 * power / (power + 1), rel=0.01)
    assert (weights == 1000).all()
