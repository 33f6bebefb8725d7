import threading
from concurrent.futures import wait
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from pipeline.run.background import in_background
from pipeline.runtime import standby
from pipeline.runtime.failures import Failures
from pipeline.runtime.orders import Orders
from pipeline.runtime.standby import Standby


@pytest.fixture
def trainers(tmp_path):
    """Stands in for Ray Train. Each trainer that starts has a list of the groups that it trained."""
    made = SimpleNamespace(trained=[], ended=threading.Semaphore(0), may_submit=threading.Event())
    made.may_submit.set()

    def run(orders):
        made.trained.append(own := [])
        made.may_submit.wait()
        orders.mark("submitted")
        for group in orders:
            if group == "broken":
                raise KeyError(group)
            own.append(group)
            orders.finish()
        made.ended.release()

    made.of = lambda kind="one worker", folder=tmp_path: Standby(folder, kind, run)
    with patch.object(standby, "_idle", []), patch.object(standby, "_running", []):
        yield made
        standby.dismiss_all()


def test_a_trainer_that_started_early_takes_each_later_group(trainers):
    trainers.of().start()
    trainers.of().start()
    for group in ("first", "second"):
        trainers.of().train(group, True)
    assert trainers.trained == [["first", "second"]]


@pytest.mark.parametrize("reason", ["may not stay", "other settings", "another Ray", "idle too long"])
def test_a_trainer_that_cannot_take_the_next_group_ends(trainers, tmp_path, monkeypatch, reason):
    if reason == "idle too long":
        monkeypatch.setattr(standby, "IDLE_SECONDS", 0)
    trainers.of().train("first", reason != "may not stay")
    if reason == "idle too long":
        assert trainers.ended.acquire(timeout=10)
    (other := tmp_path / "other").mkdir()
    following = {"other settings": trainers.of("two workers"), "another Ray": trainers.of(folder=other)}
    following.get(reason, trainers.of()).train("second", True)
    assert trainers.trained == [["first"], ["second"]]
    assert trainers.ended.acquire(timeout=10)


def test_a_failure_reaches_the_job_and_spares_the_next(trainers):
    with pytest.raises(KeyError, match="broken"):
        trainers.of().train("broken", True)
    trainers.of().train("whole", True)
    assert trainers.trained == [[], ["whole"]]


def test_a_job_that_never_trains_ends_only_once_its_trainer_is_submitted_and_dismisses_it(trainers):
    trainers.may_submit.clear()
    trainers.of().start()
    ending = in_background(standby.end_job)
    assert wait([ending], 0.2).not_done
    trainers.may_submit.set()
    ending.result(10)
    assert trainers.ended.acquire(timeout=10)


def test_a_group_that_went_to_a_dying_trainer_goes_to_a_new_one(trainers, tmp_path):
    def die(orders):
        for _ in orders:
            orders.mark("abandoned")
            raise KeyError

    Standby(tmp_path, "one worker", die).start()
    trainers.of().train("first", True)
    assert trainers.trained == [["first"]]


def test_a_worker_that_is_lost_without_an_order_ends_its_trainer(tmp_path):
    with pytest.raises(KeyError):
        Failures(orders := Orders(tmp_path)).after_exception(None, {0: KeyError()})
    assert orders.was("abandoned")


def test_a_worker_that_restarts_finds_the_group_that_it_had(tmp_path):
    orders = Orders(tmp_path)
    orders.give("first")
    orders.finish()
    orders.give("second")
    assert next(iter(orders)) == orders.current() == "second"
