"""The files that a path, folder or glob names.

fsspec's own `find` and `glob` pass over unreadable and linked folders without a word, which would lose rows.
"""

import glob
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from fsspec import AbstractFileSystem
from upath import UPath

Entry = dict[str, Any]


def list_files(location: UPath) -> dict[UPath, str]:
    """Each file once, in name order, with a version that changes whenever the file does."""
    fs, root, pattern = location.fs, location, list[str]()
    while glob.has_magic(root.path) and not root.exists():
        root, pattern = root.parent, [root.name, *pattern]
    entries = _expand(fs, fs.info(root.path), pattern) if root.exists() else []
    files: dict[UPath, tuple[UPath, str]] = {}
    for entry in sorted(entries, key=lambda entry: entry["name"]):
        path = UPath(entry["name"], protocol=location.protocol, **location.storage_options)
        version = f"{entry['size']} {entry.get('mtime') or entry.get('ETag') or fs.ukey(entry['name'])}"
        # A link such as `latest` leads to a file a second time.
        files.setdefault(path.resolve(), (path, version))
    return dict(files.values())


def _expand(fs: AbstractFileSystem, entry: Entry, pattern: list[str]) -> Iterator[Entry]:
    if entry["type"] != "directory":
        if pattern in ([], ["**"]):
            yield entry
        return
    step, *rest = pattern or ["*"]
    if step == "**":
        yield from _expand(fs, entry, rest)
        step, rest = "*", pattern
    folder = entry["name"].rstrip("/")
    for child in fs.ls(entry["name"], detail=True):
        name = child["name"][len(folder) :].strip("/")
        # Markers and checksums, such as _SUCCESS and .part-0.crc, unless the pattern spells them out.
        is_hidden = name.startswith((".", "_")) and name[0] != step[0]
        if name and not is_hidden and fnmatchcase(name, step):
            yield from _expand(fs, fs.info(child["name"]) if child.get("islink") else child, rest)
