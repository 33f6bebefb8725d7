"""Files on any fsspec file system."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import xxhash
from upath import UPath

from pipeline.errors import Damaged, UserError

S3 = ("s3", "s3a")
# They have no folders, an object appears whole, and one can be created only if it is not there.
OBJECT_STORES = (*S3, "gs", "gcs", "abfs", "abfss", "az")
# Each raises if this process may no longer write, as when another job has taken its folder over.
FENCES: list[Callable[[], None]] = []
COPY_BYTES = 2**24


def locate(location: str) -> UPath:
    """A path that means the same in every process, whatever its working directory."""
    try:
        path = UPath(location)
        _ = path.fs
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot open {location}: {error}") from error
    if path.protocol in S3:
        return _on_s3(location)
    # Other processes write to the same folders.
    if path.protocol in OBJECT_STORES:
        return UPath(location, use_listings_cache=False)
    path.fs.invalidate_cache()
    return path if path.protocol else path.expanduser().absolute()


def _on_s3(location: str) -> UPath:
    """Makes a first request, so that missing or wrong credentials are reported with the location."""
    from botocore.exceptions import BotoCoreError

    # s3fs's own blocks, of 50 MB, are read ahead whole.
    path = UPath(location, use_listings_cache=False, default_block_size=2**24)
    try:
        path.exists()
    except (OSError, BotoCoreError) as error:
        raise UserError(
            f"Cannot open {location}: {error}. Check the credentials, region and endpoint in the AWS_* variables."
        ) from error
    return path


def make_folder(path: UPath) -> None:
    """Comes before every write."""
    _pass_fences()
    # A client would look for the bucket, which credentials for one prefix may not, or make one of a mistyped name.
    if path.protocol not in OBJECT_STORES:
        path.mkdir(parents=True, exist_ok=True)


def _pass_fences() -> None:
    for fence in FENCES:
        fence()


def checksum(path: UPath) -> str:
    digest = xxhash.xxh3_64()
    with open_ranges(path) as stream:
        while content := stream.read(COPY_BYTES):
            digest.update(content)
    return digest.hexdigest()


def fingerprint(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]


def open_ranges(path: UPath) -> IO[bytes]:
    """Without read-ahead, which on object storage would fetch megabytes for each small read."""
    return path.fs.open(path.path, "rb", cache_type="none")


def read_json(path: UPath) -> Any:
    # In one request: on object storage, an open file fails if it is replaced before it is read.
    content = path.fs.cat_file(path.path)
    try:
        return json.loads(content)
    except ValueError as error:
        raise Damaged(path) from error


def write_json(path: UPath, value: Any) -> None:
    """Readers see the old content or the new, never a part."""
    make_folder(path.parent)
    if path.protocol in OBJECT_STORES:
        return path.fs.pipe_file(path.path, _json(value))
    partial = path.with_name(f".{path.name}.partial")
    partial.write_bytes(_json(value))
    path.fs.mv(partial.path, path.path)


def create_json(path: UPath, value: Any) -> None:
    """Of several who try, one succeeds, and the others get FileExistsError. Readers never see a part."""
    make_folder(path.parent)
    if not is_local(path):
        try:
            return path.fs.pipe_file(path.path, _json(value), mode="create")
        except OSError as error:
            # Servers word a lost race in several ways, of which s3fs knows one.
            if path.exists():
                raise FileExistsError(str(path)) from error
            raise
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(_json(value))
        # What the file vouches for reaches the disk before it does.
        os.sync()
        os.link(partial.path, path.path)
    finally:
        partial.unlink(missing_ok=True)


def _json(value: Any) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False).encode()


def creates_atomically(path: UPath) -> bool:
    """Whether `create_json` can hold there. Elsewhere fsspec looks first, and then writes."""
    return is_local(path) or path.protocol in (*OBJECT_STORES, "memory")


def is_local(path: UPath) -> bool:
    return path.protocol in ("", "file", "local")


def names_in(folder: UPath) -> list[str]:
    """In order, without hidden ones; none if there is no such folder."""
    folder.fs.invalidate_cache(folder.path)
    try:
        # A folder made in S3's console lists itself, under an empty name.
        names = (name[len(folder.path) :].strip("/") for name in folder.fs.ls(folder.path, detail=False))
    except FileNotFoundError:
        return []
    return sorted(name for name in names if name and not name.startswith("."))


def file_sizes(folder: UPath) -> dict[str, int]:
    """Of all files below it, by their relative paths, for a manifest to record. Hidden ones are none of its content."""
    folder.fs.invalidate_cache()
    found = {
        name[len(folder.path) :].lstrip("/"): entry for name, entry in folder.fs.find(folder.path, detail=True).items()
    }
    return {name: entry["size"] for name, entry in sorted(found.items()) if not name.startswith((".", "_"))}


def copy_into(source: UPath, target: UPath) -> None:
    """Also from one file system to another."""
    for name, copied in _counterparts(source, target):
        with source.fs.open(name, "rb") as reader, copied.open("wb") as writer:
            shutil.copyfileobj(reader, writer, COPY_BYTES)


def move_into(source: UPath, target: UPath) -> None:
    """Moves a folder's content file by file, since object storage has no folders to rename."""
    source.fs.invalidate_cache()
    for name, moved in _counterparts(source, target):
        move_file(source / name[len(source.path) :].lstrip("/"), moved)
    remove(source)


def move_file(source: UPath, target: UPath) -> None:
    if source.protocol in OBJECT_STORES:
        source.fs.cp_file(source.path, target.path)
        source.fs.rm_file(source.path)
    else:
        source.fs.mv(source.path, target.path)


def _counterparts(source: UPath, target: UPath) -> Iterator[tuple[str, UPath]]:
    """Each file below `source`, and its place below `target`, with the folder made."""
    for name in source.fs.find(source.path):
        place = target / name[len(source.path) :].lstrip("/")
        make_folder(place.parent)
        yield name, place


def remove(path: UPath) -> None:
    _pass_fences()
    if not path.exists():
        return
    try:
        path.fs.rm(path.path, recursive=True)
    except PermissionError:
        # Some S3 servers let only those who may write the whole bucket delete many objects at once.
        if path.protocol not in S3:
            raise
        for name in path.fs.find(path.path):
            path.fs.rm_file(name)
    except FileNotFoundError:
        # Some S3 servers list an emptied folder for a while, and drop it when they please.
        if path.fs.find(path.path):
            raise


@contextmanager
def scratch_folder(path: UPath) -> Iterator[UPath]:
    remove(path)
    try:
        yield path
    finally:
        # After an error, tasks may still be writing there; the next run removes what they leave.
        with suppress(Exception):
            remove(path)
