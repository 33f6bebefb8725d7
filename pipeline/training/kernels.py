"""Whether TorchRec's kernels, which come from fbgemm, can work with the torch and the GPUs at hand."""

import re
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version

from pipeline.errors import UserError

# fbgemm 1.N is compiled against torch 2.(N + 5).
TORCH_MINOR_OFFSET = 5
# Its wheel on PyPI has kernels for sm_80, sm_90a and sm_100, and no PTX from which a driver could make others.
CAPABILITIES = (8, 9, 10)


def require_matching_torch() -> None:
    """By versions alone, since a mismatch may load and then crash. Nightly builds pass."""
    try:
        fbgemm, torch = version("fbgemm-gpu"), version("torch")
    except PackageNotFoundError:
        # A build of the user's own goes by another name.
        return
    if release := re.fullmatch(r"1\.(\d+)\.\d+(\+cpu|\+cu\d+)?", fbgemm):
        wanted = f"2.{int(release[1]) + TORCH_MINOR_OFFSET}"
        if not torch.startswith(f"{wanted}."):
            raise UserError(
                f"fbgemm {fbgemm} works only with torch {wanted}, and torch {torch} is installed: "
                "install afnplus again, in a virtual environment of its own."
            )


def require_supported_cards() -> None:
    """Those that this process sees. A build from elsewhere than PyPI may have other kernels, and passes."""
    import torch

    try:
        fbgemm = version("fbgemm-gpu")
    except PackageNotFoundError:
        return
    for card in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
        if fbgemm.endswith("+cpu"):
            raise UserError("cluster.gpus=true needs fbgemm's CUDA build: install afnplus with AFNPLUS_DEVICE=cuda.")
        if re.fullmatch(r"1\.\d+\.\d+", fbgemm) and card.major not in CAPABILITIES:
            raise UserError(
                f"fbgemm {fbgemm} has no kernels for the {card.name}, of compute capability {card.major}.{card.minor}. "
                "It runs on 8.x to 10.x, such as the A10, L4, A100, H100 and B200."
            )


def load_kernels() -> None:
    """Not on a driver, whose node may have no GPU."""
    require_matching_torch()
    try:
        import_module("fbgemm_gpu")
    except (ImportError, OSError) as error:
        raise UserError(
            f"fbgemm does not load with this torch ({error.__cause__ or error}): its CUDA build needs torch's CUDA "
            "build and an NVIDIA driver, and without them afnplus installs with AFNPLUS_DEVICE=cpu."
        ) from error
