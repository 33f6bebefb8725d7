"""Spreading a network's tables over the workers."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.comm import get_local_size
from torchrec.distributed.model_parallel import DefaultDataParallelWrapper
from torchrec.distributed.types import ShardingPlan

from pipeline.errors import UserError
from pipeline.models.schema import Table
from pipeline.training.checkpoints import gathered
from pipeline.training.memory import memory_limit
from pipeline.training.network import Network
from pipeline.training.planning import Hardware, make_plan, sharders
from pipeline.training.recipe import Recipe

INIT_CHUNK_ROWS = 2**16


def shard(network: Network, recipe: Recipe, device: torch.device) -> DistributedModelParallel:
    """The tables are divided, and the tower is replicated."""
    sharded = DistributedModelParallel(
        network,
        device=device,
        plan=_on_actual_devices(_shared_plan(network, recipe, device), device),
        sharders=sharders(),
        init_data_parallel=dist.get_world_size() > 1,
        # A batch too small for BatchNorm takes another path through the tower.
        data_parallel_wrapper=DefaultDataParallelWrapper(static_graph=False),
    )
    for table, offsets, weights in local_shards(network):
        _initialise(weights, offsets, network, recipe, table)
    return sharded


def _shared_plan(network: Network, recipe: Recipe, device: torch.device) -> ShardingPlan:
    """The first worker plans for the smallest of them all."""
    workers = dist.get_world_size()
    gpu_memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    gpu_memories, host_memories = zip(*gathered((gpu_memory, memory_limit() // get_local_size(workers))), strict=True)
    outcome: ShardingPlan | UserError | None = None
    if dist.get_rank() == 0:
        hardware = Hardware(workers, get_local_size(workers), min(gpu_memories) or None, min(host_memories))
        try:
            outcome = make_plan(network, recipe, hardware).sharding
        except UserError as error:
            outcome = error
    outcome = gathered(outcome)[0]
    if isinstance(outcome, UserError):
        raise outcome
    return outcome


def _on_actual_devices(plan: ShardingPlan, device: torch.device) -> ShardingPlan:
    """The planner takes every node to have as many workers as the next, which Ray does not promise."""
    devices = gathered(str(device))
    for table in (table for collection in plan.plan.values() for table in collection.values()):
        shards = table.sharding_spec.shards
        for index, part in enumerate(shards):
            rank = part.placement.rank()
            shards[index] = replace(part, placement=f"rank:{rank}/{devices[rank]}")
    return plan


def local_shards(network: Network) -> Iterator[tuple[Table, list[int], Tensor]]:
    """This worker's part of each table: the table, [first row, first column] and the live weights."""
    for table, weights in zip(network.schema.tables, network.table_weights().values(), strict=True):
        for part in weights.local_shards():
            yield table, part.metadata.shard_offsets, part.tensor


@torch.no_grad()
def _initialise(weights: Tensor, offsets: list[int], network: Network, recipe: Recipe, table: Table) -> None:
    """Each chunk of rows has its own seed, so a table starts the same under any sharding."""
    tower, (first_row, first_column), (rows, columns) = network.head.tower, offsets, weights.shape
    for start in range(first_row - first_row % INIT_CHUNK_ROWS, first_row + rows, INIT_CHUNK_ROWS):
        size = min(INIT_CHUNK_ROWS, first_row + rows - start)
        random = np.random.default_rng([recipe.settings.seed, table.number, start])
        chunk = torch.from_numpy(random.standard_normal((size, network.widths[table]), np.float32))
        wanted = chunk[max(first_row - start, 0) :, first_column : first_column + columns]
        weights[max(start - first_row, 0) :][: len(wanted)] = wanted * tower.init_std
