"""Scoring raw files with an exported model."""

from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache, partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from upath import UPath

from pipeline.data.encoders import Encoder
from pipeline.data.files import Part, blaming, find_files, split_into_parts
from pipeline.errors import UserError
from pipeline.exported import Model, read_manifest
from pipeline.settings import PredictSettings
from pipeline.stages.cluster import Cluster
from pipeline.stages.stage import MANIFEST, STARTED, Stage
from pipeline.stages.terminal import Terminal, shown
from pipeline.storage import fingerprint, locate, move_into, remove, write_parquet

PROBABILITY = "probability"
SCORES, STAGING, LOGS = "scores-", "_partial", "_logs"


def predict(settings: PredictSettings) -> None:
    model, output = locate(settings.model), Stage(locate(settings.output))
    manifest, keep = read_manifest(model), list(dict.fromkeys(settings.keep))
    if PROBABILITY in keep:
        raise UserError(f"keep cannot hold {PROBABILITY!r}, which is the name of the scores' column.")
    files = find_files(settings.input, "input", settings.delimiter)
    features = Encoder.saved_columns(model / "encoders")
    for file in files:
        file.require(features, "a feature of the model")
        file.require(keep, "keep")

    planned = fingerprint(manifest, [(str(file.path), file.version) for file in files], keep, settings.delimiter)
    if not output.is_done(planned):
        _require_replaceable(output, settings.overwrite)
        # Staged, so that bad input leaves earlier scores as they were.
        staging = output.folder / STAGING
        remove(staging)
        with closing(Cluster(settings.cluster, output.folder / LOGS)) as cluster:
            cluster.connect()
            from pipeline.data import tasks

            score = partial(_score, model=model, version=planned, keep=keep, folder=staging)
            rows = sum(tasks.results(split_into_parts(files), score))
        if not rows:
            _write_scores(staging, 0, pa.table({name: pa.nulls(0) for name in keep}), np.empty(0))
        output.start_afresh(planned, sparing=(STAGING, LOGS))
        move_into(staging, output.folder)
        output.finish(rows=rows)
    written = output.manifest()
    assert written is not None
    Terminal().say(f"{written['rows']:,} rows scored in {shown(output.folder)}")


def _require_replaceable(output: Stage, overwrite: bool) -> None:
    if output.folder.is_file():
        raise UserError(f"output={output.folder} is a file; scores go to a folder.")
    for path in output.entries():
        is_scores = path.name.startswith(SCORES) and output.started_as() is not None
        if not is_scores and path.name not in (STAGING, LOGS, STARTED, MANIFEST):
            raise UserError(f"output holds {path}, which predict did not write. Choose another folder.")
    if output.manifest() and not overwrite:
        raise UserError(f"output={output.folder} holds other scores. Choose another folder, or add overwrite=true.")


def _score(part: Part, model: UPath, version: str, keep: list[str], folder: UPath) -> Iterator[int]:
    loaded = _load(model, version)
    for rows, table in part.blocks(list(dict.fromkeys([*loaded.columns, *keep])), keep_blank=True):
        with blaming(part.file.path):
            probabilities = loaded.predict(table)
        _write_scores(folder, rows[0], table.select(keep), probabilities)
        yield len(rows)


def _write_scores(folder: UPath, first_row: int, kept: pa.Table, probabilities: NDArray) -> None:
    scores = pa.table([*kept.columns, probabilities], [*kept.column_names, PROBABILITY])
    # In name order, the files follow the input's rows.
    write_parquet(folder / f"{SCORES}{first_row:016x}.parquet", scores)


@lru_cache(maxsize=1)
def _load(model: UPath, version: str) -> Model:
    """Once per process, for as long as `version` says that the folder is unchanged."""
    return Model(model)
