"""What a model predicts. Without torch, which data tasks never import."""

from dataclasses import dataclass
from typing import Literal

type ObjectiveName = Literal["binary", "regression", "ranking"]


@dataclass(frozen=True)
class Label:
    """The defaults are those of a click. The numbers come from the training rows, and a warm start keeps them."""

    column: str = ""
    objective: ObjectiveName = "binary"
    # What a tower's output is multiplied by; and the least prediction.
    scale: float = 1
    floor: float | None = None
    # Features are chosen as if the rows above this were clicks. Past rates map this range to 0 and 1.
    threshold: float = 0
    span: tuple[float, float] = (0, 1)
