"""Running an exported graph on raw rows, as a server would."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.features.inputs import Uses
from pipeline.readers import zones
from pipeline.readers.cells import Cells
from pipeline.readers.values import MISSING_KEY
from pipeline.serving.onnx.columns import MISSING_ITEM, UNKNOWN_KEY
from pipeline.serving.onnx.model import ModelGraph, Port
from pipeline.settings.data import EPOCH_UNITS

BATCH_ROWS, MADE_UP_ROWS = 256, 512


def open_session(path: Path, threads: int = 0) -> Any:
    # Or it would report its use to its makers.
    with patch.dict(os.environ, ORT_DISABLE_TELEMETRY="1"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, threads
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def run_graph(path: Path, samples: Sequence[Mapping[str, NDArray]]) -> Iterator[NDArray[np.float64]]:
    """[rows, labels] for each."""
    session = open_session(path)
    for feeds in samples:
        starts = range(0, len(next(iter(feeds.values()))), BATCH_ROWS)
        batches = ({name: array[start : start + BATCH_ROWS] for name, array in feeds.items()} for start in starts)
        yield np.concatenate([np.column_stack(session.run(None, batch)) for batch in batches])


def feeds_of(graph: ModelGraph, rows: pa.Table) -> dict[str, NDArray]:
    form = graph.encoder.cell_format
    return {name: _feed(Cells.read(port.column, rows[port.column], form), port) for name, port in graph.ports.items()}


def can_be_fed(graph: ModelGraph, rows: pa.Table) -> NDArray[np.bool_]:
    """A time that the clocks skip is no moment."""
    form, can = graph.encoder.cell_format, np.ones(len(rows), bool)
    for name in (port.column for port in graph.ports.values() if port.takes == "unix_seconds"):
        if form.time_zone:
            seconds = (cells := Cells.read(name, rows[name], form)).seconds().clip(min=0)
            can &= (zones.to_clock(zones.from_clock(seconds, form.time_zone), form.time_zone) == seconds)[
                cells.positions
            ]
    return can


def _feed(cells: Cells, port: Port) -> NDArray:
    distinct = _distinct(cells, port)
    if cells.lengths is None:
        return distinct[cells.positions]
    padding, missing = ("", "null") if port.type == "string" else (MISSING_KEY, MISSING_ITEM)
    padded = np.full((len(cells.lengths), cells.lengths.max()), padding, distinct.dtype)
    distinct = np.where(distinct == padding, missing, distinct)
    padded[np.arange(padded.shape[1]) < cells.lengths[:, None]] = distinct[cells.positions]
    return padded


def _distinct(cells: Cells, port: Port) -> NDArray:
    if cells.name in cells.form.vectors:
        return cells.vectors(int(port.shape[1])).astype(np.float64)
    if port.takes == "unix_seconds":
        seconds, zone = cells.seconds(), cells.form.time_zone
        return np.where(seconds == MISSING_KEY, seconds, zones.from_clock(seconds, zone)) if zone else seconds
    if port.type == "string":
        return cells.spellings().fill_null("").to_numpy(zero_copy_only=False)
    if port.type == "double":
        return cells.numbers_and_text()[0]
    if port.takes == "value" and not pa.types.is_integer(cells.distinct.type):
        numbers, _ = cells.numbers_and_text()
        cells.refuse(
            np.abs(numbers - np.round(numbers)) > 0,
            "holds {}, and its input is int64, as when the model first trained. Train one from scratch.",
        )
    if port.takes == "key" or not pa.types.is_integer(cells.distinct.type):
        return cells.keys()
    raw = cells.distinct.cast(pa.int64(), safe=False).fill_null(MISSING_KEY).to_numpy()
    return np.where(raw <= UNKNOWN_KEY, cells.keys(), raw)


def made_up_rows(graph: ModelGraph) -> pa.Table:
    """Of known, unseen, missing and empty values."""
    random, uses, columns = np.random.default_rng(0), Uses.of(graph.encoder), {}
    for port in graph.ports.values():
        name, cells = port.column, _some_values(graph, uses[port.column], port, random)
        if graph.encoder.cell_format.has_items(name):
            ends = np.append(0, random.integers(0, 4, MADE_UP_ROWS).cumsum())
            columns[name] = pa.LargeListArray.from_arrays(ends, cells.take(random.integers(0, len(cells), ends[-1])))
        else:
            columns[name] = cells.take(random.integers(0, len(cells), MADE_UP_ROWS))
    return pa.table(columns)


def _some_values(graph: ModelGraph, uses: Uses, port: Port, random: np.random.Generator) -> pa.Array:
    form, count = uses.form, 30
    if uses.name in form.vectors:
        return pa.array([*random.standard_normal((count, int(port.shape[1]))), None])
    if uses.is_time:
        seconds = random.integers(10**9, 2 * 10**9, count)
        ticks = EPOCH_UNITS[str(form.time_format)] if port.takes == "value" else None
        return (
            pa.array([*seconds * ticks, None])
            if ticks
            else pa.array([*seconds.tolist(), None], pa.timestamp("s", "UTC"))
        )
    if "id" not in uses.readings:
        return pa.array([*(random.standard_cauchy(count) * 10).astype(int).tolist(), None])
    if port.type == "string":
        texts = graph.texts(uses.name)["text"]
        return pa.array([*texts.take(random.permutation(len(texts))[:count]).to_pylist(), "never seen", "", None])
    keys = np.concatenate([np.arange(3), *uses.known_keys])
    return pa.array([*random.choice(keys[(keys > -(2**24)) & (keys < 2**24)], count).tolist(), 7_654_321, None])
