"""Matrix products, in the precision and by the library that suit the hardware."""

import torch
from torch import Tensor

from pipeline.errors import UserError

# MKL, torch's default, leaves AVX-512 unused on AMD processors; oneDNN uses it on any.
PREFER_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def has_bf16(device: torch.device) -> bool:
    """Whether the device multiplies bf16 natively. Emulation is far slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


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
    if not (PREFER_ONEDNN and left.is_cpu and left.dtype == torch.float32 and left.numel()):
        return left @ right
    if not left.is_contiguous() and min(left.shape) > right.shape[1]:
        # This entry point copies a left operand that is not contiguous, so let that not be the largest matrix.
        return product(right.T, left.T).T
    return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
