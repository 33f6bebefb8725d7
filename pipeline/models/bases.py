"""What the models beside AFN have in common: scaled embeddings, and for some a linear part."""

import torch
from torch import Tensor, nn

from pipeline.models.tower import Items, Tower


class Interacting(Tower):
    """logit = interact(v), where v_i = gain x_i e_i.

    BatchNorm makes AFN and the DNN indifferent to their tables' scale, and the defaults suit such tables.
    A gain gives a model that is not indifferent `gain` times the tables' learning rate, and their L2 over gain².
    """

    def __init__(self, embedding_dim: int, init_std: float, gain: float) -> None:
        super().__init__(embedding_dim, init_std)
        self.gain = gain

    def forward(self, embeddings: Tensor, values: Tensor, *items: Items) -> Tensor:
        return self.interact(embeddings * (self.gain * values[..., None]))

    def interact(self, vectors: Tensor) -> Tensor:
        """[rows, fields, dim] -> [rows]"""
        raise NotImplementedError


class WithLinearPart(Interacting):
    """logit = b + sum_i linear_gain w_i x_i + interact(v). Each table row holds w_i, and then e_i."""

    def __init__(self, embedding_dim: int, init_std: float, gain: float, linear_gain: float) -> None:
        super().__init__(1 + embedding_dim, init_std, gain)
        self.linear_gain = linear_gain
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, embeddings: Tensor, values: Tensor, *items: Items) -> Tensor:
        weights, rest = embeddings.split([1, self.embedding_dim - 1], dim=2)
        return self.bias + self.linear_gain * (weights.squeeze(2) * values).sum(1) + super().forward(rest, values)
