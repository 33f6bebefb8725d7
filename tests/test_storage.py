import os
from importlib import import_module

import psutil
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from upath import UPath

from pipeline.daily.registry import Registry
from pipeline.errors import UserError
from pipeline.formats.matrices import Matrix, open_matrix, write_matrix
from pipeline.storage import locate, remove


def test_removing_a_folder_that_goes_by_itself_succeeds_unless_files_are_left(tmp_path, monkeypatch):
    folder = locate(str(tmp_path))

    def vanish(*_, **__):
        raise FileNotFoundError

    monkeypatch.setattr(type(folder.fs), "rm", vanish)
    remove(folder)
    (folder / "left").touch()
    with pytest.raises(FileNotFoundError):
        remove(folder)


class Caching(MemoryFileSystem):
    """Remembers listings, as the clients of most object stores do."""

    protocol = "gs"
    store, pseudo_dirs = {}, [""]

    root_marker = ""

    @classmethod
    def _strip_protocol(cls, path):
        return str(path).removeprefix("gs://")

    def ls(self, path, detail=True, **options):
        self.dircache[path] = listed = self.dircache.get(path) or super().ls(path, detail, **options)
        return listed


def test_what_another_process_writes_on_an_object_store_is_seen(monkeypatch):
    monkeypatch.setitem(import_module("fsspec.registry")._registry, "gs", Caching)
    folder, writer = locate("gs://bucket/live"), Caching(skip_instance_cache=True)
    for count in (1, 2):
        writer.pipe(f"bucket/live/{count}.json", b"{}")
        assert len(folder.fs.ls("bucket/live", detail=False)) == count


def test_a_registry_is_refused_where_two_jobs_could_both_create_a_file():
    with pytest.raises(UserError, match="cannot create a file only if it is absent"):
        Registry(UPath("ftp://127.0.0.1/models")).create()


def test_a_table_that_is_larger_than_the_memory_is_mapped(tmp_path):
    rows, path = 2 * psutil.virtual_memory().total // 64, locate(f"{tmp_path}/sparse")
    write_matrix(path, "weight", Matrix(rows, 16, []))
    os.truncate(path.path, path.stat().st_size + 64 * rows)
    assert open_matrix(path, 0)[-1].tolist() == [0] * 16
    path.unlink()
