"""The connection to Ray: a cluster to join, or a private one inside this job."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from upath import UPath

from pipeline.errors import UserError
from pipeline.run.logs import output_to
from pipeline.run.signals import keeping_the_handler
from pipeline.run.terminal import Terminal
from pipeline.runtime.embedded import embedded_ray
from pipeline.runtime.kept import is_kept, kept_ray, was_kept
from pipeline.settings.fit import ClusterSettings

# Unless the user has set it. It lists each trainer on the dashboard's Train page.
JOINED_DEFAULTS = {"RAY_TRAIN_ENABLE_STATE_TRACKING": "1"}


class Cluster:
    """Connects on first use, so that a job with nothing left to do never starts Ray."""

    def __init__(
        self, settings: ClusterSettings, logs: UPath, setting: str = "run.dir", keeps_ray: bool = False
    ) -> None:
        """`logs` lies in the folder that `setting` names. With `keeps_ray`, an embedded Ray outlasts the job."""
        self._logs, self._setting, self._keeps_ray = logs, setting, keeps_ray
        self._resources, self._is_connected = ExitStack(), False
        self._stop: Callable[[], object] = lambda: None
        # A Ray job finds its cluster in RAY_ADDRESS.
        self._address = settings.address or os.environ.get("RAY_ADDRESS") or None
        self._was_running = "ray" in sys.modules and sys.modules["ray"].is_initialized() and not is_kept()
        # Only such a cluster can gain or lose nodes.
        self.is_joined = self._address not in (None, "local")
        self.is_embedded = not (self._was_running or self.is_joined)
        self._minutes, self._terminal = settings.wait_minutes, Terminal()

    def release(self) -> None:
        """The job needs Ray no more."""
        self._stop()

    def close(self) -> None:
        self._resources.close()

    def own_cpus(self) -> int:
        """Those that no other job can want."""
        self.connect()
        return int(sys.modules["ray"].cluster_resources()["CPU"]) if self.is_embedded else 0

    def map[Result](self, items: Iterable[Any], function: Callable[..., Result], *shared: Any) -> Iterator[Result]:
        self.connect()
        from pipeline.runtime import tasks

        return tasks.results(items, function, shared, self._watch_cpus())

    def total(self, items: Sequence[Any], function: Callable[..., int], *shared: Any) -> int:
        self.connect()
        from pipeline.runtime import tasks

        return tasks.total(items, function, shared, self._watch_cpus())

    def _watch_cpus(self) -> Callable[[], None]:
        """What is called while tasks are awaited."""
        from pipeline.runtime.waiting import Wait

        wait = Wait(1, "task", {"CPU": 1}, self._minutes, self._terminal.say)
        return lambda: wait.check(wait.has_room() and time.monotonic())

    def connect(self, for_tasks: bool = True) -> None:
        if self._is_connected:
            return
        if self.is_joined and not self._was_running and was_kept():
            # Ray reads its settings once.
            raise UserError("This process has run a private Ray, and so cannot join a cluster. Start another.")
        self._is_connected = True
        if self._keeps_ray or not self._was_running:
            self._resources.enter_context(output_to(self._logs / "ray.log"))
        if self._was_running:
            return
        with keeping_the_handler():
            if self.is_embedded and (self._keeps_ray or is_kept()):
                self._resources.enter_context(kept_ray())
            elif self.is_embedded:
                self._stop = self._resources.enter_context(embedded_ray(for_tasks))
            else:
                self._resources.enter_context(_joined_ray(self._address))
        if self.is_joined:
            from pipeline.runtime.nodes import require_shared

            require_shared(self._logs, self._setting)


@contextmanager
def _joined_ray(address: str | None) -> Iterator[None]:
    import ray

    try:
        ray.init(address=address)
    except (ConnectionError, ValueError) as error:
        raise UserError(f"Cannot join Ray at cluster.address={address}: {error}") from error
    try:
        with patch.dict(os.environ, JOINED_DEFAULTS | dict(os.environ)):
            yield
    finally:
        ray.shutdown()
