"""Each objective's loss, summed over a batch. `scores` have their offset, and are in units of the label's scale."""

import torch
from torch import Tensor, nn


def logloss(scores: Tensor, labels: Tensor, weights: Tensor, groups: Tensor | None) -> Tensor:
    return nn.functional.binary_cross_entropy_with_logits(scores, labels, weights, reduction="sum")


def squared_error(scores: Tensor, labels: Tensor, weights: Tensor, groups: Tensor | None) -> Tensor:
    """With a scale of half the label's deviation, it has the slopes and the curvature of logloss on a fair coin."""
    return weights @ (scores - labels).square() / 8


def listwise(scores: Tensor, labels: Tensor, weights: Tensor, groups: Tensor | None) -> Tensor:
    """Cross-entropy of the softmax within each group. `groups` count from 0. A row of no weight is in none."""
    assert groups is not None
    zeros, scores = torch.zeros_like(scores), scores.masked_fill(weights == 0, -1e4)
    centred = scores - zeros.scatter_reduce(0, groups, scores.detach(), "amax", include_self=False)[groups]
    gains = labels.exp2() - 1
    gains = gains / zeros.scatter_reduce(0, groups, gains, "amax")[groups].clamp(min=1e-30)
    return (weights * gains) @ (zeros.index_add(0, groups, centred.exp())[groups].log() - centred)
