"""From a stream of prepared rows to TorchRec batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from pipeline.data.shards import Rows
from pipeline.models.tower import field_values
from pipeline.training.checkpoints import table_name


@dataclass
class Batch(Pipelineable):
    """`ids` is padded with empty bags to the size that all workers share. The rest holds real rows only."""

    ids: KeyedJaggedTensor
    values: Tensor
    log_counts: Tensor
    labels: Tensor

    def to(self, device: torch.device, non_blocking: bool = False) -> "Batch":
        return Batch(*(part.to(device, non_blocking=non_blocking) for part in vars(self).values()))

    def record_stream(self, stream: torch.Stream) -> None:
        for part in vars(self).values():
            part.record_stream(stream)

    def pin_memory(self) -> "Batch":
        return Batch(*(part.pin_memory() for part in vars(self).values()))


def collate(rows: Rows, size: int) -> Batch:
    fields = rows.ids.shape[1]
    lengths = torch.zeros(fields, size, dtype=torch.int32)
    lengths[:, : len(rows)] = 1
    ids = KeyedJaggedTensor(
        [table_name(index) for index in range(fields)],
        torch.from_numpy(rows.ids.T.flatten()),
        lengths=lengths.flatten(),
        stride=size,
        length_per_key=[len(rows)] * fields,
    )
    values = field_values(torch.tensor(rows.values), fields)
    return Batch(ids, values, torch.tensor(rows.log_counts), torch.from_numpy(rows.label.astype(np.float32)))


class RowStream:
    """Hands out exact numbers of rows, however the source has cut them into blocks."""

    def __init__(self, blocks: Iterator[Rows], fields: int) -> None:
        self._blocks = blocks
        self._buffer = Rows.empty(fields)

    def take(self, count: int) -> Rows:
        parts = []
        while count > len(self._buffer):
            if len(self._buffer):
                parts.append(self._buffer)
                count -= len(self._buffer)
            block = next(self._blocks, None)
            if block is None:
                raise RuntimeError("The prepared shards hold fewer rows than their manifest lists.")
            self._buffer = block
        taken, self._buffer = self._buffer[:count], self._buffer[count:]
        return Rows.concatenate([*parts, taken]) if parts else taken
