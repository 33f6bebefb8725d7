"""The settings of `retrain`, `backtest` and `models`."""

import datetime
from typing import Annotated, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
    model_validator,
)

from pipeline.settings.export import OnnxSettings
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
    rmse: float = 0.002
    ndcg: float = 0.001
    calibration: float
    standard_errors: NonNegativeFloat


class DailySettings(FitSettings):
    # As text, since a number would be taken for seconds since 1970.
    date: Annotated[datetime.date, BeforeValidator(str)] | None
    window: Annotated[int, Field(ge=1, le=3660)]
    from_scratch: bool
    checks: CheckSettings
    gate: GateSettings

    @model_validator(mode="after")
    def _check_days(self) -> Self:
        if not (self.data.synthetic.days if self.data.is_synthetic else self.data.train and self.data.date):
            raise ValueError("A daily job needs data.train, and data.date to name the column or partition of its days")
        if self.data.valid or self.data.test:
            raise ValueError("A daily job holds out rows of the newest day, and takes no data.valid or data.test")
        return self


class RetrainSettings(DailySettings):
    registry: Location
    keep_versions: PositiveInt
    export: bool = False
    onnx: OnnxSettings = OnnxSettings(tables="fp32", keys=[])

    def for_day(self, day: str) -> Self:
        return self.model_copy(update={"date": datetime.date.fromisoformat(day)})


class BacktestSettings(DailySettings):
    days: Annotated[int, Field(ge=1, le=3660)]

    def for_retrain(self, registry: str) -> RetrainSettings:
        """Its models go to no tracker, and its run folders lie in the registry."""
        values = self.model_dump(exclude={"days"})
        values["run"]["dir"] = values["mlflow"]["uri"] = None
        return RetrainSettings.model_validate(values | {"registry": registry, "keep_versions": 1})


class ModelsSettings(Section):
    registry: Location
    action: Literal["list", "promote", "rollback"]
    version: Text | None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.action == "promote") != (self.version is not None):
            raise ValueError("action=promote needs a version, and no other action takes one")
        return self
