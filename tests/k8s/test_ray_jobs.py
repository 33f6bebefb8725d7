"""The manifests' entrypoints, pasted into bash as KubeRay does, on three Ray nodes with all storage on S3."""

import io
import json
import re
import shutil
import subprocess
import sys

import pyarrow.parquet as pq
import pytest
from pyarrow import csv

from pipeline.daily.kubernetes import FAILED, exit_code
from tests.daily_log import date, day_rows
from tests.k8s.manifests import ROOT, manifest
from tests.k8s.ray_cluster import ask, jobs, newest_job, nodes_of_training_workers, three_nodes
from tests.s3_server import BUCKET, client

DATA = f"data.train=s3://{BUCKET}/log/\ndata.label=click\ndata.date=dt\ntowers=[dnn]\ntrain.epochs=2\n"
RUN, REGISTRY = f"{BUCKET}/runs/a", f"{BUCKET}/models"


@pytest.fixture(scope="module")
def store(s3):
    files = client(s3)
    for day in range(1, 5):
        kind, write = ("csv", csv.write_csv) if day % 2 else ("parquet", pq.write_table)
        with files.open(f"{BUCKET}/log/dt={date(day)}/part-0.{kind}", "wb") as stream:
            write(day_rows(day, 1500).drop_columns("tags"), stream)
        files.touch(f"{BUCKET}/log/dt={date(day)}/_SUCCESS")
    return files


@pytest.fixture(scope="module")
def cluster(s3, store):
    with three_nodes(s3) as variables:
        yield variables


@pytest.fixture(scope="module")
def submit(cluster, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mounted")
    files = manifest("ConfigMap", "afnplus-overrides")["data"]
    for name, content in (
        files | {"data": DATA, "fit": f"run.dir=s3://{RUN}", "retrain": f"registry=s3://{REGISTRY}"}
    ).items():
        (folder / name).write_text(content)

    def run(entrypoint, options=""):
        command = f"ray job submit {options} -- {entrypoint.replace('/etc/afnplus', str(folder))}"
        return subprocess.run(
            ["bash", "-c", command], env=cluster, cwd=folder, capture_output=True, text=True, timeout=400
        )

    return run


def entrypoint(job):
    return manifest("RayJob", f"afnplus-{job}")["spec"]["entrypoint"]


def test_fit_trains_a_worker_on_each_node_and_its_model_scores_and_no_credential_is_kept(
    submit, cluster, store, tmp_path
):
    fit = submit(entrypoint("fit"))
    assert fit.returncode == 0, fit.stdout + fit.stderr
    first, second = nodes_of_training_workers(cluster)
    assert first != second
    # This one runs the code in a working directory, which says so.
    for package in ("conf", "jobs", "pipeline"):
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    with (tmp_path / "pipeline" / "serving" / "model.py").open("a") as code:
        code.write('\nprint("from the working directory")\n')
    scoring = f"python -m jobs.predict model=s3://{RUN}/model input=s3://{BUCKET}/log output=s3://{BUCKET}/scores"
    predict = submit(scoring, f"--working-dir {tmp_path}")
    assert predict.returncode == 0, predict.stdout + predict.stderr

    written = store.cat([entry["name"] for entry in store.find(BUCKET, detail=True).values() if entry["size"]])
    assert b"from the working directory" in written[f"{BUCKET}/scores/_logs/ray.log"]
    assert json.loads(written[f"{RUN}/metrics.json"])["ensemble"]["test"]["rows"] == 1500
    assert any(name.startswith(f"{RUN}/towers/dnn/checkpoints/weights-catch_up/") for name in written)
    assert not [name for name in written if re.search("partial|_spills|lease|shared-", name)]
    everything = b"".join([*written.values(), fit.stdout.encode(), predict.stdout.encode()])
    assert not [key for key in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY") if cluster[key].encode() in everything]

    pq.write_table(day_rows(4, 1500), tmp_path / "new.parquet")
    script = "import sys, pandas, pipeline; rows = pandas.read_parquet(sys.argv[2]);"
    script += "print(pipeline.load_model(sys.argv[1]).predict(rows).tolist())"
    direct = subprocess.check_output(
        [sys.executable, "-c", script, f"s3://{RUN}/model", tmp_path / "new.parquet"], env=cluster
    )
    scores = pq.read_table(io.BytesIO(written[max(name for name in written if "/scores/scores-" in name)]))
    assert scores["probability"].to_pylist() == pytest.approx(json.loads(direct), abs=1e-6)


def test_retrain_reads_on_another_node_promotes_on_s3_and_the_launcher_understands_its_end(submit, cluster, store):
    first = submit(f"{entrypoint('retrain')} date={date(3)} cluster.workers=1")
    assert "is promoted" in first.stdout, first.stdout + first.stderr
    [head] = (node["node_id"] for node in ask(cluster, "v0/nodes")["data"]["result"]["result"] if node["is_head_node"])
    readers = newest_job(cluster, "tasks", name="Read_Shards")
    assert readers - newest_job(cluster, "actors", class_name="RayTrainWorker")
    assert head not in readers
    assert ask(cluster, "train/v2/runs/v1")["train_runs"][0]["status"] == "FINISHED"
    assert "'valid/auc'" in next(text for text in store.cat(f"{REGISTRY}/versions/*/logs/ray.log").values()).decode()
    second = submit(f"{entrypoint('retrain')} date={date(4)} cluster.workers=1 gate.auc=-1")
    assert "warm start from 2026-03-03" in second.stdout
    missing = submit(f"{entrypoint('retrain')} date={date(9)}")
    assert "no files for 2026-03-09" in missing.stdout
    ended = [
        {"jobDeploymentStatus": "Complete", "jobStatus": job["status"], "message": job["message"]}
        for job in jobs(cluster)[-3:]
    ]
    assert [exit_code({"status": status}) for status in ended] == [0, 3, FAILED]
    assert "The live version is 2026-03-03" in submit(f"python -m jobs.models registry=s3://{REGISTRY}").stdout


def test_a_run_dir_that_the_nodes_do_not_share_is_refused_before_any_work(submit):
    result = submit("python -m jobs.fit run.dir=memory://run")
    assert "run.dir=memory://run is not shared" in result.stdout
    assert "exit code 2" in result.stdout + result.stderr
