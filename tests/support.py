import json
import os
import shutil
import sys
from contextlib import closing, contextmanager
from importlib.resources import files
from pathlib import Path
from subprocess import PIPE, Popen, check_output

from pipeline.dataset.rows import Rows
from pipeline.dataset.shards import ShardSlice, read_slice
from pipeline.dataset.splits import SPLITS
from pipeline.settings.compare import CompareSettings
from pipeline.settings.daily import BacktestSettings, ModelsSettings, RetrainSettings
from pipeline.settings.export import ExportSettings
from pipeline.settings.fit import FitSettings, PredictSettings
from pipeline.settings.overrides import composed
from pipeline.settings.plan import PlanSettings
from pipeline.settings.section import validate
from pipeline.stages.fit import Fit
from pipeline.stages.predict import predict

TOWERS = sorted(path.name.removesuffix(".yaml") for path in (files("conf") / "towers").iterdir())
KINDS = {
    "predict": PredictSettings,
    "export": ExportSettings,
    "plan": PlanSettings,
    "retrain": RetrainSettings,
    "backtest": BacktestSettings,
    "models": ModelsSettings,
    "compare": CompareSettings,
}
SMALL_RUN = ("data.synthetic.rows=30000", "train.epochs=4", "towers.afn.embedding_dim=10")


def settings(*overrides, job="fit"):
    return validate(KINDS.get(job, FitSettings), composed(job, overrides))


def run_stage(job, folder, *overrides):
    with closing(Fit(job, settings(f"run.dir={folder}", *overrides))) as fit:
        fit.repairing(getattr(fit, job))
    return fit.run


def run_predict(*overrides):
    predict(settings(*overrides, job="predict"))


def served(path, *batches):
    """Each output of an exported graph, for each batch of columns, from a process of its own."""
    command = [sys.executable, "-I", Path(__file__).with_name("onnx_server.py"), path]
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    return json.loads(check_output(command, input=json.dumps(batches).encode(), env=environment))


def copy_run(run, folder):
    return shutil.copytree(run.folder, folder / "run")


@contextmanager
def held_elsewhere(folder):
    """By another process, since a process never waits for its own lock."""
    script = "import fcntl, sys; fcntl.lockf(lock := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(); sys.stdin.read()"
    with Popen([sys.executable, "-uc", script, folder / ".lock"], stdin=PIPE, stdout=PIPE) as holder:
        holder.stdout.readline()
        yield


def metrics_of(folder):
    return json.loads((folder / "metrics.json").read_text())


def prepared_rows(run, splits=SPLITS):
    return {
        split: Rows.concatenate([read_slice(run.prepared.folder, ShardSlice(split, s.name, 0, s.rows)) for s in shards])
        for split, shards in run.prepared.finished().shards.items()
        if split in splits
    }


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def damage(path, content=b"\x01\x02\x03\x04"):
    """Overwrites a little of its data, and keeps its size."""
    whole = path.read_bytes()
    start = {".parquet": len(whole) // 4, ".json": 0, ".bin": len(whole) // 2}.get(
        path.suffix, len(whole) - len(content)
    )
    path.write_bytes(whole[:start] + content + whole[start + len(content) :])
