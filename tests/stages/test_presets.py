import gzip
import shutil

import numpy as np
import pyarrow.parquet as pq
import pytest

from pipeline.features.encoder import Encoder
from tests.support import metrics_of, prepared_rows, run_predict, run_stage

pytestmark = pytest.mark.usefixtures("undrawn", "standing_worker")

RANDOM = np.random.default_rng(0)
QUICK = "towers=[dnn]", "train.epochs=1"


def libsvm(fields, negative):
    ids = RANDOM.integers(0, 5, (200, fields)) + 5 * np.arange(fields)
    return "".join(f"{[negative, 1][row % 2]} {' '.join(f'{one}:1' for one in ids[row])}\n" for row in range(200))


def criteo():
    cells = [
        [row % 2, *RANDOM.integers(-1, 9, 13), *(f"{one:08x}" for one in RANDOM.integers(9, 13, 26))]
        for row in range(200)
    ]
    return "".join("\t".join(map(str, row)) + "\n" for row in cells)


@pytest.mark.parametrize(
    ("preset", "names", "content", "fields", "train_rows"),
    [
        ("frappe", ["train.libsvm", "valid.libsvm", "test.libsvm"], libsvm(10, 0), 10, 200),
        ("frappe", [f"frappe.{split}.libfm" for split in ("train", "validation", "test")], libsvm(10, -1), 10, 200),
        ("movielens", ["train.libsvm", "valid.libsvm", "test.libsvm"], libsvm(3, 0), 3, 200),
        ("movielens", [f"ml-tag.{split}.libfm" for split in ("train", "validation", "test")], libsvm(3, -1), 3, 200),
        ("criteo", ["train.txt", "test.txt", "readme.txt"], criteo(), 39, 160),
        ("criteo", [f"day_{day}.gz" for day in range(24)], criteo(), 39, 22 * 200),
        ("criteo", ["day_0", "day_1"], criteo(), 39, 320),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else str(value)[:9].split()[0],
)
def test_a_preset_finds_its_files_in_each_layout(tmp_path, preset, names, content, fields, train_rows):
    for name in names:
        (tmp_path / name).write_bytes(gzip.compress(content.encode()) if name.endswith(".gz") else content.encode())
    run = run_stage("prepare", tmp_path / "run", f"data={preset}", f"data.root={tmp_path}")
    assert len(run.prepared.manifest().columns) == len(Encoder.load(run.prepared.folder / "encoders").columns) == fields
    assert len(prepared_rows(run)["train"]) == pytest.approx(train_rows, abs=0 if train_rows % 200 == 0 else 20)


def scores(run, path, folder):
    run_predict(f"model={run.model}", f"input={path}", f"output={folder}")
    return pq.read_table(folder)["probability"].to_numpy()


def test_criteo_trains_as_stored_and_scores_kaggles_file_without_labels(public_data, tmp_path):
    run = run_stage("fit", tmp_path / "run", "data=criteo", f"data.root={public_data / 'criteo'}", *QUICK)
    assert metrics_of(run.folder)["dnn"]["valid"]["auc"] > 0.68
    with gzip.open(public_data / "criteo" / "train.txt.gz") as lines:
        (tmp_path / "test.txt").write_bytes(b"".join(line[2:] for line in lines))
    labelled = scores(run, public_data / "criteo" / "train.txt.gz", tmp_path / "labelled")
    assert len(labelled) == 14_999
    assert scores(run, tmp_path / "test.txt", tmp_path / "unlabelled") == pytest.approx(labelled)


def test_frappes_libsvm_file_scores_as_its_csv_does(public_data, tmp_path):
    for name in ("valid.csv", "test.csv", "test.libsvm"):
        shutil.copy(public_data / "frappe" / name, tmp_path)
    shutil.copy(tmp_path / "valid.csv", tmp_path / "train.csv")
    run = run_stage("fit", tmp_path / "run", "data=frappe", f"data.root={tmp_path}", *QUICK)
    from_csv, from_libsvm = (scores(run, tmp_path / f"test.{kind}", tmp_path / kind) for kind in ("csv", "libsvm"))
    assert len(from_csv) == 28_860
    assert from_libsvm == pytest.approx(from_csv)


@pytest.mark.parametrize(
    ("overrides", "rows", "kinds"),
    [
        ("data=avazu data.root={}/avazu", 39_895, {"hour": "timestamp", "C14": "categorical"}),
        ("data.train={}/avazu data.label=click", 39_895, {"id": "set aside", "site_id": "categorical"}),
        ("data.train={}/movielens-100k data.label=liked", 100_000, {"genres": "list", "time": "timestamp"}),
        ("data.train={}/amazon-beauty data.label=label", 352_278, {"history_items": "list", "user": "categorical"}),
    ],
)
def test_public_sets_prepare_as_stored(public_data, tmp_path, overrides, rows, kinds):
    manifest = run_stage("prepare", tmp_path, *overrides.format(public_data).split()).prepared.manifest()
    assert sum(split["rows"] for split in manifest.splits.values()) == rows
    assert {name: kind for name, kind, _ in manifest.columns if name in kinds} == kinds
