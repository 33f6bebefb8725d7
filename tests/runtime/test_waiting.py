import pytest

from pipeline.errors import Unavailable
from pipeline.runtime import waiting


def test_a_job_says_once_what_it_waits_for_and_gives_up_only_if_nothing_moves(monkeypatch):
    said, nodes, clock = [], [{"CPU": 8, "GPU": 2}], [0]
    monkeypatch.setattr(waiting, "alive", lambda: nodes)
    monkeypatch.setattr(waiting, "monotonic", lambda: clock[0])
    wait = waiting.Wait(2, "worker", {"CPU": 0.99, "GPU": 1}, 5, said.append)

    def check(seconds, sign):
        clock[0] = seconds
        wait.check(sign)

    check(0, "starting")
    check(60, "starting")
    check(1000, "training")
    assert not said
    nodes[0]["GPU"] = 1
    check(1020, "training")
    check(1290, "training")
    state = "room for 2 workers of 1 CPU and 1 GPU, where the cluster has 8 CPU and 1 GPU in all"
    assert said == [f"Waiting up to 5 minutes (cluster.wait_minutes) for {state}."]
    with pytest.raises(Unavailable, match=f"Gave up waiting for {state}"):
        check(1301, "training")
