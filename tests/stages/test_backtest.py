import json

import pytest

from pipeline.errors import UserError
from pipeline.stages import backtest as job
from tests.daily_log import date, day_rows, shuffled_labels, write_day
from tests.support import settings

pytestmark = pytest.mark.usefixtures("standing_worker")


def run(folder, *overrides):
    job.backtest(settings(f"run.dir={folder}/run", "towers=[lr]", "train.epochs=2", *overrides, job="backtest"))
    return json.loads((folder / "run" / "backtest.json").read_text())["days"]


def test_each_day_is_scored_by_what_was_live_before_it_and_a_rerun_goes_on(tmp_path, monkeypatch, capsys):
    for day in range(1, 6):
        write_day(tmp_path / "log", day, shuffled_labels(day_rows(day)) if day == 4 else None)
    given = f"data.train={tmp_path}/log", "data.label=click", "data.date=dt", "days=3"
    measure = job.measure_day
    with monkeypatch.context() as patch:
        patch.setattr(
            job, "measure_day", lambda model, *rest: 1 / 0 if date(3) in str(model) else measure(model, *rest)
        )
        with pytest.raises(ZeroDivisionError):
            run(tmp_path, *given)
    days = run(tmp_path, *given)

    assert [(day["date"], day["version"][:10]) for day in days] == [
        (date(a), date(b)) for a, b in [(3, 2), (4, 3), (5, 3)]
    ]
    assert [day["metrics"]["ensemble"]["auc"] > 0.7 for day in days] == [True, False, True]
    # A retrain reports how the live model did on its day, which the backtest has measured by itself.
    assert days[1]["reported_auc"] == pytest.approx(days[0]["metrics"]["ensemble"]["auc"], abs=1e-6)
    assert "Before 2026-03-05: 2026-03-04 cannot be trusted" in capsys.readouterr().out
    assert run(tmp_path, *given) == days
    with pytest.raises(UserError, match=r"run\.overwrite=true"):
        run(tmp_path, *given, "seed=1")


def test_it_goes_on_after_a_rejected_first_version_and_past_a_day_that_cannot_be_scored(tmp_path, capsys):
    write_day(tmp_path / "log", 1, shuffled_labels(day_rows(1)))
    for day in (2, 3):
        write_day(tmp_path / "log", day)
    write_day(tmp_path / "log", 4, day_rows(4).drop_columns("price"))
    days = run(tmp_path, f"data.train={tmp_path}/log", "data.label=click", "data.date=dt", "days=3", "window=1")
    assert [(bool(day["version"]), bool(day["metrics"])) for day in days] == [(0, 0), (1, 1), (1, 0)]
    assert "no column 'price'" in days[2]["unscored"]
    assert "2026-03-02 is not scored. No version is live." in capsys.readouterr().out


def test_the_built_in_log_has_days_to_replay(tmp_path):
    with pytest.raises(UserError, match="days=10 needs 11 days"):
        run(tmp_path, "data.synthetic.rows=20000", "days=10")
    [day] = run(tmp_path, "data.synthetic.rows=20000", "days=1", "date=2026-03-08")
    assert (day["date"], day["training_rows"], day["metrics"]["lr"]["rows"]) == ("2026-03-08", 14_000, 2000)
