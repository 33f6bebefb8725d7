"""Reading CSV and TSV with Arrow. Cells stay text, since a guessed type could lose part of an id."""

from collections.abc import Iterator, Sequence
from functools import reduce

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
    last_cell = None
    for batch in filter(len, reader):
        last_cell = batch.columns[-1][-1].as_py()
        yield _without_blank_rows(batch)
    if isinstance(last_cell, str) and _holds_rows(last_cell, delimiter, len(reader.schema)):
        raise UserError(f"The quote before {last_cell[:40]!r} is never closed, and hides the rows after it.")


def _skip_if_blank(row: csv.InvalidRow) -> str:
    return "error" if row.text.strip() else "skip"


def _without_blank_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Spreadsheets save an empty line as a run of delimiters."""
    if not all(column.null_count for column in batch.columns):
        return batch
    return batch.filter(reduce(pc.or_, (column.is_valid() for column in batch.columns)))


def _holds_rows(cell: str, delimiter: str, columns: int) -> bool:
    """Arrow lets an open quote run to the end of the file without a word."""
    later_lines = [line for line in cell.splitlines()[1:] if line]
    return bool(later_lines) and all(line.count(delimiter) >= columns - 1 for line in later_lines)
