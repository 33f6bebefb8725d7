"""From what a batch found in the tables to a tower's inputs, logits and loss."""

import math
from collections.abc import Mapping
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor, nn
from torchrec import (
    JaggedTensor,
    KeyedTensor,
)

from pipeline.models import losses
from pipeline.models.embedding import FeatureEmbedding
from pipeline.models.tower import Tower
from pipeline.training.batches import Batch, feature_name
from pipeline.training.recipe import Recipe


class _Layout:
    """TorchRec lays the fields of one id side by side, in the order of where their shards live."""

    def __init__(self, pooled: KeyedTensor, fields: list[int], dim: int) -> None:
        widths, device = dict(zip(pooled.keys(), pooled.length_per_key(), strict=True)), pooled.values().device
        start_of = dict(zip(widths, accumulate([0, *widths.values()]), strict=False))
        self.starts = {field: start_of[feature_name(field)] for field in fields}
        self.block = math.gcd(*widths.values())
        self.blocks_each = -(-dim // self.block)
        place = {feature_name(field): index for index, field in enumerate(fields)}
        owners = [place[name] for name, width in widths.items() for _ in range(width // self.block)]
        blocks = [start // self.block + index for start in self.starts.values() for index in range(self.blocks_each)]
        # Each block's field; and the blocks that hold the embeddings, unless that is all of them in order.
        self.owners = torch.tensor(owners, device=device)
        self.blocks = None if blocks == list(range(len(owners))) else torch.tensor(blocks, device=device)


class Head(nn.Module):
    def __init__(self, tower: Tower, recipe: Recipe, workers: int, uses_bf16: bool) -> None:
        super().__init__()
        self.tower, self.embedding = tower, FeatureEmbedding(recipe.schema, tower)
        self.uses_bf16 = uses_bf16
        self.norms = [module for module in tower.modules() if isinstance(module, nn.BatchNorm1d)]
        self.estimates_statistics = False
        offsets = np.broadcast_to(recipe.prepared.base_logit, len(recipe.prepared.labels)).tolist()
        # Each label's loss, weight and offset. An amount's is in the batch's labels already.
        self._terms = [
            (getattr(losses, objective.loss), weight, offset * (objective.label.objective == "binary"))
            for objective, weight, offset in zip(
                recipe.prepared.task.objectives, recipe.label_weights, offsets, strict=True
            )
        ]
        self._workers = workers
        self._layout: _Layout | None = None
        self.follow(recipe)

    def follow(self, recipe: Recipe) -> None:
        # Gradients are averaged over workers, so one divisor for all gives every row the same weight.
        self.rows_per_batch = recipe.batch_rows / self._workers
        self.table_l2 = recipe.table_l2
        self.decay = recipe.table_l2 * recipe.counted_rows / self.rows_per_batch

    def forward(
        self, items: Mapping[str, JaggedTensor] | None, singles: KeyedTensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """The loss to minimise, and the batch's summed loss; outside training, its logits twice."""
        embeddings, whole, sources = self._look_up(items, singles, batch)
        inputs = self.embedding(embeddings, whole, () if items is None else batch.item_lengths, batch.numbers)
        for norm in self.norms:
            # One row has no statistics of its own.
            norm.training = (self.training or self.estimates_statistics) and len(embeddings) > 1
        with torch.autocast(embeddings.device.type, torch.bfloat16, enabled=self.uses_bf16 and self.training):
            logits = self.tower(*inputs)
        if not self.training:
            return logits, logits
        summed = self._summed_loss(logits, batch)
        is_finite = summed.isfinite()
        for rows, log_counts in sources:
            rows.register_hook(partial(_table_gradient, rows.detach(), log_counts, self.decay, is_finite))
        loss = summed / self.rows_per_batch
        for projection in self.tower.vector_projections:
            # As on a table with a row for each dimension.
            loss = loss + self.table_l2 / 2 * (projection * self.embedding.scale).square().sum()
        return loss, summed.detach().where(is_finite, torch.nan)

    def _summed_loss(self, logits: Tensor, batch: Batch) -> Tensor:
        if logits.dim() == 1:
            [(loss, _, offset)] = self._terms
            return loss(logits + offset, batch.labels, batch.weights, batch.groups)
        labels, weights = batch.labels.nan_to_num().T, batch.weights * ~batch.labels.isnan().T
        terms = zip(self._terms, logits.T, labels, weights, strict=True)
        return torch.stack(
            [factor * loss(own + offset, *truth, batch.groups) for (loss, factor, offset), own, *truth in terms]
        ).sum()

    def _look_up(
        self, jagged: Mapping[str, JaggedTensor] | None, pooled: KeyedTensor | None, batch: Batch
    ) -> tuple[Tensor, dict[int, Tensor], list[tuple[Tensor, Tensor]]]:
        """The rows as `FeatureEmbedding` takes them; and TorchRec's own tensors, with each block's log count."""
        schema, rows, dim = self.embedding.schema, len(batch.labels), self.tower.embedding_dim
        singles, whole, sources = batch.numbers.new_empty(rows, 0, dim), {}, list[tuple[Tensor, Tensor]]()
        if jagged is not None and batch.item_log_counts is not None:
            whole = {field: jagged[feature_name(field)].values() for field in (*schema.lists, *schema.unpooled)}
            log_counts = batch.item_log_counts[:, None].split(list(map(len, whole.values())))
            sources += zip(whole.values(), log_counts, strict=True)
        if pooled is not None:
            layout = self._layout = self._layout or _Layout(pooled, schema.pooled, dim)
            # Even a slice of everything costs the backward pass a copy.
            source = pooled.values() if len(pooled.values()) == rows else pooled.values()[:rows]
            sources.append((source, batch.log_counts.index_select(1, layout.owners)))
            blocks = source.unflatten(1, (-1, layout.block))
            blocks = blocks if layout.blocks is None else blocks.index_select(1, layout.blocks)
            singles = blocks.reshape(rows, len(layout.starts), layout.blocks_each * layout.block)
            whole |= {field: source[:, layout.starts[field] :] for field in self.tower.itemised if field not in whole}
        return singles if singles.shape[2] == dim else singles[..., :dim], whole, sources


def _table_gradient(rows: Tensor, log_counts: Tensor, decay: float, is_finite: Tensor, gradient: Tensor) -> Tensor:
    """With L2, since sparse optimizers decay no weights.

    Over an epoch, a penalty on each occurrence of a row, divided by how often the row occurs, adds up
    to L2 on the whole table.
    """
    blocks, shares = (log_counts.shape[1], -1), log_counts.float().neg().exp()[..., None]
    total = torch.addcmul(gradient.unflatten(1, blocks), rows.unflatten(1, blocks), shares, value=decay)
    # The tables change during the backward pass, long before the loop can learn of a bad loss and stop.
    return total.nan_to_num_(0, 0, 0).mul_(is_finite).flatten(1)
