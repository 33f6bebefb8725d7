"""SIGTERM, which is how Kubernetes preempts. It stops a job as Ctrl-C does, but after a checkpoint."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

TERMINATED = threading.Event()


def stop_on_sigterm() -> None:
    # Ray's handler in C++ would take the signal, and leave it fatal once Ray has shut down.
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")
    signal.signal(signal.SIGTERM, _stop)


@contextmanager
def keeping_the_handler() -> Iterator[None]:
    """`ray.init` sets its own."""
    is_ours = signal.getsignal(signal.SIGTERM) is _stop
    try:
        yield
    except SystemExit as error:
        if is_ours and error.code == signal.SIGTERM:
            _stop()
        raise
    if is_ours:
        stop_on_sigterm()


def _stop(*_: object) -> None:
    TERMINATED.set()
    # Of all exceptions, Ray's blocking calls pass this one on.
    raise KeyboardInterrupt
