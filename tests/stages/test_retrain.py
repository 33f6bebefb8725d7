"""Six days are replayed once, of which the fourth has its labels shuffled. Other tests go on from there."""

import math
import shutil
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score

from pipeline import load_model
from pipeline.daily.days import day_name, day_number
from pipeline.daily.plan import RetrainPlan
from pipeline.daily.registry import Registry
from pipeline.dataset.manifest import Prepared
from pipeline.errors import Rejected, UserError
from pipeline.readers.cells import Cells
from pipeline.run.folder import Run
from pipeline.stages.candidate import Candidate
from pipeline.stages.models import models
from pipeline.stages.retrain import retrain
from pipeline.storage import locate
from pipeline.training.recipe import Recipe
from tests.daily_log import ADS_PER_DAY, changed, date, day_rows, shuffled_labels, write_day
from tests.support import damage, prepared_rows, run_predict, served, settings, snapshot

pytestmark = pytest.mark.usefixtures("standing_worker", "undrawn")

PROBE, BAD_DAY = day_rows(7, 3000), 4


def day_settings(folder, day, *overrides):
    given = f"data.train={folder}/log", "data.label=click", "data.date=dt", f"registry={folder}/models"
    return settings(*given, "train.epochs=4", f"date={date(day)}", *overrides, job="retrain")


def run_day(folder, day, *overrides):
    retrain(day_settings(folder, day, *overrides))


def assignment(folder, day, *overrides):
    chosen = day_settings(folder, day, *overrides)
    return RetrainPlan.make(chosen, registry_of(folder), day_number(date(day)), live(folder))


def run_models(folder, *overrides):
    models(settings(f"registry={folder}/models", *overrides, job="models"))


def registry_of(folder):
    return Registry(locate(f"{folder}/models"))


def live(folder):
    return registry_of(folder).record(registry_of(folder).pointer().live)


def scores(folder):
    return load_model(folder / "models").predict(PROBE)


@pytest.fixture(scope="module")
def replay(standing_worker, tmp_path_factory):
    folder, days = tmp_path_factory.mktemp("replay"), {}
    for day in range(1, 7):
        write_day(folder / "log", day, shuffled_labels(day_rows(day)) if day == BAD_DAY else None)
        try:
            run_day(folder, day, "keep_versions=4")
            error = None
        except UserError as caught:
            error = caught
        days[day] = SimpleNamespace(
            error=error, live=live(folder), scores=scores(folder), model=load_model(folder / "models")
        )
    return SimpleNamespace(folder=folder, days=days)


@pytest.fixture
def folder(replay, tmp_path):
    """Files go by their paths, so each test gets the replay's own folder, and it is put back afterwards."""
    shutil.copytree(replay.folder, tmp_path / "saved")
    yield replay.folder
    shutil.rmtree(replay.folder)
    shutil.copytree(tmp_path / "saved", replay.folder)


def test_every_day_but_the_corrupted_one_is_promoted(replay):
    assert [day.live.date for day in replay.days.values()] == list(map(date, [1, 2, 3, 3, 5, 6]))
    assert [number for number, day in replay.days.items() if day.error] == [BAD_DAY]
    assert "2026-03-04 cannot be trusted: the live model's AUC" in str(replay.days[BAD_DAY].error)
    assert (replay.days[BAD_DAY].scores == replay.days[3].scores).all()
    assert [day.live.decision.outcome for day in replay.days.values()] == ["not compared"] + ["passed"] * 5


def test_each_good_row_trains_once_and_the_bad_day_never(replay):
    records = [day.live for number, day in replay.days.items() if number != BAD_DAY]
    assert [list(record.days.read) for record in records] == [
        list(map(date, days)) for days in ([1], [2], [3], [5], [6])
    ]
    assert [list(record.days.bad) for record in records] == [[], [], [], [date(BAD_DAY)], [date(BAD_DAY)]]
    assert [sum(split["rows"] for split in record.splits.values()) for record in records] == [4000] * 5
    assert [set(record.epochs.values()) for record in records[1:]] == [{1}] * 4
    decay = 1 - 1 / 14
    assert records[-1].counted_rows == pytest.approx(4000 * sum(decay**age for age in (0, 1, 3, 4, 5)))
    assert [record.base for record in records] == [None, *(record.name for record in records[:-1])]


def test_each_version_records_how_the_live_model_scored_its_whole_day(replay):
    rows, forward = day_rows(3), replay.days[3].live.forward
    assert forward["auc"] == pytest.approx(roc_auc_score(rows["click"], replay.days[2].model.predict(rows)), abs=1e-6)
    assert (forward["rows"], replay.days[1].live.forward) == (4000, None)


def test_past_rates_are_carried_through_warm_starts(tmp_path):
    days = {day: changed(day_rows(day), user=np.arange(4000) % 100) for day in (1, 2)}
    for day, rows in days.items():
        write_day(tmp_path / "log", day, rows)
        run_day(tmp_path, day, "towers=[dnn]", "train.epochs=1", "gate.enabled=false")
        fields = load_model(tmp_path / "models").encoder.fields
        [field] = (field for field in fields if (field.column, field.kind) == ("user", "past rate"))
        days[day] = field.amounts_of(np.array([7]))[0], np.bincount(rows["click"].to_numpy()[7::100])
    (first, _), (second, added) = days.values()
    assert second == pytest.approx(first * (1 - 1 / 14) + added)


def test_a_day_with_a_clock_is_judged_on_its_last_rows_and_no_group_is_split(folder, tmp_path):
    order = np.random.default_rng(0).permutation(4000)
    session = (order + np.random.default_rng(1).integers(0, 100, 4000)) // 20
    write_day(folder / "log", 7, changed(day_rows(7), time_ms=1_772_841_600_000 + 20_000 * order, session=session))
    run_day(folder, 7, "data.group=session", f"run.dir={tmp_path}/run")
    run = Run(locate(f"{tmp_path}/run"), False)
    train, valid, test = (rows.row % 2**40 for rows in prepared_rows(run).values())
    assert order[train].max() < order[valid].min() <= order[valid].max() < order[test].min()
    assert sum(len(set(session[rows])) for rows in (train, valid, test)) == len(set(session[[*train, *valid, *test]]))
    assert len(valid) + len(test) < run.prepared.finished().rows("catch_up") == 4000 - len(train)


def test_files_that_come_late_to_the_live_models_day_are_read_and_no_others_of_it(folder):
    write_day(folder / "log", 7)
    pq.write_table(day_rows(6, 500), folder / "log" / f"dt={date(6)}" / "late.parquet")
    run_day(folder, 7, "gate.enabled=false")
    assert sum(split["rows"] for split in live(folder).splits.values()) == 4500


def test_the_live_models_day_is_not_learned_again_when_its_files_are_rewritten(folder):
    write_day(folder / "log", 6)
    write_day(folder / "log", 7)
    assert day_number(date(6)) not in assignment(folder, 7).days


def test_groups_that_last_all_day_are_held_out_whole_and_not_by_time(folder, tmp_path):
    clock = 1_772_841_600 + 20 * np.arange(4000)
    write_day(folder / "log", 7, changed(day_rows(7), ts=clock, user=np.random.default_rng(0).integers(0, 2000, 4000)))
    run_day(folder, 7, "data.group=user", f"run.dir={tmp_path}/run")
    assert Run(locate(f"{tmp_path}/run"), False).prepared.finished().split_by == "group, in 'user'"


@pytest.mark.parametrize(("column", "value"), [("site", 99), ("price", 7.0)])
def test_a_warm_start_stops_at_a_column_that_comes_to_give_the_label_away(folder, column, value):
    rows = day_rows(7)
    is_marked = rows["click"].to_numpy() & (np.arange(4000) % 3 > 0)
    write_day(folder / "log", 7, changed(rows, **{column: np.where(is_marked, value, rows[column])}))
    with pytest.raises(UserError, match=f"given away by '{column}'"):
        run_day(folder, 7)


def test_damaged_optimizers_mean_a_new_start_and_a_damaged_model_stops_the_day(folder):
    write_day(folder / "log", 7)
    version = registry_of(folder).version(live(folder).name)
    damage(version / "optimizers/dnn/table-0.safetensors")
    assert assignment(folder, 7).from_scratch.endswith("optimizers/dnn/table-0.safetensors is damaged")
    damage(version / "model/encoders/field-0.safetensors")
    with pytest.raises(UserError, match=r"field-0\.safetensors is damaged.* roll its registry back"):
        run_day(folder, 7)


def test_a_resumed_day_checks_its_base_and_the_live_models_scores_and_a_new_start_replaces_a_damaged_model(
    folder, monkeypatch
):
    write_day(folder / "log", 7)
    with monkeypatch.context() as patch:
        patch.setattr(Candidate, "train", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run_day(folder, 7)
    table = registry_of(folder).version(live(folder).name) / "model/towers/dnn/table-1.safetensors"
    whole = table.read_bytes()
    damage(table)
    with pytest.raises(UserError, match=r"table-1\.safetensors is damaged"):
        run_day(folder, 7)
    table.write_bytes(whole)
    damage(next(folder.glob("models/work/*-07-*/.live/logits/test/*")))
    run_day(folder, 7)
    damage(registry_of(folder).version(live(folder).name) / "model/towers/dnn/table-1.safetensors")
    write_day(folder / "log", 8)
    run_day(folder, 8, "from_scratch=true", "gate.enabled=false", "checks.enabled=false", "window=1", "train.epochs=1")
    assert live(folder).date == date(8)


def test_a_failure_in_the_report_does_not_stop_the_day(folder, monkeypatch):
    monkeypatch.setattr("pipeline.stages.fit.write_report", lambda *_: 1 / 0)
    write_day(folder / "log", 7)
    run_day(folder, 7)
    assert live(folder).date == date(7)


def test_a_new_start_on_a_promoted_day_is_compared_with_the_version_before_it(replay, folder):
    assert assignment(folder, 6, "from_scratch=true").rival == replay.days[5].live


def test_a_first_model_that_is_no_better_than_a_constant_is_not_promoted(tmp_path, capsys):
    write_day(tmp_path / "log", 1, shuffled_labels(day_rows(1)))
    with pytest.raises(Rejected, match=r"constant's\. No version is live"):
        run_day(tmp_path, 1, "towers=[lr]", "train.epochs=1")
    assert "no better than a constant" in capsys.readouterr().out


def test_the_built_in_log_trains_a_new_registry_and_never_one_of_real_models(folder, tmp_path):
    def run(registry):
        retrain(
            settings(f"registry={registry}", "data.synthetic.rows=8000", "towers=[lr]", "train.epochs=1", job="retrain")
        )

    run(tmp_path / "models")
    assert live(tmp_path).date == "2026-03-10"
    with pytest.raises(UserError, match="holds models of your own files"):
        run(folder / "models")


def test_new_ids_get_new_rows_and_are_learned_and_old_ids_keep_theirs(replay):
    def ad_rows(day):
        encoder = replay.days[day].model.encoder
        [field] = (field for field in encoder.fields if field.column == "ad")
        return field.rows(Cells.read("ad", pa.array([f"ad{one}" for one in range(100)]), encoder.cell_format).keys())

    first, last = ad_rows(1), ad_rows(6)
    assert np.count_nonzero(first) == 40 + ADS_PER_DAY
    assert (first[first > 0] == last[first > 0]).all()
    assert sorted(last) == list(range(1, 101))
    assert (
        roc_auc_score(PROBE["click"], replay.days[6].scores)
        > roc_auc_score(PROBE["click"], replay.days[1].scores) + 0.03
    )


def test_a_few_rare_ids_do_not_sway_the_score_of_unseen_ones(folder):
    def unseen_score(click):
        rows = day_rows(7)
        rare = changed(rows[:12], ad=[f"rare{one}" for one in range(12)], click=[click] * 12)
        write_day(folder / "log", 7, pa.concat_tables([rows, rare]))
        registry = shutil.copytree(folder / "models", folder / f"models-{click}")
        run_day(folder, 7, f"registry={registry}", "gate.enabled=false")
        return load_model(registry).predict(changed(PROBE, ad=["unseen"] * len(PROBE))).mean()

    assert abs(unseen_score(True) - unseen_score(False)) < 0.1


def test_a_warm_start_knows_the_size_of_its_bases_batches(folder, tmp_path):
    chosen, rows = day_settings(folder, 7, f"run.dir={tmp_path}/run"), live(folder).splits["train"]["rows"]
    write_day(folder / "log", 7)
    retrain(chosen)
    recipe = Recipe(chosen, "dnn", Prepared.read(locate(f"{tmp_path}/run/prepared/_manifest.json")))
    assert recipe.prepared.warm_start.batch_rows == rows / math.ceil(rows / 128)


def test_rollback_restores_the_earlier_scores_exactly_and_no_rerun_undoes_it(replay, folder, capsys):
    run_models(folder, "action=rollback")
    assert (scores(folder) == replay.days[5].scores).all()
    run_day(folder, 6)
    run_models(folder, "action=rollback")
    assert (scores(folder) == replay.days[3].scores).all()
    run_models(folder, "action=promote", f"version={date(6)}")
    assert (scores(folder) == replay.days[6].scores).all()
    capsys.readouterr()
    run_models(folder)
    states = [
        line[19:].strip().split("  ")[0] for line in capsys.readouterr().out.splitlines() if line.startswith("2026")
    ]
    assert states == ["was live, deleted", "was live", "previous", "was live", "live"]


def test_which_days_the_next_run_reads(folder):
    def days(*overrides):
        return [int(day_name(day)[-2:]) for day in assignment(folder, 7, *overrides).days if day_name(day) >= date(1)]

    write_day(folder / "log", 7)
    assert days() == days("checks.enabled=false") == days("window=30") == [7]
    assert days("from_scratch=true") == [1, 2, 3, 5, 6, 7]
    run_models(folder, "action=rollback")
    assert days() == [7]
    write_day(folder / "log", 6, day_rows(6, 4001))
    assert days() == [6, 7]


def test_a_version_is_made_once_whatever_the_run_dir(folder, tmp_path):
    write_day(folder / "log", 7)
    task = assignment(folder, 7, f"run.dir={tmp_path}/run")
    task.registry.commit(live(folder).model_copy(update={"name": task.name}))
    before = snapshot(folder / "models" / "versions")
    with closing(Candidate(task)) as candidate:
        candidate.make_version()
    assert snapshot(folder / "models" / "versions") == before


def test_a_finished_day_again_changes_nothing(folder):
    write_day(folder / "log", 5, day_rows(5, 4100))
    before = snapshot(folder)
    for day in (1, 5, 6):
        run_day(folder, day)
    assert snapshot(folder) == before
    assert [path.name[:10] for path in (folder / "models" / "work").iterdir()] == [date(BAD_DAY)]


def test_predict_takes_a_registry(replay, tmp_path):
    pq.write_table(PROBE, tmp_path / "new.parquet")
    run_predict(f"model={replay.folder}/models", f"input={tmp_path}/new.parquet", f"output={tmp_path}/out")
    assert pq.read_table(tmp_path / "out")["probability"].to_numpy() == pytest.approx(replay.days[6].scores, abs=1e-6)


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        (None, "has no files for 2026-03-07"),
        (PROBE.slice(0, 0), "has no rows for 2026-03-07"),
        (PROBE.slice(0, 400), "it has 400 rows, where 4,000 are usual"),
        (PROBE.drop_columns("price"), r"no column 'price' \(a feature of the live model\)"),
        (changed(PROBE, site=pa.nulls(3000)), "column 'site' is missing in 100.0% of its rows"),
        (changed(PROBE, click=PROBE["click"].to_numpy() & (np.arange(3000) % 4 == 0)), "its click rate is"),
        (changed(PROBE, price=["free"] * 3000), "Column 'price' is numeric, but holds 'free'"),
    ],
    ids=["missing", "empty", "shrunken", "column gone", "nulls", "click rate", "text for numbers"],
)
def test_a_bad_day_stops_with_its_reason(replay, folder, table, reason):
    if table is not None:
        write_day(folder / "log", 7, table)
    with pytest.raises(UserError, match=reason) as caught:
        run_day(folder, 7)
    assert caught.value.EXIT_CODE == 2
    assert registry_of(folder).records()[-1] == live(folder) == replay.days[6].live


def test_a_worse_model_is_rejected_for_good_and_the_next_day_leaves_out_what_is_bad(replay, folder):
    write_day(folder / "log", 7)
    with pytest.raises(Rejected, match=r"its auc of 0\.\d+ is worse than the live model's"):
        run_day(folder, 7, "train.table_l2=1e4", "train.table_learning_rate=3", "train.epochs=1")
    before = snapshot(folder)
    with pytest.raises(Rejected):
        run_day(folder, 7, "train.table_l2=1e4", "train.table_learning_rate=3", "train.epochs=1")
    assert snapshot(folder) == before
    assert (scores(folder) == replay.days[6].scores).all()
    report = registry_of(folder).version(registry_of(folder).records()[-1].name) / "report.html"
    assert all(text in report.read_text(encoding="utf-8") for text in (">rejected<", live(folder).name, "fails"))

    # Day 8 is cut short and day 9 misnamed. Day 4 has been repaired, and no day outside the window is opened.
    for day in (BAD_DAY, 8, 10):
        write_day(folder / "log", day)
    for day in (1, 8):
        (folder / "log" / f"dt={date(day)}" / "part-0.parquet").write_bytes(b"PAR1 cut short")
    (folder / "log" / "README").write_text("Belongs to no day.")
    (folder / "log" / f"dt={date(9)}").mkdir()
    (folder / "log" / f"dt={date(9)}" / "_part.csv").touch()
    run_day(folder, 10, "window=8")
    days = live(folder).days
    assert (list(days.read), list(days.bad)) == (list(map(date, [BAD_DAY, 10])), list(map(date, [7, 8, 9])))


def test_a_backfill_is_stored_and_never_replaces_a_newer_model(replay, folder):
    """Its days have a column that the first one lacks."""
    for day in range(2, BAD_DAY + 1):
        write_day(folder / "log", day, changed(day_rows(day), slot=np.arange(4000) % 3))
    for _ in range(2):
        with pytest.raises(Rejected, match="stored, but not promoted"):
            run_day(folder, BAD_DAY, "towers=[dnn]", "train.epochs=1")
    [stored] = (record for record in registry_of(folder).records() if record.date == date(BAD_DAY))
    assert (stored.base, list(stored.days.read)) == (None, list(map(date, [1, 2, 3, 4])))
    assert "slot" in load_model(registry_of(folder).version(stored.name) / "model").columns
    assert live(folder) == replay.days[6].live


def test_a_run_that_dies_before_the_pointer_moves_is_finished_unless_a_newer_day_has_gone_live(
    folder, monkeypatch, tmp_path
):
    """On one file with a date column, and with a column dropped, which needs a new start."""
    days = [day_rows(day).append_column("dt", [[date(day)] * 4000]) for day in (5, 6, 7, 8)]
    pq.write_table(pa.concat_tables(days).drop_columns("tags"), folder / "log.parquet")
    overrides = f"data.train={folder}/log.parquet", "data.ignore=[tags]", "towers=[dnn]"
    with monkeypatch.context() as patch:
        patch.setattr(Registry, "promote", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run_day(folder, 7, *overrides)
    assert live(folder).date == date(6)

    overtaken = shutil.copytree(folder, tmp_path / "overtaken")
    registry = registry_of(overtaken)
    shutil.copytree(registry.version(live(folder).name) / "model", registry.version("2026-03-08-x") / "model")
    registry.commit(live(folder).model_copy(update={"name": "2026-03-08-x", "date": date(8)}))
    registry.promote("2026-03-08-x", registry.pointer())
    with pytest.raises(Rejected, match="2026-03-08-x is no older"):
        run_day(overtaken, 7, *overrides)

    stored = snapshot(folder / "models" / "versions")
    run_day(folder, 7, *overrides)
    assert snapshot(folder / "models" / "versions") == stored
    assert (live(folder).base, list(live(folder).days.read)) == (None, list(map(date, [5, 6, 7])))
    assert sum(split["rows"] for split in live(folder).splits.values()) == 12_000


def test_crosses_on_a_partition_and_a_tower_with_wide_tables_start_warm(tmp_path):
    overrides = "data.crosses=[[country,site]]", "towers=[can]", "towers.can.pairs=[[ad,tags]]", "train.epochs=1"
    for day in (1, 2):
        for index, country in enumerate(["de", "us"]):
            (partition := tmp_path / "log" / f"dt={date(day)}" / f"country={country}").mkdir(parents=True)
            pq.write_table(day_rows(day).slice(2000 * index, 2000), partition / "part-0.parquet")
        run_day(tmp_path, day, *overrides)
    assert (live(tmp_path).date, live(tmp_path).base[:10]) == (date(2), date(1))
    assert "country*site" in [field.column for field in load_model(tmp_path / "models").encoder.fields]


def test_a_version_is_exported_before_it_goes_live_and_knows_the_text_of_old_and_new_ids(folder):
    write_day(folder / "log", 7, day_rows(7).filter(~np.isin(day_rows(7)["ad"], ["ad0", "ad1"])))
    run_day(folder, 7, "export=true")
    [outputs] = served(registry_of(folder).version(live(folder).name) / "onnx" / "model.onnx", PROBE.to_pydict())
    assert (live(folder).date, outputs["probability"]) == (date(7), pytest.approx(scores(folder), abs=1e-5))
