import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from pipeline.data import files
from pipeline.data.encoders import UNSEEN_ROW, Encoder
from pipeline.data.shards import Piece, Rows, read_piece
from pipeline.data.synthetic import generate_chunk
from pipeline.errors import UserError
from tests.support import run_stage

pytestmark = pytest.mark.usefixtures("shared_ray")

LOG = generate_chunk("small", 3000, 0, 0)


def prepare(folder, train, *overrides):
    return run_stage("prepare", folder, f"data.train={train}", "data.label=click", *overrides)


def prepared_rows(run):
    return {
        split: Rows.concatenate([read_piece(run.prepared.folder, Piece(split, s.name, 0, s.rows)) for s in shards])
        for split, shards in run.shards().items()
    }


def by_row(run):
    return {split: vars(rows[np.argsort(rows.row)]) for split, rows in prepared_rows(run).items()}


def test_csv_and_parquet_in_any_number_of_tasks_prepare_alike(tmp_path, monkeypatch):
    csv.write_csv(LOG, tmp_path / "log.csv")
    pq.write_table(LOG, tmp_path / "log.parquet", row_group_size=500)
    monkeypatch.setattr(files, "PART_ROWS", 500)
    from_csv, from_parquet = (prepare(tmp_path / kind, tmp_path / f"log.{kind}") for kind in ("csv", "parquet"))

    np.testing.assert_equal(by_row(from_csv), by_row(from_parquet))
    rows = prepared_rows(from_parquet)
    everything = Rows.concatenate(list(rows.values()))
    assert sorted(everything.row) == list(range(len(LOG)))
    assert (everything.label == LOG["click"].to_numpy()[everything.row]).all()
    assert abs(np.corrcoef(rows["train"].row, np.arange(len(rows["train"])))[0, 1]) < 0.1


def test_encoders_see_training_rows_only(tmp_path):
    pq.write_table(
        pa.table({"click": [0, 1] * 50, "ad": ["a", "b"] * 50, "x": [0.5, 1.5] * 50}), tmp_path / "t.parquet"
    )
    (tmp_path / "v.csv").write_text("x,ad,click\n" + "99.5,new,0\n99.5,new,1\n" * 50)
    run = prepare(tmp_path / "run", tmp_path / "t.parquet", f"data.valid={tmp_path}/v.csv")

    rows, encoder = prepared_rows(run), Encoder.load(run.prepared.folder / "encoders")
    assert (len(rows["valid"]), len(rows["train"]) + len(rows["test"])) == (100, 100)
    assert (rows["valid"].ids[:, 0] == UNSEEN_ROW).all()
    assert [field.counts.sum() for field in encoder.fields] == [len(rows["train"])] * 2
    assert rows["valid"].values.max() == rows["train"].values.max()


def test_numbers_in_one_file_and_text_in_another_make_one_vocabulary(tmp_path):
    (tmp_path / "in").mkdir()
    for name, value in (("a", "1.5"), ("b", "beta")):
        (tmp_path / "in" / f"{name}.csv").write_text("click,version\n" + f"-1,{value}\n1,{value}\n" * 50)
    (tmp_path / "in" / "c.csv").write_text("click,version\n")
    rows = prepared_rows(prepare(tmp_path / "run", tmp_path / "in"))["train"]
    assert (set(rows.ids[:, 0]), set(rows.label)) == ({1, 2}, {0, 1})


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        ("Click,ad\n1,a\n", "", r"log.csv has no column 'click'.*Did you mean 'Click'"),
        ("click;ad\n1;a\n", "", "data.delimiter"),
        ("click,ad\n1,a\n", "data.ignore=[add]", r"no column 'add' \(data.ignore\)"),
        ("click,ad\n1,a\n", "data.test={folder}/log.csv", "in both data.train and data.test"),
        ("click,ad\n1,a\n2,b\n", "", "log.csv: Label column 'click' holds '2'"),
        ("click,ad\n1,a\n0,b\n-1,b\n", "", "both -1 and 0"),
        ("click,ad\n" + "1,a\n" * 100, "", "both classes"),
        ("click,ad\n", "", "0 rows"),
        ("click,ad\n" + "1,a\n0,a\n" * 100, "", "No column is left.*constant"),
        ("click,ad\n" + "1,a\n0,2\n" * 100, "data.numeric=[ad]", "log.csv: Column 'ad' is numeric, but holds 'a'"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, content, overrides, message):
    (tmp_path / "log.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        prepare(tmp_path / "run", tmp_path / "log.csv", *overrides.format(folder=tmp_path).split())


def test_a_changed_file_is_prepared_again_and_a_broken_one_loses_nothing(tmp_path):
    pq.write_table(LOG.slice(0, 1000), tmp_path / "log.parquet")
    prepare(tmp_path / "run", tmp_path / "log.parquet")
    pq.write_table(LOG, tmp_path / "log.parquet")
    run = prepare(tmp_path / "run", tmp_path / "log.parquet")
    pq.write_table(LOG.set_column(0, "click", pa.array([5] * len(LOG))), tmp_path / "log.parquet")
    with pytest.raises(UserError, match="holds 5"):
        prepare(tmp_path / "run", tmp_path / "log.parquet")
    assert sum(map(len, prepared_rows(run).values())) == len(LOG)


def test_the_built_in_log_does_not_replace_prepared_files(tmp_path):
    pq.write_table(LOG, tmp_path / "log.parquet")
    prepare(tmp_path / "run", tmp_path / "log.parquet")
    with pytest.raises(UserError, match="prepared from files"):
        run_stage("fit", tmp_path / "run")


def test_a_folder_of_someone_elses_is_not_taken_over(tmp_path):
    (tmp_path / "model").mkdir()
    with pytest.raises(UserError, match="afnplus did not write"):
        run_stage("prepare", tmp_path)
