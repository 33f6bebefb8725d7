import gzip
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.data import files
from pipeline.data.files import find_files, split_into_parts
from pipeline.errors import UserError

CLEAN = b"click,ad\n1,007\n0,b\n"


def read(location, columns=("click", "ad"), delimiter=None):
    parts = split_into_parts(find_files(str(location), "data.train", delimiter))
    return [block for part in parts for block in part.blocks(columns)]


@pytest.mark.parametrize(
    ("name", "content", "delimiter"),
    [
        ("a.csv", CLEAN, None),
        ("a.CSV", b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"), None),
        ("a.csv", b'ad , click,note\n\n"007",1,"two\nlines"\n\nb,0,', None),
        ("a.csv", b",click,ad\n0,1,007\n1,0,b\n", None),
        ("a.csv", b"click,ad\n1,007\n,\n  \n0,b\n,\n", None),
        ("a.tsv", CLEAN.replace(b",", b"\t"), None),
        ("a.txt", CLEAN.replace(b",", b";"), ";"),
        ("a.csv.gz", gzip.compress(CLEAN), None),
        ("a[1].csv", CLEAN, None),
    ],
)
def test_text_files_give_the_clean_files_cells(tmp_path, name, content, delimiter):
    (tmp_path / name).write_bytes(content)
    [(rows, table)] = read(tmp_path / name, delimiter=delimiter)
    assert rows.tolist() == [0, 1]
    assert table.to_pydict() == {"click": ["1", "0"], "ad": ["007", "b"]}


def test_folders_and_globs_pass_over_markers(tmp_path):
    for name in ("day1/a.csv", "day2/b.csv", "day2/_SUCCESS", "day2/.b.csv.crc", "_temporary/c.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(CLEAN)
    for pattern in ("", "*", "day*", "*/*.csv", "**/*.csv"):
        assert [file.path.name for file in find_files(f"{tmp_path}/{pattern}", "input")] == ["a.csv", "b.csv"]


def test_links_are_followed_once_and_carry_their_targets_version(tmp_path):
    for day in ("elsewhere", "logs/day2"):
        (tmp_path / day).mkdir(parents=True)
        (tmp_path / day / "a.csv").write_bytes(CLEAN)
    (tmp_path / "logs" / "day1").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "logs" / "latest").symlink_to(tmp_path / "logs" / "day2")
    for pattern in ("logs", "logs/*/*.csv"):
        assert [file.path.parent.name for file in find_files(f"{tmp_path}/{pattern}", "input")] == ["day1", "day2"]

    (tmp_path / "links").mkdir()
    (tmp_path / "links" / "a.csv").symlink_to(tmp_path / "elsewhere" / "a.csv")
    [before] = find_files(f"{tmp_path}/links", "input")
    os.utime(tmp_path / "elsewhere" / "a.csv", (1, 1))
    assert find_files(f"{tmp_path}/links", "input")[0].version != before.version


def test_an_unreadable_folder_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_bytes(CLEAN)
    (tmp_path / "locked").mkdir()
    scandir = os.scandir

    def refuse(path):
        if path.endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refuse)
    with pytest.raises(UserError, match=r"Permission denied.*locked"):
        read(tmp_path)


def test_row_numbers_do_not_depend_on_how_a_file_is_divided(tmp_path, monkeypatch):
    pq.write_table(pa.table({"a.b": range(1000)}), tmp_path / "a.parquet", row_group_size=70)
    monkeypatch.setattr(files, "PART_ROWS", 200)
    monkeypatch.setattr(files, "BLOCK_ROWS", 33)
    blocks = read(tmp_path, ["a.b"])
    assert np.concatenate([rows for rows, _ in blocks]).tolist() == list(range(1000))
    assert all(rows.tolist() == table["a.b"].to_pylist() for rows, table in blocks)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"", "Empty CSV"),
        ("a.csv", CLEAN + b"1\n", "Expected 2 columns"),
        ("a.csv", b"click,ad,ad\n1,2,3\n", "2 columns named 'ad'"),
        ("a.csv", CLEAN + b"1,caf\xe9\n", "UTF8"),
        ("a.csv", CLEAN + b'1,"open\n0,b\n1,c\n', "quote"),
        ("a.tsv", b'click\tad\tsite\n1\t"foo\tx\n0\tbar\ty\n1\tbaz"\tz\n', "quote"),
        ("a.csv.gz", gzip.compress(CLEAN)[:-12], "Truncated"),
        ("a.parquet", b"PAR1 cut short", "Parquet"),
        ("a.json", b"{}", "not named .parquet"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read(tmp_path)


def test_no_files_is_an_error(tmp_path):
    for location in (tmp_path, tmp_path / "absent.csv", tmp_path / "*.csv"):
        with pytest.raises(UserError, match="matches no files"):
            read(location)
