import pytest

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
