from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from benchmarks.next_day.logs import KUAIRAND_OUTCOMES
from pipeline.dataset.rows import Rows
from pipeline.dataset.synthetic import generate_chunk
from pipeline.errors import UserError
from pipeline.features.encoder import Encoder
from pipeline.features.fields import UNSEEN_ROW
from pipeline.readers import parts
from tests.support import prepared_rows, run_stage, snapshot

pytestmark = pytest.mark.usefixtures("shared_ray")

LOG = generate_chunk("small", 3000, 0, 0)


def prepare(folder, train, *overrides):
    return run_stage("prepare", folder, f"data.train={train}", "data.label=click", *overrides)


def by_row(run):
    return {split: vars(rows[np.argsort(rows.row)]) for split, rows in prepared_rows(run).items()}


def test_csv_and_parquet_in_any_number_of_tasks_prepare_alike(tmp_path, monkeypatch):
    csv.write_csv(LOG, tmp_path / "log.csv")
    pq.write_table(LOG, tmp_path / "log.parquet", row_group_size=500)
    monkeypatch.setattr(parts, "PART_ROWS", 500)
    from_csv, from_parquet = (prepare(tmp_path / kind, tmp_path / f"log.{kind}") for kind in ("csv", "parquet"))

    np.testing.assert_equal(by_row(from_csv), by_row(from_parquet))
    rows = prepared_rows(from_parquet)
    everything = Rows.concatenate(list(rows.values()))
    assert sorted(everything.row) == list(range(len(LOG)))
    assert (everything.label == LOG["click"].to_numpy()[everything.row]).all()
    assert abs(np.corrcoef(rows["train"].row, np.arange(len(rows["train"])))[0, 1]) < 0.1


def test_encoders_see_training_rows_only(tmp_path):
    pq.write_table(
        pa.table({"click": [0, 1] * 100, "ad": ["a", "b"] * 100, "x": [0.5, 1.5] * 100}), tmp_path / "t.parquet"
    )
    (tmp_path / "v.csv").write_text("x,ad,click\n" + "99.5,new,0\n99.5,new,1\n" * 50)
    run = prepare(tmp_path / "run", tmp_path / "t.parquet", f"data.valid={tmp_path}/v.csv", "data.trusted=[ad,x]")

    rows, encoder = prepared_rows(run), Encoder.load(run.prepared.folder / "encoders")
    assert (len(rows["valid"]), len(rows["train"]) + len(rows["test"])) == (100, 200)
    assert (rows["valid"].ids[:, 0] == UNSEEN_ROW).all()
    assert [field.counts.sum() for field in encoder.fields] == [len(rows["train"])] * 2
    assert rows["valid"].values.max() == rows["train"].values.max()


def test_numbers_in_one_file_and_text_in_another_make_one_vocabulary(tmp_path):
    (tmp_path / "in").mkdir()
    for name, value in (("a", "1.5"), ("b", "beta"), ("d", "rc")):
        (tmp_path / "in" / f"{name}.csv").write_text("click,version\n" + f"-1,{value}\n1,{value}\n" * 50)
    (tmp_path / "in" / "c.csv").write_text("click,version\n")
    rows = prepared_rows(prepare(tmp_path / "run", tmp_path / "in"))["train"]
    assert (set(rows.ids[:, 0]), set(rows.label)) == ({1, 2, 3}, {0, 1})


@pytest.mark.parametrize(
    ("content", "overrides", "message"),
    [
        ("Click,ad\n1,a\n", "", r"log.csv has no column 'click'.*Did you mean 'Click'"),
        ("click;ad\n1;a\n", "", "data.delimiter"),
        ("click,ad\n1,a\n", "data.ignore=[add]", r"no column 'add' \(data.ignore\)"),
        ("click,ad\n1,a\n", "data.test={folder}/log.csv", "in both data.train and data.test"),
        ("Daily export\nclick,ad\n1,a\n", "", "first line must be the header"),
        ("click,ad\n1,a\n2,b\n", "", "log.csv: Column 'click' holds '2'"),
        ("click,ad\n1,a\n,b\n", "", "log.csv: Column 'click' holds an empty cell"),
        ("click,ad\n1,a\n0,b\n-1,b\n", "", "both -1 and 0, in .*log.csv"),
        ("click,ad\n" + "1,a\n" * 100, "", "'click' of .*log.csv holds one class only"),
        ("click,ad\n" + "1,a\n0,b\n" * 20, "", "valid split of .*log.csv is too small to evaluate"),
        ("click,ad,w\n1,a,1\n0,b,-2\n", "data.weight=w", "log.csv: Column 'w' holds '-2'"),
        (
            "click,ad,w\n" + "1,a,0\n0,b,1\n" * 100,
            "data.weight=w",
            "'w' of .*log.csv holds 0 for every row with label 1",
        ),
        ("click,ad,dt\n1,a,\n", "data.date=dt", "log.csv: Column 'dt' holds an empty cell"),
        ("click,ad,dt\n" + "1,a,2026-03-07\n0,b,2026-03-07\n" * 100, "data.date=dt", "cannot be split by time"),
        ("click,ad\n1,a|b\n", "data.group=ad data.lists=[ad]", "log.csv: Column 'ad' holds lists, and data.group"),
        ("click,ad,user\n1,a,u\n", "data.group=usr", r"no column 'usr' \(data.group\). Did you mean 'user'"),
        ("click,price\n" + '1,"1,5"\n0,2\n' * 100, "", "log.csv: Column 'price' looks numeric, but holds '1,5'"),
        ("click,ad\n", "", "0 rows"),
        ("click,ad\n" + "1,a\n0,a\n" * 100, "", "No column is left.*constant"),
        ("click,ad\n" + "1,a\n0,2\n" * 100, "data.numeric=[ad]", "log.csv: Column 'ad' is numeric, but holds 'a'"),
    ],
    ids=lambda value: value[:40],
)
def test_bad_input_is_refused_with_its_cause(tmp_path, content, overrides, message):
    (tmp_path / "log.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        prepare(tmp_path / "run", tmp_path / "log.csv", *overrides.format(folder=tmp_path).split())


def test_shards_of_different_types_and_column_order_are_one_data_set(tmp_path):
    whole = LOG.select(["click", "user", "ad", "price"]).append_column("tags", pa.array([[1, 2], [3], None] * 1000))
    shards = [whole.slice(start, 600) for start in range(0, 3000, 600)]
    shards[4] = (
        shards[4]
        .set_column(2, "ad", pa.nulls(600, pa.int64()))
        .set_column(4, "tags", pa.nulls(600, whole["tags"].type))
    )
    changed = [
        shards[0],
        shards[1].cast(shards[1].schema.set(1, pa.field("user", pa.int16(), nullable=False))).select([4, 3, 2, 1, 0]),
        shards[2].set_column(2, "ad", shards[2]["ad"].cast(pa.float64())),
        shards[3].set_column(1, "user", shards[3]["user"].cast(pa.string()).dictionary_encode()),
        shards[4].set_column(2, "ad", pa.nulls(600)).set_column(4, "tags", pa.nulls(600)),
    ]
    runs = []
    for name, tables in (("clean", shards), ("mixed", changed)):
        (tmp_path / name).mkdir()
        for index, table in enumerate(tables):
            pq.write_table(table, tmp_path / name / f"{index}.parquet")
        runs.append(prepared_rows(prepare(tmp_path / f"{name}-run", tmp_path / name)))
    assert all(runs[0][split].to_table() == runs[1][split].to_table() for split in runs[0])
    assert sum(map(len, runs[1].values())) == 3000


@pytest.mark.parametrize(("number", "kind"), [("{}", "categorical"), ("{}.25", "numeric")])
def test_text_after_many_numbers_neither_crashes_nor_loses_rows(tmp_path, number, kind):
    cells = [number.format(row % 500) for row in range(150_000)] + ["house", "ad-17"] * 5
    (tmp_path / "log.csv").write_text(
        "click,x\n" + "".join(f"{row % 7 // 6},{cell}\n" for row, cell in enumerate(cells))
    )
    run = prepare(tmp_path / "run", tmp_path / "log.csv")
    assert sum(map(len, prepared_rows(run).values())) == len(cells)
    assert run.prepared.manifest().columns[0][1] == kind


def test_a_bad_cell_among_many_small_files_names_its_own(tmp_path):
    for index in range(30):
        (tmp_path / f"{index:02}.csv").write_text("click,x\n" + f"0,1\n1,{'free' if index == 17 else 2}\n" * 10)
    with pytest.raises(UserError, match=r"17\.csv: Column 'x' is numeric, but holds 'free'"):
        prepare(tmp_path / "run", tmp_path / "*.csv", "data.numeric=[x]")


def write_days(folder, sizes):
    for day, size in enumerate(sizes):
        partition = folder / f"dt={date(2026, 3, 1) + timedelta(day)}" / f"country={'ab'[day % 2]}" / "source=web"
        partition.mkdir(parents=True)
        pq.write_table(LOG.slice(sum(sizes[:day]), size), partition / "part-0.parquet")
        (partition / "_SUCCESS").touch()


@pytest.mark.parametrize(
    ("sizes", "days"),
    [
        ([300] * 10, [{*range(8)}, {8}, {9}]),
        ([300] * 4 + [5], [{0, 1}, {2}, {3, 4}]),
        ([300, 300], [{0}, {1}, {1}]),
    ],
    ids=["ten days", "a day just begun", "two days"],
)
def test_with_a_date_the_newest_days_are_held_out_whole(tmp_path, sizes, days):
    write_days(tmp_path / "log", sizes)
    run = prepare(tmp_path / "run", tmp_path / "log", "data.date=dt")
    rows = prepared_rows(run)
    assert [set(split.row >> 40) for split in rows.values()] == days
    assert sum(map(len, rows.values())) == sum(sizes)
    assert run.prepared.manifest().splits["train"]["period"][0] == "2026-03-01"


def test_partitions_are_features_unless_constant_or_dates(tmp_path):
    write_days(tmp_path / "log", [300] * 4)
    schema = {name: rest for name, *rest in prepare(tmp_path / "run", tmp_path / "log").prepared.manifest().columns}
    assert schema["country"][0] == "categorical"
    assert (schema["dt"], schema["source"]) == (["set aside", "a date partition"], ["set aside", "constant"])


def test_a_padded_partition_is_the_number_that_other_readers_make_of_it(tmp_path):
    for hour in ("00", "05", "13"):
        (tmp_path / "log" / f"hour={hour}").mkdir(parents=True)
        pq.write_table(LOG.select(["click"]), tmp_path / "log" / f"hour={hour}" / "part.parquet")
    encoder = Encoder.load(prepare(tmp_path / "run", tmp_path / "log").prepared.folder / "encoders")
    for hours in ([0, 5, 13], ["00", "05", "13"]):
        assert encoder.encode(encoder.read(pa.table({"hour": hours}))).ids.tolist() == [[1, 2, 3]]


def test_down_sampling_thins_the_training_non_clicks_alone_and_says_so(tmp_path, capsys):
    pq.write_table(LOG, tmp_path / "log.parquet")
    whole = prepared_rows(prepare(tmp_path / "whole", tmp_path / "log.parquet"))
    thin = prepared_rows(prepare(tmp_path / "thin", tmp_path / "log.parquet", "data.negative_rate=0.25"))
    assert all((thin[split].row == whole[split].row).all() for split in ("valid", "test"))
    assert thin["train"].label.sum() == whole["train"].label.sum()
    assert (thin["train"].label == 0).sum() / (whole["train"].label == 0).sum() == pytest.approx(0.25, abs=0.03)
    assert f"left out {len(whole['train']) - len(thin['train']):,} non-clicks" in capsys.readouterr().out


def test_what_is_set_aside_is_named_and_what_gives_the_label_away_stops_the_job(tmp_path, capsys):
    extra = {"paid": LOG["click"], "vector": [[0.5, 1.5]] * 3000, "info": [{"a": 1}] * 3000, "request": range(3000)}
    pq.write_table(pa.table(LOG.to_pydict() | extra), tmp_path / "log.parquet")
    with pytest.raises(UserError, match=r"given away by 'paid': .*data\.ignore.*data\.trusted"):
        prepare(tmp_path / "run", tmp_path / "log.parquet", "data.crosses=[[paid,slot]]")
    prepare(tmp_path / "run", tmp_path / "log.parquet", "data.crosses=[[paid,slot]]", "data.trusted=[paid]")
    lines = capsys.readouterr().out.splitlines()
    assert {line.split()[0] for line in lines if "set aside" in line} == {"vector", "info", "request"}


def test_a_changed_file_is_prepared_again_and_a_broken_one_loses_nothing(tmp_path):
    pq.write_table(LOG.slice(0, 1000), tmp_path / "log.parquet")
    prepare(tmp_path / "run", tmp_path / "log.parquet")
    pq.write_table(LOG, tmp_path / "log.parquet")
    run = prepare(tmp_path / "run", tmp_path / "log.parquet")
    pq.write_table(LOG.set_column(0, "click", pa.array([5] * len(LOG))), tmp_path / "log.parquet")
    before = snapshot(tmp_path / "run")
    with pytest.raises(UserError, match="holds 5"):
        prepare(tmp_path / "run", tmp_path / "log.parquet", "data.min_count=3")
    assert snapshot(tmp_path / "run") == before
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


def test_kuairands_tags_leaks_amounts_and_clock_are_recognised(public_data, tmp_path):
    log = f"data.train={public_data}/kuairand-pure/days/*08", "data.label=is_click"
    with pytest.raises(UserError, match=r"'tag' looks numeric.*data\.lists, and give data\.list_separator"):
        run_stage("prepare", tmp_path, *log)
    log = *log, "data.lists=[tag]", "data.list_separator=','"
    with pytest.raises(UserError, match="given away by 'long_view', 'play_time_ms'"):
        run_stage("prepare", tmp_path, *log)
    prepared = run_stage("prepare", tmp_path, *log, f"data.ignore={KUAIRAND_OUTCOMES}").prepared.finished()
    kinds = {name: kind for name, kind, _ in prepared.columns}
    assert [kinds[name] for name in ("tag", "time_ms", "video_id")] == ["list", "set aside", "categorical"]
    assert all("numeric" in kinds[name] for name in ("duration_ms", "fans_user_num"))
    assert prepared.split_by == "time, in 'time_ms'"
