"""Adaptive Factorization Network (Cheng, Shen and Huang, AAAI 2020).

    y_j = exp(sum_i w_ij BN(ln(x_i e_i)))        one cross of learned order per neuron j
    logit = MLP(concat(BN(y_1), ..., BN(y_N)))

With `log_tables` a table row is ln e itself. Without, e = max(|row|, 1e-4), as the authors have it.
With `log_bound`, the normalised logarithms are clipped to plus or minus that.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pipeline.models.layers import mlp_tail
from pipeline.models.log_layer import LogLayer
from pipeline.models.tower import Items, Positive, Rate, Size, Tower

EMBEDDING_FLOOR = 1e-4
QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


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
        log_bound: Positive | None = 4.0,
        labels: int = 1,
    ) -> None:
        super().__init__(embedding_dim, init_std)
        self.log_tables, self.log_bound = log_tables, log_bound
        self.field_norm = nn.BatchNorm1d(fields)
        self.log_layer = LogLayer(fields, embedding_dim, log_neurons, hidden[0] if hidden else labels)
        # The next BatchNorm cancels each shift. Their gradients are rounding noise, which Adam would chase.
        # The tiled layer's precision also relies on centred logs.
        self.field_norm.bias.requires_grad_(False)
        self.log_layer.norm.bias.requires_grad_(not hidden)
        self.mlp = mlp_tail(hidden, dropout, labels)

    def forward(self, embeddings: Tensor, values: Tensor, *items: Items) -> Tensor:
        return self.mlp(self.log_layer(self.normed_logs(embeddings, values))).squeeze(1)

    def normed_logs(self, embeddings: Tensor, values: Tensor) -> Tensor:
        """[rows, dim, fields]. In memory the fields come first, where BatchNorm is fast however few they are."""
        logs = embeddings if self.log_tables else embeddings.abs().clamp(min=EMBEDDING_FLOOR).log()
        logs = logs + values.log()[..., None]
        # Each change of layout would be a node, and a single row's time goes by their number.
        if torch.compiler.is_exporting():
            return self._bounded(self.field_norm(logs)).mT
        logs = logs.transpose(0, 1)
        return self._bounded(self.field_norm(logs.flatten(1)[None])).view(logs.shape).permute(1, 2, 0)

    def _bounded(self, normed: Tensor) -> Tensor:
        """A field that hardly varied in the last training rows can lie any number of deviations out in later ones."""
        return nn.functional.hardtanh(normed, -self.log_bound, self.log_bound) if self.log_bound else normed

    def suit_to_data(self, spread: float, numbers: Sequence[int]) -> None:
        """A number moves all dimensions alike, and many such would drown the ids. Together they start as one field."""
        super().suit_to_data(spread, numbers)
        if self.log_tables:
            self.field_norm.weight.data[list(numbers)] /= math.sqrt(len(numbers))

    def exponents(self) -> Tensor:
        """[neurons, fields]: the power of each field in y_j, once BatchNorm has given its logarithm unit variance."""
        return (self.log_layer.orders * self.field_norm.weight).detach()

    def snapshot(self) -> dict[str, list[float]]:
        exponents = self.exponents().float().cpu()
        return {
            "field_orders": exponents.quantile(torch.tensor(QUANTILES)).tolist(),
            "cross_orders": exponents.abs().sum(1).quantile(torch.tensor(QUANTILES)).tolist(),
        }
