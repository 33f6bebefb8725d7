"""What the splits go by, and what follows from it for the features."""

from contextlib import closing

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.errors import UserError
from pipeline.features.encoder import Encoder
from pipeline.stages.fit import Fit
from tests.support import prepared_rows, settings

ROWS = 4000
RANDOM = np.random.default_rng(0)
LOG = {"click": RANDOM.random(ROWS) < 0.3, "ad": RANDOM.integers(0, 100, ROWS), "site": RANDOM.integers(0, 9, ROWS)}
SECONDS = 1_772_323_200 + 200 * RANDOM.permutation(ROWS)
STAMPS = SECONDS.astype("datetime64[s]")


def prepare(folder, columns, *overrides):
    """Without Ray."""
    pq.write_table(pa.table(columns), folder / "log.parquet")
    given = f"data.train={folder}/log.parquet", "data.label=click", f"run.dir={folder}/run"
    with closing(Fit("prepare", settings(*given, *overrides))) as fit:
        fit.cluster.map = lambda items, function, *shared: (function(item, *shared) for item in items)
        fit.prepare()
    return fit.run


def straddlers(run, units):
    sets = [set(np.asarray(units)[rows.row].tolist()) for rows in prepared_rows(run).values()]
    return sum(map(len, sets)) - len(set().union(*sets))


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("seen", STAMPS),
        ("seen", STAMPS.astype(str)),
        ("created_at", SECONDS),
        ("session_start_time", SECONDS),
        ("eventTime", 1000.0 * SECONDS),
        ("ts", (10**6 * SECONDS).astype(str)),
    ],
)
def test_a_time_is_found_in_any_type_beside_a_coarser_one(tmp_path, name, cells, capsys):
    run = prepare(tmp_path, LOG | {"day": STAMPS.astype("datetime64[D]"), name: cells})
    train, valid, test = (SECONDS[rows.row] for rows in prepared_rows(run).values())
    assert train.max() < valid.min() < valid.max() < test.min()
    assert f"Split by time, in {name!r}." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("extra", "overrides"),
    [
        ({"signup_date": STAMPS}, []),
        ({"lastLogin": STAMPS}, []),
        ({"account": SECONDS, "candidate": SECONDS}, []),
        ({"seen": pa.array(STAMPS, mask=LOG["site"] == 0)}, []),
        ({"seen": STAMPS}, ["data.split=random"]),
    ],
    ids=["a user's date", "in camel case", "an id", "with gaps", "on request"],
)
def test_what_may_not_be_the_rows_time_does_not_split_them(tmp_path, extra, overrides):
    assert prepare(tmp_path, LOG | extra, *overrides).prepared.finished().split_by == "row, at random"


def test_a_finer_time_of_other_days_does_not_split_the_rows_and_a_declared_one_does(tmp_path):
    days = STAMPS.astype("datetime64[D]")
    run = prepare(
        tmp_path, LOG | {"date": days, "checkin_date": days + RANDOM.integers(0, 200, ROWS).astype("timedelta64[D]")}
    )
    assert run.prepared.finished().split_by == "time, in 'date'"
    run = prepare(tmp_path, LOG | {"logged": SECONDS}, "data.timestamps=[logged]", "data.time_format=s")
    assert run.prepared.finished().split_by == "time, in 'logged'"


def test_a_split_that_is_asked_for_and_cannot_be_made_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"No column .* was found to date its rows"):
        prepare(tmp_path, LOG, "data.split=time")
    with pytest.raises(UserError, match=r"needs data\.group"):
        prepare(tmp_path, LOG, "data.split=group")


def test_groups_stay_whole_and_rows_without_one_are_dealt_alone(tmp_path):
    session, is_missing = np.arange(ROWS) // 8, np.arange(ROWS) >= 3000
    run = prepare(tmp_path, LOG | {"session": pa.array(session, mask=is_missing)}, "data.group=session")
    assert straddlers(run, np.where(is_missing, -np.arange(ROWS), session)) == 0
    assert [(rows.row >= 3000).sum() for rows in prepared_rows(run).values()] == pytest.approx([800, 100, 100], abs=30)


def test_copies_of_a_row_stay_together(tmp_path):
    original = RANDOM.permutation(np.arange(ROWS) // 3)
    columns = LOG | {"price": RANDOM.random(ROWS), "tags": pa.array([[row % 7, 1] for row in range(ROWS)])}
    assert straddlers(prepare(tmp_path, pa.table(columns).take(original)), original) == 0


def test_repeats_with_labels_of_their_own_are_impressions_and_are_dealt_alone(tmp_path):
    assert straddlers(prepare(tmp_path, LOG), LOG["ad"] * 9 + LOG["site"]) > 300


def test_ids_that_never_recur_in_later_rows_are_no_features(tmp_path):
    day = (SECONDS - SECONDS.min()) // 86_400
    extra = {"seen": STAMPS, "session": SECONDS // 1000, "article": 50 * day + RANDOM.integers(0, 100, ROWS)}
    columns = {name: rest for name, *rest in prepare(tmp_path, LOG | extra).prepared.finished().columns}
    assert columns["session"] == ["set aside", "its ids do not recur in later rows"]
    assert "categorical" in columns["article"][0]


def test_held_out_rows_get_new_ids_in_the_catch_up_alone_and_no_past_rate_of_their_own(tmp_path):
    is_late = np.quantile(SECONDS, 0.85) < SECONDS
    log = LOG | {"seen": STAMPS, "ad": np.where(is_late & (LOG["site"] == 0), 777, LOG["ad"])}
    run = prepare(tmp_path, log, "data.negative_rate=0.5")
    rows = prepared_rows(run, ("valid", "test", "catch_up"))
    held_out, caught_up = np.append(rows["valid"].row, rows["test"].row), rows["catch_up"]
    assert set(held_out[LOG["click"][held_out]]) < set(caught_up.row) < set(held_out)
    first, final = (Encoder.load(run.prepared.folder / name) for name in ("encoders", "final_encoders"))
    assert set(rows["test"].ids[log["ad"][rows["test"].row] == 777, 0]) == {0}
    assert set(caught_up.ids[log["ad"][caught_up.row] == 777, 0]) == {len(final.fields[0].counts) - 1} == {101}
    assert (caught_up.values == first.encode(first.read(pa.table(log).take(caught_up.row))).values.T).all()
    assert [field.column for field in final.fields if field.kind == "past rate"] == ["ad", "ad*site"]
