"""A daily model of a click, a watch time with nulls and a grade to rank by, through the whole product."""

import json
from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import r2_score, roc_auc_score

from pipeline import load_model
from pipeline.daily.registry import Registry
from pipeline.errors import UserError
from pipeline.stages.backtest import backtest
from pipeline.stages.compare import Comparison
from pipeline.stages.models import models
from pipeline.stages.retrain import retrain
from pipeline.storage import locate
from tests.daily_log import AD_EFFECTS, changed, date, day_rows, write_day
from tests.support import run_predict, run_stage, served, settings

pytestmark = pytest.mark.usefixtures("standing_worker")

LABELS = "data.label=[click,time,grade]", "objective=[binary,regression,ranking]", "data.group=page"
SMALL = "towers=[afn,fm]", "train.epochs=3", "train.label_weights=[1,2,1]"
OUTPUTS = ["probability_click", "prediction_time", "score_grade"]


def rows_of(day):
    rows, random = day_rows(day), np.random.default_rng(day)
    effects, price = AD_EFFECTS[[int(ad[2:]) for ad in rows["ad"].to_pylist()]], rows["price"].to_numpy()
    time = pa.array(1000 * np.exp(2 * price) * random.exponential(1, len(rows)), mask=random.random(len(rows)) < 0.3)
    grade = (random.normal(0, 1, len(rows)) - effects).clip(0, 3).round()
    return changed(rows, time=time, grade=grade, page=10_000 * day + random.permutation(len(rows)) // 8)


def daily(folder, job, *overrides):
    return settings(f"data.train={folder}/log", "data.date=dt", *LABELS, *SMALL, *overrides, job=job)


@pytest.fixture(scope="module")
def folder(standing_worker, tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    for day in range(1, 5):
        write_day(folder / "log", day, rows_of(day))
    for day in (3, 4):
        retrain(daily(folder, "retrain", f"registry={folder}/models", f"date={date(day)}", f"export={day == 4}"))
    return folder


def test_each_label_is_learned_in_its_own_units_and_none_is_a_feature(folder):
    model, rows = load_model(folder / "models"), rows_of(4)
    outputs, has_time = model.predict(rows), rows["time"].is_valid().to_numpy()
    assert (list(outputs), sorted(model.columns)) == (OUTPUTS, ["ad", "price", "site", "tags"])
    assert roc_auc_score(rows["click"], outputs["probability_click"]) > 0.75
    assert roc_auc_score(rows["grade"].to_numpy() > 0, outputs["score_grade"]) > 0.75
    assert r2_score(rows["time"].drop_null(), outputs["prediction_time"][has_time]) > 0.12
    assert outputs["prediction_time"].mean() == pytest.approx(1000 * (np.e**2 - 1) / 2, rel=0.06)


def test_predict_and_onnx_give_what_load_model_does(folder, tmp_path):
    registry, rows = Registry(locate(f"{folder}/models")), rows_of(4)
    run_predict(f"model={folder}/models", f"input={folder}/log/*04", f"output={tmp_path}")
    [graph] = served(registry.version(registry.pointer().live) / "onnx" / "model.onnx", rows.to_pydict())
    for name, expected in load_model(folder / "models").predict(rows).items():
        assert pq.read_table(tmp_path)[name].to_numpy() == pytest.approx(expected)
        assert graph[name] == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_the_warm_start_is_gated_and_reported_by_each_labels_metrics(folder, capsys):
    registry = Registry(locate(f"{folder}/models"))
    record = registry.record(registry.pointer().live)
    assert (record.base[:10], record.decision.outcome) == (date(3), "passed")
    assert {"click/auc", "time/rmse", "grade/ndcg_at_10"} <= {one.metric for one in record.decision.comparisons}
    importance = json.loads((registry.version(record.name) / "report.json").read_text())["importance"]["columns"]
    assert [max(importance, key=lambda one: one[key])["column"] for key in ("time/rmse", "grade/ndcg_at_10")] == [
        "price",
        "ad",
    ]
    assert "Test NDCG@10" in (registry.version(record.name) / "report.html").read_text()
    models(settings(f"registry={folder}/models", job="models"))
    assert "test click AUC" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("label", "change", "message"),
    [
        ("time", lambda column: pa.compute.divide(column, 1000), "its mean of 'time' is 3"),
        ("time", lambda column: pa.nulls(len(column)), "column 'time' is missing in 100"),
        ("grade", lambda column: column[::-1], "the live model's grade group AUC on it is 0.[45]"),
    ],
)
def test_a_day_whose_label_has_changed_is_stopped(folder, label, change, message):
    write_day(folder / "log", 5, changed(rows := rows_of(5), **{label: change(rows[label])}))
    with pytest.raises(UserError, match=message):
        retrain(daily(folder, "retrain", f"registry={folder}/models", f"date={date(5)}"))


def test_compare_and_backtest_show_each_labels_metrics(folder, tmp_path, capsys):
    quick = "towers=[lr]", "train.epochs=1"
    with closing(Comparison("compare", daily(folder, "compare", *quick, "seeds=1", f"run.dir={tmp_path}/c"))) as job:
        job.prepare()
        job.compare()
    assert "test time RMSE" in capsys.readouterr().out
    backtest(daily(folder, "backtest", *quick, "days=1", f"date={date(2)}", f"run.dir={tmp_path}/b"))
    [day] = json.loads((tmp_path / "b" / "backtest.json").read_text())["days"]
    assert day["metrics"]["ensemble"]["grade/group_auc"] > 0.65


def test_a_column_that_gives_a_later_label_away_is_refused(tmp_path):
    pq.write_table(
        changed(rows := rows_of(1), seconds=pa.compute.divide(rows["time"], 1000)), path := tmp_path / "log.parquet"
    )
    with pytest.raises(UserError, match="The label 'time' is given away by 'seconds'"):
        run_stage("prepare", tmp_path / "run", f"data.train={path}", *LABELS)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (("data.label=y", "data.trials=n", "data.ignore=[v]"), "'y' is given away by 'ctr'"),
        (("data.label=[other,ctr]", "data.ignore=[y]"), "'ctr' is given away by 'v'"),
        (("data.label=other", "objective=ranking", "data.group=row"), "Each row has a 'row' of its own"),
    ],
)
def test_rates_vectors_and_groups_that_make_the_metrics_meaningless_are_refused(tmp_path, overrides, message):
    random, trials = np.random.default_rng(0), np.full(900, 200)
    clicks, columns = (
        random.integers(0, 40, 900),
        {"row": np.arange(900), "other": random.integers(0, 2, 900), "n": trials},
    )
    vectors = list(np.column_stack([clicks >= 20, random.random(900)]))
    pq.write_table(
        pa.table(columns | {"y": clicks, "ctr": clicks / trials, "v": vectors}), path := tmp_path / "log.parquet"
    )
    with pytest.raises(UserError, match=message):
        run_stage("prepare", tmp_path / "run", f"data.train={path}", *overrides)


def test_counts_and_weighted_pairs_of_rows_train_as_their_impressions_would(tmp_path, capsys):
    random, (site, ad) = np.random.default_rng(0), np.divmod(np.arange(900), 30)
    rates, trials = 1 / (1 + np.exp(1.5 - AD_EFFECTS[ad] / 2 - site % 2)), random.integers(50, 400, 900)
    clicks = random.binomial(trials, rates)
    counts = pa.table({"site": site.astype(str), "ad": ad.astype(str), "y": clicks, "n": trials})
    pairs = pa.concat_tables(
        [
            changed(counts, y=0 * ad + 1, n=clicks),
            changed(counts, y=0 * ad, n=trials - clicks),
            changed(counts, y=0 * ad)[:1],
        ]
    )
    for table, setting in ((counts, "trials"), (pairs, "weight")):
        pq.write_table(table, path := tmp_path / f"{setting}.parquet")
        run = run_stage(
            "fit", tmp_path / setting, f"data.train={path}", "data.label=y", f"data.{setting}=n", "towers=[dnn]"
        )
        assert np.abs(load_model(run.model).predict(counts) - rates).mean() < 0.025
        assert run.prepared.finished().splits["train"]["means"] == pytest.approx([rates.mean()], abs=0.02)
