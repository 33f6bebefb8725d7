"""A run's curves and results for other tools: TensorBoard always, and MLflow on request."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from upath import UPath

from pipeline.errors import UserError, without_credentials
from pipeline.run.folder import Run
from pipeline.run.terminal import Terminal
from pipeline.serving.manifest import ModelManifest
from pipeline.settings.fit import FitSettings, MlflowSettings
from pipeline.storage import fingerprint, make_folder
from pipeline.training.progress import Epoch, Progress


def write_events(folder: UPath, epochs: Sequence[Epoch]) -> None:
    """Always all of them, so that a resumed run has each point once. To a reader, the file only grows."""
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import RecordWriter
    from tensorboardX.summary import scalar

    with TemporaryDirectory() as scratch:
        writer = RecordWriter(str(path := Path(scratch, "events.out.tfevents.afnplus")))
        for epoch in epochs:
            for tag, value in epoch.curves.items():
                event = Event(wall_time=epoch.time, step=epoch.number, summary=scalar(tag, value))
                writer.write(event.SerializeToString())
        writer.close()
        make_folder(folder)
        (folder / path.name).write_bytes(path.read_bytes())


def require_mlflow(settings: MlflowSettings) -> None:
    if settings.uri and not find_spec("mlflow"):
        raise UserError("mlflow.uri needs MLflow, which comes with afnplus's extra `mlflow`.")


def log_to_mlflow(
    settings: FitSettings, run: Run, manifest: ModelManifest, terminal: Terminal, tags: Mapping[str, str]
) -> None:
    """Once for each model. A tracker that is down never costs a model."""
    if not settings.mlflow.uri:
        return
    try:
        _log(settings, run, manifest, tags)
    except Exception as error:
        terminal.say(f"WARNING: MLflow did not take this run: {without_credentials(str(error))[:300]}")


def _log(settings: FitSettings, run: Run, manifest: ModelManifest, tags: Mapping[str, str]) -> None:
    # MLflow would otherwise report its use to its makers.
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Param

    logging.getLogger("mlflow").setLevel(logging.ERROR)
    client, name, model = (
        MlflowClient(settings.mlflow.uri),
        settings.mlflow.experiment,
        fingerprint(manifest.made_from),
    )
    found = client.get_experiment_by_name(name)
    experiment = found.experiment_id if found else client.create_experiment(name)
    if client.search_runs([experiment], f"tags.fingerprint = '{model}' and attributes.status = 'FINISHED'"):
        return
    tracked = client.create_run(experiment, tags={"fingerprint": model, "run.dir": str(run.folder), **tags}).info
    points = [
        Metric(f"{tower}/{tag}", value, int(1000 * epoch.time), epoch.number)
        for tower in manifest.towers
        for epoch in Progress.read(run.tower(tower).folder).finished
        for tag, value in epoch.curves.items()
    ]
    points += [
        Metric(key, float(value), tracked.start_time, 0) for key, value in _flat(manifest.metrics) if value is not None
    ]
    given = settings.model_dump(mode="json", exclude={"mlflow"})
    client.log_batch(tracked.run_id, points, [Param(key, json.dumps(value)[:6000]) for key, value in _flat(given)])
    client.set_terminated(tracked.run_id)


def _flat(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        yield from _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(prefix + key, value)]
