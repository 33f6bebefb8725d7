"""Keeping what libraries print off the terminal, and in a log."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from upath import UPath

from pipeline.errors import UserError
from pipeline.run.background import repeating
from pipeline.storage import is_local, make_folder
from pipeline.temporary import temporary_folder

UPLOAD_SECONDS = 60


@contextmanager
def output_to(log: UPath) -> Iterator[None]:
    """Appends to `log` what is printed here or in a worker."""
    try:
        make_folder(log.parent)
    except OSError as error:
        raise UserError(f"Cannot write to {log.parent.parent}: {error}") from error
    with _local_copy(log) as local, local.open("a", buffering=1, encoding="utf-8") as stream:
        terminal = os.dup(2)
        os.dup2(stream.fileno(), 2)
        try:
            # In a notebook, neither stream leads to its descriptor.
            with redirect_stdout(sys.__stderr__), redirect_stderr(sys.__stderr__):
                yield
        finally:
            # The log may be on a disk that is full, which must not hide the error that says so.
            with suppress(OSError):
                sys.__stderr__.flush()  # type: ignore[union-attr]
            os.dup2(terminal, 2)
            os.close(terminal)


@contextmanager
def _local_copy(log: UPath) -> Iterator[Path]:
    """A remote log is uploaded from time to time, so that a job that is killed leaves most of it."""
    if is_local(log):
        yield Path(log.path)
        return
    with temporary_folder() as folder:
        local = Path(folder, log.name)
        local.write_bytes(log.read_bytes() if log.exists() else b"")
        with repeating(lambda: _upload(local, log), UPLOAD_SECONDS):
            yield local


def _upload(local: Path, log: UPath) -> None:
    make_folder(log.parent)
    log.write_bytes(local.read_bytes())
