"""The settings of `fit`, of its stages and of `predict`."""

import inspect
import re
from typing import Annotated, Any, Literal, Self, get_args, get_type_hints

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    create_model,
    model_validator,
)

from pipeline.errors import UserError
from pipeline.models.labels import ObjectiveName
from pipeline.settings.data import DataSettings
from pipeline.settings.section import Delimiter, Location, Section, Seed, Text, validate

# The combined model's key in metrics.json.
ENSEMBLE = "ensemble"
OBJECTIVE_NAMES = get_args(ObjectiveName.__value__)
Precision = Literal["auto", "bf16", "fp32"]


class TrainSettings(Section):
    epochs: PositiveInt
    patience: PositiveInt
    batch_size: Annotated[int, Field(ge=2)] | None
    learning_rate: PositiveFloat
    table_learning_rate: PositiveFloat
    table_l2: NonNegativeFloat | None
    unseen_rate: Annotated[float, Field(ge=0, le=0.1)] = 0.02
    label_weights: list[PositiveFloat] = []
    average_weights: bool
    precision: Precision


class ClusterSettings(Section):
    address: Text | None
    workers: PositiveInt
    cpus: NonNegativeInt | None
    gpus: bool
    side_by_side: bool
    sharding: Literal["auto", "table_wise", "row_wise", "column_wise"]
    restarts: NonNegativeInt
    wait_minutes: NonNegativeFloat
    triton: bool


class RunSettings(Section):
    dir: Location | None
    overwrite: bool
    checkpoint_seconds: NonNegativeFloat


class MlflowSettings(Section):
    uri: Location | None
    experiment: Text


class FitSettings(Section):
    """Of `fit` and of its stages."""

    data: DataSettings
    towers: Annotated[dict[str, dict[str, Any]], Field(min_length=1)]
    train: TrainSettings
    cluster: ClusterSettings
    run: RunSettings
    mlflow: MlflowSettings
    seed: Seed
    objective: ObjectiveName | list[ObjectiveName]

    @model_validator(mode="before")
    @classmethod
    def _give_the_data_its_objective(cls, values: Any) -> Any:
        given = values["objective"] if isinstance(values["objective"], list) else [values["objective"]]
        for name in (name for name in given or [given] if name not in OBJECTIVE_NAMES):
            raise ValueError(f"objective={name} is none of {', '.join(OBJECTIVE_NAMES)}")
        return values | {"data": values["data"] | {"objective": given[0] if len(given) == 1 else given}}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.train.batch_size is not None and self.train.batch_size < 2 * self.cluster.workers:
            raise ValueError("train.batch_size is global, and must give each of cluster.workers two rows")
        if self.data.label and len(self.train.label_weights) not in (0, len(self.data.objectives)):
            raise ValueError("train.label_weights needs one number for each label, or none")
        if self.cluster.triton and not self.cluster.gpus:
            raise ValueError("cluster.triton=true needs cluster.gpus=true")
        for name, tower in self.towers.items():
            self.towers[name] = _checked_tower(name, tower)
        return self


class PredictSettings(Section):
    model: Location
    input: Location
    output: Location
    keep: list[Text]
    delimiter: Delimiter | None
    backslash_escapes: bool | None
    columns: list[Text]
    overwrite: bool
    precision: Precision
    cluster: ClusterSettings


def _checked_tower(name: str, values: dict[str, Any]) -> dict[str, Any]:
    """A tower's settings are its constructor's arguments."""
    # Deferred, so that data tasks do not import torch.
    from pipeline.models.tower import FROM_DATA, tower_class

    if name == ENSEMBLE or not re.fullmatch(r"\w+", name):
        raise UserError(f"towers.{name}: a tower's name is one word, and not {ENSEMBLE!r}.")
    arguments = dict(values)
    target = arguments.pop("_target_", "")
    try:
        constructor = tower_class(target).__init__
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UserError(f"towers.{name}._target_={target} does not name a tower: {error}.") from error
    hints = get_type_hints(constructor, include_extras=True)
    fields: dict[str, Any] = {
        key: (hints.get(key, Any), ... if parameter.default is parameter.empty else parameter.default)
        for key, parameter in inspect.signature(constructor).parameters.items()
        if key not in ("self", *FROM_DATA)
    }
    checked = validate(create_model(name, __base__=Section, **fields), arguments, f"towers.{name}.")
    return {"_target_": target, **checked.model_dump(mode="json")}
