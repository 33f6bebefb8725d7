"""A trained tower in the form that scores fastest."""

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_linear_bn_eval

from pipeline.models.layers import Dropout
from pipeline.models.tiled_log_layer import FoldedLogLayer, TiledLogLayer
from pipeline.models.tower import Tower


@torch.no_grad()
def fold(tower: Tower, rows: int, dtype: torch.dtype) -> None:
    """Moves BatchNorm into the weights beside it, for batches of about `rows` and products in `dtype`.

    The tower can then only score. One of the user's own stays as it is, since it may reach into its layers.
    """
    if not type(tower).__module__.startswith("pipeline."):
        return
    for name, part in tower.eval().named_children():
        if isinstance(part, TiledLogLayer):
            setattr(tower, name, FoldedLogLayer(part, rows, dtype))
        elif isinstance(part, nn.Sequential):
            setattr(tower, name, _folded(part))


def _folded(layers: nn.Sequential) -> nn.Sequential:
    kept: list[nn.Module] = []
    for layer in layers:
        if isinstance(layer, nn.BatchNorm1d) and kept and isinstance(kept[-1], nn.Linear):
            kept[-1] = fuse_linear_bn_eval(kept[-1], layer)
        elif not isinstance(layer, Dropout):
            kept.append(layer)
    return nn.Sequential(*kept).eval()
