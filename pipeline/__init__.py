"""AFN+ click models: training on Ray and TorchRec, and scoring without either.

Each function imports what it needs, so that `pipeline.models` imports where only torch is installed.
"""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from upath import UPath

    from pipeline.api import Result
    from pipeline.serving.model import Model

__all__ = ["export", "fit", "load_model"]


def fit(train: Any, label: str | Sequence[str], overrides: Sequence[str] = ()) -> "Result":
    """Trains as `afnplus fit` does. `train` is a path, an Arrow, pandas or Polars table, or a Ray Dataset."""
    from pipeline.api import fit_model

    return fit_model(train, label, overrides)


def load_model(path: str | PathLike[str], precision: str = "fp32") -> "Model":
    """Opens a `model/` folder or a registry's live version, local or at an fsspec URL."""
    from pipeline.daily.registry import model_folder
    from pipeline.serving.model import Model

    return Model(model_folder(str(path)), precision)


def export(
    model: "Model | str | PathLike[str]", output: str | PathLike[str], overrides: Sequence[str] = ()
) -> "Path | UPath":
    """Writes `output/model.onnx` as `afnplus export` does, and gives its path."""
    from pipeline.api import export_model

    return export_model(model, output, overrides)
