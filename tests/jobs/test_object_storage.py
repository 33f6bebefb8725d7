import pytest
from upath import UPath

from pipeline.run.lock import locked
from pipeline.runtime.filesystem import arrow_filesystem
from pipeline.storage import move_into, write_json
from tests.jobs.commands import afnplus
from tests.s3_server import BUCKET, TEAM, options

FIT = "fit", f"data.train=s3://{BUCKET}/logs/", "data.label=click"


@pytest.mark.parametrize(
    ("command", "changes", "sentence"),
    [
        (FIT, {"AWS_SECRET_ACCESS_KEY": "not-the-secret"}, f"Cannot open s3://{BUCKET}/logs"),
        (FIT, {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "Unable to locate credentials"),
        ((*FIT, f"data.train=s3://{BUCKET}/nothing/"), {}, "matches no files"),
        (("fit", f"run.dir=s3://{BUCKET}/b"), {"AWS_SECRET_ACCESS_KEY": "not-the-secret"}, f"s3://{BUCKET}/b"),
        (("fit", "run.dir=s3://no-such-bucket/a"), {}, "s3://no-such-bucket/a"),
    ],
    ids=["wrong secret", "no credentials", "no files", "wrong secret for run.dir", "no bucket"],
)
def test_a_storage_failure_gets_one_sentence(s3, tmp_path, command, changes, sentence):
    result = afnplus(*command, cwd=tmp_path, HOME=str(tmp_path), **s3 | changes)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1), result.stderr
    assert sentence in result.stderr
    assert "not-the-secret" not in result.stderr


def test_a_store_is_never_asked_for_more_than_the_prefix_that_the_credentials_allow(s3_server):
    folder = UPath(f"s3://{TEAM}/run", **options(s3_server.environment("team")))
    with pytest.raises(PermissionError):
        folder.fs.ls(BUCKET)
    with locked(folder):
        write_json(folder / "towers" / "progress.json", {})
        arrow_filesystem(folder).create_dir(f"{TEAM}/run/.ray")
        move_into(folder / "towers", folder / "moved")
    assert folder.fs.find(folder.path) == [f"{TEAM}/run/moved/progress.json"]
