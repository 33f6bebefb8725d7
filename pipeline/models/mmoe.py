"""Multi-gate mixture of experts (Ma et al., KDD 2018). With x = concat(v_1, ..., v_m), for label k:

logit_k = MLP_k(sum_i softmax(W_k x)_i expert_i(x))
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pipeline.models.bases import Interacting
from pipeline.models.layers import Gate, hidden_layers, mlp
from pipeline.models.tower import Positive, Rate, Size, Sizes


class MMoE(Interacting):
    def __init__(
        self,
        fields: int,
        embedding_dim: Size,
        init_std: Positive,
        gain: Positive,
        experts: Size,
        expert_hidden: Sizes,
        hidden: Sequence[Size],
        dropout: Rate,
        labels: int = 1,
    ) -> None:
        super().__init__(embedding_dim, init_std, gain)
        width = fields * embedding_dim
        self.experts = nn.ModuleList(hidden_layers(width, expert_hidden, dropout) for _ in range(experts))
        self.gates = nn.ModuleList(Gate(width, experts) for _ in range(labels))
        self.heads = nn.ModuleList(mlp(expert_hidden[-1], hidden, dropout) for _ in range(labels))

    def interact(self, vectors: Tensor) -> Tensor:
        inputs = vectors.flatten(1)
        experts = [expert(inputs) for expert in self.experts]
        logits = [head(gate(inputs, experts)) for gate, head in zip(self.gates, self.heads, strict=True)]
        return torch.cat(logits, dim=1).squeeze(1)
