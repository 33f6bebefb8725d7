"""Scoring raw files with an exported model."""

import re
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import torch
from upath import UPath

from pipeline.daily.registry import model_folder
from pipeline.dataset.sources import file_version
from pipeline.errors import Damaged, Unavailable, UserError
from pipeline.features.encoder import StoredEncoder
from pipeline.readers.files import RawFile, TextFormat, find_files, with_rows
from pipeline.readers.parts import Part, blaming_cells, read_blocks, split_into_parts
from pipeline.readers.passthrough import common_type, conform
from pipeline.run.scores import LOGS, Scores, ScoresManifest, write_scores
from pipeline.run.terminal import Terminal, shown
from pipeline.runtime.cluster import Cluster
from pipeline.runtime.placement import task_threads
from pipeline.serving.manifest import MANIFEST, ModelManifest
from pipeline.serving.model import Model, cached_model
from pipeline.settings.fit import PredictSettings
from pipeline.storage import fingerprint, locate, read_json


def predict(settings: PredictSettings) -> None:
    try:
        _predict(settings)
    except Damaged, Unavailable:
        raise
    except UserError as error:
        # The readers name their settings as `fit` has them.
        raise UserError(re.sub(r"(?<=[ (])data\.(?=delimiter|columns|backslash)", "", str(error))) from error


def _predict(settings: PredictSettings) -> None:
    model, output = model_folder(settings.model), Scores(locate(settings.output), ScoresManifest, "predict")
    manifest, keep = ModelManifest.of(model), list(dict.fromkeys(settings.keep))
    for name in (name for name in manifest.task.outputs if name in keep):
        raise UserError(f"keep cannot hold {name!r}, which is the name of the scores' column.")
    features = StoredEncoder.of(model).columns
    text = replace(_text_format(settings, TextFormat(**manifest.text_format)), known=[*keep, *features])
    files = find_files(settings.input, "input", text)
    for file in (typed := with_rows(files)):
        file.require(features, "a feature of the model")
        file.require(keep, "keep")
    passthrough = pa.schema({name: common_type(name, typed) for name in keep})

    planned = fingerprint(read_json(model / MANIFEST), list(map(file_version, files)), keep, settings.delimiter)
    planned = planned if settings.precision == "fp32" else fingerprint(planned, settings.precision)
    if (rows := output.rows_if_done(planned)) is None:
        with output.held():
            # Another job may have finished them meanwhile.
            if (rows := output.rows_if_done(planned)) is None:
                output.require_replaceable(planned, settings.overwrite)
                rows = _score_files(files, model, passthrough, output, planned, settings)
    Terminal().say(f"{rows:,} rows scored in {shown(output.folder)}")


def _score_files(
    files: list[RawFile], model: UPath, passthrough: pa.Schema, output: Scores, planned: str, settings: PredictSettings
) -> int:
    staging = output.new_staging()
    with closing(Cluster(settings.cluster, output.folder / LOGS, "output")) as cluster:
        parts, load = split_into_parts(files), partial(cached_model, model, planned, settings.precision)
        work = list(zip(parts, task_threads(len(parts), cluster.own_cpus()), strict=True))
        rows = cluster.total(work, _score, load, passthrough, staging) if work else 0
    if not rows:
        write_scores(
            staging,
            0,
            0,
            0,
            passthrough.empty_table(),
            dict.fromkeys(ModelManifest.of(model).task.outputs, np.empty(0)),
        )
    output.publish(staging, planned, rows)
    return rows


def _text_format(settings: PredictSettings, trained: TextFormat) -> TextFormat:
    """Text that says nothing of its form is read as the training files were."""
    delimiter, columns = settings.delimiter or trained.delimiter, settings.columns or trained.columns
    escapes = trained.backslash_escapes if settings.backslash_escapes is None else settings.backslash_escapes
    return TextFormat(delimiter, columns, trained.label, escapes, trusts_suffix=settings.delimiter is None)


def _score(work: tuple[Part, int], load: Callable[[], Model], passthrough: pa.Schema, folder: UPath) -> int:
    part, threads = work
    torch.set_num_threads(threads)
    loaded, rows = load(), 0
    names = list(dict.fromkeys([*loaded.columns, *passthrough.names]))
    for number, block in enumerate(read_blocks(part, names, keep_blank=True)):
        with blaming_cells(block.spans):
            outputs = loaded.outputs(block.read_by(loaded.encoder.cell_format))
            passed = conform(block.table, passthrough)
        write_scores(folder, part[0].index, part[0].start, number, passed, outputs)
        rows += len(block.table)
    return rows
