import pytest

from pipeline.errors import UserError
from pipeline.run.terminal import Terminal
from pipeline.stages.plan import show_plans
from tests.support import settings

TERABYTE = "schema=criteo_terabyte", "cluster.gpus=true"


def plan(capsys, *overrides, run=None):
    """Each printed table's rows, by its first heading."""
    show_plans(settings(*overrides, job="plan"), run, Terminal())
    tables = [part.strip().splitlines() for part in capsys.readouterr().out.split("\n\n") if part.strip()]
    return {" ".join(lines[0].split()[:2]): lines[1:] for lines in tables}


def memory(lines):
    return [[float(line.split()[column]) for line in lines] for column in (1, 2)]


def test_criteo_terabyte_fits_eight_gpus(capsys):
    tables = plan(capsys, *TERABYTE, "cluster.workers=8")
    weights = 882.8e6 * 16 * 4 / 1e9
    for tower in ("afn", "dnn"):
        gpu, host = memory(tables[f"{tower} worker"])
        assert (len(tables[f"{tower} table"]), len(gpu)) == (39, 8)
        assert max(gpu) < 80
        # Weights and Adagrad's state on the GPUs, and the average on the host.
        assert (sum(gpu), sum(host)) == pytest.approx((2 * weights, weights), rel=0.01)


def test_tables_too_large_for_the_gpus_go_to_host_memory(capsys):
    tables = plan(capsys, *TERABYTE, "cluster.workers=2", "node.gpu_memory_gb=24", "towers=[afn]")
    assert any(line.startswith("C20") and "host, cached on GPU" in line for line in tables["afn table"])
    assert max(memory(tables["afn worker"])[0]) < 24


@pytest.mark.parametrize("gpus", [True, False])
def test_a_cluster_that_cannot_hold_the_tables_is_refused(capsys, gpus):
    with pytest.raises(UserError, match=r"afn: .*882,774,585 rows take 169.5 GB.*do not fit cluster.workers=2"):
        plan(
            capsys,
            *TERABYTE,
            f"cluster.gpus={gpus}",
            "cluster.workers=2",
            "node.gpu_memory_gb=16",
            "node.memory_gb=100",
        )


def test_prepared_data_is_planned_by_column_name(capsys, fitted):
    lines = plan(capsys, "cluster.workers=2", "cluster.sharding=row_wise", run=fitted)["dnn table"]
    assert lines[0].split()[0] == "user"
    assert all("row_wise" in line for line in lines)


@pytest.mark.parametrize(("at_once", "peak"), [(True, 7), (False, 4.5)])
def test_storage_is_counted_in_copies_of_the_tables(capsys, at_once, peak):
    lines = plan(capsys, "+schema.tables={user: 62500000}", f"cluster.side_by_side={at_once}")["storage GB"]
    assert [float(line.split()[-1]) for line in lines] == [8, 8 * peak, 16, 8 * max(peak, 5)]
