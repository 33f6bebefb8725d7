"""What earlier releases stored. The folders in tests/formats never change."""

import shutil
import tarfile
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline import export, load_model
from pipeline.serving.manifest import ModelManifest
from pipeline.stages.compare import Comparison
from pipeline.stages.retrain import retrain
from pipeline.storage import locate
from pipeline.training.checkpoints import open_checkpoint
from tests.daily_log import changed, date, day_rows, write_day
from tests.support import metrics_of, run_predict, run_stage, served, settings, snapshot

pytestmark = pytest.mark.usefixtures("undrawn")

FORMATS = Path(__file__).parents[1] / "formats"
# Format 2's registry has two days of `every_kind`, trained with these. Its logs and configs were left out.
RETRAIN = (
    *("data.label=click", "data.date=dt", "data.hashed=[site]", "data.buckets=[age]", "data.sequences=[history]"),
    *("data.negative_rate=0.8", "train.epochs=2", "towers=[afn]", "towers.afn.embedding_dim=2"),
    *("towers.afn.log_neurons=2", "towers.afn.hidden=[4]", "gate.enabled=false"),
)
# Of the runs in archives.
RUN = (
    *("towers=[afn]", "towers.afn.embedding_dim=4", "towers.afn.log_neurons=2", "towers.afn.hidden=[4]"),
    *("train.epochs=2", "train.precision=fp32"),
)


def assert_as_stored(folder, stored, tolerance):
    measured = metrics_of(folder)["ensemble"]["test"]
    assert {key: measured[key] for key in stored} == pytest.approx(stored, abs=tolerance)


def every_kind(day):
    rows = day_rows(day, 1000)
    seen = pa.array(np.arange(1000) * 5000).cast(pa.timestamp("s"))
    return changed(rows, age=rows["price"], history=rows["tags"], seen=seen)


@pytest.mark.parametrize("stored", ["1/model", "2/registry", "2/every_tower.tar.gz", "4/past_rates.tar.gz"])
def test_a_model_scores_as_it_did_when_written(stored, tmp_path):
    """Format 2's archive holds all towers, with random weights, on a sequence, a cross and an intersection."""
    path = FORMATS / stored
    if path.is_file():
        with tarfile.open(path) as archive:
            archive.extractall(tmp_path, filter="data")
        path = tmp_path / "model"
    scored = pq.read_table(path.with_name("scored.parquet"))
    assert load_model(path).predict(scored) == pytest.approx(scored["probability"].to_numpy(), abs=1e-6)


@pytest.mark.usefixtures("shared_ray")
@pytest.mark.parametrize("version", ["2", "3"])
def test_a_model_reads_cells_by_the_rules_that_it_was_trained_with(version, tmp_path):
    """Long ids with a zero fraction, NFD, zones' names, INT96 in far years, and times, UUIDs and decimals as ids."""
    with tarfile.open(FORMATS / version / "spellings.tar.gz") as archive:
        archive.extractall(tmp_path)
    run_predict(f"model={tmp_path}/model", f"input={tmp_path}/rows.parquet", f"output={tmp_path}/out", "keep=[ends]")
    assert max(pq.read_table(tmp_path / "out")["ends"].to_pylist()).year == 9999
    scores, stored = (pq.read_table(tmp_path / name)["probability"].to_numpy() for name in ("out", "scores.parquet"))
    assert scores == pytest.approx(stored, abs=1e-6)


@pytest.mark.usefixtures("standing_worker")
def test_a_stored_registry_gives_the_next_day_a_warm_start(tmp_path, capsys):
    shutil.copytree(FORMATS / "2" / "registry", tmp_path / "models")
    write_day(tmp_path / "log", 3, every_kind(3))
    retrain(
        settings(
            f"data.train={tmp_path}/log", f"registry={tmp_path}/models", f"date={date(3)}", *RETRAIN, job="retrain"
        )
    )
    output = capsys.readouterr().out
    assert "warm start from 2026-03-02" in output
    assert "is promoted" in output


@pytest.mark.usefixtures("standing_worker")
def test_a_run_of_format_1_is_recognised_and_resumes_from_its_checkpoints(tmp_path, capsys):
    folder = shutil.copytree(FORMATS / "1" / "run", tmp_path / "run")
    stored, overrides = metrics_of(folder), ["data.synthetic.rows=600", "data.min_count=8", "train.epochs=2"]
    overrides += ["towers=[afn]", "towers.afn.embedding_dim=4", "towers.afn.log_neurons=2", "towers.afn.hidden=[4]"]
    run_stage("fit", folder, *overrides)
    assert "already finished" in capsys.readouterr().out

    for made in ("model", "combiner", "towers/afn/logits"):
        shutil.rmtree(folder / made)
    (folder / "towers" / "afn" / "_manifest.json").unlink()
    checkpoints = snapshot(folder / "towers" / "afn" / "checkpoints" / "weights-2")
    run_stage("fit", folder, *overrides)
    assert snapshot(folder / "towers" / "afn" / "checkpoints") == checkpoints
    assert_as_stored(folder, stored["ensemble"]["test"], 1e-5)


@pytest.mark.usefixtures("standing_worker")
@pytest.mark.parametrize("version", ["2", "3"])
def test_a_run_with_lists_scores_from_its_checkpoints_and_trains_again_from_its_shards(version, tmp_path):
    with tarfile.open(FORMATS / version / "run.tar.gz") as archive:
        archive.extractall(tmp_path)
    folder = tmp_path / "run"
    stored = metrics_of(folder)["ensemble"]["test"]
    for lost, tolerance in (("towers/afn/logits", 1e-6), ("towers", 1e-3)):
        for made in ("model", "combiner", lost):
            shutil.rmtree(folder / made)
        (folder / "towers" / "afn" / "_manifest.json").unlink(missing_ok=True)
        for job in ("train", "combine", "evaluate"):
            run_stage(job, folder, *RUN)
        assert_as_stored(folder, stored, tolerance)


@pytest.mark.parametrize("version", ["2", "3"])
def test_an_earlier_afn_stays_unclipped_also_when_its_run_is_exported_again(version, tmp_path):
    with tarfile.open(FORMATS / version / "run.tar.gz") as archive:
        archive.extractall(tmp_path)
    assert ModelManifest.of(locate(f"{tmp_path}/run/model")).towers["afn"]["log_bound"] is None
    shutil.rmtree(tmp_path / "run" / "model")
    run = run_stage("evaluate", tmp_path / "run", *RUN)
    assert ModelManifest.of(run.model).towers["afn"]["log_bound"] is None


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), OSError(5, "Input/output error")])
def test_a_signal_or_a_failing_disk_is_no_damage_to_an_earlier_checkpoint(failure, monkeypatch):
    checkpoint = open_checkpoint(locate(f"{FORMATS}/1/run/towers/afn/checkpoints/weights-2"))
    monkeypatch.setattr("torch.load", Mock(side_effect=failure))
    with pytest.raises(type(failure)):
        checkpoint.matrix("tables.embedding_bags.field0.weight", 4)


def test_a_run_with_checksums_and_a_catch_up_exports_as_it_did(tmp_path):
    with tarfile.open(FORMATS / "4" / "run.tar.gz") as archive:
        archive.extractall(tmp_path)
    rows = pq.read_table(tmp_path / "run" / "synthetic")
    stored = load_model(tmp_path / "run" / "model").predict(rows)
    shutil.rmtree(tmp_path / "run" / "model")
    assert (load_model(run_stage("evaluate", tmp_path / "run", *RUN).model).predict(rows) == stored).all()


def test_a_stored_comparison_is_recognised_and_tabulated_again(tmp_path, capsys):
    with tarfile.open(FORMATS / "2" / "run.tar.gz") as archive:
        archive.extractall(tmp_path)
    stored = (table := tmp_path / "run" / "comparison" / "table.json").read_text()
    table.unlink()
    with closing(Comparison("compare", settings(f"run.dir={tmp_path}/run", "seeds=1", *RUN, job="compare"))) as job:
        job.compare()
    assert "already trained" in capsys.readouterr().out
    assert table.read_text() == stored


def test_a_model_of_several_labels_with_a_vector_a_shared_table_and_texts_scores_and_exports_as_it_did(tmp_path):
    with tarfile.open(FORMATS / "5" / "labels.tar.gz") as archive:
        archive.extractall(tmp_path)
    rows, model = pq.read_table(tmp_path / "scored.parquet"), load_model(tmp_path / "model")
    [graph] = served(export(model, tmp_path / "onnx"), rows.to_pydict())
    for name, scores in model.predict(rows).items():
        assert [scores, graph[name]] == [pytest.approx(rows[name].to_numpy(), rel=1e-5, abs=1e-5)] * 2
