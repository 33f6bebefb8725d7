import io
import json
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from pipeline.data.synthetic import generate_chunk
from tests.jobs.commands import afnplus, environment
from tests.s3_server import BUCKET, client

LOG = generate_chunk("small", 6000, 0, 0)
FIT = "fit", f"data.train=s3://{BUCKET}/logs/", "data.label=click", "data.date=dt", "towers=[dnn]", "train.epochs=2"


@pytest.fixture(scope="module")
def store(s3):
    files = client(s3)
    for day in range(6):
        kind, write = ("csv", csv.write_csv) if day % 2 else ("parquet", pq.write_table)
        with files.open(f"{BUCKET}/logs/dt=2026-03-0{day + 1}/part-0.{kind}", "wb") as stream:
            write(LOG.slice(1000 * day, 1000), stream)
        files.touch(f"{BUCKET}/logs/dt=2026-03-0{day + 1}/_SUCCESS")
    return files


def test_inputs_run_checkpoints_model_and_scores_live_on_s3_and_no_credential_does(s3, store, tmp_path):
    run = f"s3://{BUCKET}/runs/a"
    scoring = "predict", f"model={run}/model", f"input=s3://{BUCKET}/logs/*/part-*", f"output=s3://{BUCKET}/scores"
    commands = [(*FIT, f"run.dir={run}", "cluster.workers=2"), (*FIT, f"run.dir={run}"), scoring]
    results = [afnplus(*command, cwd=tmp_path, **s3) for command in commands]
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 3
    assert "already finished" in results[1].stdout
    assert not list(tmp_path.iterdir())

    written = store.cat([name for name in store.find(BUCKET) if store.size(name)])
    assert json.loads(written[f"{BUCKET}/runs/a/metrics.json"])["ensemble"]["test"]["rows"] == 1000
    assert any("/checkpoints/state-2/" in name for name in written)
    assert not [name for name in written if "partial" in name or "_spills" in name]
    assert b"RayTrainWorker" in written[f"{BUCKET}/runs/a/logs/ray.log"]
    everything = b"".join([*written.values(), *(result.stdout.encode() for result in results)])
    assert not [key for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY") if s3[key].encode() in everything]

    pq.write_table(LOG, tmp_path / "log.parquet")
    script = "import sys, pandas, pipeline; rows = pandas.read_parquet('log.parquet');"
    script += "print(pipeline.load_model(sys.argv[1]).predict(rows).tolist())"
    direct = subprocess.check_output(
        [sys.executable, "-c", script, f"{run}/model"], cwd=tmp_path, env=environment(**s3)
    )
    tables = [pq.read_table(io.BytesIO(written[name])) for name in sorted(written) if "/scores/scores-" in name]
    assert [score for table in tables for score in table["probability"].to_pylist()] == pytest.approx(
        json.loads(direct), abs=1e-6
    )


@pytest.mark.usefixtures("store")
@pytest.mark.parametrize(
    ("command", "changes", "sentence"),
    [
        (FIT, {"AWS_SECRET_ACCESS_KEY": "not-the-secret"}, f"Cannot open s3://{BUCKET}/logs"),
        (FIT, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "Unable to locate credentials"),
        ((*FIT, f"data.train=s3://{BUCKET}/nothing/"), {}, "matches no files"),
        (("fit", f"run.dir=s3://{BUCKET}/b"), {"AWS_SECRET_ACCESS_KEY": "not-the-secret"}, f"s3://{BUCKET}/b"),
        (("fit", "run.dir=s3://no-such-bucket/a"), {}, "s3://no-such-bucket/a"),
    ],
    ids=["wrong secret", "no credentials", "no files", "wrong secret for run.dir", "no bucket"],
)
def test_a_storage_failure_gets_one_sentence(s3, tmp_path, command, changes, sentence):
    result = afnplus(*command, cwd=tmp_path, HOME=str(tmp_path), **s3 | changes)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert sentence in result.stderr
    assert "not-the-secret" not in result.stderr
