"""Rows that a script holds, as files in the run folder, where every node can read them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from upath import UPath

from pipeline.errors import UserError
from pipeline.readers.column_names import names_of
from pipeline.readers.frames import labels_of, select
from pipeline.readers.parts import BLOCK_ROWS
from pipeline.settings.data import DataSettings
from pipeline.storage import make_folder, names_in, remove

PREFIX = "input-rows-"


@dataclass(frozen=True)
class StoredRows:
    # The same rows have the same name, so that the same call resumes.
    name: str
    # Into a folder.
    write: Callable[[UPath], None]

    def place_in(self, run: UPath) -> UPath:
        return run / f"{PREFIX}{self.name}"

    @contextmanager
    def stored_in(self, run: UPath) -> Iterator[None]:
        """Earlier rows go once the job has succeeded on these, and these go if it refuses them."""
        place = self.place_in(run)
        if is_new := not (place / "_SUCCESS").exists():
            remove(place)
            make_folder(place)
            self.write(place)
            (place / "_SUCCESS").write_bytes(b"")
        try:
            yield
        except UserError as error:
            if is_new and type(error) is UserError:
                remove(place)
            raise
        for name in names_in(run):
            if name.startswith(PREFIX) and name != place.name:
                remove(run / name)


def frame_rows(frame: Any, data: DataSettings) -> StoredRows:
    sink = pa.BufferOutputStream()
    try:
        pq.write_table(_whole(frame, data), sink, BLOCK_ROWS)
    except pa.ArrowException as error:
        raise UserError(f"Parquet cannot hold these rows: {error}. Leave that column out with data.ignore.") from error
    content = sink.getvalue()
    return StoredRows(xxhash.xxh3_64_hexdigest(content), lambda folder: _write(folder / "rows.parquet", content))


def _whole(frame: Any, data: DataSettings) -> pa.Table:
    """An ignored column need not convert."""
    if not labels_of(frame) and hasattr(frame, "__arrow_c_stream__"):
        frame = pa.RecordBatchReader.from_stream(frame).read_all()
    names = names_of(labels_of(frame), data.named_columns)
    unused = {*data.ignore} - {*data.targets.values()}
    table = select(frame, [name for name in names if name not in unused]).combine_chunks()
    return pa.table({name: pa.nulls(len(table)) if name in unused else table[name] for name in names})


def _write(path: UPath, content: pa.Buffer) -> None:
    with path.open("wb") as stream:
        stream.write(content)
