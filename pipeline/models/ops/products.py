"""Matrix products, in the precision and by the library that suit the hardware."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pipeline.errors import UserError

# Of a smaller product, calling oneDNN takes longer than the arithmetic, and each new shape is compiled first.
LEAST_ONEDNN_MULTIPLICATIONS = 2**21
PACKED_FOR_ROWS = 512


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 natively. Emulation is far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _onednn_dtypes() -> set[torch.dtype]:
    """MKL, torch's default for fp32, leaves AVX-512 unused on AMD's processors. On Intel's it is the faster."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"):
        return set()
    dtypes = {torch.bfloat16} if has_bf16(torch.device("cpu")) else set()
    return dtypes if "Intel" in torch.cpu.get_capabilities()["cpu_name"] else dtypes | {torch.float32}


ONEDNN_DTYPES = _onednn_dtypes()


def wants_bf16(precision: str, device: torch.device, setting: str = "train.precision") -> bool:
    if precision not in ("auto", "bf16", "fp32"):
        raise UserError(f"{setting}={precision} is none of auto, bf16 and fp32.")
    if precision == "bf16" and not has_bf16(device):
        raise UserError(f"{setting}=bf16 needs bf16 instructions, which this {device.type} device lacks.")
    return precision != "fp32" and has_bf16(device)


def product_dtype(operand: Tensor) -> torch.dtype:
    """The precision that the caller's autocast asks of products."""
    device = operand.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else operand.dtype


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right, outside autograd."""
    # torch hands bf16 to oneDNN by itself.
    if left.dtype != torch.float32 or not _suits_onednn(left, right):
        return left @ right
    if not left.is_contiguous() and min(left.shape) > right.shape[1]:
        # This entry point copies a left operand that is not contiguous, so let that not be the largest matrix.
        return product(right.T, left.T).T
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")


def linear(inputs: Tensor, weight: Tensor) -> Tensor:
    """inputs @ weight.T, within autograd."""
    if inputs.dim() == 2 and product_dtype(inputs) == torch.float32 and _suits_onednn(inputs, weight.T):
        return _Linear.apply(inputs, weight)
    return torch.nn.functional.linear(inputs, weight)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        # What follows may work in place, which autograd forbids on a view.
        return product(inputs, weight.T).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (inputs, weight), (d_outputs,) = ctx.saved_tensors, gradients
        return product(d_outputs, weight), product(d_outputs.T, inputs)


class Factor:
    """The right operand of many products, outside autograd. oneDNN lays it out for its kernels only once."""

    def __init__(self, matrix: Tensor) -> None:
        self.matrix = matrix

    def product(self, left: Tensor, bias: Tensor | None = None) -> Tensor:
        # oneDNN copies a left operand that is not contiguous, which only a much wider result repays.
        if _suits_onednn(left, self.matrix) and (left.is_contiguous() or self.matrix.shape[1] > 4 * left.shape[1]):
            return torch.ops.mkldnn._linear_pointwise(left, self._packed, bias, "none", [], "")
        return left.mm(self.matrix) if bias is None else bias.addmm(left, self.matrix)

    def product_with_line(self, left: Tensor, inputs: Tensor, slopes: Tensor, offsets: Tensor) -> Tensor:
        """left @ matrix + slopes * inputs + offsets. The product is not rounded before the sum."""
        if _suits_onednn(left, self.matrix):
            return torch.ops.mkldnn._linear_pointwise.binary(left, inputs * slopes, self._packed, offsets, "add")
        return torch.addcmul(offsets, inputs, slopes).addmm_(left, self.matrix)

    @cached_property
    def _packed(self) -> Tensor:
        return torch.ops.mkldnn._reorder_linear_weight(self.matrix.T, PACKED_FOR_ROWS)

    def __reduce__(self) -> tuple[type, tuple[Tensor]]:
        # oneDNN's layout cannot be pickled.
        return Factor, (self.matrix,)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return left.dtype in ONEDNN_DTYPES and left.is_cpu and left.numel() * right.shape[1] >= LEAST_ONEDNN_MULTIPLICATIONS
