"""One worker's share of a sharded tower: steps, scores and state. Every method is collective."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor
from torchrec.distributed import TrainPipelineSparseDist

from pipeline.dataset.rows import Rows
from pipeline.models.ops.products import wants_bf16
from pipeline.models.schema import Table
from pipeline.training.batches import Batch, collate
from pipeline.training.lone_worker import LoneWorker
from pipeline.training.network import Network
from pipeline.training.recipe import Recipe
from pipeline.training.sharding import local_shards, shard
from pipeline.training.table_rows import TableRows


class Engine:
    def __init__(self, recipe: Recipe, table_rows: TableRows, device: torch.device) -> None:
        self.device, self._collate = device, partial(collate, recipe.prepared, table_rows)
        self.network = Network(recipe, device, dist.get_world_size(), wants_bf16(recipe.train.precision, device))
        self.tower, self._task, self.offset = (
            self.network.head.tower,
            recipe.prepared.task,
            recipe.prepared.logit_offset,
        )
        self._sharded = shard(self.network, recipe, device)
        self._trained = {name: weights for name, weights in self.tower.named_parameters() if weights.requires_grad}
        self._adam = torch.optim.Adam(self._trained.values(), recipe.train.learning_rate, fused=True)
        self._create_adam_state()
        is_whole = dist.get_world_size() == 1 and recipe.settings.cluster.sharding in ("auto", "table_wise")
        if is_whole and device.type == "cpu":
            self._steps = LoneWorker(self.network, self._adam, self.tables(), recipe.train.table_learning_rate).run
        else:
            self._steps = partial(_pipelined, TrainPipelineSparseDist(self._sharded, self._adam, device))

    def follow(self, recipe: Recipe, table_rows: TableRows) -> None:
        """For another split's rows."""
        self._collate = partial(collate, recipe.prepared, table_rows)
        self.network.head.follow(recipe)

    def train(self, batches: Iterable[Rows], size: int) -> Iterator[Tensor]:
        """Takes a step per batch, and yields its summed loss. `size` bounds every worker's batches."""
        self._sharded.train()
        yield from self._run(batches, size)

    @torch.no_grad()
    def score(self, batches: Iterable[Rows], size: int) -> Iterator[Tensor]:
        self._sharded.eval()
        yield from self._run(batches, size)

    def scores(self, batches: Iterable[Rows], size: int) -> NDArray:
        """In the labels' own terms, where `score` gives the tower's outputs."""
        return self._task.scores(torch.cat(list(self.score(batches, size))).cpu().numpy(), self.offset)

    def estimate_statistics(self, batches: Sequence[Rows], size: int) -> None:
        """Sets BatchNorm's statistics afresh, the same on all workers.

        The running ones belong to unaveraged weights with dropout on, and differ from worker to worker.
        """
        head = self.network.head
        buffers = [buffer for norm in head.norms for buffer in (norm.running_mean, norm.running_var)]
        statistics = [buffer for buffer in buffers if buffer is not None]
        sizes = [len(statistic) for statistic in statistics]
        totals = torch.zeros(sum(sizes) + 1, dtype=torch.float64, device=self.device)
        for norm in head.norms:
            norm.momentum = 1.0
        head.estimates_statistics = True
        for rows, _ in zip(batches, self.score(batches, size), strict=True):
            if len(rows) > 1:
                totals += len(rows) * torch.cat([*statistics, totals.new_ones(1)])
        head.estimates_statistics = False
        dist.all_reduce(totals)
        if totals[-1] > 0:
            for statistic, total in zip(statistics, totals[:-1].split(sizes), strict=True):
                statistic.copy_(total / totals[-1])

    def local_weights(self) -> list[Tensor]:
        return [*self._trained.values(), *(weights for _, _, weights in local_shards(self.network))]

    def weights(self) -> dict[str, Any]:
        """Views of the live tensors, as is `state`: loading into them loads the model."""
        self.empty_caches()
        return {"tower": self.tower.state_dict(), "tables": self.network.table_weights()}

    def empty_caches(self) -> None:
        """A table in host memory has rows cached on the GPU. They go back before it is read or written directly."""
        for collection in self.network.collections:
            for lookup in collection._lookups:
                lookup.flush()
                lookup.purge()

    def state(self) -> dict[str, Any]:
        return self.weights() | self.optimizers()

    def optimizers(self) -> dict[str, Any]:
        return {
            "adam": {name: self._adam.state[weights] for name, weights in self._trained.items()},
            "adagrad": self._sharded.fused_optimizer.state_dict()["state"],
        }

    def tables(self) -> list[tuple[Table, Any, Any]]:
        """Each with its live weights and Adagrad's sums, both sharded. The sums are None where no shard is."""
        state = self.state()
        sums = {key: sums for group in state["adagrad"].values() for key, sums in group.items()}
        pairs = zip(self.network.schema.tables, state["tables"].values(), strict=True)
        return [(table, weights, sums.get(f"{table.name}.momentum1")) for table, weights in pairs]

    def _run(self, batches: Iterable[Rows], size: int) -> Iterator[Tensor]:
        # A lone worker has nobody to pad its batches for.
        is_alone = dist.get_world_size() == 1
        collated = (self._collate(rows, max(len(rows), 1) if is_alone else size) for rows in batches)
        if self.device.type == "cuda":
            collated = (batch.pin_memory() for batch in collated)
        return self._steps(collated)

    def _create_adam_state(self) -> None:
        """Adam has no state to load a checkpoint into until it has stepped. Zero gradients move nothing."""
        for weights in self._trained.values():
            weights.grad = torch.zeros_like(weights)
        self._adam.step()
        self._adam.zero_grad()
        for state in self._adam.state.values():
            state["step"].zero_()


def _pipelined(pipeline: TrainPipelineSparseDist, batches: Iterable[Batch]) -> Iterator[Tensor]:
    while True:
        try:
            output = pipeline.progress(batches)
        except StopIteration:
            return
        yield output
