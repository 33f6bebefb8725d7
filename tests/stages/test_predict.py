import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from pipeline import load_model
from pipeline.data.synthetic import generate_chunk
from pipeline.errors import UserError
from tests.support import run_predict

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
