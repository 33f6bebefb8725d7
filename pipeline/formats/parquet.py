"""The Parquet files that jobs write, which are checked as they are read back. Release 0.2's had nothing to check by."""

from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from upath import UPath

from pipeline.errors import Damaged
from pipeline.storage import fingerprint, make_folder, open_ranges

# In the footer, before a checksum of the whole file as it is with zeros in the checksum's place.
CHECKSUM, MARK, BLANK = b"afnplus.checksum", b"xxh3=", b"0" * 16
# Whoever reads a part has the pages' own checksums instead, and this for the footer.
LAYOUT = b"afnplus.layout"


def write_parquet(path: UPath, table: pa.Table, row_group_size: int | None = None, **options: Any) -> None:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, use_dictionary=False, write_page_checksum=True, **options) as writer:
        writer.write_table(table, row_group_size)
        writer.add_key_value_metadata({LAYOUT: _layout(table.schema, len(table)), CHECKSUM: MARK + BLANK})
    content = bytearray(sink.getvalue())
    content[_checksum_place(content)] = xxhash.xxh3_64_hexdigest(content).encode()
    make_folder(path.parent)
    path.write_bytes(bytes(content))


def read_parquet(path: UPath, columns: list[str] | None = None, row_groups: list[int] | None = None) -> pa.Table:
    """Those of `columns` that the file has, or all."""
    try:
        return _read_whole(path) if columns is row_groups is None else _read_part(path, columns, row_groups)
    except FileNotFoundError as error:
        raise Damaged(path, "is missing") from error
    except (OSError, ValueError, pa.ArrowException) as error:
        # Arrow's own are bare, where those of the system and of storage clients have a number or a class.
        if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
            raise
        raise Damaged(path) from error


def _read_whole(path: UPath) -> pa.Table:
    content = bytearray(path.fs.cat_file(path.path))
    file = pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True)
    if CHECKSUM in (file.metadata.metadata or {}):
        recorded = content[place := _checksum_place(content)]
        content[place] = BLANK
        if recorded != xxhash.xxh3_64_hexdigest(content).encode():
            raise Damaged(path)
    return file.read(use_threads=False)


def _read_part(path: UPath, columns: list[str] | None, row_groups: list[int] | None) -> pa.Table:
    with open_ranges(path) as stream:
        file = pq.ParquetFile(stream, page_checksum_verification=True)
        table = file.read_row_groups(row_groups or range(file.num_row_groups), columns, use_threads=False)
        layout = _layout(file.schema_arrow, file.metadata.num_rows if row_groups else len(table))
        if (file.metadata.metadata or {}).get(LAYOUT, layout) != layout:
            raise Damaged(path)
    return table


def _checksum_place(content: bytearray) -> slice:
    start = content.rindex(MARK) + len(MARK)
    return slice(start, start + len(BLANK))


def _layout(schema: pa.Schema, rows: int) -> bytes:
    return fingerprint(rows, schema.names, list(map(str, schema.types))).encode()
