"""An embedded Ray that outlasts a job, so that a script's next call starts at once."""

import atexit
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from unittest.mock import patch

from pipeline.runtime.embedded import embedded_ray
from pipeline.runtime.standby import end_job


@dataclass(frozen=True)
class _Kept:
    resources: ExitStack
    # Of the environment, which has them only during a job.
    variables: dict[str, str]
    node: str


_kept: list[_Kept] = []


def is_kept() -> bool:
    """The script may have stopped it, and started a Ray of its own."""
    ray = sys.modules.get("ray")
    return bool(_kept and ray and ray.is_initialized() and ray.get_runtime_context().get_node_id() == _kept[0].node)


def was_kept() -> bool:
    return bool(_kept)


@contextmanager
def kept_ray() -> Iterator[None]:
    if not is_kept():
        stop_kept_ray()
        with patch.dict(os.environ):
            before, resources = dict(os.environ), ExitStack()
            # Its workers' lines would go on arriving after the job.
            resources.enter_context(embedded_ray(prints_logs=False))
            node = sys.modules["ray"].get_runtime_context().get_node_id()
            _kept.append(_Kept(resources, dict(os.environ.items() - before.items()), node))
        # After Ray's own handler, and so to run before it.
        atexit.register(stop_kept_ray)
    with patch.dict(os.environ, _kept[0].variables):
        try:
            yield
        finally:
            end_job()


def stop_kept_ray() -> None:
    while _kept:
        with patch.dict(os.environ):
            _kept.pop().resources.close()
