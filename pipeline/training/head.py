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
from pipeline.models.segments import gather, gathered_total
from pipeline.models.tower import Tower
from pipeline.training.batches import Batch, feature_name
from pipeline.training.recipe import Recipe

# The tables' own tensors, with each block's share of L2.
type Sources = list[tuple[Tensor, Tensor]]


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
        self.is_plain = owners == list(range(len(fields)))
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
        whole, lengths, sources = self._lists(items, batch)
        embeddings = self._singles(singles, batch, whole, sources)
        inputs = self.embedding(embeddings, whole, lengths, batch.numbers)
        # One row has no statistics of its own.
        by_batch = (self.training or self.estimates_statistics) and len(embeddings) > 1
        for norm in (norm for norm in self.norms if norm.training != by_batch):
            norm.training = by_batch
        with torch.autocast(embeddings.device.type, torch.bfloat16, enabled=self.uses_bf16 and self.training):
            logits = self.tower(*inputs)
        if not self.training:
            return logits, logits
        summed = self._summed_loss(logits, batch)
        is_finite = summed.isfinite()
        for rows, shares in sources:
            rows.register_hook(partial(_table_gradient, rows.detach(), shares, self.decay, is_finite))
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

    def _lists(
        self, jagged: Mapping[str, JaggedTensor] | None, batch: Batch
    ) -> tuple[dict[int, Tensor], list[Tensor], Sources]:
        """The rows and lengths as `FeatureEmbedding` takes them. A list that the tower only pools becomes one item."""
        if jagged is None or batch.item_shares is None or batch.item_places is None or batch.item_lengths is None:
            return {}, [], []
        schema, whole = self.embedding.schema, {}
        fields, lengths = [*schema.lists, *schema.unpooled], dict(zip(schema.lists, batch.item_lengths, strict=True))
        distinct = [jagged[feature_name(field)].values() for field in fields]
        layouts = batch.item_places.split(list(batch.item_totals), dim=1)
        for field, rows, (places, order) in zip(fields, distinct, layouts, strict=True):
            if field in self.tower.itemised or (counts := lengths.get(field)) is None:
                whole[field] = gather(rows, places, order)
            else:
                owners = torch.repeat_interleave(counts.long(), output_size=len(places))
                whole[field] = gathered_total(rows, places, order, owners, len(counts)) / counts[:, None]
                lengths[field] = torch.ones_like(counts)
        shares = batch.item_shares[:, None].split(list(map(len, distinct)))
        return whole, list(lengths.values()), list(zip(distinct, shares, strict=True))

    def _singles(self, pooled: KeyedTensor | None, batch: Batch, whole: dict[int, Tensor], sources: Sources) -> Tensor:
        """[rows, pooled features, dim]. It adds its part to `whole` and `sources`."""
        schema, rows, dim = self.embedding.schema, len(batch.labels), self.tower.embedding_dim
        singles = batch.numbers.new_empty(rows, 0, dim)
        if pooled is not None:
            layout = self._layout = self._layout or _Layout(pooled, schema.pooled, dim)
            # Even a slice of everything costs the backward pass a copy.
            source = pooled.values() if len(pooled.values()) == rows else pooled.values()[:rows]
            sources.append((source, batch.shares if layout.is_plain else batch.shares.index_select(1, layout.owners)))
            blocks = source.unflatten(1, (-1, layout.block))
            blocks = blocks if layout.blocks is None else blocks.index_select(1, layout.blocks)
            singles = blocks.reshape(rows, len(layout.starts), layout.blocks_each * layout.block)
            whole |= {field: source[:, layout.starts[field] :] for field in self.tower.itemised if field not in whole}
        return singles if singles.shape[2] == dim else singles[..., :dim]


def _table_gradient(rows: Tensor, shares: Tensor, decay: float, is_finite: Tensor, gradient: Tensor) -> Tensor:
    """With L2, since sparse optimizers decay no weights.

    Over an epoch, a penalty on each occurrence of a row, divided by how often the row occurs, adds up
    to L2 on the whole table.
    """
    blocks = shares.shape[1], -1
    total = torch.addcmul(gradient.unflatten(1, blocks), rows.unflatten(1, blocks), shares[..., None], value=decay)
    # The tables change during the backward pass, long before the loop can learn of a bad loss and stop.
    return total.nan_to_num_(0, 0, 0).mul_(is_finite).flatten(1)
