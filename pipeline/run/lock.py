"""One job at a time in a folder. A job that was killed leaves no lock to clear by hand."""

import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, field

from upath import UPath

from pipeline.errors import UserError
from pipeline.run.background import repeating
from pipeline.storage import FENCES, create_json, is_local, names_in, read_json, remove, write_json

# On object storage a holder rewrites its lease this often; one that stands still this long is taken over.
BEAT_SECONDS, SILENCE_SECONDS = 3, 30
LOOKS = 3
LOCK, LEASES = ".lock", ".lease"


def locked(folder: UPath) -> AbstractContextManager[None]:
    return _file_lock(folder) if is_local(folder) else _lease(folder)


@contextmanager
def _file_lock(folder: UPath) -> Iterator[None]:
    # A POSIX lock, which NFS honours and no child process inherits.
    descriptor = os.open((folder / LOCK).path, os.O_CREAT | os.O_WRONLY, 0o666)
    try:
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError) as error:
            raise _taken(folder) from error
        yield
    finally:
        os.close(descriptor)


@dataclass
class _Lease:
    """Called, it raises unless it is still the folder's newest. Workers take it along."""

    path: UPath
    owner: str = field(default_factory=lambda: uuid.uuid4().hex)
    checked_at: float = 0

    def beat(self) -> list[str]:
        return [self.owner, uuid.uuid4().hex]

    def __call__(self) -> None:
        now = time.time()
        if abs(now - self.checked_at) < BEAT_SECONDS:
            return
        for _ in range(LOOKS):
            # On some servers it is gone for a moment while it is rewritten.
            with suppress(FileNotFoundError):
                if names_in(self.path.parent)[-1:] == [self.path.name] and read_json(self.path)[0] == self.owner:
                    self.checked_at = now
                    return
            time.sleep(BEAT_SECONDS / 10)
        raise UserError(
            f"Another job has taken {self.path.parent.parent} over while this one was silent, so this one stops."
        )


@contextmanager
def _lease(folder: UPath) -> Iterator[None]:
    leases = folder / LEASES
    held = names_in(leases)
    if held:
        _await_silence(leases / held[-1], folder)
    mine = _Lease(leases / f"{int(held[-1]) + 1 if held else 0:08}")
    try:
        create_json(mine.path, mine.beat())
    except FileExistsError as error:
        raise _taken(folder) from error
    # By then the last holder, should it wake, has to look again before it writes.
    time.sleep(BEAT_SECONDS if held else 0)
    FENCES.append(mine)
    try:
        with repeating(lambda: write_json(mine.path, mine.beat()), BEAT_SECONDS):
            yield
    finally:
        with suppress(Exception):
            remove(leases)
        FENCES.remove(mine)


def _await_silence(lease: UPath, folder: UPath) -> None:
    beats = set()
    for _ in range(SILENCE_SECONDS + 1):
        # It is gone when its holder has ended and, on some servers, for a moment while it is rewritten.
        with suppress(FileNotFoundError):
            beats.add(str(read_json(lease)))
        if len(beats) > 1:
            raise _taken(folder)
        time.sleep(1)


def _taken(folder: UPath) -> UserError:
    return UserError(f"Another job is running in {folder}. Wait for it to end.")
