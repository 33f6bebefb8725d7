"""Saving a tower's whole state, at the end of an epoch or within one, and going on from it."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray

from pipeline.dataset.splits import CATCH_UP
from pipeline.errors import UserError
from pipeline.training import checkpoints, new_ids, warm_start
from pipeline.training.allocator import release_freed_memory
from pipeline.training.averaging import WeightAverage
from pipeline.training.engine import Engine
from pipeline.training.position import Position
from pipeline.training.progress import Epoch, Progress
from pipeline.training.recipe import Recipe


def require_finite(value: float) -> None:
    if not math.isfinite(value):
        raise UserError("The loss is no longer finite. Lower train.learning_rate or train.table_learning_rate.")


class Recovery:
    """Brings the engine to the newest checkpoint, or to where training starts. Every method is collective."""

    def __init__(self, engine: Engine, recipe: Recipe, progress: Progress, new_rows: Mapping[int, NDArray]) -> None:
        self._engine, self._progress = engine, progress
        position, epochs = progress.position, len(progress.finished)
        name = progress.newest
        if name:
            checkpoints.load(engine.weights(), progress.weights(name))
        elif recipe.prepared.warm_start:
            warm_start.load(engine, recipe.prepared.warm_start, recipe.name, recipe.batch_rows)
            new_ids.start_rows(engine, new_rows)
        self.start_average(recipe, position.averaged_at if position else epochs * recipe.steps)
        if name:
            checkpoints.load(engine.state(), progress.state(name))

    def start_average(self, recipe: Recipe, step: int) -> None:
        # An earlier one makes room first.
        self.average: WeightAverage | None = None
        release_freed_memory()
        if recipe.train.average_weights:
            engine = self._engine
            self.average = WeightAverage(engine.local_weights(), step, recipe.average_power, engine.empty_caches)

    def averaged(self) -> AbstractContextManager[None]:
        return self.average.swapped_in() if self.average else nullcontext()

    def restore_draws(self) -> None:
        """Dropout goes on within an epoch as if it had never stopped, given the same workers and kind of device."""
        position, draws = self._progress.position, self._draws()
        if position and position.workers == dist.get_world_size():
            checkpoint = checkpoints.open_checkpoint(self._progress.state(self._progress.newest))
            if all(checkpoint.shapes[key] == state.shape for key, state in draws.items()):
                checkpoint.load(draws)
                self._generator().set_state(*draws.values())

    def make_room(self) -> None:
        """So that no more than two checkpoints are ever on disk."""
        if self._progress.earlier:
            self._progress.earlier = None
            self._record()

    def save_weights(self, name: int | str) -> None:
        self._require_finite_weights()
        self.make_room()
        self._write_weights(name)

    def _write_weights(self, name: int | str) -> None:
        checkpoints.save(self._engine.weights(), self._progress.weights(name))

    def save_caught_up(self) -> None:
        """It is never resumed from: a catch-up that is cut short begins again."""
        self.save_weights(CATCH_UP)
        checkpoints.save(self._engine.optimizers(), self._progress.state(CATCH_UP))

    def finish_epoch(self, epoch: Epoch) -> None:
        """Its weights are saved already."""
        self._progress.remember_newest()
        self._progress.finished.append(epoch)
        self._progress.position = self._progress.running = None
        self._commit()

    def save_position(self, position: Position) -> None:
        self.make_room()
        self._progress.remember_newest()
        self._progress.position = replace(position, averaged_at=self.average.step if self.average else 0)
        with self.averaged():
            self._require_finite_weights()
            self._write_weights(self._progress.newest)
        self._commit()

    def _commit(self) -> None:
        """A checkpoint counts once the record names it."""
        self._require_finite_weights()
        checkpoints.save(self._engine.state() | self._draws(), self._progress.state(self._progress.newest))
        self._record()

    def _record(self) -> None:
        if dist.get_rank() == 0:
            self._progress.write()
            self._progress.prune()
        dist.barrier()

    def _require_finite_weights(self) -> None:
        self._engine.empty_caches()
        tensors = [*self._engine.local_weights(), *self._engine.tower.buffers()]
        # The extremes show any NaN or infinity, and take no memory to find.
        extremes = [extreme.item() for tensor in tensors if tensor.numel() for extreme in tensor.detach().aminmax()]
        total = torch.tensor(0.0 * sum(extremes), device=self._engine.device)
        dist.all_reduce(total)
        require_finite(total.item())

    def _draws(self) -> dict[str, Any]:
        return {f"draws{dist.get_rank()}": self._generator().get_state()}

    def _generator(self) -> torch.Generator:
        device = self._engine.device
        return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
