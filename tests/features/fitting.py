"""Fitting encoders to a table, without files or Ray."""

from functools import cache, partial

import numpy as np
import pyarrow as pa

from pipeline.features.inference import encoder_of, fit_column
from pipeline.readers.arrays import source_type
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells
from pipeline.readers.parts import Span
from tests.support import settings


@cache
def data_settings(*overrides):
    return settings("data.train=unused", "data.label=y", *overrides).data


def fit(columns, *overrides, labels=None, blocks=1):
    """The encoder, and each column's verdict. `blocks` is a number of them, or each one's rows."""
    data, table = data_settings(*overrides), pa.table(columns)
    labels = np.int8(np.random.default_rng(0).random(len(table)) < 0.3 if labels is None else labels)
    source_types = {field.name: kind for field in table.schema if (kind := source_type([field.type]))}
    lists = data.lists, data.sequences, data.sequence_length, data.list_separator
    form = CellFormat(*lists, data.time_format, data.time_zone, source_types=source_types, vectors=data.vectors)
    parts = np.array_split(np.arange(len(table)), blocks) if isinstance(blocks, int) else blocks

    def column(name):
        return [
            (Cells.read(name, table[name].take(rows), form), labels[rows], [Span(0, "log", len(rows))])
            for rows in parts
        ]

    inferred = {
        name: fit_column(name, data.declared.get(name), partial(column, name), data) for name in table.column_names
    }
    return encoder_of(inferred, form), inferred


def encode(encoder, columns):
    return encoder.encode(encoder.read(pa.table(columns)))
