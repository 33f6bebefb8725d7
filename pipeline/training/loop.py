"""Epochs, validation, early stopping and final scores for one tower, as each worker runs them."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from upath import UPath

from pipeline.data.logits import write_logits
from pipeline.data.rows import Rows
from pipeline.data.shards import Piece, even_bounds, scoring_rounds, training_pieces
from pipeline.data.splits import HELD_OUT
from pipeline.errors import UserError
from pipeline.metrics import Metrics
from pipeline.training import checkpoints
from pipeline.training.averaging import WeightAverage
from pipeline.training.batches import RowStream
from pipeline.training.engine import Engine
from pipeline.training.progress import Epoch, Progress
from pipeline.training.recipe import Recipe
from pipeline.training.sharding import gathered

# Streams the rows of the given pieces, in order.
Source = Callable[[Sequence[Piece]], Iterator[Rows]]

SCORING_ROWS = 2048
# Each worker's last training rows, from which BatchNorm's statistics are estimated.
STATISTICS_ROWS = 8192
REPORT_SECONDS = 2.0


class TowerLoop:
    def __init__(self, recipe: Recipe, source: Source, folder: UPath, device: torch.device) -> None:
        self.recipe, self.source = recipe, source
        self.rank, self.workers = dist.get_rank(), dist.get_world_size()
        self.engine = Engine(recipe, device)
        self.progress = Progress.read(folder)

    def run(self) -> None:
        """Trains on from the last finished epoch, then scores the held-out rows with the best one."""
        self._train()
        checkpoints.load(self.engine.weights(), self.progress.weights(self.progress.best.number))
        stream = self._stream([piece for split in HELD_OUT for piece in self._scoring_pieces(split)])
        for split in HELD_OUT:
            for piece, rows, logits in self._score(split, stream):
                write_logits(self.progress.folder, piece.split, piece.shard, rows.row, logits)

    def _train(self) -> None:
        settings, progress = self.recipe.train, self.progress
        epochs = range(len(progress.finished) + 1, settings.epochs + 1)
        average = self._resume()
        # One stream for all epochs, so that reading runs ahead across their ends.
        stream = self._stream(
            [piece for epoch in epochs for piece in self._training_pieces(epoch) + self._scoring_pieces("valid")]
        )
        for number in epochs:
            if progress.has_stalled(settings.patience):
                break
            epoch, recent = self._train_epoch(number, stream, average)
            with average.swapped_in() if average else nullcontext():
                self._estimate_statistics(recent)
                epoch = replace(epoch, valid=self._validate(stream))
                checkpoints.save(self.engine.weights(), progress.weights(number))
            checkpoints.save(self.engine.state(), progress.state(number))
            progress.finished.append(epoch)
            if self.rank == 0:
                progress.running = None
                progress.write()
                progress.prune()
            dist.barrier()

    def _resume(self) -> WeightAverage | None:
        last = len(self.progress.finished)
        if last:
            checkpoints.load(self.engine.weights(), self.progress.weights(last))
        average = None
        if self.recipe.train.average_weights:
            average = WeightAverage(self.engine.local_weights(), last * self.recipe.steps, self.engine.empty_caches)
        if last:
            checkpoints.load(self.engine.state(), self.progress.state(last))
        return average

    def _train_epoch(self, number: int, stream: RowStream, average: WeightAverage | None) -> tuple[Epoch, Rows]:
        recipe = self.recipe
        # Dropout's draws depend on the epoch alone, so a resumed run repeats an unbroken one.
        torch.manual_seed(np.random.SeedSequence([recipe.seed, number, self.rank]).generate_state(1).item())
        bounds = even_bounds(sum(map(len, self._training_pieces(number))), recipe.steps)
        size = math.ceil(recipe.rows / self.workers / recipe.steps)
        recent: deque[Rows] = deque(maxlen=math.ceil(STATISTICS_ROWS / size))

        def batches() -> Iterator[Rows]:
            for start, stop in pairwise(bounds):
                recent.append(stream.take(stop - start))
                yield recent[-1]

        total = torch.zeros((), dtype=torch.float64, device=self.engine.device)
        started = reported = time.perf_counter()
        for step, logloss in enumerate(self.engine.train(batches(), size), 1):
            total += logloss
            if average:
                average.after_step((number - 1) * recipe.steps + step, number * recipe.steps)
            if self.rank == 0 and time.perf_counter() - reported > REPORT_SECONDS:
                rows = recipe.rows * step // recipe.steps
                self.progress.running = _epoch(number, rows, started, total.item() / max(bounds[step], 1))
                self.progress.write()
                reported = time.perf_counter()
        dist.all_reduce(total)
        epoch = _epoch(number, recipe.rows, started, total.item() / recipe.rows)
        return epoch, Rows.concatenate([rows for rows in recent if len(rows)] or [recent[0]])

    def _estimate_statistics(self, recent: Rows) -> None:
        sample = recent[-STATISTICS_ROWS:]
        bounds = even_bounds(len(sample), STATISTICS_ROWS // SCORING_ROWS if len(sample) > SCORING_ROWS else 1)
        batches = [sample[start:stop] for start, stop in pairwise(bounds)]
        # Every worker must take the same number of batches.
        batches += [sample[:0]] * (STATISTICS_ROWS // SCORING_ROWS - len(batches))
        self.engine.estimate_statistics(batches, SCORING_ROWS)

    def _validate(self, stream: RowStream) -> dict[str, float]:
        mine, merged = Metrics(), Metrics()
        for _, rows, logits in self._score("valid", stream):
            mine.add(logits, rows.label, rows.weights)
        for metrics in gathered(mine):
            merged.merge(metrics)
        _require_finite(merged.loss)
        return merged.result()

    def _score(self, split: str, stream: RowStream) -> Iterator[tuple[Piece, Rows, NDArray]]:
        """Each of this worker's shards once. It runs empty batches while others still have rows."""
        for piece, largest in scoring_rounds(split, self.recipe.shards[split], self.rank, self.workers):
            rows = stream.take(len(piece) if piece else 0)
            batches = (rows[start : start + SCORING_ROWS] for start in range(0, largest, SCORING_ROWS))
            logits = torch.cat(list(self.engine.score(batches, SCORING_ROWS)))
            if piece:
                yield piece, rows, logits.cpu().numpy()

    def _training_pieces(self, epoch: int) -> list[Piece]:
        return training_pieces(self.recipe.shards["train"], self.recipe.seed, epoch, self.rank, self.workers)

    def _scoring_pieces(self, split: str) -> list[Piece]:
        rounds = scoring_rounds(split, self.recipe.shards[split], self.rank, self.workers)
        return [piece for piece, _ in rounds if piece]

    def _stream(self, pieces: Sequence[Piece]) -> RowStream:
        return RowStream(self.source(pieces), Rows.empty(self.recipe.single_fields, self.recipe.list_fields))


def _epoch(number: int, rows: int, started: float, loss: float) -> Epoch:
    _require_finite(loss)
    return Epoch(number, rows, rows / (time.perf_counter() - started), loss)


def _require_finite(loss: float) -> None:
    if not math.isfinite(loss):
        raise UserError("The loss is no longer finite. Lower train.learning_rate or train.table_learning_rate.")
