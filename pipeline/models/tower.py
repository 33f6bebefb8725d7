"""What the pipeline asks of a model."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import Annotated, Any

from torch import Tensor, nn


class Bounds:
    """Limits on a constructor argument. Settings are checked against them, by pydantic's protocol."""

    def __init__(self, **limits: float) -> None:
        self.limits = limits

    def __get_pydantic_core_schema__(self, source: type, handler: Callable[[type], dict]) -> dict:
        return {**handler(source), **self.limits}


Size = Annotated[int, Bounds(ge=1)]
Positive = Annotated[float, Bounds(gt=0)]
Rate = Annotated[float, Bounds(ge=0, lt=1)]


class Tower(nn.Module):
    """Maps one table row per field to a logit. The pipeline owns, shards and trains the tables.

    A subclass's constructor takes `fields`, the number of fields, and then its settings.
    """

    def __init__(self, embedding_dim: int, init_std: float) -> None:
        super().__init__()
        self.embedding_dim = embedding_dim
        self.init_std = init_std

    def forward(self, embeddings: Tensor, values: Tensor) -> Tensor:
        """embeddings [rows, fields, dim], values [rows, fields] -> logits [rows].

        A numeric field's value is in (0, 1]; any other field's is 1.
        """
        raise NotImplementedError


def field_values(numeric_values: Tensor, fields: int) -> Tensor:
    """[rows, numeric fields] -> [rows, fields]. Numeric fields come last."""
    return nn.functional.pad(numeric_values, (fields - numeric_values.shape[1], 0), value=1.0)


def tower_class(target: str) -> type[Tower]:
    found = pkgutil.resolve_name(target)
    if not (isinstance(found, type) and issubclass(found, Tower)):
        raise ValueError(f"{target} is not a subclass of {Tower.__module__}.Tower")
    return found


def build_tower(settings: Mapping[str, Any], fields: int) -> Tower:
    arguments = {**settings, "fields": fields}
    return tower_class(arguments.pop("_target_"))(**arguments)
