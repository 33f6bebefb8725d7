"""The settings of `retrain` and `models`."""

import datetime
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
    model_validator,
)

from pipeline.settings.fit import FitSettings
from pipeline.settings.section import Location, Section, Text


class CheckSettings(Section):
    enabled: bool
    min_rows: Annotated[float, Field(ge=0, le=1)]
    click_odds: Annotated[float, Field(ge=1)]
    null_rise: Annotated[float, Field(ge=0, le=1)]
    min_lift: Annotated[float, Field(ge=0, le=1)]


class GateSettings(Section):
    enabled: bool
    auc: float
    logloss: float
    calibration: float
    standard_errors: NonNegativeFloat


class RetrainSettings(FitSettings):
    registry: Location
    # As text, since a number would be taken for seconds since 1970.
    date: Annotated[datetime.date, BeforeValidator(str)] | None
    window: Annotated[int, Field(ge=1, le=3660)]
    from_scratch: bool
    keep_versions: PositiveInt
    checks: CheckSettings
    gate: GateSettings

    @model_validator(mode="after")
    def _check_days(self) -> Self:
        if self.data.train is None or self.data.date is None:
            raise ValueError("retrain needs data.train, and data.date to name the column or partition of its days")
        if self.data.valid or self.data.test:
            raise ValueError("retrain holds out rows of the newest day, and takes no data.valid or data.test")
        return self


class ModelsSettings(Section):
    registry: Location
    action: Literal["list", "promote", "rollback"]
    version: Text | None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.action == "promote") != (self.version is not None):
            raise ValueError("action=promote needs a version, and no other action takes one")
        return self
