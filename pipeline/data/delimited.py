"""Reading CSV and TSV with Arrow. Cells stay text, since a guessed type could lose part of an id."""

from collections.abc import Iterator, Sequence
from functools import reduce

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from pipeline.errors import UserError

# A block must hold any one row.
BLOCK_BYTES = 2**24
HEADER_BYTES = 2**20


def read_header(stream: pa.NativeFile, delimiter: str) -> list[str]:
    # Bad rows are reported when they are read. A wrong header is their likelier cause, so it is checked first.
    parsing = csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=lambda row: "skip")
    return csv.open_csv(stream, csv.ReadOptions(block_size=HEADER_BYTES, use_threads=False), parsing).schema.names


def read_batches(stream: pa.NativeFile, delimiter: str, names: Sequence[str]) -> Iterator[pa.RecordBatch]:
    reader = csv.open_csv(
        stream,
        csv.ReadOptions(block_size=BLOCK_BYTES),
        csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, invalid_row_handler=_skip_if_blank),
        csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), strings_can_be_null=True, null_values=[""]),
    )
    for batch in reader:
        for column in batch.columns:
            _refuse_swallowed_rows(column, delimiter, batch.num_columns)
        yield batch


def _skip_if_blank(row: csv.InvalidRow) -> str:
    return "error" if row.text.strip() else "skip"


def without_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Spreadsheets save an empty line as a run of delimiters."""
    if not all(column.null_count for column in batch.columns):
        return batch
    return batch.filter(reduce(pc.or_, (column.is_valid() for column in batch.columns)))


def _refuse_swallowed_rows(column: pa.Array, delimiter: str, columns: int) -> None:
    """A stray quote makes one cell of everything up to the next quote, or to the end of the file."""
    if column.type != pa.string() or ord("\n") not in np.frombuffer(column.buffers()[2], np.uint8):
        return
    breaks = pc.count_substring_regex(pc.utf8_rtrim(column, "\r\n"), r"[\r\n]+")
    is_rows = pc.greater_equal(pc.count_substring(column, delimiter), pc.multiply(breaks, columns - 1))
    suspects = column.filter(pc.and_(pc.greater(breaks, 0), is_rows))
    if len(suspects):
        raise UserError(f"The quote before {suspects[0].as_py()[:40]!r} is not closed, and hides the rows after it.")
