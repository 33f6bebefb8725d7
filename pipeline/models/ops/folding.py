"""A trained tower in the form that scores fastest."""

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_linear_bn_eval

from pipeline.models.ops.products import Factor
from pipeline.models.ops.tiled_log_layer import FoldedLogLayer, TiledLogLayer
from pipeline.models.ops.tuning import tuned
from pipeline.models.tower import Tower


@torch.no_grad()
def folded(tower: Tower, dtype: torch.dtype) -> Tower:
    """Moves BatchNorm into the weights beside it, for products in `dtype`.

    The tower can then only score. One of the user's own is only tuned, since it may reach into its layers.
    """
    tuned(tower)
    if not type(tower).__module__.startswith("pipeline."):
        return tower
    for name, part in tower.eval().named_children():
        if isinstance(part, TiledLogLayer):
            setattr(tower, name, FoldedLogLayer(part, dtype))
        elif isinstance(part, nn.Sequential):
            setattr(tower, name, _folded(part, dtype))
    return tower


def _folded(layers: nn.Sequential, dtype: torch.dtype) -> nn.Sequential:
    fused: list[nn.Module] = []
    for layer in layers:
        if isinstance(layer, nn.BatchNorm1d) and fused and isinstance(fused[-1], nn.Linear):
            fused[-1] = _FixedLinear(fuse_linear_bn_eval(fused[-1], layer), dtype)
        elif not isinstance(layer, nn.Dropout):
            fused.append(layer)
    return nn.Sequential(*fused).eval()


class _FixedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.factor, self.bias = Factor(linear.weight.detach().T.to(dtype)), linear.bias.detach().to(dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.factor.product(inputs.to(self.bias.dtype), self.bias)
