"""How a trainer comes by its groups of towers."""

import os
import pickle
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from pipeline.runtime.groups import WorkerGroup

LOOK_SECONDS = 0.05

# A dismissed trainer ends once it has no order open. An abandoned one lost a worker while it had none.
type Event = Literal["submitted", "dismissed", "abandoned"]


@dataclass(frozen=True)
class OneOrder:
    """On a shared cluster, a trainer is started for one group and ends with it."""

    group: WorkerGroup

    def __iter__(self) -> Iterator[WorkerGroup]:
        yield self.group

    def current(self) -> WorkerGroup:
        return self.group

    def finish(self) -> None:
        pass

    def mark(self, event: Event) -> None:
        pass


@dataclass(frozen=True)
class Orders:
    """Ray Train gives a running trainer no new arguments, so each group comes as a file in embedded Ray's folder.

    A worker that restarts finds the one that it had.
    """

    folder: Path
    driver: int = field(default_factory=os.getpid)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Arriving in the controller is the first sign that the driver's thread has made its calls to Ray."""
        vars(self).update(state)
        if os.getpid() != self.driver:
            self.mark("submitted")

    def __iter__(self) -> Iterator[WorkerGroup]:
        for number in count():
            while not self._order(number).exists():
                if self.was("dismissed"):
                    return
                time.sleep(LOOK_SECONDS)
            if not self.is_done(number):
                yield pickle.loads(self._order(number).read_bytes())

    def give(self, group: WorkerGroup) -> int:
        import ray.cloudpickle

        (self.folder / "partial").write_bytes(ray.cloudpickle.dumps(group))
        os.replace(self.folder / "partial", self._order(number := self._first_open()))
        return number

    def current(self) -> WorkerGroup | None:
        order = self._order(self._first_open())
        return pickle.loads(order.read_bytes()) if order.exists() else None

    def finish(self) -> None:
        (self.folder / f"done-{self._first_open()}").touch()

    def is_done(self, number: int) -> bool:
        return (self.folder / f"done-{number}").exists()

    def mark(self, event: Event) -> None:
        (self.folder / event).touch()

    def was(self, event: Event) -> bool:
        return (self.folder / event).exists()

    def _order(self, number: int) -> Path:
        return self.folder / f"order-{number}"

    def _first_open(self) -> int:
        return next(number for number in count() if not self.is_done(number))
