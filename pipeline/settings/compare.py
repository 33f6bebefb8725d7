"""The settings of `compare`."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from pipeline.settings.fit import FitSettings
from pipeline.settings.section import Text

AFN_PLUS = ["afn", "dnn"]


class CompareSettings(FitSettings):
    seeds: Annotated[int, Field(ge=1, le=1000)]
    blends: list[Annotated[list[Text], Field(min_length=2)]] | None

    @property
    def wanted_blends(self) -> list[list[str]]:
        if self.blends is None:
            return [AFN_PLUS] if set(AFN_PLUS) <= self.towers.keys() else []
        return self.blends

    @model_validator(mode="after")
    def _check_blends(self) -> Self:
        for names in self.blends or []:
            if len(self.towers.keys() & names) < len(names):
                raise ValueError(
                    f"blends has {names}, and each must name different ones of the towers {list(self.towers)}"
                )
        return self
