"""Finding raw Parquet and CSV files, and reading them as blocks of numbered rows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from upath import UPath

from pipeline.data import delimited
from pipeline.data.listing import list_files
from pipeline.errors import UserError, did_you_mean
from pipeline.storage import locate

BLOCK_ROWS = 2**17
# Parquet row groups are gathered into tasks of about this many rows.
PART_ROWS = 2**20
# A row's number is its file's index above these bits, and its position in the file below.
POSITION_BITS = 40

PARQUET_SUFFIXES = {".parquet", ".pq"}
DELIMITERS = {".csv": ",", ".tsv": "\t"}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}


@dataclass(frozen=True)
class Part:
    """What one task reads: a CSV file, or some row groups of a Parquet file."""

    file: "RawFile"
    first_row: int
    row_groups: list[int]

    def blocks(self, columns: Sequence[str], keep_blank: bool = False) -> Iterator[tuple[NDArray[np.int64], pa.Table]]:
        """Row numbers and rows."""
        file, row = self.file, self.first_row
        spellings = [file.columns[name] for name in columns]
        with blaming(file.path), file.path.open("rb") as stream:
            if file.delimiter is None:
                batches = pq.ParquetFile(stream).iter_batches(BLOCK_ROWS, self.row_groups, spellings)
            else:
                text = _decompressed(file.path, stream)
                batches = delimited.read_batches(text, file.delimiter, list(file.columns.values()))
                batches = batches if keep_blank else map(delimited.without_blank_rows, batches)
            for batch in filter(len, batches):
                yield np.arange(row, row + len(batch)), pa.table(batch.select(spellings).rename_columns(columns))
                row += len(batch)


@dataclass(frozen=True)
class RawFile:
    path: UPath
    # Changes whenever the file does.
    version: str
    # None for Parquet.
    delimiter: str | None
    # A column's name, and its spelling in this file.
    columns: dict[str, str]
    row_group_sizes: list[int]

    def require(self, columns: Sequence[str], role: str) -> None:
        for name in columns:
            if name not in self.columns:
                hint = (len(self.columns) > 1 and did_you_mean(name, self.columns)) or self._describe_header()
                raise UserError(f"{self.path} has no column {name!r} ({role}).{hint}")

    def _describe_header(self) -> str:
        shown = ", ".join(repr(name[:60]) for name in list(self.columns)[:8])
        sentence = f" Its columns are {shown}{', ...' if len(self.columns) > 8 else ''}."
        if self.delimiter is None:
            return sentence
        return f"{sentence} The first line must be the header, split by {self.delimiter!r} (data.delimiter)."


def find_files(location: str, setting: str, delimiter: str | None = None) -> list[RawFile]:
    """The files that a path, folder or glob names, in name order, with their headers read."""
    root = locate(location)
    with blaming(root):
        versions = list_files(root)
    if not versions:
        raise UserError(f"{setting}={location} matches no files.")
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda path: _inspect(path, versions[path], delimiter), versions))


def split_into_parts(files: Sequence[RawFile]) -> list[Part]:
    parts = []
    for index, file in enumerate(files):
        row = index << POSITION_BITS
        parts.append(Part(file, row, []))
        for group, size in enumerate(file.row_group_sizes):
            if row - parts[-1].first_row >= PART_ROWS:
                parts.append(Part(file, row, []))
            parts[-1].row_groups.append(group)
            row += size
    return parts


def _inspect(path: UPath, version: str, delimiter: str | None) -> RawFile:
    suffix = path.suffix.lower()
    if suffix in COMPRESSIONS:
        suffix = UPath(path.stem).suffix.lower()
    sizes = []
    with blaming(path), path.open("rb") as stream:
        if suffix in PARQUET_SUFFIXES:
            parquet, delimiter = pq.ParquetFile(stream), None
            header = parquet.schema_arrow.names
            sizes = [parquet.metadata.row_group(group).num_rows for group in range(parquet.num_row_groups)]
        elif delimiter := delimiter or DELIMITERS.get(suffix):
            header = delimited.read_header(_decompressed(path, stream), delimiter)
        else:
            raise UserError(
                "The file is not named .parquet, .csv or .tsv. Leave it out with a glob or, "
                "if it is delimited text, give its delimiter (data.delimiter)."
            )
    # pandas saves its index under an empty name in CSV, and as __index_level_0__ in Parquet.
    named = [name for name in header if name.strip() and not name.startswith("__index_level_")]
    for name, times in Counter(name.strip() for name in named).items():
        if times > 1:
            raise UserError(f"{path} has {times} columns named {name!r}.")
    return RawFile(path, version, delimiter, {name.strip(): name for name in named}, sizes)


def _decompressed(path: UPath, stream: IO[bytes]) -> pa.NativeFile:
    return pa.input_stream(stream, compression=COMPRESSIONS.get(path.suffix.lower()))


@contextmanager
def blaming(path: UPath) -> Iterator[None]:
    """Names the file in any error about its content."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (pa.ArrowInvalid, OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path}: {str(error).splitlines()[0][:300]}") from error
