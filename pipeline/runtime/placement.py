"""How many towers train at once, and what each worker and each scoring task gets of the CPUs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from pipeline.errors import UserError
from pipeline.settings.fit import ClusterSettings

# One step's operations gain little from more.
MAX_THREADS = 16
# Keeps readers off nodes without CPUs. Each worker leaves as much, which must never add up to room for another worker.
READER_CPUS = 0.01


@dataclass(frozen=True)
class Placement:
    towers_at_once: int
    # Zero to share the CPUs, where there are more workers than those and no more can come.
    cpus_per_worker: int

    @property
    def threads(self) -> int:
        return max(self.cpus_per_worker, 1)

    @property
    def worker_cpus(self) -> float:
        """What a worker reserves. It leaves room for a reader, and Ray refuses one that reserves nothing."""
        return max(self.cpus_per_worker - READER_CPUS, 0.01)


def require_gpus(settings: ClusterSettings, available: float) -> None:
    if settings.gpus and available < settings.workers:
        raise UserError(
            f"cluster.gpus=true needs a GPU for each of cluster.workers={settings.workers}, "
            f"and there are {available:g}."
        )


def place(
    settings: ClusterSettings,
    towers: int,
    nodes: Sequence[Mapping[str, float]],
    busy: float = 0,
    may_grow: bool = False,
) -> Placement:
    """`nodes` lists each node's resources, and other work holds `busy` CPUs somewhere among them."""
    if not may_grow:
        require_gpus(settings, sum(node.get("GPU", 0) for node in nodes))

    def room(cpus: int) -> int:
        """For how many workers of that many CPUs, wherever the busy ones are."""
        sizes = [divmod(int(node.get("CPU", 0)), cpus) for node in nodes]
        # What other work may take before each place is lost: first a node's spare CPUs, and then a worker's.
        slack = sorted(cpus if place else spare for places, spare in sizes for place in range(places))
        by_gpu = (min(places, node.get("GPU", 0)) for (places, _), node in zip(sizes, nodes, strict=True))
        return int(min(sum(taken >= busy for taken in accumulate(slack)), sum(by_gpu) if settings.gpus else math.inf))

    least = settings.cpus or 1
    at_once = max(min(room(least) // settings.workers, towers), 1) if settings.side_by_side else 1
    choices = range(least, least + 1 if settings.gpus or settings.cpus else MAX_THREADS + 1)
    fitting = (cpus for cpus in choices if room(cpus) >= at_once * settings.workers)
    return Placement(at_once, 0 if settings.cpus == 0 else max(fitting, default=least if may_grow else 0))


def fits(nodes: Sequence[Mapping[str, float]], count: int, each: Mapping[str, float]) -> bool:
    return sum(min(node.get(name, 0) // amount for name, amount in each.items()) for node in nodes) >= count


def task_threads(tasks: int, own_cpus: int) -> list[int]:
    """One for each task, except that the last ones share out the CPUs that would stay idle beside them."""
    last = tasks % own_cpus if own_cpus else 0
    return [1] * (tasks - last) + [min(own_cpus // last, MAX_THREADS) for _ in range(last)]
