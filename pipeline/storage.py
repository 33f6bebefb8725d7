"""Files on any fsspec file system."""

import hashlib
import json
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from upath import UPath

from pipeline.errors import UserError


def locate(location: str) -> UPath:
    """A path that means the same in every process, whatever its working directory."""
    try:
        path = UPath(location)
        _ = path.fs
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {location}: {error}") from error
    return path if path.protocol else path.expanduser().absolute()


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def read_json(path: UPath) -> Any:
    # In one request: on object storage, an open file fails if it is replaced before it is read.
    return json.loads(path.fs.cat_file(path.path))


def write_json(path: UPath, value: Any) -> None:
    """Readers see the old content or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False).encode())
    path.fs.mv(partial.path, path.path)


def read_parquet(path: UPath, columns: list[str] | None = None) -> pa.Table:
    with path.open("rb") as stream:
        return pq.ParquetFile(stream).read(columns, use_threads=False)


def write_parquet(path: UPath, table: pa.Table, **options: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as stream:
        pq.write_table(table, stream, use_dictionary=False, **options)


def move_into(source: UPath, target: UPath) -> None:
    """Moves a folder's content file by file, since object storage has no folders to rename."""
    source.fs.invalidate_cache()
    for name in source.fs.find(source.path):
        moved = target / name[len(source.path) :].lstrip("/")
        moved.parent.mkdir(parents=True, exist_ok=True)
        source.fs.mv(name, moved.path)
    remove(source)


def remove(path: UPath) -> None:
    if path.exists():
        path.fs.rm(path.path, recursive=True)


def check_format(document: dict[str, Any], supported: int, path: UPath) -> None:
    version = document.get("format_version")
    if version != supported:
        raise UserError(f"{path} has format version {version}, and this release of afnplus reads version {supported}.")
