"""Waiting for a joined cluster to have room, aloud and not for ever."""

from collections.abc import Callable, Mapping
from time import monotonic

from pipeline.errors import Unavailable
from pipeline.runtime.nodes import alive
from pipeline.runtime.placement import fits

# Of silence, before the job says that it waits: if the nodes are too few, and if they may only be slow or busy.
LACKING_SECONDS, SLOW_SECONDS = 10, 120


class Wait:
    """For `count` of something, such as workers, that need `each`."""

    def __init__(
        self, count: int, noun: str, each: Mapping[str, float], minutes: float, say: Callable[[str], None]
    ) -> None:
        self._count, self._each, self._minutes, self._say = count, each, minutes, say
        needs = " and ".join(f"{round(amount) or amount:g} {name}" for name, amount in each.items())
        self._wanted = f"{count} {noun}{'s' * (count > 1)} of {needs}"
        self._sign, self._since, self._is_said = object(), monotonic(), False

    def has_room(self) -> bool:
        return fits(alive(), self._count, self._each)

    def check(self, sign_of_life: object) -> None:
        """To be called often, with something that changes while the work goes on."""
        if sign_of_life != self._sign:
            self._sign, self._since, self._is_said = sign_of_life, monotonic(), False
        silence = monotonic() - self._since
        if silence < LACKING_SECONDS or (silence < SLOW_SECONDS and self.has_room()):
            return
        totals = " and ".join(f"{sum(node.get(name, 0) for node in alive()):g} {name}" for name in self._each)
        state = f"room for {self._wanted}, where the cluster has {totals} in all"
        if not self._is_said:
            self._say(f"Waiting up to {self._minutes:g} minutes (cluster.wait_minutes) for {state}.")
            self._is_said = True
        if silence > 60 * self._minutes:
            raise Unavailable(f"Gave up waiting for {state}. Once there is, the same command resumes.")
