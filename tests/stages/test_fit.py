import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from sklearn.metrics import log_loss, roc_auc_score

from pipeline import load_model
from pipeline.errors import UserError
from pipeline.evaluation.metrics import sigmoid
from tests.support import SMALL_RUN, copy_run, held_elsewhere, metrics_of, run_stage, snapshot

pytestmark = pytest.mark.usefixtures("undrawn")


def held_out(run, split):
    """The split's raw rows, and their numbers."""
    rows = pq.read_table(run.prepared.folder / split)["row"].to_numpy()
    return pq.read_table(run.synthetic).take(rows), rows


def test_both_towers_learn_the_planted_crosses_and_the_blend_is_no_worse(fitted):
    metrics = metrics_of(fitted.folder)
    assert list(metrics) == ["afn", "dnn", "ensemble"]
    # Single fields and pairs explain too little for an AUC above 0.75.
    assert all(result["test"]["auc"] > 0.79 for result in metrics.values())
    # The cautious blend is not the validation rows' own optimum, so there it may tie with the better tower.
    held_out_loss = {name: result["valid"]["logloss"] + result["test"]["logloss"] for name, result in metrics.items()}
    assert min(held_out_loss, key=held_out_loss.get) == "ensemble"
    towers = np.mean([metrics[name]["valid"]["calibration"] for name in ("afn", "dnn")])
    assert metrics["ensemble"]["valid"]["calibration"] == pytest.approx(towers, abs=1e-4)


def test_the_metrics_are_those_of_the_towers_before_the_exported_model_learned_the_held_out_rows(fitted):
    model = load_model(fitted.model)
    for split in ("valid", "test"):
        (raw, rows), blended = held_out(fitted, split), model.combiner.bias
        for name, weight in model.combiner.weights.items():
            trained = pq.read_table(fitted.tower(name).folder / "logits" / split).to_pandas().set_index("row")
            blended += weight * trained.loc[rows, "logit"].to_numpy()
        reported = metrics_of(fitted.folder)["ensemble"][split]
        assert (reported["rows"], reported["of_exported_model"]) == (len(raw), False)
        assert reported["auc"] == pytest.approx(roc_auc_score(raw["click"], blended), abs=1e-5)
        assert reported["logloss"] == pytest.approx(log_loss(raw["click"], sigmoid(blended)), abs=1e-5)
        assert log_loss(raw["click"], model.predict(raw)) < reported["logloss"] - 0.003


def test_more_workers_than_cpus_train_a_model_that_replaces_the_old_on_request(fitted, tmp_path):
    folder = copy_run(fitted, tmp_path)
    raw, _ = held_out(fitted, "test")
    pq.write_table(raw, tmp_path / "test.parquet")
    pq.write_table(pq.read_table(fitted.synthetic)[: -len(raw)], tmp_path / "train.parquet")
    files = *(f"data.{split}={tmp_path}/{split}.parquet" for split in ("train", "test")), "data.label=click"
    overrides = "towers=[dnn]", "cluster.workers=3", "cluster.sharding=row_wise", "seed=1", "run.overwrite=true"
    run = run_stage("fit", folder, *SMALL_RUN[1:2], *files, "data.date=dt", *overrides)

    metrics = metrics_of(folder)
    assert list(metrics) == ["dnn", "ensemble"]
    assert metrics["dnn"]["test"]["auc"] == pytest.approx(metrics_of(fitted.folder)["dnn"]["test"]["auc"], abs=0.01)
    # The user's own test rows are scored after the catch-up, and never learned.
    assert run.prepared.finished().rows("catch_up") == run.prepared.finished().rows("valid")
    assert [metrics["ensemble"][split]["of_exported_model"] for split in ("valid", "test")] == [False, True]
    exported = log_loss(raw["click"], load_model(run.model).predict(raw))
    assert exported == pytest.approx(metrics["ensemble"]["test"]["logloss"], abs=1e-5)


@pytest.mark.usefixtures("shared_ray")
def test_zero_negative_and_huge_numbers_train_to_finite_scores(tmp_path):
    """In the paper's form, on URLs, and while something else holds a CPU."""
    numbers = np.tile([-np.inf, -1e308, -1.5, 0.0, 5e-324, 1e308, np.inf, np.nan], 250)
    log = pa.table({"x": numbers, "y": numbers[::-1], "click": numbers > 0})
    pq.write_table(log, tmp_path / "log.parquet")
    overrides = ["preset=paper", "towers=[afn]", "towers.afn.log_neurons=8", "train.batch_size=64", "train.epochs=3"]
    overrides.append("data.trusted=[x,y]")
    held = ray.util.placement_group([{"CPU": 0.5}])
    held.wait()
    run_stage(
        "fit", f"file://{tmp_path}/run", f"data.train=file://{tmp_path}/*.parquet", "data.label=click", *overrides
    )
    ray.util.remove_placement_group(held)

    assert metrics_of(tmp_path / "run")["afn"]["test"]["auc"] > 0.99
    assert np.isfinite(load_model(tmp_path / "run" / "model").predict(log)).all()


def test_the_same_command_again_changes_nothing(fitted, tmp_path, capsys):
    folder = copy_run(fitted, tmp_path)
    before = snapshot(folder)
    for job in ("fit", "prepare", "train", "combine", "evaluate"):
        run_stage(job, folder, *SMALL_RUN, "cluster.workers=2")
    assert snapshot(folder) == before
    assert "already finished" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("job", "change"),
    [("fit", "seed=1"), ("fit", "data.min_count=3"), ("prepare", "data.seed=1"), ("train", "towers.dnn.dropout=0")],
)
def test_a_finished_model_is_never_silently_replaced(fitted, tmp_path, job, change):
    folder = copy_run(fitted, tmp_path)
    before = snapshot(folder)
    with pytest.raises(UserError, match=r"run\.overwrite=true"):
        run_stage(job, folder, *SMALL_RUN, change)
    assert snapshot(folder) == before


def test_a_stage_refuses_missing_or_stale_inputs(fitted, tmp_path):
    with pytest.raises(UserError, match="afnplus prepare"):
        run_stage("combine", tmp_path / "empty")
    folder = copy_run(fitted, tmp_path)
    run_stage("prepare", folder, *SMALL_RUN, "data.seed=1", "run.overwrite=true")
    for job in ("combine", "evaluate"):
        with pytest.raises(UserError, match="prepared again"):
            run_stage(job, folder, "run.overwrite=true")


@pytest.mark.usefixtures("standing_worker")
def test_a_file_that_a_manifest_lists_is_made_again_when_lost(tmp_path, capsys):
    small = "data.synthetic.rows=1000", "towers=[lr]", "train.epochs=1"
    before = snapshot(run_stage("fit", tmp_path, *small).model)
    lost = [next(tmp_path.glob(part)) for part in ("prepared/train/*", "towers/lr/logits/test/*", "model/towers/*/*")]
    lost[1].write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"parquet is damaged: it has 9 bytes.*Run `afnplus train`"):
        run_stage("combine", tmp_path, *small)
    for path in (lost[0], lost[2]):
        path.unlink()
    with pytest.raises(UserError, match=r"parquet is missing. Run `afnplus prepare`"):
        run_stage("train", tmp_path, *small)
    run_stage("fit", tmp_path, *small)
    output = capsys.readouterr().out
    assert all(str(path) in output for path in lost)
    assert snapshot(tmp_path / "model") == before


@pytest.mark.parametrize("job", ["fit", "train", "combine", "evaluate"])
def test_a_job_holds_the_folder_even_with_no_work_left(fitted, tmp_path, job):
    folder = copy_run(fitted, tmp_path)
    with held_elsewhere(folder), pytest.raises(UserError, match="Another job is running"):
        run_stage(job, folder, *SMALL_RUN)


def recombine(fitted, tmp_path, change):
    folder = copy_run(fitted, tmp_path)
    shutil.rmtree(folder / "combiner")
    for path in (folder / "towers" / "dnn" / "logits" / "valid").iterdir():
        pq.write_table(change(pq.read_table(path)).replace_schema_metadata(), path)
    # As in a run of release 0.2, which recorded no files.
    manifest = folder / "towers" / "dnn" / "_manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"files": {}, "checksum": None}))
    return run_stage("combine", folder).combiner.manifest()


def test_logits_are_matched_by_row(fitted, tmp_path):
    assert recombine(fitted, tmp_path, lambda table: table.sort_by("logit")) == fitted.combiner.manifest()


def test_logits_of_other_rows_are_refused(fitted, tmp_path):
    with pytest.raises(UserError, match="each prepared row once"):
        recombine(fitted, tmp_path, lambda table: table.take([0, *range(len(table) - 1)]))
