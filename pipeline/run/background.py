"""Work that goes on beside a job."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress


@contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Every so often, and once more at the end. If storage is away, the job's own writes will say so."""
    is_over = threading.Event()

    def repeat() -> None:
        while True:
            is_last = is_over.wait(seconds)
            with suppress(Exception):
                action()
            if is_last:
                return

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def in_background[Result](action: Callable[[], Result]) -> Future[Result]:
    """On a daemon thread, which Ctrl-C need not wait for."""
    future = Future[Result]()

    def resolve() -> None:
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve, daemon=True).start()
    return future
