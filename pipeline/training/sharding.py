"""Spreading a network's tables over the workers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.types import ShardingPlan
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from pipeline.training.checkpoints import table_key, table_width
from pipeline.training.network import Network
from pipeline.training.recipe import Recipe

ADAGRAD_EPS = 1e-8
INIT_CHUNK_ROWS = 2**16


class Sharder(EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type: str) -> list[str]:
        # Not data-parallel: such tables go to the dense optimizer, so results would depend on the plan.
        return ["table_wise", "row_wise", "column_wise"]

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return ["fused"]


def shard(network: Network, recipe: Recipe, device: torch.device) -> DistributedModelParallel:
    """Tables get a fused Adagrad, which updates them during the backward pass; the tower is replicated."""
    workers = dist.get_world_size()
    adagrad = {"lr": recipe.train.table_learning_rate, "eps": ADAGRAD_EPS}
    apply_optimizer_in_backward(torch.optim.Adagrad, network.tables.parameters(), adagrad)
    forced = ParameterConstraints(sharding_types=[recipe.sharding], min_partition=4)
    names = [] if recipe.sharding == "auto" else [table.name for table in network.tables.embedding_bag_configs()]
    planner = EmbeddingShardingPlanner(
        Topology(
            world_size=workers,
            local_world_size=get_local_size(workers),
            compute_device=device.type,
            hbm_cap=torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None,
        ),
        batch_size=-(-recipe.batch_size // workers),
        constraints=dict.fromkeys(names, forced),
    )
    sharders: list[Any] = [Sharder()]
    sharded = DistributedModelParallel(
        network,
        device=device,
        plan=_on_actual_devices(planner.collective_plan(network, sharders, dist.group.WORLD), device),
        sharders=sharders,
        init_data_parallel=workers > 1,
        # A batch too small for BatchNorm takes another path through the tower.
        data_parallel_wrapper=DefaultDataParallelWrapper(static_graph=False),
    )
    for index, offsets, weights in local_shards(network):
        _initialise(weights, offsets, network, recipe, index)
    return sharded


def _on_actual_devices(plan: ShardingPlan, device: torch.device) -> ShardingPlan:
    """The planner takes every node to have as many workers as the next, which Ray does not promise."""
    devices: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(devices, str(device))
    for table in plan.plan["tables"].values():
        shards = table.sharding_spec.shards
        for index, part in enumerate(shards):
            rank = part.placement.rank()
            shards[index] = replace(part, placement=f"rank:{rank}/{devices[rank]}")
    return plan


def local_shards(network: Network) -> Iterator[tuple[int, list[int], Tensor]]:
    """This worker's part of each table: field index, [first row, first column] and the live weights."""
    tables = network.tables.state_dict()
    for index in range(len(tables)):
        for part in tables[table_key(index)].local_shards():
            yield index, part.metadata.shard_offsets, part.tensor


@torch.no_grad()
def _initialise(weights: Tensor, offsets: list[int], network: Network, recipe: Recipe, index: int) -> None:
    """Each chunk of rows has its own seed, so a table starts the same under any sharding."""
    tower, (first_row, first_column), (rows, columns) = network.head.tower, offsets, weights.shape
    for start in range(first_row - first_row % INIT_CHUNK_ROWS, first_row + rows, INIT_CHUNK_ROWS):
        size = min(INIT_CHUNK_ROWS, first_row + rows - start)
        random = np.random.default_rng([recipe.seed, index, start])
        chunk = torch.from_numpy(random.standard_normal((size, table_width(tower)), np.float32))
        wanted = chunk[max(first_row - start, 0) :, first_column : first_column + columns]
        weights[max(start - first_row, 0) :][: len(wanted)] = wanted * tower.init_std
