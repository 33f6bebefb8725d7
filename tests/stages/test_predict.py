import json
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from pipeline import load_model
from pipeline.dataset.synthetic import generate_chunk
from pipeline.errors import UserError
from pipeline.run.scores import Scores
from tests.jobs.commands import afnplus
from tests.support import held_elsewhere, run_predict

NEW = generate_chunk("small", 500, 5, 0).drop_columns("click")
NEW = NEW.append_column("request", pa.array([2**62 + row if row else None for row in range(len(NEW))]))


@pytest.fixture
def predict(fitted, tmp_path):
    (tmp_path / "in").mkdir()

    def run(*overrides):
        run_predict(f"model={fitted.model}", f"input={tmp_path / 'in'}", f"output={tmp_path / 'out'}", *overrides)
        return pq.read_table(tmp_path / "out")

    return run


def test_each_row_is_scored_once_with_its_kept_columns(predict, fitted, tmp_path):
    for index, (start, rows) in enumerate([(0, 1), (1, 0), (1, 499)]):
        pq.write_table(NEW.slice(start, rows), tmp_path / "in" / f"{index}.parquet")
    scores = predict("keep=[request,ad]")
    assert scores.drop_columns("probability") == NEW.select(["request", "ad"])
    assert scores["probability"].to_numpy() == pytest.approx(load_model(fitted.model).predict(NEW), abs=1e-6)


@pytest.mark.parametrize(
    ("kinds", "joined"),
    [
        ((pa.int16(), pa.int64()), pa.int64()),
        ((pa.null(), pa.int64()), pa.int64()),
        ((pa.float64(), pa.int64()), pa.string()),
        ((pa.string(), pa.int64()), pa.string()),
    ],
    ids=str,
)
def test_a_kept_column_whose_type_varies_reads_as_one_and_loses_no_digit(predict, tmp_path, kinds, joined):
    first = None if kinds[0] == pa.null() else 12_345_678_901 if kinds[0] == pa.float64() else 7
    for index, (kind, value) in enumerate(zip(kinds, [first, 2**62 + 1], strict=True)):
        pq.write_table(
            NEW.slice(0, 1).append_column("key", pa.array([value]).cast(kind)), tmp_path / "in" / f"{index}.parquet"
        )
    assert predict("keep=[key]")["key"].combine_chunks() == pa.array([first, 2**62 + 1]).cast(joined)


def test_a_partition_serves_as_a_feature_and_can_be_kept(predict, fitted, tmp_path):
    pq.write_to_dataset(NEW, tmp_path / "in", partition_cols=["device"])
    scores = predict("keep=[request,device]").sort_by("request")
    expected = NEW.sort_by("request")
    assert scores["device"].to_pylist() == list(map(str, expected["device"].to_pylist()))
    assert scores["probability"].to_numpy() == pytest.approx(load_model(fitted.model).predict(expected), abs=1e-6)


def test_csv_scores_as_parquet_does(predict, fitted, tmp_path):
    csv.write_csv(NEW, tmp_path / "in" / "new.csv")
    scores = predict("keep=[request]")
    assert scores["request"] == NEW["request"].cast(pa.string())
    assert scores["probability"].to_numpy() == pytest.approx(load_model(fitted.model).predict(NEW), abs=1e-6)


def test_a_csv_row_of_empty_cells_is_scored_too(predict, tmp_path):
    csv.write_csv(NEW.take([0, None, 1]), tmp_path / "in" / "new.csv")
    assert len(predict()) == 3


def test_no_rows_give_an_empty_table_with_its_columns(predict, tmp_path):
    pq.write_table(NEW.slice(0, 0), tmp_path / "in" / "new.parquet")
    assert predict("keep=[request]").to_pydict() == {"request": [], "probability": []}


def test_earlier_scores_are_replaced_only_on_request_and_only_by_good_ones(predict, tmp_path):
    pq.write_table(NEW, tmp_path / "in" / "new.parquet")
    first = predict()
    assert predict() == first

    broken = NEW.set_column(NEW.column_names.index("price"), "price", pa.array(["free"] * len(NEW)))
    pq.write_table(broken, tmp_path / "in" / "new.parquet")
    with pytest.raises(UserError, match="overwrite=true"):
        predict()
    with pytest.raises(UserError, match=r"new\.parquet: Column 'price' is numeric, but holds 'free'"):
        predict("overwrite=true")
    assert pq.read_table(tmp_path / "out") == first

    pq.write_table(NEW.slice(0, 7), tmp_path / "in" / "new.parquet")
    assert len(predict("overwrite=true")) == 7


def test_a_second_job_is_refused_from_the_first_ones_start_to_its_manifest(predict, fitted, tmp_path, monkeypatch):
    pq.write_table(NEW, tmp_path / "in" / "new.parquet")
    finish, seconds = Scores.finish, []

    def start_another_first(scores, manifest):
        seconds.append(afnplus("predict", f"model={fitted.model}", "input=in", "output=out", cwd=tmp_path))
        finish(scores, manifest)

    monkeypatch.setattr(Scores, "finish", start_another_first)
    assert len(predict()) == len(NEW)
    assert [(job.returncode, "Another job is running" in job.stderr) for job in seconds] == [(2, True)]
    with held_elsewhere(tmp_path / "out"), pytest.raises(UserError, match="Another job is running"):
        predict("keep=[ad]", "overwrite=true")


@pytest.mark.parametrize(
    "damage", [Path.unlink, lambda path: path.write_bytes(b""), lambda path: path.copy(f"{path}2")]
)
@pytest.mark.parametrize("lists_files", [True, False])
def test_scores_that_do_not_match_their_manifest_are_made_again(predict, tmp_path, damage, lists_files):
    pq.write_table(NEW, tmp_path / "in" / "new.parquet")
    first, manifest = predict(), tmp_path / "out" / "_manifest.json"
    if not lists_files:
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"files": {}, "checksum": None}))
    damage(next(tmp_path.glob("out/scores-*")))
    assert predict() == first


def test_scores_that_go_missing_during_the_job_are_no_success(predict, tmp_path, monkeypatch):
    pq.write_table(NEW, tmp_path / "in" / "new.parquet")
    monkeypatch.setattr("pipeline.run.scores.move_into", lambda *_: None)
    with pytest.raises(UserError, match="does not hold the 500 rows"):
        predict()
    assert not (tmp_path / "out" / "_manifest.json").exists()


def test_polars_files_and_empty_parts_score_as_plain_ones_and_keep_their_values(predict, fitted, tmp_path):
    rows = pl.from_arrow(NEW).cast({"site": pl.String})
    for index, kind in enumerate([pl.Categorical, pl.Enum(rows["site"].unique()), pl.String]):
        rows.cast({"site": kind}).write_parquet(tmp_path / "in" / f"{index}.parquet")
    pq.write_table(pa.table({"site": pa.array([], pa.float64())}), tmp_path / "in" / "3.parquet")
    (tmp_path / "in" / "4.parquet").touch()
    scores, model = predict("keep=[site]"), load_model(fitted.model)
    assert scores["site"].to_pylist() == rows["site"].to_list() * 3
    assert scores["probability"].to_pylist() == pytest.approx(model.predict(rows).tolist() * 3, abs=1e-6)
    assert (model.predict(rows) == model.predict(NEW)).all()


def test_someone_elses_files_are_never_replaced(predict, tmp_path):
    pq.write_table(NEW, tmp_path / "in" / "new.parquet")
    with pytest.raises(UserError, match="predict did not write"):
        predict(f"output={tmp_path / 'in'}", "overwrite=true")


def test_a_hint_names_the_setting_as_predict_has_it(predict, tmp_path):
    csv.write_csv(NEW, tmp_path / "in" / "new.csv", csv.WriteOptions(delimiter=";", quoting_header="none"))
    with pytest.raises(UserError, match=r"split by ',' \(delimiter\)"):
        predict()
    assert len(predict("delimiter=';'")) == len(NEW)


def test_a_missing_column_is_named(predict, tmp_path):
    pq.write_table(NEW.rename_columns({"region": "Region"}), tmp_path / "in" / "new.parquet")
    with pytest.raises(UserError, match=r"no column 'region'.*Did you mean 'Region'"):
        predict()
