"""Deep Interest Network (Zhou et al., KDD 2018). For each pair of a target q and a history k_1..k_T:

    interest = sum_t a(concat(q, k_t, q * k_t)) k_t
    logit = MLP(concat(v_1, ..., v_m, each pair's interest))

As in the paper, the weights a(...) come from one hidden layer, and are not normalised.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.models.layers import mlp
from pipeline.models.schema import Column, paired_fields
from pipeline.models.tower import Items, Pairs, Positive, Rate, Size, Tower


class DIN(Tower):
    def __init__(
        self,
        columns: Sequence[Column],
        embedding_dim: Size,
        init_std: Positive,
        gain: Positive,
        pairs: Pairs,
        attention_dim: Size,
        hidden: Sequence[Size],
        dropout: Rate,
        labels: int = 1,
    ) -> None:
        super().__init__(embedding_dim, init_std)
        self.gain, self.pairs = gain, paired_fields(pairs, columns)
        for history in (columns[field] for _, field in self.pairs if not columns[field].is_list):
            raise ValueError(f"pairs has {history.name!r} as a history, and it is no list or sequence.")
        self.itemised = {history: embedding_dim for _, history in self.pairs}
        self.attentions = nn.ModuleList(
            nn.Sequential(nn.Linear(3 * embedding_dim, attention_dim), nn.PReLU(), nn.Linear(attention_dim, 1))
            for _ in pairs
        )
        self.mlp = mlp((len(columns) + len(pairs)) * embedding_dim, hidden, dropout, labels)

    def forward(self, embeddings: Tensor, values: Tensor, *items: Items) -> Tensor:
        vectors, by_field = embeddings * (self.gain * values[..., None]), dict(zip(self.itemised, items, strict=True))
        inputs = [vectors.flatten(1)]
        for (target, field), attention in zip(self.pairs, self.attentions, strict=True):
            history = by_field[field]
            inputs.append(self._interest(attention, vectors[:, target], history))
        return self.mlp(torch.cat(inputs, dim=1)).squeeze(1)

    def _interest(self, attention: Any, queries: Tensor, history: Items) -> Tensor:
        """The first layer takes a query, a key and their product. The query's part is worked out once for its row."""
        (first, activation, last), (rows, dim), keys = attention, queries.shape, history.vectors
        of_query, of_key, of_product = first.weight.T.split(dim)
        hidden = history.spread(torch.addmm(first.bias, queries, of_query))
        for inputs, weight in ((keys, of_key), (history.spread(queries) * keys, of_product)):
            hidden = hidden.addmm_(inputs.to(hidden.dtype), (self.gain * weight).to(hidden.dtype))
        return self.gain * history.total(last(activation(hidden)) * keys, rows)
