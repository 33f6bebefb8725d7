import pytest

from pipeline.errors import UserError
from pipeline.runtime.placement import READER_CPUS, Placement, place, task_threads
from tests.support import settings


@pytest.mark.parametrize(
    ("overrides", "nodes", "expected"),
    [
        ("", [{"CPU": 2}], Placement(2, 1)),
        ("", [{"CPU": 1}], Placement(1, 1)),
        ("cluster.side_by_side=false", [{"CPU": 2}], Placement(1, 2)),
        ("cluster.workers=2", [{"CPU": 2}], Placement(1, 1)),
        ("cluster.workers=3", [{"CPU": 2}], Placement(1, 0)),
        ("cluster.workers=3 cluster.side_by_side=false", [{}, {"CPU": 8}, {"CPU": 8}], Placement(1, 4)),
        ("cluster.workers=4 cluster.gpus=true", [{"CPU": 64}, {"CPU": 32, "GPU": 4}], Placement(1, 1)),
        ("cluster.workers=4 cluster.gpus=true", [{"CPU": 32, "GPU": 8}], Placement(2, 1)),
    ],
)
def test_workers_never_ask_for_more_than_the_nodes_have(overrides, nodes, expected):
    assert place(settings(*overrides.split()).cluster, 2, nodes) == expected


@pytest.mark.parametrize(("busy", "expected"), [(0, 8), (0.5, 7), (8, 2), (16, 0)])
def test_workers_fit_wherever_other_work_holds_its_cpus(busy, expected):
    placement = place(settings("cluster.workers=2").cluster, 1, [{"CPU": 8}, {"CPU": 8}], busy)
    assert placement.cpus_per_worker == expected
    assert 0 < placement.worker_cpus <= placement.threads - READER_CPUS


def test_what_workers_leave_to_readers_never_fits_another_worker():
    assert 96 // place(settings("cluster.workers=192").cluster, 1, [{"CPU": 96}] * 2).worker_cpus == 96


def test_missing_gpus_are_refused():
    with pytest.raises(UserError, match="there are 1"):
        place(settings("cluster.workers=2", "cluster.gpus=true").cluster, 2, [{"CPU": 8, "GPU": 1}])


@pytest.mark.parametrize(
    ("tasks", "cpus", "threads"),
    [(0, 4, []), (1, 64, [16]), (3, 8, [2, 2, 2]), (3, 2, [1, 1, 2]), (4, 2, [1] * 4), (2, 0, [1, 1])],
)
def test_the_last_scoring_tasks_share_the_idle_cpus(tasks, cpus, threads):
    assert task_threads(tasks, cpus) == threads


@pytest.mark.parametrize(
    ("overrides", "nodes", "expected"),
    [
        ("cluster.workers=8", [{"CPU": 2}], Placement(1, 1)),
        ("cluster.workers=8 cluster.gpus=true", [{}], Placement(1, 1)),
        ("cluster.workers=2 cluster.cpus=8", [{}], Placement(1, 8)),
        ("cluster.workers=2 cluster.cpus=2", [{"CPU": 32}], Placement(2, 2)),
        ("cluster.workers=8 cluster.cpus=0", [{"CPU": 2}], Placement(1, 0)),
    ],
)
def test_on_a_cluster_that_may_grow_workers_ask_for_what_they_need(overrides, nodes, expected):
    assert place(settings(*overrides.split()).cluster, 2, nodes, may_grow=True) == expected
