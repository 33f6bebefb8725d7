"""Scoring raw files with an exported model."""

from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache, partial

import pyarrow as pa
from upath import UPath

from pipeline.data.encoders import Encoder
from pipeline.data.files import Part, blaming, find_files, split_into_parts
from pipeline.errors import UserError
from pipeline.exported import Model, read_manifest
from pipeline.settings import PredictSettings
from pipeline.stages.cluster import Cluster
from pipeline.stages.stage import Stage
from pipeline.stages.terminal import Terminal, shown
from pipeline.storage import fingerprint, locate, move, remove, write_parquet

PROBABILITY = "probability"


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
        # Scored beside the output, so that bad input leaves earlier scores as they were.
        staging = Stage(output.folder.with_name(f".{output.folder.name}.partial"))
        staging.start_afresh(planned)
        with closing(Cluster(settings.cluster, staging.folder / "_logs")) as cluster:
            cluster.connect()
            from pipeline.data import tasks

            score = partial(_score, model=model, version=planned, keep=keep, folder=staging.folder)
            staging.finish(rows=sum(tasks.results(split_into_parts(files), score)))
        remove(output.folder)
        move(staging.folder, output.folder)
    written = output.manifest()
    assert written is not None
    Terminal().say(f"{written['rows']:,} rows scored in {shown(output.folder)}")


def _require_replaceable(output: Stage, overwrite: bool) -> None:
    if not output.folder.exists():
        return
    if not output.folder.is_dir():
        raise UserError(f"output={output.folder} is a file; scores go to a folder.")
    names = [path.name for path in output.folder.iterdir()]
    if names and (output.started_as() is None or not all(name.startswith(("_", "scores-")) for name in names)):
        raise UserError(f"output={output.folder} holds files that predict did not write. Choose another folder.")
    if names and not overwrite:
        raise UserError(f"output={output.folder} holds other scores. Choose another folder, or add overwrite=true.")


def _score(part: Part, model: UPath, version: str, keep: list[str], folder: UPath) -> Iterator[int]:
    loaded = _load(model, version)
    for rows, table in part.blocks(list(dict.fromkeys([*loaded.columns, *keep]))):
        with blaming(part.file.path):
            probabilities = loaded.predict(table)
        scores = table.select(keep).append_column(PROBABILITY, pa.array(probabilities))
        # In name order, the files follow the input's rows.
        write_parquet(folder / f"scores-{rows[0]:016x}.parquet", scores)
        yield len(rows)


@lru_cache(maxsize=1)
def _load(model: UPath, version: str) -> Model:
    """Once per process, for as long as `version` says that the folder is unchanged."""
    return Model(model)
