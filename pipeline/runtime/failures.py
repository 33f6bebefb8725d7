"""What happens when a worker fails."""

import re
from typing import Any

from ray.train import UserCallback

from pipeline.errors import FULL_DISK, UserError, storage_failure
from pipeline.runtime.orders import OneOrder, Orders
from pipeline.storage import write_json


class Failures(UserCallback):
    """Runs in Ray Train's controller. It leaves the driver a file with the cause of each restart."""

    def __init__(self, orders: Orders | OneOrder) -> None:
        self._orders, self._count = orders, 0

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        errors = list(worker_exceptions.values())
        # An error here ends the run, and a restart would only repeat the mistake.
        for mistake in (error for error in errors if isinstance(error, UserError)):
            raise mistake
        for error in (error for error in errors if re.search(FULL_DISK, str(error))):
            raise storage_failure(error) or error
        # Another job would find it with fewer restarts left.
        self._orders.mark("dismissed")
        if not (group := self._orders.current()):
            self._orders.mark("abandoned")
            raise errors[0]
        # The others then fail too, for want of their peer.
        is_lost = any(type(error).__module__.startswith("ray.train") for error in errors)
        cause = f"{type(errors[0]).__name__}: {errors[0]}".splitlines()[0][:300]
        self._count += 1
        write_json(group.failures / f"{self._count:06}", "lost a worker" if is_lost else f"failed with {cause!r}")
