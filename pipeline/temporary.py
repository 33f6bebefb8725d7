"""Folders on this machine's own disk, which a process holds by a lock that ends with it."""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, gettempdir

PREFIX = "afnplus-"
# Written under the lock, so that no folder is cleared before its owner has come to hold it.
MARK = ".held"


@contextmanager
def held(folder: Path, kind: int = fcntl.LOCK_SH) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, kind)
        if os.fstat(descriptor).st_uid != os.getuid():
            raise PermissionError(f"{folder} is another user's")
        (folder / MARK).touch()
        yield
    finally:
        os.close(descriptor)


def clear_abandoned(folders: Iterable[Path]) -> None:
    """Those that were held, and that no process holds now."""
    for folder in folders:
        with suppress(OSError):
            if (folder / MARK).is_file():
                with held(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(folder)


@contextmanager
def temporary_folder(parent: str | None = None) -> Iterator[str]:
    """It first clears those of jobs that were killed."""
    clear_abandoned(Path(parent or gettempdir()).glob(f"{PREFIX}*"))
    with TemporaryDirectory(prefix=PREFIX, dir=parent, ignore_cleanup_errors=True) as folder, held(Path(folder)):
        yield folder
