"""Adaptive Factorization Network (Cheng, Shen and Huang, AAAI 2020).

    y_j = exp(sum_i w_ij BN(ln(x_i e_i)))        one cross of learned order per neuron j
    logit = MLP(concat(BN(y_1), ..., BN(y_N)))

With `log_tables` a table row is ln e itself. Without, e = max(|row|, 1e-4), as the authors have it.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from pipeline.models.layers import mlp_tail
from pipeline.models.tiled_log_layer import TiledLogLayer
from pipeline.models.tower import Positive, Rate, Size, Tower

EMBEDDING_FLOOR = 1e-4


class AFN(Tower):
    def __init__(
        self,
        fields: int,
        embedding_dim: Size,
        init_std: Positive,
        log_neurons: Size,
        log_tables: bool,
        hidden: Sequence[Size],
        dropout: Rate,
    ) -> None:
        super().__init__(embedding_dim, init_std)
        self.log_tables = log_tables
        self.field_norm = nn.BatchNorm1d(fields)
        self.log_layer = TiledLogLayer(fields, embedding_dim, log_neurons, hidden[0] if hidden else 1)
        # The next BatchNorm cancels each shift. Their gradients are rounding noise, which Adam would chase.
        self.field_norm.bias.requires_grad_(False)
        self.log_layer.norm.bias.requires_grad_(not hidden)
        self.mlp = mlp_tail(hidden, dropout)

    def forward(self, embeddings: Tensor, values: Tensor) -> Tensor:
        logs = embeddings if self.log_tables else embeddings.abs().clamp(min=EMBEDDING_FLOOR).log()
        logs = (logs + values.log()[..., None]).transpose(1, 2)
        normed = self.field_norm(logs.flatten(0, 1)).view(logs.shape)
        return self.mlp(self.log_layer(normed)).squeeze(1)
