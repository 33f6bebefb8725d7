"""A running average of the weights, which is what gets validated and exported."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

# An update reads whole tables, so it comes once for each 1% of the steps up to the next validation.
UPDATES_PER_RUN = 100
# Bounds the extra memory that an update or a swap takes.
CHUNK_ELEMENTS = 2**24


class WeightAverage:
    """Kept in host memory, so that it takes no room from tables on a GPU."""

    def __init__(self, weights: Sequence[Tensor], step: int, power: float, settle: Callable[[], None]) -> None:
        """Starts from the weights as they are now, counted as the average of `step` steps.

        Step t weighs about t ** (power - 1), so the average spans the same last share of a run of any length.
        `settle` is called before the weights are next read or written.
        """
        self._power, self._settle = power, settle
        self._live = [
            chunk
            for tensor in weights
            if tensor.numel()
            for chunk in tensor.detach().split(max(CHUNK_ELEMENTS // tensor[0].numel(), 1))
        ]
        self._average = [chunk.to("cpu", copy=True) for chunk in self._live]
        self.step = step

    def after_step(self, step: int, needed_at: int) -> None:
        if step == needed_at or step - self.step >= needed_at // UPDATES_PER_RUN:
            self._update(step)

    def _update(self, step: int) -> None:
        self._settle()
        for average, live in zip(self._average, self._live, strict=True):
            average.lerp_(live.cpu(), 1 - (self.step / step) ** self._power)
        self.step = step

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        self.swap()
        yield
        self.swap()

    def swap(self) -> None:
        self._settle()
        # One buffer for all, since the allocator would keep one for each.
        spare = torch.empty(max(map(Tensor.numel, self._average), default=0))
        for average, live in zip(self._average, self._live, strict=True):
            held = spare[: live.numel()].view(live.shape).copy_(live)
            live.copy_(average)
            average.copy_(held)
