"""Embedded Ray's trainers, which start before their towers are known and stay for the next job's.

Starting one takes longer than a small job trains.
"""

import threading
import uuid
from collections.abc import Callable, Hashable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.run.background import in_background
from pipeline.runtime.orders import LOOK_SECONDS, Orders

if TYPE_CHECKING:
    from pipeline.runtime.groups import WorkerGroup

IDLE_SECONDS, LEAVING_SECONDS = 600, 5


@dataclass(eq=False)
class _Trainer:
    kind: Hashable
    orders: Orders
    run: Future[None]
    timer: threading.Timer | None = None


_idle: list[_Trainer] = []
_running: list[_Trainer] = []
_lock = threading.RLock()


@dataclass(frozen=True)
class Standby:
    folder: Path
    # What a trainer keeps from its start, and so must be alike for its next group.
    kind: Hashable
    run: Callable[[Orders], None]

    def start(self) -> None:
        """Unless one is waiting."""
        _put_back(self._take())

    def train(self, group: WorkerGroup, may_stay: Callable[[], bool]) -> None:
        trainer = self._take()
        number = trainer.orders.give(group)
        while not trainer.orders.is_done(number):
            if wait([trainer.run], LOOK_SECONDS).done:
                raise trainer.run.exception() or RuntimeError("The trainer ended before its towers were trained.")
        _put_back(trainer) if may_stay() else trainer.orders.dismiss()

    def _take(self) -> _Trainer:
        with _lock:
            for trainer in _idle.copy():
                if trainer.kind != self.kind or trainer.orders.folder.parent != self.folder or trainer.run.done():
                    _dismiss(trainer)
            if _idle:
                return _leave_idle(_idle[0])
            (orders := Orders(self.folder / uuid.uuid4().hex)).folder.mkdir()
            _running.append(_Trainer(self.kind, orders, in_background(lambda: self.run(orders))))
            return _running[-1]


def _put_back(trainer: _Trainer) -> None:
    with _lock:
        trainer.timer = threading.Timer(IDLE_SECONDS, _dismiss, [trainer])
        trainer.timer.daemon = True
        trainer.timer.start()
        _idle.append(trainer)


def _leave_idle(trainer: _Trainer) -> _Trainer:
    _idle.remove(trainer)
    if trainer.timer:
        trainer.timer.cancel()
    return trainer


def _dismiss(trainer: _Trainer) -> None:
    with _lock:
        if trainer in _idle:
            _leave_idle(trainer).orders.dismiss()


def dismiss_all() -> None:
    """Before Ray stops. Those that have trained end at once; one that is still starting is not waited for."""
    with _lock:
        for trainer in _idle.copy():
            _dismiss(trainer)
        leaving = [one.run for one in _running if one.orders.is_done(0) and not one.orders.current()]
        _running.clear()
    wait(leaving, LEAVING_SECONDS)
