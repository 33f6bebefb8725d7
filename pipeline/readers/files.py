"""Finding raw files, and reading what their names and headers say."""

from codecs import BOM_UTF8
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from io import BytesIO
from typing import IO, Literal
from urllib.parse import unquote

import pyarrow as pa
from upath import UPath

from pipeline.errors import UserError, did_you_mean
from pipeline.readers import delimited, libsvm
from pipeline.readers.column_names import names_of
from pipeline.readers.listing import Listed, list_files
from pipeline.readers.parquet import int96_types, open_parquet
from pipeline.settings.data import DataSettings
from pipeline.storage import locate, open_ranges

MAX_COLUMNS = 5_000

PARQUET_SUFFIXES = {".parquet", ".pq"}
LIBSVM_SUFFIXES = {".libsvm", ".libfm", ".svm"}
DELIMITERS = {".csv": ",", ".tsv": "\t"}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
# No file without content is larger, even compressed.
BLANK_BYTES = 1024
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class TextFormat:
    """What text files do not say about themselves."""

    delimiter: str | None = None
    # For files with no header.
    columns: Sequence[str] = ()
    # Rows to be scored may lack these of `columns`.
    label: str | list[str] | None = None
    backslash_escapes: bool = False
    # Whether a .csv or .tsv suffix is tried before `delimiter`.
    trusts_suffix: bool = False
    # Columns' names as the settings or the model spell them.
    known: Sequence[str] = ()

    @property
    def labels(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label or []

    @classmethod
    def of(cls, data: DataSettings, trained: Sequence[str] = ()) -> TextFormat:
        return cls(
            data.delimiter, data.columns, data.label, data.backslash_escapes, known=[*data.named_columns, *trained]
        )


@dataclass(frozen=True)
class RawFile:
    path: UPath
    listed: Listed
    format: Literal["parquet", "delimited", "libsvm"]
    # Every column that the file itself holds, as spelled there.
    header: list[str]
    has_header_line: bool = False
    dialect: delimited.Dialect = field(default=delimited.Dialect(""))
    # Parquet only, by the header's names. Text files hold text.
    types: dict[str, pa.DataType] = field(default_factory=dict)
    int96_types: dict[str, pa.DataType] = field(default_factory=dict)
    row_group_sizes: list[int] = field(default_factory=list)
    known: Sequence[str] = ()

    @property
    def is_empty(self) -> bool:
        return self.format == "parquet" and not any(self.row_group_sizes)

    @cached_property
    def spellings(self) -> dict[str, str]:
        # pandas saves its index under an empty name in CSV, and as __index_level_0__ in Parquet.
        pairs = zip(names_of(self.header, self.known), self.header, strict=True)
        return {name: spelled for name, spelled in pairs if name and not name.startswith("__index_level_")}

    @cached_property
    def partitions(self) -> dict[str, str | None]:
        """Hive's columns: the `key=value` folders on the file's path. A column in the file comes first."""
        folders = dict(read_partition(folder) for folder in self.path.parent.parts if "=" in folder)
        pairs = zip(names_of(folders, self.known), folders.values(), strict=True)
        return {name: value for name, value in pairs if name and name not in self.spellings}

    @property
    def columns(self) -> list[str]:
        return [*self.spellings, *self.partitions]

    def type_of(self, column: str) -> pa.DataType:
        return self.types.get(self.spellings.get(column, ""), pa.string())

    def require(self, columns: Sequence[str], role: str) -> None:
        known = dict.fromkeys(self.columns)
        for name in columns:
            if name not in known:
                hint = (len(self.header) > 1 and did_you_mean(name, known)) or self._describe_header()
                raise UserError(f"{self.path} has no column {name!r} ({role}).{hint}")

    def _describe_header(self) -> str:
        shown = ", ".join(repr(name[:60]) for name in self.columns[:8])
        sentence = f" Its columns are {shown}{', ...' if len(self.columns) > 8 else ''}."
        if self.format != "delimited":
            return sentence
        return (
            f"{sentence} The first line must be the header, split by {self.dialect.delimiter!r} (data.delimiter), "
            "unless data.columns names the columns."
        )


def read_partition(folder: str) -> tuple[str, str | None]:
    key, value = map(unquote, folder.split("=", 1))
    return key, None if value == HIVE_NULL else value


def find_files(location: str, setting: str, text: TextFormat) -> list[RawFile]:
    """The files that a path, folder or glob names, in name order, with their headers read."""
    listed = list_location(location)
    if not listed:
        raise UserError(f"{setting}={location} matches no files.")
    return inspect_files(listed, text)


def list_location(location: str, *below: str, is_wanted: Callable[[str], bool] = bool) -> dict[UPath, Listed]:
    root = locate(location).joinpath(*below)
    with blaming(root):
        return list_files(root, is_wanted)


def inspect_files(listed: dict[UPath, Listed], text: TextFormat) -> list[RawFile]:
    """Without those that lack even a header, as Spark and pandas leave for an empty partition."""
    with ThreadPoolExecutor(16) as pool:
        files = [file for file in pool.map(lambda path: _inspect(path, listed[path], text), listed) if file]
    if not files:
        others = f" So are the {len(listed) - 1:,} others." if len(listed) > 1 else ""
        raise UserError(f"{next(iter(listed))}: The file is empty.{others}")
    return files


def with_rows(files: list[RawFile]) -> list[RawFile]:
    """Those whose columns and types count. Without rows, a writer may not have known them."""
    return [file for file in files if not file.is_empty] or files


def _inspect(path: UPath, listed: Listed, text: TextFormat) -> RawFile | None:
    suffix = (UPath(path.stem) if is_compressed(path) else path).suffix.lower()
    delimiters = [text.delimiter] if text.delimiter else []
    if suffix in DELIMITERS and (text.trusts_suffix or not delimiters):
        delimiters.insert(0, DELIMITERS[suffix])
    with blaming(path), open_ranges(path) as stream:
        if listed.size == 0 or (listed.size < BLANK_BYTES and _is_blank(path)):
            return None
        # Hive, Athena and Spark give Parquet files all sorts of names.
        if suffix in PARQUET_SUFFIXES or (suffix not in {*DELIMITERS, *LIBSVM_SUFFIXES} and _starts_as_parquet(stream)):
            file = _inspect_parquet(path, listed, stream)
        elif suffix in LIBSVM_SUFFIXES:
            file = RawFile(path, listed, "libsvm", libsvm.read_header(decompressed(path, stream), text.columns))
        elif delimiters:
            file = _inspect_delimited(path, listed, delimiters, text)
        else:
            raise UserError(
                "The file is not named .parquet, .csv, .tsv, .libsvm or .libfm. Leave it out with a glob or, "
                "if it is delimited text, give its delimiter (data.delimiter)."
            )
    if len(file.header) > MAX_COLUMNS:
        raise UserError(f"{path} has {len(file.header):,} columns, and the limit is {MAX_COLUMNS:,}.")
    for name, times in Counter(names_of(file.header, ())).items():
        if name and times > 1:
            raise UserError(f"{path} has {times} columns named {name!r}.")
    file = replace(file, known=text.known)
    return None if file.is_empty and not file.spellings else file


def _is_blank(path: UPath) -> bool:
    content = path.fs.cat_file(path.path)
    # Parquet may be named as if it were compressed text.
    head = content if content.startswith(b"PAR1") else decompressed(path, BytesIO(content)).read(BLANK_BYTES)
    # pandas writes a frame without columns as "".
    return len(head) < BLANK_BYTES and head.removeprefix(BOM_UTF8).strip() in (b"", b'""')


def _starts_as_parquet(stream: IO[bytes]) -> bool:
    magic = stream.read(4)
    stream.seek(0)
    return magic == b"PAR1"


def _inspect_parquet(path: UPath, listed: Listed, stream: IO[bytes]) -> RawFile:
    parquet = open_parquet(stream)
    schema, metadata = parquet.schema_arrow, parquet.metadata
    types = {column.name: column.type for column in schema}
    sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    return RawFile(
        path,
        listed,
        "parquet",
        schema.names,
        types=types,
        int96_types=int96_types(stream, parquet),
        row_group_sizes=sizes,
    )


def _inspect_delimited(path: UPath, listed: Listed, delimiters: list[str], text: TextFormat) -> RawFile:
    """By the first of the delimiters that the first line has."""
    for delimiter in delimiters:
        dialect = delimited.Dialect(delimiter, escape_char=text.backslash_escapes and "\\")
        with open_ranges(path) as stream:
            first = delimited.read_first_row(decompressed(path, stream), dialect)
        if len(first) > 1:
            break
    header = _header(first, text)
    return RawFile(path, listed, "delimited", header, header is first, dialect)


def _header(first: list[str], text: TextFormat) -> list[str]:
    """The first row itself, unless it lacks most of the names that are given for the columns."""
    names = list(text.columns)
    if not names or len({*names_of(first, names)} & {*names}) > len(names) / 2:
        return first
    if len(first) == len(names) - len(text.labels):
        names = [name for name in names if name not in text.labels]
    if len(first) != len(names):
        raise UserError(
            f"The first line has {len(first)} cells, such as {first[0][:60]!r}, and data.columns names "
            f"{len(text.columns)}. Check data.delimiter."
        )
    return names


def is_compressed(path: UPath) -> bool:
    return path.suffix.lower() in COMPRESSIONS


def decompressed(path: UPath, stream: IO[bytes]) -> pa.NativeFile:
    return pa.input_stream(stream, compression=COMPRESSIONS.get(path.suffix.lower()))


@contextmanager
def blaming(path: UPath) -> Iterator[None]:
    """Names the file in any error about its content."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{path}: {error}") from error
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError, OSError, UnicodeDecodeError) as error:
        raise UserError(f"Cannot read {path}: {str(error).splitlines()[0][:300]}") from error
