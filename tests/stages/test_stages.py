import pytest

from tests.support import SMALL_RUN, metrics_of, run_stage


@pytest.mark.usefixtures("standing_worker")
def test_the_same_seed_gives_the_same_metrics_stage_by_stage(fitted, tmp_path):
    for job in ("prepare", "train", "combine", "evaluate"):
        run_stage(job, tmp_path, *SMALL_RUN)
    assert metrics_of(tmp_path) == metrics_of(fitted.folder)
