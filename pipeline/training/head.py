"""From what a batch found in the tables to a tower's inputs, logits and loss."""

import math
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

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
        # As TorchRec gave them.
        self.sources: list[Tensor] = []
        # Each [rows, some fields, dim].
        self.embeddings: list[Tensor] = []
        self.items: dict[int, Items] = {}
        # Every value in use, once, with the logarithms of its ids' counts.
        self.counted: list[tuple[Tensor, Tensor]] = []


class Head(nn.Module):
    def __init__(self, tower: Tower, recipe: Recipe, workers: int, uses_bf16: bool) -> None:
        super().__init__()
        self.tower = tower
        self.uses_bf16 = uses_bf16
        self.norms = [module for module in tower.modules() if isinstance(module, nn.BatchNorm1d)]
        self.estimates_statistics = False
        # Gradients are averaged over workers, so one divisor for all gives every row the same weight.
        self.rows_per_batch = recipe.rows / recipe.steps / workers
        self.penalty_scale = recipe.table_l2 / 2 * recipe.counted_rows
        self.list_fields, self.logit_offset = recipe.list_fields, recipe.logit_offset
        self._blocks: Tensor | None = None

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
        penalty = self.penalty_scale * sum(_penalty(*pair) for pair in found.counted)
        is_finite = (logloss + penalty).isfinite()
        for rows in found.sources:
            # The tables change during the backward pass, long before the loop can learn of a bad loss and stop.
            rows.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0).mul_(is_finite))
        return (logloss + penalty) / self.rows_per_batch, logloss.detach().where(is_finite, torch.nan)

    def _add_lists(self, found: _Found, jagged: Mapping[str, JaggedTensor], batch: Batch) -> None:
        assert batch.item_lengths is not None
        assert batch.item_log_counts is not None
        sources = [jagged[table_name(field)].values() for field in range(self.list_fields)]
        found.sources += sources
        log_counts = batch.item_log_counts.split(list(map(len, sources)))
        for field, (source, lengths) in enumerate(zip(sources, batch.item_lengths, strict=True)):
            owners = torch.repeat_interleave(lengths.long(), output_size=len(source))
            items = found.items[field] = Items(source[:, : self.tower.table_dim(field)], owners)
            sums = items.total(items.vectors[:, : self.tower.embedding_dim], len(lengths))
            found.embeddings.append((sums / lengths[:, None])[:, None])
            found.counted.append((items.vectors, log_counts[field]))

    def _add_singles(self, found: _Found, pooled: KeyedTensor, batch: Batch) -> None:
        """TorchRec lays the fields side by side, in the order of where their shards live."""
        rows, dim, widths = len(batch.labels), self.tower.embedding_dim, pooled.length_per_key()
        source, block = pooled.values()[:rows], math.gcd(*widths)
        start_of = dict(zip(pooled.keys(), accumulate([0, *widths]), strict=False))
        starts = {field: start_of[table_name(field)] for field in range(self.list_fields, batch.values.shape[1])}
        blocks_each = -(-dim // block)
        if self._blocks is None:
            blocks = [start // block + index for start in starts.values() for index in range(blocks_each)]
            self._blocks = torch.tensor(blocks, device=source.device)
        embeddings = source.unflatten(1, (-1, block)).index_select(1, self._blocks)
        found.embeddings.append(embeddings.view(rows, len(starts), blocks_each * block)[..., :dim])
        found.sources.append(source)
        found.counted.append((found.embeddings[-1], batch.log_counts))
        for field in filter(starts.__contains__, self.tower.itemised):
            vectors = source[:, starts[field] : starts[field] + self.tower.table_dim(field)]
            found.items[field] = Items(vectors, torch.arange(rows, device=source.device))
            found.counted.append((vectors[:, dim:], batch.log_counts[:, field - self.list_fields]))


def _penalty(rows: Tensor, log_counts: Any) -> Tensor:
    """Sparse optimizers decay no weights.

    Over an epoch, a penalty on each occurrence of a row, divided by how often the row occurs, adds up
    to L2 on the whole table.
    """
    return (torch.linalg.vecdot(rows, rows) * log_counts.float().neg().exp()).sum()
