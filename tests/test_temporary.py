from pipeline.temporary import clear_abandoned, held


def test_only_a_folder_that_was_held_and_is_no_longer_is_cleared(tmp_path):
    for name in ("running", "killed", "someone's"):
        (tmp_path / name).mkdir()
    with held(tmp_path / "killed"):
        (tmp_path / "link").symlink_to(tmp_path / "killed")
    with held(tmp_path / "running"):
        clear_abandoned([tmp_path / "link", *tmp_path.iterdir()])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "running", "someone's"]
