"""Scoring raw files with an exported model."""

import re
from collections.abc import Callable
from contextlib import closing
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from upath import UPath

from pipeline.data.encoder import Encoder
from pipeline.data.raw.files import TextFormat, find_files
from pipeline.data.raw.kept import common_type, conform
from pipeline.data.raw.parts import Part, blaming_cells, read_blocks, split_into_parts
from pipeline.data.raw.sources import file_version
from pipeline.errors import UserError
from pipeline.exported import MANIFEST as MODEL_MANIFEST
from pipeline.exported import Model, cached_model, read_manifest
from pipeline.registry import model_folder
from pipeline.settings.fit import PredictSettings
from pipeline.stages.cluster import Cluster
from pipeline.stages.placement import task_threads
from pipeline.stages.stage import MANIFEST, STARTED, Stage
from pipeline.stages.terminal import Terminal, shown
from pipeline.storage import fingerprint, locate, move_into, read_json, remove, write_parquet

PROBABILITY = "probability"
SCORES, STAGING, LOGS = "scores-", "_partial", "_logs"


def predict(settings: PredictSettings) -> None:
    try:
        _predict(settings)
    except UserError as error:
        # The readers name their settings as `fit` has them.
        raise UserError(re.sub(r"(?<=[ (])data\.(?=delimiter|columns|backslash)", "", str(error))) from error


def _predict(settings: PredictSettings) -> None:
    model, output = model_folder(settings.model), Stage(locate(settings.output))
    manifest, keep = read_manifest(model), list(dict.fromkeys(settings.keep))
    if PROBABILITY in keep:
        raise UserError(f"keep cannot hold {PROBABILITY!r}, which is the name of the scores' column.")
    files = find_files(settings.input, "input", _text_format(settings, TextFormat(**manifest["text_format"])))
    features = Encoder.saved_columns(model / "encoders")
    for file in files:
        file.require(features, "a feature of the model")
        file.require(keep, "keep")
    kept = pa.schema({name: common_type(name, files) for name in keep})

    planned = fingerprint(read_json(model / MODEL_MANIFEST), list(map(file_version, files)), keep, settings.delimiter)
    planned = planned if settings.precision == "fp32" else fingerprint(planned, settings.precision)
    if not output.is_done(planned):
        _require_replaceable(output, settings.overwrite)
        # Staged, so that bad input leaves earlier scores as they were.
        staging = output.folder / STAGING
        remove(staging)
        with closing(Cluster(settings.cluster, output.folder / LOGS, "output")) as cluster:
            cluster.connect()
            from pipeline.data import tasks

            parts, load = split_into_parts(files), partial(cached_model, model, planned, settings.precision)
            work = zip(parts, task_threads(len(parts), cluster.own_cpus()), strict=True)
            rows = sum(tasks.results(work, _score, load, kept, staging))
        if not rows:
            _write_scores(staging, 0, 0, 0, kept.empty_table(), np.empty(0))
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


def _text_format(settings: PredictSettings, trained: TextFormat) -> TextFormat:
    """Text that says nothing of its form is read as the training files were."""
    delimiter, columns = settings.delimiter or trained.delimiter, settings.columns or trained.columns
    escapes = trained.backslash_escapes if settings.backslash_escapes is None else settings.backslash_escapes
    return TextFormat(delimiter, columns, trained.label, escapes, trusts_suffix=settings.delimiter is None)


def _score(work: tuple[Part, int], load: Callable[[], Model], kept: pa.Schema, folder: UPath) -> int:
    part, threads = work
    torch.set_num_threads(threads)
    loaded, rows = load(), 0
    names = list(dict.fromkeys([*loaded.columns, *kept.names]))
    for number, block in enumerate(read_blocks(part, names, keep_blank=True)):
        with blaming_cells(block.spans):
            probabilities = loaded.predict(block.table)
            passed = conform(block.table, kept)
        _write_scores(folder, part[0].index, part[0].start, number, passed, probabilities)
        rows += len(probabilities)
    return rows


def _write_scores(folder: UPath, file: int, start: int, block: int, kept: pa.Table, probabilities: NDArray) -> None:
    scores = pa.table([*kept.columns, probabilities], [*kept.column_names, PROBABILITY])
    # In name order, the files follow the input's rows.
    write_parquet(folder / f"{SCORES}{file:08x}-{start:012x}-{block:06x}.parquet", scores)
