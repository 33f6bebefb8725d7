"""A tower with its tables and its loss: the module that TorchRec shards."""

import torch
from torch import Tensor, nn
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedTensor

from pipeline.models.products import wants_bf16
from pipeline.models.tower import Tower, build_tower
from pipeline.training.batches import Batch
from pipeline.training.checkpoints import table_name, table_width
from pipeline.training.recipe import Recipe


class Network(nn.Module):
    def __init__(self, recipe: Recipe, device: torch.device, workers: int) -> None:
        super().__init__()
        torch.manual_seed(recipe.seed)
        tower = build_tower(recipe.tower, len(recipe.table_sizes)).to(device)
        configs = [
            EmbeddingBagConfig(
                name=table_name(index),
                feature_names=[table_name(index)],
                num_embeddings=size,
                embedding_dim=table_width(tower),
            )
            for index, size in enumerate(recipe.table_sizes)
        ]
        self.tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
        self.head = Head(tower, recipe, workers, wants_bf16(recipe.train.precision, device))

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        # The train pipeline traces this method to move the ids' exchange ahead; it must stay this plain.
        return self.head(self.tables(batch.ids), batch)


class Head(nn.Module):
    def __init__(self, tower: Tower, recipe: Recipe, workers: int, uses_bf16: bool) -> None:
        super().__init__()
        self.tower = tower
        self.uses_bf16 = uses_bf16
        self.norms = [module for module in tower.modules() if isinstance(module, nn.BatchNorm1d)]
        self.estimates_statistics = False
        # Gradients are averaged over workers, so one divisor for all gives every row the same weight.
        self.rows_per_batch = recipe.rows / recipe.steps / workers
        self.penalty_scale = recipe.table_l2 / 2 * recipe.rows
        self._field_order: Tensor | None = None

    def forward(self, pooled: KeyedTensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss to minimise, and the batch's summed logloss; outside training, its logits twice."""
        embeddings = self._by_field(pooled, len(batch.labels))
        for norm in self.norms:
            # One row has no statistics of its own.
            norm.training = (self.training or self.estimates_statistics) and len(embeddings) > 1
        with torch.autocast(embeddings.device.type, torch.bfloat16, enabled=self.uses_bf16 and self.training):
            logits = self.tower(embeddings, batch.values)
        if not self.training:
            return logits, logits
        logloss = nn.functional.binary_cross_entropy_with_logits(logits, batch.labels, reduction="sum")
        # Sparse optimizers decay no weights. Over an epoch, a penalty on each occurrence of a row,
        # divided by how often the row occurs, adds up to L2 on the whole table.
        squares = torch.linalg.vecdot(embeddings, embeddings)
        penalty = self.penalty_scale * (squares * batch.log_counts.float().neg().exp()).sum()
        return (logloss + penalty) / self.rows_per_batch, logloss.detach()

    def _by_field(self, pooled: KeyedTensor, rows: int) -> Tensor:
        """[rows, fields, dim], without padding. TorchRec orders the fields by where their shards live."""
        keys, values = pooled.keys(), pooled.values()
        if self._field_order is None:
            order = [keys.index(table_name(index)) for index in range(len(keys))]
            self._field_order = torch.tensor(order, device=values.device)
        stacked = values.unflatten(1, (len(keys), -1))[:rows].index_select(1, self._field_order)
        return stacked[..., : self.tower.embedding_dim]
