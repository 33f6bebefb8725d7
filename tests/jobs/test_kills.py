import subprocess
import time
from contextlib import suppress

import psutil
import pytest
import ray
from upath import UPath

from pipeline.errors import UserError
from pipeline.run import lock
from pipeline.storage import locate, names_in, remove, write_json
from pipeline.training.progress import Progress
from tests.jobs.commands import AFNPLUS
from tests.s3_server import BUCKET, options
from tests.servers import await_true
from tests.support import SMALL_RUN, metrics_of, run_stage


def training_workers():
    """Of the tests' own Ray."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] if "RayTrainWorker" in "".join(process.cmdline()) else []
    return found


def test_after_sigkill_to_workers_and_to_the_driver_in_mid_epoch_the_run_equals_an_unbroken_one(fitted, tmp_path):
    def is_within(first_epoch):
        position = Progress.read(locate(f"{tmp_path}/towers/afn")).position
        return position and position.epoch >= first_epoch

    command = [AFNPLUS, "fit", f"run.dir={tmp_path}", *SMALL_RUN, "run.checkpoint_seconds=0"]
    command.append(f"cluster.address={ray.get_runtime_context().gcs_address}")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        try:
            await_true(lambda: is_within(1), pause=0.02)
            for worker in training_workers():
                worker.kill()
            with pytest.raises(UserError, match="Another job is running"):
                run_stage("fit", tmp_path, *SMALL_RUN)
            await_true(lambda: is_within(3), pause=0.02)
        finally:
            driver.kill()
        assert "afn lost a worker" in driver.stdout.read()
    await_true(lambda: not training_workers())
    assert not (tmp_path / "towers" / "afn" / "_manifest.json").exists()
    run_stage("fit", tmp_path, *SMALL_RUN)
    assert metrics_of(tmp_path) == metrics_of(fitted.folder)


def test_on_object_storage_a_live_lease_is_respected_and_a_dead_one_taken_over(s3, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)
    monkeypatch.setattr(lock, "SILENCE_SECONDS", 5)
    folder = UPath(f"s3://{BUCKET}/locked", **options(s3))
    with lock.locked(folder), pytest.raises(UserError, match="Another job is running"), lock.locked(folder):
        pass
    write_json(folder / ".lease" / "00000004", "of a job that was killed")
    with lock.locked(folder):
        assert (folder / ".lease" / "00000005").exists()
    assert not names_in(folder / ".lease")


def test_a_job_whose_lease_was_taken_over_writes_nothing_and_spares_the_new_lease(s3, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)
    folder = UPath(f"s3://{BUCKET}/lapsed", **options(s3))
    with lock.locked(folder):
        write_json(folder / "before.json", {})
        (folder / ".lease" / "00000001").write_text('["another", "job"]')
        time.sleep(0.3)
        for write in (lambda: write_json(folder / "after.json", {}), lambda: remove(folder / "before.json")):
            with pytest.raises(UserError, match=r"Another job has taken .*lapsed over"):
                write()
    assert (names_in(folder), names_in(folder / ".lease")[-1]) == (["before.json"], "00000001")
    remove(folder)
