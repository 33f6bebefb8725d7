"""Epochs, validation, early stopping, final scores and the catch-up for one tower, as each worker runs them."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from upath import UPath

from pipeline.dataset.logits import write_logits
from pipeline.dataset.rows import Rows
from pipeline.dataset.shards import ShardSlice, even_bounds, scoring_rounds, training_slices
from pipeline.dataset.shuffled import SHUFFLED
from pipeline.dataset.splits import CATCH_UP, HELD_OUT, shuffled_order
from pipeline.objectives.task import TaskMetrics
from pipeline.training import checkpoints, new_ids
from pipeline.training.batches import GroupStream, RowStream
from pipeline.training.engine import Engine
from pipeline.training.importance import score_shuffled
from pipeline.training.means import Means
from pipeline.training.position import Position
from pipeline.training.progress import Epoch, Progress
from pipeline.training.recipe import Recipe
from pipeline.training.recovery import Recovery, require_finite
from pipeline.training.table_rows import TableRows

# Streams the rows of the given slices, in order.
type Source = Callable[[Sequence[ShardSlice]], Iterator[Rows]]

SCORING_ROWS = 2048
# Each worker's last training rows, from which BatchNorm's statistics are estimated.
STATISTICS_ROWS = 8192
REPORT_SECONDS = 2.0
# Workers compare losses and clocks this often. On a GPU, no other step waits for its result.
MEETING_STEPS = 16


class TowerLoop:
    def __init__(
        self,
        recipe: Recipe,
        table_rows: Callable[[Recipe], TableRows],
        source: Source,
        folder: UPath,
        device: torch.device,
    ) -> None:
        self.recipe, self.table_rows, self.source = recipe, table_rows, source
        self.rank, self.workers = dist.get_rank(), dist.get_world_size()
        self.engine = Engine(recipe, rows := table_rows(recipe), device)
        self.progress = Progress.read(folder)
        # All must have read it before the first writes it again.
        dist.barrier()
        self.recovery = Recovery(self.engine, recipe, self.progress, rows.new)
        self._saved_at = time.perf_counter()

    def run(
        self, report: Callable[[Epoch], object] = lambda _: None, wants_checkpoint: Callable[[], bool] = bool
    ) -> None:
        """Trains on from the newest checkpoint. The best epoch scores the held-out rows, and then learns them."""
        self._wants_checkpoint = wants_checkpoint
        self._train(report)
        self.recovery.make_room()
        checkpoints.load(self.engine.weights(), self.progress.weights(self.progress.best.number))
        prepared, catch_up = self.recipe.prepared, replace(self.recipe, split=CATCH_UP)
        before, after = (HELD_OUT[:1], HELD_OUT[1:]) if prepared.tests_last else (HELD_OUT, ())
        start = Position(1, catch_up.steps, [(0, catch_up.rows)], self.workers) if prepared.catches_up else None
        learned = [*self._training_slices(start, CATCH_UP), *self._earlier_slices()] if start else []
        shuffled = (
            [ShardSlice(SHUFFLED, prepared.shuffled.name, 0, prepared.shuffled.rows)] if prepared.shuffled else []
        )
        if (means := Means(self.engine, prepared)).is_needed:
            sampled = Position(1, -(-means.rows // (SCORING_ROWS * self.workers)), [(0, means.rows)], self.workers)
            batches = map(self._stream(self._training_slices(sampled)).take, sampled.batch_sizes(self.rank))
            means.centre(batches, SCORING_ROWS + prepared.largest_group)
        stream = self._stream([*self._scoring_slices(*before), *shuffled, *learned, *self._scoring_slices(*after)])
        self._write_logits(before, stream)
        sample = stream.take(sum(map(len, shuffled)))
        if shuffled and self.recipe.finds_importance:
            score_shuffled(self.engine, self.recipe, sample, self.progress.folder, SCORING_ROWS)
        if start:
            with means.kept(sample, SCORING_ROWS):
                self._catch_up(catch_up, start, stream)
        self._write_logits(after, stream)
        if means.is_needed and self.rank == 0:
            self.progress.shift = np.subtract(self.engine.offset, prepared.logit_offset).tolist()
            self.progress.write()

    def _write_logits(self, splits: Sequence[str], stream: RowStream) -> None:
        for split in splits:
            for part, rows, logits in self._score(split, stream):
                write_logits(self.progress.folder, part.split, part.shard, rows.row, logits)

    def _train(self, report: Callable[[Epoch], object]) -> None:
        recipe, progress = self.recipe, self.progress
        starts = list(map(self._start_of, range(len(progress.finished) + 1, recipe.epochs + 1)))
        # One stream for all epochs, so that reading runs ahead across their ends.
        stream = self._stream(
            [part for start in starts for part in self._training_slices(start) + self._scoring_slices("valid")]
        )
        for start in starts:
            if recipe.prepared.can_validate and progress.has_stalled(recipe.train.patience):
                break
            epoch, recent = self._train_epoch(recipe, start, stream)
            with self.recovery.averaged():
                self._estimate_statistics(recent)
                epoch = replace(epoch, valid=self._validate(stream))
                self.recovery.save_weights(epoch.number)
                epoch = replace(epoch, snapshot=self.engine.tower.snapshot())
            self.recovery.finish_epoch(epoch)
            report(epoch)
            self._saved_at = time.perf_counter()

    def _catch_up(self, recipe: Recipe, start: Position, stream: RowStream) -> None:
        """As a warm start on the held-out rows. The engine is left with the weights to export."""
        self.engine.follow(recipe, rows := self.table_rows(recipe))
        new_ids.start_rows(self.engine, rows.new)
        self.recovery.start_average(recipe, 0)
        _, recent = self._train_epoch(recipe, start, stream)
        if self.recovery.average:
            self.recovery.average.swap()
        # The held-out rows alone may be of a few users, or of one evening.
        earlier = self._with_unseen_ids(stream.take(sum(map(len, self._earlier_slices()))), start.epoch)
        share = recipe.rows / (recipe.rows + self.recipe.rows)
        mixed = Rows.concatenate([earlier, recent[-math.ceil(share * len(earlier) / (1 - share)) :]])
        self._estimate_statistics(mixed[shuffled_order(mixed.row, recipe.settings.seed)])
        self.recovery.save_caught_up()

    def _earlier_slices(self) -> list[ShardSlice]:
        """A sample of the training rows, which is this worker's alone."""
        rows = min(self.recipe.rows, STATISTICS_ROWS * self.workers)
        return self._training_slices(Position(1, 1, [(0, rows)], self.workers))

    def _with_unseen_ids(self, rows: Rows, epoch: int) -> Rows:
        recipe = self.recipe
        return new_ids.with_unseen_ids(rows, recipe.schema, recipe.train.unseen_rate, recipe.settings.seed, epoch)

    def _start_of(self, epoch: int) -> Position:
        saved = self.progress.position
        if saved and saved.epoch == epoch:
            return saved.for_workers(self.workers)
        return Position(epoch, self.recipe.steps, [(0, self.recipe.rows)], self.workers)

    def _train_epoch(self, recipe: Recipe, start: Position, stream: RowStream) -> tuple[Epoch, Rows]:
        average, size, is_recorded = self.recovery.average, start.largest_batch, recipe.split != CATCH_UP
        # Dropout's draws depend on the epoch alone, so a resumed run repeats an unbroken one.
        torch.manual_seed(
            np.random.SeedSequence([recipe.settings.seed, start.epoch, self.rank]).generate_state(1).item()
        )
        self.recovery.restore_draws()
        last_steps = math.ceil(STATISTICS_ROWS / size)
        recent: deque[Rows] = deque(maxlen=last_steps)

        def batches() -> Iterator[Rows]:
            for rows in start.batch_sizes(self.rank):
                recent.append(self._with_unseen_ids(stream.take(rows), start.epoch))
                yield recent[-1]

        mine = torch.zeros((), dtype=torch.float64, device=self.engine.device)
        started = reported = time.perf_counter()
        for step, summed in enumerate(
            self.engine.train(batches(), size + recipe.prepared.largest_group), start.step + 1
        ):
            mine += summed
            if average:
                average.after_step((start.epoch - 1) * recipe.steps + step, start.epoch * recipe.steps)
            if step % MEETING_STEPS and step < recipe.steps:
                continue
            loss, is_due = self._meet(mine)
            rows = recipe.rows * step // recipe.steps
            rate = recipe.rows * (step - start.step) / recipe.steps / (time.perf_counter() - started)
            epoch = Epoch(start.epoch, rows, rate, (start.loss + loss) / max(rows, 1), time=time.time())
            # Not among the last rows, which BatchNorm's statistics need at hand.
            if is_recorded and is_due and step <= recipe.steps - last_steps:
                self.recovery.save_position(replace(start, step=step, loss=start.loss + loss))
                self._saved_at = time.perf_counter()
            if is_recorded and self.rank == 0 and time.perf_counter() - reported > REPORT_SECONDS:
                self.progress.running, reported = epoch, time.perf_counter()
                self.progress.write()
        return epoch, Rows.concatenate([rows for rows in recent if len(rows)] or [recent[0]])

    def _meet(self, loss: Tensor) -> tuple[float, bool]:
        """The sum of the workers' losses, and whether any of them finds a checkpoint due."""
        is_due = time.perf_counter() - self._saved_at >= self.recipe.settings.run.checkpoint_seconds
        shared = torch.stack([loss, loss.new_tensor(is_due or self._wants_checkpoint())])
        dist.all_reduce(shared)
        total, votes = shared.tolist()
        require_finite(total)
        return total, votes > 0

    def _estimate_statistics(self, recent: Rows) -> None:
        sample = recent[-STATISTICS_ROWS:]
        bounds = even_bounds(len(sample), STATISTICS_ROWS // SCORING_ROWS if len(sample) > SCORING_ROWS else 1)
        batches = [sample[start:stop] for start, stop in pairwise(bounds)]
        # Every worker must take the same number of batches.
        batches += [sample[:0]] * (STATISTICS_ROWS // SCORING_ROWS - len(batches))
        self.engine.estimate_statistics(batches, SCORING_ROWS)

    def _validate(self, stream: RowStream) -> dict[str, Any]:
        prepared = self.recipe.prepared
        mine, merged, total = TaskMetrics(prepared.task), TaskMetrics(prepared.task), 0.0
        for _, rows, logits in self._score("valid", stream):
            total += float(logits.sum(dtype=np.float64))
            mine.add(np.nan_to_num(logits, posinf=0, neginf=0), rows.truth)
        for metrics, own in checkpoints.gathered((mine, total)):
            require_finite(own)
            merged.merge(metrics)
        result = merged.result()
        if "auc" not in result:
            goals = [result[prefix + objective.goal] for prefix, objective in prepared.task]
            counted = prepared.has_enough_to_validate if prepared.can_validate else 1
            result["goal"] = float(np.average(goals, weights=np.multiply(self.recipe.label_weights, counted)))
        # On too few clicks an AUC is noise, and the last epoch is kept whatever it scores.
        return result | ({} if prepared.can_validate else {"margin": -1e9})

    def _score(self, split: str, stream: RowStream) -> Iterator[tuple[ShardSlice, Rows, NDArray]]:
        """Each of this worker's shards once. It runs empty batches while others still have rows."""
        for part, largest in scoring_rounds(split, self.recipe.prepared.shards[split], self.rank, self.workers):
            rows = stream.take(len(part) if part else 0)
            batches = (rows[start : start + SCORING_ROWS] for start in range(0, largest, SCORING_ROWS))
            logits = self.engine.scores(batches, SCORING_ROWS)
            if part:
                yield part, rows, logits

    def _training_slices(self, start: Position, split: str = "train") -> list[ShardSlice]:
        shards, seed = self.recipe.prepared.shards[split], self.recipe.settings.seed
        return training_slices(shards, seed, start.epoch, start.remaining(self.rank), split)

    def _scoring_slices(self, *splits: str) -> list[ShardSlice]:
        shards = self.recipe.prepared.shards
        rounds = (scoring_rounds(split, shards[split], self.rank, self.workers) for split in splits)
        return [part for own in rounds for part, _ in own if part]

    def _stream(self, slices: Sequence[ShardSlice]) -> RowStream:
        empty = Rows.empty(self.recipe.schema, len(self.recipe.prepared.labels))
        if not self.recipe.prepared.task.ranks:
            return RowStream(self.source(slices), empty)
        places = accumulate(map(len, slices), initial=0)
        return GroupStream(self.source([replace(part, place=next(places)) for part in slices]), empty)
