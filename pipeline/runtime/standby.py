"""Embedded Ray's trainers, which start before their towers are known and stay for the next job's.

Starting one takes longer than a small job trains.
"""

import threading
import time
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

IDLE_SECONDS, SUBMITTING_SECONDS, LEAVING_SECONDS = 600, 30, 5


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

    def train(self, group: WorkerGroup, may_stay: bool) -> None:
        trainer = self._take()
        number = trainer.orders.give(group)
        while not trainer.orders.is_done(number):
            if not wait([trainer.run], LOOK_SECONDS).done:
                continue
            if trainer.orders.was("abandoned"):
                return self.train(group, may_stay)
            raise trainer.run.exception() or RuntimeError("The trainer ended before its towers were trained.")
        return _put_back(trainer) if may_stay else trainer.orders.mark("dismissed")

    def _take(self) -> _Trainer:
        with _lock:
            for trainer in _idle.copy():
                is_alike = (trainer.kind, trainer.orders.folder.parent) == (self.kind, self.folder)
                if not is_alike or trainer.orders.was("dismissed") or trainer.run.done():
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
            _leave_idle(trainer).orders.mark("dismissed")


def end_job() -> None:
    """Dismisses those that were started in vain, and waits until Ray may be stopped.

    A thread that calls Ray as it stops would end the process, or start another Ray.
    """
    with _lock:
        for trainer in _idle.copy():
            if not trainer.orders.is_done(0):
                _dismiss(trainer)
        _running[:] = running = [trainer for trainer in _running if not trainer.run.done()]
    deadline = time.monotonic() + SUBMITTING_SECONDS
    for trainer in running:
        while not (trainer.orders.was("submitted") or trainer.run.done()) and time.monotonic() < deadline:
            time.sleep(LOOK_SECONDS)


def dismiss_all() -> None:
    """Before Ray stops. Those that have trained end at once; one whose workers are starting is not waited for."""
    end_job()
    with _lock:
        for trainer in _idle.copy():
            _dismiss(trainer)
        leaving = [one.run for one in _running if one.orders.is_done(0) and not one.orders.current()]
        _running.clear()
    wait(leaving, LEAVING_SECONDS)
