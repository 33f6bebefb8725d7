"""From what a batch found in the tables to a tower's inputs, logits and loss."""

import math
from collections.abc import Mapping
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor, nn
from torchrec import (
    JaggedTensor,
    KeyedTensor,
)

from pipeline.models.tower import Items, Tower
from pipeline.training.batches import Batch
from pipeline.training.checkpoints import table_name
from pipeline.training.recipe import Recipe


class _Found:
    """What a batch's ids found in the tables."""

    def __init__(self) -> None:
        # As TorchRec gave them, each [rows or items, width]; with the log count of the id in each block of columns.
        self.sources: list[tuple[Tensor, Tensor]] = []
        # Each [rows, some fields, dim].
        self.embeddings: list[Tensor] = []
        self.items: dict[int, Items] = {}


class _Layout:
    """TorchRec lays the fields of one id side by side, in the order of where their shards live."""

    def __init__(self, pooled: KeyedTensor, fields: range, dim: int) -> None:
        widths, device = dict(zip(pooled.keys(), pooled.length_per_key(), strict=True)), pooled.values().device
        start_of = dict(zip(widths, accumulate([0, *widths.values()]), strict=False))
        self.starts = {field: start_of[table_name(field)] for field in fields}
        self.block = math.gcd(*widths.values())
        self.blocks_each = -(-dim // self.block)
        place = {table_name(field): index for index, field in enumerate(fields)}
        owners = [place[name] for name, width in widths.items() for _ in range(width // self.block)]
        blocks = [start // self.block + index for start in self.starts.values() for index in range(self.blocks_each)]
        # Each block's field; and the blocks that hold the embeddings, unless that is all of them in order.
        self.owners = torch.tensor(owners, device=device)
        self.blocks = None if blocks == list(range(len(owners))) else torch.tensor(blocks, device=device)


class Head(nn.Module):
    def __init__(self, tower: Tower, recipe: Recipe, workers: int, uses_bf16: bool) -> None:
        super().__init__()
        self.tower = tower
        self.uses_bf16 = uses_bf16
        self.norms = [module for module in tower.modules() if isinstance(module, nn.BatchNorm1d)]
        self.estimates_statistics = False
        # Gradients are averaged over workers, so one divisor for all gives every row the same weight.
        self.rows_per_batch = recipe.batch_rows / workers
        self.decay = recipe.table_l2 * recipe.counted_rows / self.rows_per_batch
        self.list_fields, self.logit_offset = recipe.list_fields, recipe.logit_offset
        self._layout: _Layout | None = None

    def forward(
        self, items: Mapping[str, JaggedTensor] | None, singles: KeyedTensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """The loss to minimise, and the batch's summed logloss; outside training, its logits twice."""
        found = _Found()
        if items is not None:
            self._add_lists(found, items, batch)
        if singles is not None:
            self._add_singles(found, singles, batch)
        embeddings = torch.cat(found.embeddings, dim=1) if len(found.embeddings) > 1 else found.embeddings[0]
        for norm in self.norms:
            # One row has no statistics of its own.
            norm.training = (self.training or self.estimates_statistics) and len(embeddings) > 1
        with torch.autocast(embeddings.device.type, torch.bfloat16, enabled=self.uses_bf16 and self.training):
            logits = self.tower(embeddings, batch.values, *(found.items[field] for field in self.tower.itemised))
        if not self.training:
            return (logits + self.logit_offset,) * 2
        logloss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, batch.weights, reduction="sum")
        is_finite = logloss.isfinite()
        for rows, log_counts in found.sources:
            rows.register_hook(partial(_table_gradient, rows.detach(), log_counts, self.decay, is_finite))
        return logloss / self.rows_per_batch, logloss.detach().where(is_finite, torch.nan)

    def _add_lists(self, found: _Found, jagged: Mapping[str, JaggedTensor], batch: Batch) -> None:
        assert batch.item_lengths is not None
        assert batch.item_log_counts is not None
        sources = [jagged[table_name(field)].values() for field in range(self.list_fields)]
        log_counts = batch.item_log_counts.split(list(map(len, sources)))
        for field, (source, lengths) in enumerate(zip(sources, batch.item_lengths, strict=True)):
            owners = torch.repeat_interleave(lengths.long(), output_size=len(source))
            items = found.items[field] = Items(source[:, : self.tower.table_dim(field)], owners)
            sums = items.total(items.vectors[:, : self.tower.embedding_dim], len(lengths))
            found.embeddings.append((sums / lengths[:, None])[:, None])
            found.sources.append((source, log_counts[field][:, None]))

    def _add_singles(self, found: _Found, pooled: KeyedTensor, batch: Batch) -> None:
        rows, dim = len(batch.labels), self.tower.embedding_dim
        layout = self._layout = self._layout or _Layout(pooled, range(self.list_fields, batch.values.shape[1]), dim)
        # Even a slice of everything costs the backward pass a copy.
        source = pooled.values() if len(pooled.values()) == rows else pooled.values()[:rows]
        found.sources.append((source, batch.log_counts.index_select(1, layout.owners)))
        blocks = source.unflatten(1, (-1, layout.block))
        blocks = blocks if layout.blocks is None else blocks.index_select(1, layout.blocks)
        embeddings = blocks.reshape(rows, len(layout.starts), layout.blocks_each * layout.block)
        found.embeddings.append(embeddings if embeddings.shape[2] == dim else embeddings[..., :dim])
        for field in filter(layout.starts.__contains__, self.tower.itemised):
            vectors = source[:, layout.starts[field] :][:, : self.tower.table_dim(field)]
            found.items[field] = Items(vectors, torch.arange(rows, device=source.device))


def _table_gradient(rows: Tensor, log_counts: Tensor, decay: float, is_finite: Tensor, gradient: Tensor) -> Tensor:
    """With L2, since sparse optimizers decay no weights.

    Over an epoch, a penalty on each occurrence of a row, divided by how often the row occurs, adds up
    to L2 on the whole table.
    """
    blocks, shares = (log_counts.shape[1], -1), log_counts.float().neg().exp()[..., None]
    total = torch.addcmul(gradient.unflatten(1, blocks), rows.unflatten(1, blocks), shares, value=decay)
    # The tables change during the backward pass, long before the loop can learn of a bad loss and stop.
    return total.nan_to_num_(0, 0, 0).mul_(is_finite).flatten(1)
