"""A tower with its tables and its loss: the module that TorchRec shards."""

from typing import Any

import torch
from torch import Tensor, nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
)
from torchrec.optim.apply_optimizer_in_backward import apply_optimizer_in_backward

from pipeline.models.ops.cross_passes import TORCH_PASSES
from pipeline.models.ops.tuning import tuned
from pipeline.models.schema import Table
from pipeline.training.batches import Batch, feature_name
from pipeline.training.checkpoints import table_key
from pipeline.training.head import Head
from pipeline.training.recipe import Recipe

ADAGRAD_EPS = 1e-8
META = torch.device("meta")


class Network(nn.Module):
    def __init__(self, recipe: Recipe, device: torch.device, workers: int, uses_bf16: bool) -> None:
        super().__init__()
        torch.manual_seed(recipe.settings.seed)
        passes = TORCH_PASSES
        if recipe.settings.cluster.triton:
            from pipeline.models.ops.triton_passes import TRITON_PASSES

            passes = TRITON_PASSES
        self.schema = schema = recipe.schema
        tower = tuned(recipe.new_tower(), passes)
        if recipe.prepared.click_rate is not None:
            tower.suit_to_data(recipe.spread, schema.numbers)
        # Fused tables need a multiple of four columns, and TorchRec gives the tables of all lists one width.
        self.widths = {table: -(-dim // 4) * 4 for table, dim in tower.table_dims(schema).items()}
        listed = [schema.features[field].table for field in schema.lists]
        self.widths |= dict.fromkeys(listed, max(map(self.widths.__getitem__, listed), default=0))
        lists = [self._config(EmbeddingConfig, table) for table in schema.tables if table in listed]
        singles = [self._config(EmbeddingBagConfig, table) for table in schema.tables if table not in listed]
        # Lists are pooled after the look-up, since the penalty needs each item's own row.
        self.lists = EmbeddingCollection(lists, device=META) if lists else None
        self.tables = EmbeddingBagCollection(singles, device=META) if singles else None
        self.head = Head(tower, recipe, workers, uses_bf16).to(device)
        # A fused Adagrad updates the tables during the backward pass.
        adagrad = {"lr": recipe.train.table_learning_rate, "eps": ADAGRAD_EPS}
        for collection in self.collections:
            apply_optimizer_in_backward(torch.optim.Adagrad, collection.parameters(), adagrad)

    @property
    def collections(self) -> list[Any]:
        return [collection for collection in (self.lists, self.tables) if collection is not None]

    def table_weights(self) -> dict[str, Any]:
        """Views of the live tables, in the schema's order."""
        by_name = {key.split(".")[1]: table for part in self.collections for key, table in part.state_dict().items()}
        return {table_key(table): by_name[table.name] for table in self.schema.tables}

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        # The train pipeline traces this method to move the ids' exchange ahead; it must stay this plain.
        items = None if self.lists is None else self.lists(batch.items)
        return self.head(items, None if self.tables is None else self.tables(batch.ids), batch)

    def _config(self, kind: type, table: Table) -> Any:
        names = list(map(feature_name, self.schema.tables[table]))
        return kind(name=table.name, feature_names=names, num_embeddings=table.rows, embedding_dim=self.widths[table])
