"""Stored files that are no longer as they were written."""

import json
import shutil

import pytest

from pipeline import load_model
from pipeline.dataset.synthetic import generate_chunk
from pipeline.errors import Damaged
from pipeline.stages import fit
from pipeline.training.progress import Progress
from tests.support import copy_run, damage, run_predict, run_stage, snapshot
from tests.training.harness import run_epochs

pytestmark = pytest.mark.usefixtures("undrawn", "standing_worker")

SMALL = "data.synthetic.rows=2000", "towers=[dnn]", "towers.dnn.hidden=[8]", "train.epochs=2"
ROWS = generate_chunk("small", 50, 0, 0)


@pytest.fixture(scope="module")
def run(standing_worker, tmp_path_factory):
    return run_stage("fit", tmp_path_factory.mktemp("whole"), *SMALL)


def test_damage_to_any_file_of_a_model_is_refused_by_its_name(run, tmp_path):
    model = shutil.copytree(run.model, tmp_path / "model")
    for path, content in snapshot(model).items():
        for change in (damage, lambda path: path.write_bytes(b"")):
            change(path)
            with pytest.raises(Damaged, match=r"is damaged.* Restore the model") as caught:
                load_model(model)
            assert caught.value.path == str(path)
            path.write_bytes(content)


def test_a_changed_digit_in_a_manifest_is_damage(run, tmp_path):
    path = shutil.copytree(run.model, tmp_path / "model") / "manifest.json"
    path.write_text(path.read_text().replace('"logit_offset": -1', '"logit_offset": -3'))
    with pytest.raises(Damaged, match=r"manifest\.json is damaged"):
        load_model(path.parent)


def test_a_model_without_checksums_never_scores_nan(run, tmp_path):
    model = shutil.copytree(run.model, tmp_path / "model")
    manifest = json.loads((model / "manifest.json").read_text())
    (model / "manifest.json").write_text(json.dumps(manifest | {"checksums": {}, "checksum": None}))
    damage(model / "towers/dnn/weights.safetensors", b"\xff" * 400)
    with pytest.raises(Damaged, match="scores that are no numbers"):
        load_model(model).predict(ROWS)


def test_predict_names_the_file_and_writes_no_scores(run, tmp_path):
    model = shutil.copytree(run.model, tmp_path / "model")
    damage(model / "towers/dnn/table-0.safetensors")
    with pytest.raises(Damaged, match=r"table-0\.safetensors is damaged"):
        run_predict(f"model={model}", f"input={run.synthetic}", f"output={tmp_path}/scores")
    assert not list(tmp_path.glob("scores/scores-*"))


@pytest.mark.parametrize(
    ("pattern", "lost"),
    [
        ("prepared/train/*", ["towers"]),
        ("prepared/valid/*", ["towers"]),
        ("prepared/final_encoders/field-0.*", []),
        ("prepared/_manifest.json", []),
        ("towers/dnn/checkpoints/weights-catch_up/part-0.bin", []),
        ("towers/dnn/logits/test/*", []),
        ("towers/dnn/progress.json", []),
        ("combiner/_manifest.json", []),
    ],
)
def test_fit_makes_again_what_is_damaged_and_exports_the_same_model(run, tmp_path, capsys, pattern, lost):
    folder = copy_run(run, tmp_path)
    damage(path := next(folder.glob(pattern)))
    for name in ("model", *lost):
        shutil.rmtree(folder / name)
    again = run_stage("fit", folder, *SMALL)
    assert f"{path} is damaged, so " in capsys.readouterr().out
    assert (load_model(again.model).predict(ROWS) == load_model(run.model).predict(ROWS)).all()


def test_training_goes_back_to_the_checkpoint_before_a_damaged_one(run, tmp_path, one_worker, capsys):
    folder = copy_run(run, tmp_path)
    for name in ("model", "towers"):
        shutil.rmtree(folder / name)

    def stop(_, jobs, *rest):
        [job] = (job.begun() for job in jobs)
        one_worker(run_epochs, job.recipe, job.stage.folder.parents[1] / "prepared", job.stage.folder)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipeline.stages.train.train_towers", stop)
        progress = Progress.read(run_stage("train", folder, *SMALL).tower("dnn").folder)
    damage(progress.state(2) / "part-0.bin")
    again = run_stage("fit", folder, *SMALL)
    assert "dnn goes back to the checkpoint before" in capsys.readouterr().out
    assert Progress.read(progress.folder).finished[0] == progress.finished[0]
    assert (load_model(again.model).predict(ROWS) == load_model(run.model).predict(ROWS)).all()


def test_a_damaged_manifest_lets_no_other_settings_replace_the_model(run, tmp_path):
    (manifest := (folder := copy_run(run, tmp_path)) / "model" / "manifest.json").write_text("")
    with pytest.raises(Damaged):
        run_stage("fit", folder, *SMALL, "seed=5")
    run_stage("fit", folder, *SMALL)
    assert manifest.read_bytes() == (run.model / "manifest.json").read_bytes()


def test_a_failure_in_the_report_loses_no_model(run, tmp_path, monkeypatch, capsys):
    folder = copy_run(run, tmp_path)
    shutil.rmtree(folder / "model")
    monkeypatch.setattr(fit, "write_report", lambda *_: 1 / 0)
    assert len(load_model(run_stage("fit", folder, *SMALL).model).predict(ROWS)) == 50
    assert "WARNING: the report was not written: ZeroDivisionError" in capsys.readouterr().out
