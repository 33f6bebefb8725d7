"""A tower with its tables and its loss: the module that TorchRec shards."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    JaggedTensor,
    KeyedTensor,
)
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from pipeline.models.tower import Tower, build_tower
from pipeline.training.batches import Batch
from pipeline.training.checkpoints import table_key, table_name, table_width
from pipeline.training.recipe import Recipe

ADAGRAD_EPS = 1e-8


class Network(nn.Module):
    def __init__(self, recipe: Recipe, device: torch.device, workers: int, uses_bf16: bool) -> None:
        super().__init__()
        torch.manual_seed(recipe.seed)
        tower = build_tower(recipe.tower, len(recipe.table_sizes)).to(device)
        configs = [
            (EmbeddingConfig if index < recipe.list_fields else EmbeddingBagConfig)(
                name=table_name(index),
                feature_names=[table_name(index)],
                num_embeddings=size,
                embedding_dim=table_width(tower),
            )
            for index, size in enumerate(recipe.table_sizes)
        ]
        lists, singles, meta = configs[: recipe.list_fields], configs[recipe.list_fields :], torch.device("meta")
        # Lists are pooled after the look-up, since the penalty needs each item's own row.
        self.lists = EmbeddingCollection(lists, device=meta) if lists else None
        self.tables = EmbeddingBagCollection(singles, device=meta) if singles else None
        self.head = Head(tower, recipe, workers, uses_bf16)
        # A fused Adagrad updates the tables during the backward pass.
        adagrad = {"lr": recipe.train.table_learning_rate, "eps": ADAGRAD_EPS}
        for collection in self.collections:
            apply_optimizer_in_backward(torch.optim.Adagrad, collection.parameters(), adagrad)

    @property
    def collections(self) -> list[Any]:
        return [collection for collection in (self.lists, self.tables) if collection is not None]

    def table_weights(self) -> dict[str, Any]:
        """Views of the live tables, in the fields' order."""
        by_name = {key.split(".")[1]: table for part in self.collections for key, table in part.state_dict().items()}
        return {table_key(index): by_name[table_name(index)] for index in range(len(by_name))}

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        # The train pipeline traces this method to move the ids' exchange ahead; it must stay this plain.
        items = None if self.lists is None else self.lists(batch.items)
        return self.head(items, None if self.tables is None else self.tables(batch.ids), batch)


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
        self._field_order: Tensor | None = None

    def forward(
        self, items: Mapping[str, JaggedTensor] | None, singles: KeyedTensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """The loss to minimise, and the batch's summed logloss; outside training, its logits twice."""
        fields, looked_up = [], []
        if items is not None:
            rows = torch.cat([items[table_name(index)].values() for index in range(self.list_fields)])
            rows = rows[:, : self.tower.embedding_dim]
            fields.append(_means(rows, batch.item_lengths))
            looked_up.append((rows, batch.item_log_counts))
        if singles is not None:
            fields.append(self._by_field(singles, len(batch.labels)))
            looked_up.append((fields[-1], batch.log_counts))
        embeddings = torch.cat(fields, dim=1) if len(fields) > 1 else fields[0]
        for norm in self.norms:
            # One row has no statistics of its own.
            norm.training = (self.training or self.estimates_statistics) and len(embeddings) > 1
        with torch.autocast(embeddings.device.type, torch.bfloat16, enabled=self.uses_bf16 and self.training):
            logits = self.tower(embeddings, batch.values)
        if not self.training:
            return (logits + self.logit_offset,) * 2
        logloss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, batch.weights, reduction="sum")
        penalty = self.penalty_scale * sum(_penalty(*pair) for pair in looked_up)
        is_finite = (logloss + penalty).isfinite()
        for rows, _ in looked_up:
            # The tables change during the backward pass, long before the loop can learn of a bad loss and stop.
            rows.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0).mul_(is_finite))
        return (logloss + penalty) / self.rows_per_batch, logloss.detach().where(is_finite, torch.nan)

    def _by_field(self, pooled: KeyedTensor, rows: int) -> Tensor:
        """[rows, fields, dim], without padding. TorchRec orders the fields by where their shards live."""
        keys, values = pooled.keys(), pooled.values()
        if self._field_order is None:
            order = [keys.index(table_name(self.list_fields + index)) for index in range(len(keys))]
            self._field_order = torch.tensor(order, device=values.device)
        stacked = values.unflatten(1, (len(keys), -1))[:rows].index_select(1, self._field_order)
        return stacked[..., : self.tower.embedding_dim]


def _means(items: Tensor, lengths: Any) -> Tensor:
    """items [items, dim], lengths [fields, rows] -> [rows, fields, dim]"""
    slots = torch.repeat_interleave(lengths.flatten().long(), output_size=len(items))
    sums = items.new_zeros(lengths.numel(), items.shape[1]).index_add(0, slots, items)
    return (sums.view(*lengths.shape, items.shape[1]) / lengths[..., None]).transpose(0, 1)


def _penalty(rows: Tensor, log_counts: Any) -> Tensor:
    """Sparse optimizers decay no weights.

    Over an epoch, a penalty on each occurrence of a row, divided by how often the row occurs, adds up
    to L2 on the whole table.
    """
    return (torch.linalg.vecdot(rows, rows) * log_counts.float().neg().exp()).sum()
