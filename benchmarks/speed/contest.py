"""Running ours and the peers in turns, and printing the medians as a Markdown table."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import get_context
from statistics import median
from typing import Any, Literal
from unittest.mock import patch

import psutil

from pipeline.settings.plan import GB
from pipeline.training.allocator import TUNABLES, keep_freed_memory

OURS = "afnplus"
HEADER = "| Case | afnplus | Peer | The peer's | Ratio | By round | Peak GB, ours / peer's |\n" + "|---" * 7 + "|"
# A cost for each of its cases. Less is better.
type Side = Callable[[], Mapping[str, float]]


@dataclass(frozen=True)
class Contest:
    """Each case of a peer's is held against ours of the same name."""

    ours: Side
    peers: Mapping[str, Side]
    # For rows/s, the costs are seconds per row.
    unit: Literal["rows/s", "s", "GB"] = "rows/s"

    def run(self, rounds: int) -> Iterator[str]:
        sides = {OURS: self.ours, **self.peers}
        costs: dict[str, list[Mapping[str, float]]] = {name: [] for name in sides}
        peaks: dict[str, list[int]] = {name: [0] for name in sides}
        for _ in range(rounds):
            for name, side in sides.items():
                with _watching_memory(peaks[name]):
                    costs[name].append(side())
        for peer in self.peers:
            memory = f"{max(peaks[OURS]) / GB:.1f} / {max(peaks[peer]) / GB:.1f}"
            for case in costs[peer][0]:
                ours, theirs = ([one[case] for one in costs[name]] for name in (OURS, peer))
                ratios = sorted(other / own for own, other in zip(ours, theirs, strict=True))
                figures = self._shown(median(ours)), peer, self._shown(median(theirs))
                ratio, spread = f"{median(theirs) / median(ours):.2f}", f"{ratios[0]:.2f} to {ratios[-1]:.2f}"
                yield f"| {' | '.join([case, *figures, ratio, spread, memory])} |"
                # The cases of a side share its processes, and so their peak.
                memory = ""

    def _shown(self, cost: float) -> str:
        if self.unit == "rows/s":
            return f"{1 / cost:,.0f} rows/s"
        if cost >= 999.5:
            return f"{cost:,.0f} {self.unit}"
        return f"{cost * 1000:.3g} ms" if self.unit == "s" and cost < 0.9995 else f"{cost:.3g} {self.unit}"


def apart(function: Callable[..., Mapping[str, float]], *arguments: Any, as_worker: bool = False) -> Side:
    """In a fresh process; `as_worker` gives it the allocator settings of our training workers."""

    def side() -> Mapping[str, float]:
        with (
            patch.dict(os.environ, {"GLIBC_TUNABLES": TUNABLES} if as_worker else {}),
            ProcessPoolExecutor(1, get_context("spawn"), keep_freed_memory if as_worker else None) as pool,
        ):
            return pool.submit(function, *arguments).result()

    return side


def seconds_of(action: Callable[[], object], budget: float = 1.0) -> float:
    """The median of the calls that fit in `budget` seconds, after one to warm up."""
    action()
    seconds: list[float] = []
    while sum(seconds) < budget:
        started = time.perf_counter()
        action()
        seconds.append(time.perf_counter() - started)
    return median(seconds)


@contextmanager
def _watching_memory(samples: list[int]) -> Iterator[None]:
    """All child processes' resident memory, without mapped files and shared memory."""
    is_over = threading.Event()

    def watch() -> None:
        while not is_over.wait(0.5):
            with suppress(psutil.Error):
                sizes = [child.memory_info() for child in psutil.Process().children(recursive=True)]
                samples.append(sum(size.rss - size.shared for size in sizes))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()
