"""The jobs as calls from a script or a notebook, whose process they leave as they found it."""

import html
import logging
import os
import signal
import sys
import threading
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any
from unittest.mock import patch

from upath import UPath

from pipeline.dataset.in_memory import StoredRows, frame_rows
from pipeline.errors import UserError, storage_failure
from pipeline.evaluation.metrics import Results
from pipeline.run.folder import Run
from pipeline.serving.manifest import ModelManifest
from pipeline.serving.model import Model
from pipeline.settings.export import ExportSettings
from pipeline.settings.fit import FitSettings
from pipeline.settings.overrides import composed
from pipeline.settings.section import validate
from pipeline.stages.fit import Fit
from pipeline.storage import fingerprint, is_local, locate

REPORT_HEIGHT = 900


@dataclass(frozen=True)
class Result:
    folder: Path | UPath
    # As metrics.json has them: by tower, and by split.
    metrics: Results
    model: Model = field(repr=False)

    def _repr_html_(self) -> str | None:
        """In a frame of its own, so that its styles stay out of the notebook."""
        if not (report := Run(locate(str(self.folder)), overwrite=False).report).exists():
            return None
        page = html.escape(report.read_bytes().decode())
        return f'<iframe sandbox style="width: 100%; height: {REPORT_HEIGHT}px; border: 0" srcdoc="{page}"></iframe>'


def fit_model(train: Any, label: str | Sequence[str], overrides: Sequence[str]) -> Result:
    is_path, values = isinstance(train, str | PathLike | UPath), composed("fit", overrides)
    values["data"] |= {
        "train": str(train) if is_path else "in memory",
        "label": label if isinstance(label, str) else list(label),
    }
    settings = validate(FitSettings, values)
    # So that the notebook's own charts keep its styles and fonts, which the report alone would do without.
    import_module("matplotlib.figure")
    with _undisturbed():
        if rows := None if is_path else _stored_rows(train, settings):
            asked = fingerprint(rows.name, *(values[key] for key in ("data", "objective", "towers", "train", "seed")))
            values["run"]["dir"] = settings.run.dir or f"runs/{asked[:10]}"
            values["data"]["train"] = str(rows.place_in(locate(values["run"]["dir"])))
        # Ray's processes end with the thread that started them.
        with closing(Fit("fit", validate(FitSettings, values), keeps_ray=_is_main_thread())) as job:
            if rows:
                job.claim()
                if isinstance(train, _dataset_type()):
                    job.cluster.connect()
            with rows.stored_in(job.run.folder) if rows else nullcontext():
                job.repairing(job.fit)
            return Result(_plain(job.run.folder), ModelManifest.of(job.run.model).metrics, Model(job.run.model))


def export_model(
    model: Model | str | PathLike[str], output: str | PathLike[str], overrides: Sequence[str]
) -> Path | UPath:
    if isinstance(model, Model) and ModelManifest.of(model.folder).made_from != model.made_from:
        raise UserError(f"{model.folder} has been replaced since this model was loaded from it.")
    location = str(model.folder if isinstance(model, Model) else model)
    settings = validate(ExportSettings, composed("export", overrides, model=location, output=str(output)))
    with _undisturbed():
        from pipeline.stages.export import export

        return _plain(export(settings))


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _dataset_type() -> Any:
    return sys.modules["ray.data"].Dataset if "ray.data" in sys.modules else ()


def _stored_rows(train: Any, settings: FitSettings) -> StoredRows:
    if not isinstance(train, _dataset_type()):
        return frame_rows(train, settings.data)
    from pipeline.runtime.datasets import write_dataset

    # What a dataset holds is known only once it has run.
    return StoredRows(uuid.uuid4().hex[:16], partial(write_dataset, train))


def _plain(path: UPath) -> Path | UPath:
    return Path(path.path) if is_local(path) else path


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Ray and other libraries change these as they are imported, or start."""
    root, on_sigterm = logging.getLogger(), signal.getsignal(signal.SIGTERM)
    level, handlers = root.level, list(root.handlers)
    try:
        with patch.dict(os.environ), patch("sys.excepthook", sys.excepthook), warnings.catch_warnings():
            yield
    except Exception as error:
        if not isinstance(error, UserError) and (failure := storage_failure(error)):
            raise failure from error
        raise
    finally:
        root.setLevel(level)
        root.handlers[:] = handlers
        if _is_main_thread() and on_sigterm is not None:
            signal.signal(signal.SIGTERM, on_sigterm)
