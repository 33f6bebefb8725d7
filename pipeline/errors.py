"""The error that a user can put right."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import cast

FULL_DISK = "No space left on device|Disk quota exceeded"
LOST_SERVER = "(Could not connect|Connection was closed|(Read|Connect) timeout).* endpoint.*"
LOST_SERVER += "|An error occurred while reading from response stream.*"


class UserError(Exception):
    """A mistake in settings or input. Its message is shown alone, without a traceback."""

    EXIT_CODE = 2


class Rejected(UserError):
    """A retrain that ran to its end, and whose model did not go live. To run it again would change nothing."""

    EXIT_CODE = 3


class Unavailable(UserError):
    """Storage or machines are lacking. Once they are back, the same command resumes."""

    EXIT_CODE = 1


class Damaged(UserError):
    """A stored file is not as it was written."""

    def __init__(
        self,
        path: object,
        problem: str = "is damaged",
        remedy: str = "Restore it from a copy, or delete it and run the job that wrote it again.",
    ) -> None:
        super().__init__(str(path), problem, remedy)
        self.path, self.problem = str(path), problem

    @property
    def finding(self) -> str:
        """Without the remedy, for a job that has one of its own."""
        return f"{self.path} {self.problem}"

    def __str__(self) -> str:
        return "{} {}. {}".format(*self.args)


class CellError(UserError):
    """A bad cell. Whoever knows where its column came from adds the file."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


@contextmanager
def remedied_by(remedy: str) -> Iterator[None]:
    """For damage that is found inside."""
    try:
        yield
    except Damaged as error:
        raise Damaged(error.path, error.problem, remedy) from error


def storage_failure(error: BaseException) -> Unavailable | None:
    """Ray, Arrow and the storage clients wrap these in many ways, and pass on their text."""
    found = re.search(f"{FULL_DISK}|{LOST_SERVER}", str(error))
    return (
        Unavailable(f"Storage failed: {found[0].rstrip('.')}. Once it is back, the same command resumes.")
        if found
        else None
    )


def without_credentials(text: str) -> str:
    """Hides what any URL in the text has for a password, or for the query that signs it."""
    # S3's secret keys may hold slashes. Elsewhere a colon may start a port, and Azure puts a container before an @.
    for user in (r"(s3a?://)[^\s/]*:\S*@", r"(://)[^\s/:]*:(?!\d+/)\S*@", r"(https?://)[^\s/]*@"):
        text = re.sub(user, r"\1***@", text)
    return re.sub(r"(?i)(://[^\s?]*\?)\S*(sig|signature|token|key|secret|password|credential)\w*=\S*", r"\1***", text)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that suggests the nearest known name; or nothing."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    near = get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.7)
    return f" Did you mean {by_folded[near[0]]!r}?" if near else ""


@contextmanager
def unwrapping_user_errors() -> Iterator[None]:
    """Ray wraps an error once for each process that it crosses."""
    try:
        yield
    except Exception as error:
        if mistake := _user_error_in(error):
            raise (UserError if type(mistake) is CellError else type(mistake))(*mistake.args) from error
        raise


def _user_error_in(error: BaseException | None) -> UserError | None:
    if error is None or type(error) in (UserError, CellError, Damaged, Unavailable):
        return cast(UserError | None, error)
    inner = getattr(error, "cause", None), getattr(error, "controller_failure", None), error.__cause__
    return next(filter(None, map(_user_error_in, inner)), None)
