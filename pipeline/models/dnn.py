"""The DNN half of AFN+: logit = MLP(concat(x_1 e_1, ..., x_m e_m))."""

from collections.abc import Sequence

from torch import Tensor

from pipeline.models.layers import mlp
from pipeline.models.tower import Items, Positive, Rate, Size, Tower


class DNN(Tower):
    def __init__(
        self,
        fields: int,
        embedding_dim: Size,
        init_std: Positive,
        hidden: Sequence[Size],
        dropout: Rate,
        labels: int = 1,
    ) -> None:
        super().__init__(embedding_dim, init_std)
        self.mlp = mlp(fields * embedding_dim, hidden, dropout, labels)

    def forward(self, embeddings: Tensor, values: Tensor, *items: Items) -> Tensor:
        return self.mlp((embeddings * values[..., None]).flatten(1)).squeeze(1)
