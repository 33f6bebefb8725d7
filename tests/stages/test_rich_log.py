"""One run on a log with every kind of field, weights, groups and down-sampling, in several files and on two workers."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from pyarrow import csv
from sklearn.metrics import log_loss, roc_auc_score

from pipeline import load_model
from pipeline.evaluation.metrics import sigmoid
from tests.support import metrics_of, run_predict, run_stage

pytestmark = pytest.mark.usefixtures("undrawn")

FILES, FILE_ROWS, TEST_ROWS = 4, 10_000, 1000
OVERRIDES = (
    *("data.label=click", "data.weight=weight", "data.group=user.id", "data.negative_rate=0.4", "data.hashed=[ad]"),
    *("data.buckets=[age]", "data.sequences=[history]", "data.sequence_length=2", "cluster.workers=2"),
    *("train.epochs=6", "towers=[afn]", "towers.afn.embedding_dim=6"),
)


def make_log(rows):
    """The log, and what each column adds to its logits."""
    random = np.random.default_rng(0)
    user, ad, visits = random.integers(0, 200, rows), random.integers(0, 50, rows), random.geometric(0.002, rows)
    age, seconds = random.uniform(18, 80, rows), random.integers(0, 30 * 86_400, rows)
    tags, history = ([random.integers(0, 8, size).tolist() for size in random.integers(0, 5, rows)] for _ in range(2))
    effects = {
        "user.id": random.standard_normal(200)[user],
        "ad": random.standard_normal(50)[ad] / 2,
        "site visits": np.log(visits) / 2 - 3,
        "age": np.abs(age - 49) / 15 - 1,
        "время": seconds // 3600 % 24 // 12 - 0.5,
        "tags": np.array([np.mean(np.array(items) % 2 * 2 - 1) if items else 0 for items in tags]),
        "history": np.array([np.mean(np.array(items[-2:]) // 4 * 2 - 1) if items else 0 for items in history]),
    }
    columns = [user + 2**60, [f"ad{one}" for one in ad], visits, age, seconds.astype("datetime64[s]"), tags, history]
    click = random.random(rows) < sigmoid(sum(effects.values()) - 1.5)
    log = pa.table(
        {**dict(zip(effects, columns, strict=True)), "click": click, "weight": 50.0 * random.integers(0, 4, rows)}
    )
    return log, effects


LOG, EFFECTS = make_log(FILES * FILE_ROWS)


@pytest.fixture(scope="module")
def run(shared_ray, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rich")
    for index in range(FILES):
        # Files of different types are never read in one block, so a user's rows are spread over shards.
        part = LOG.slice(index * FILE_ROWS, FILE_ROWS)
        part = part.set_column(0, "user.id", part["user.id"].cast(pa.string())) if index % 2 else part
        pq.write_table(part[:-TEST_ROWS], folder / f"train{index}.parquet")
        pq.write_table(part[-TEST_ROWS:], folder / f"test{index}.parquet")
    return run_stage("fit", folder / "run", f"data.train={folder}/train*", f"data.test={folder}/test*", *OVERRIDES)


@pytest.fixture(scope="module")
def model(run):
    return load_model(run.model)


def test_reported_metrics_are_the_exported_models_weighted_and_by_group(run, model):
    raw = LOG.filter(np.arange(len(LOG)) % FILE_ROWS >= FILE_ROWS - TEST_ROWS)
    scores = raw.select(["user.id", "click", "weight"]).to_pandas().assign(score=model.predict(raw))
    users = [part for _, part in scores[scores.weight > 0].groupby("user.id") if part.click.nunique() == 2]
    aucs = [roc_auc_score(part.click, part.score, sample_weight=part.weight) for part in users]

    reported = metrics_of(run.folder)["ensemble"]["test"]
    assert len(run.prepared.finished().shards["test"]) == FILES
    assert reported["auc"] == pytest.approx(
        roc_auc_score(scores.click, scores.score, sample_weight=scores.weight), abs=1e-5
    )
    assert reported["logloss"] == pytest.approx(
        log_loss(scores.click, scores.score, sample_weight=scores.weight), abs=1e-5
    )
    assert reported["group_auc"] == pytest.approx(
        np.average(aucs, weights=[part.weight.sum() for part in users]), abs=1e-5
    )
    assert (reported["groups"], reported["rows"]) == (len(users), len(raw))


def test_the_tower_itself_is_corrected_for_down_sampling(run):
    assert metrics_of(run.folder)["afn"]["test"]["calibration"] == pytest.approx(1, abs=0.12)


def test_every_kind_of_field_is_learned(model):
    probabilities = model.predict(LOG)
    inputs = np.column_stack([*EFFECTS.values(), np.ones(len(LOG))])
    slopes = np.linalg.lstsq(inputs, np.log(probabilities / (1 - probabilities)))[0]
    assert dict(zip(EFFECTS, slopes, strict=False)) == pytest.approx(dict.fromkeys(EFFECTS, 1), abs=0.4)
    assert sorted(model.columns) == sorted(EFFECTS)


def test_pandas_and_csv_score_as_arrow_does(run, model, tmp_path):
    rows, expected = LOG.slice(0, 500), model.predict(LOG.slice(0, 500))
    frame = rows.to_pandas()
    assert model.predict(frame) == pytest.approx(expected, abs=1e-6)
    frame = frame.assign(tags=[list(items) or None for items in frame.tags], время=frame["время"].astype(object))
    assert model.predict(frame) == pytest.approx(expected, abs=1e-6)

    joined = {name: pc.binary_join(rows[name].cast(pa.list_(pa.string())), "|") for name in ("tags", "history")}
    csv.write_csv(pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | joined), tmp_path / "new.csv")
    run_predict(f"model={run.model}", f"input={tmp_path}/new.csv", f"output={tmp_path}/out")
    assert pq.read_table(tmp_path / "out")["probability"].to_numpy() == pytest.approx(expected, abs=1e-6)


def test_only_a_sequences_last_items_count(model):
    rows = LOG.take([0, 0, 0]).drop_columns("history").append_column("history", [[[7, 7, 0, 1], [0, 1], [0, 1, 7, 7]]])
    first, second, third = model.predict(rows)
    assert first == pytest.approx(second)
    assert third > first


def test_unseen_ids_empty_and_null_lists_and_infinities_give_proper_probabilities(model):
    lists, numbers = [[], None, [None], [10**9] * 10_000], [np.inf, -np.inf, np.nan, None]
    columns = {name: ["unseen", None] * 2 for name in ("user.id", "ad")} | {"время": pa.nulls(4)}
    probabilities = model.predict(
        pa.table(columns | {"tags": lists, "history": lists, "age": numbers, "site visits": numbers})
    )
    assert ((probabilities > 0) & (probabilities < 1)).all()
