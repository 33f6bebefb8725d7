"""The types and limits of every setting. Their defaults are in conf/."""

import inspect
import re
from collections import Counter
from typing import Annotated, Any, Literal, Self, TypeVar, get_type_hints

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from pipeline.errors import UserError, did_you_mean

# The combined model's key in metrics.json.
ENSEMBLE = "ensemble"

Text = Annotated[str, Field(min_length=1)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Share = Annotated[float, Field(gt=0, lt=0.5)]
# A tab is hard to type in a shell, so `\t` stands for it.
Delimiter = Annotated[
    str, Field(pattern=r"^[\t -!#-~]$"), BeforeValidator(lambda text: "\t" if text == r"\t" else text)
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @field_validator("*", mode="before")
    @classmethod
    def _keep_truth_from_numbers(cls, value: Any, info: ValidationInfo) -> Any:
        """pydantic would take true for 1; as text, only a flag accepts it."""
        return (
            str(value)
            if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not Any
            else value
        )


class SyntheticSettings(Section):
    shape: Literal["small", "criteo"]
    rows: PositiveInt


class DataSettings(Section):
    # Presets for public data sets build their paths from it.
    root: Text | None = None
    train: Text | None
    valid: Text | None
    test: Text | None
    label: Text | None
    categorical: list[Text]
    numeric: list[Text]
    ignore: list[Text]
    delimiter: Delimiter | None
    held_out_share: Share
    seed: Seed
    min_count: PositiveInt
    max_vocabulary: Annotated[int, Field(ge=1, lt=2**31 - 1)]
    paper_neurons: PositiveInt
    synthetic: SyntheticSettings

    @property
    def label_column(self) -> str:
        assert self.label is not None
        return self.label

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.train is None and (self.valid or self.test or self.label):
            raise ValueError("data.train must name the training files, or data=NAME a preset")
        if self.train is not None and self.label is None:
            raise ValueError("data.label must name the label column")
        roles = Counter([*{*self.categorical}, *{*self.numeric}, *{*self.ignore}, self.label])
        for name, times in roles.items():
            if times > 1:
                raise ValueError(
                    f"{name!r} is in more than one of data.label, data.categorical, data.numeric and data.ignore"
                )
        return self


class TrainSettings(Section):
    epochs: PositiveInt
    patience: PositiveInt
    batch_size: Annotated[int, Field(ge=2)] | None
    learning_rate: PositiveFloat
    table_learning_rate: PositiveFloat
    table_l2: NonNegativeFloat | None
    average_weights: bool
    precision: Literal["auto", "bf16", "fp32"]


class ClusterSettings(Section):
    address: Text | None
    workers: PositiveInt
    gpus: bool
    side_by_side: bool
    sharding: Literal["auto", "table_wise", "row_wise", "column_wise"]


class RunSettings(Section):
    dir: Text | None
    overwrite: bool


class FitSettings(Section):
    """Of `fit` and of its stages."""

    data: DataSettings
    towers: Annotated[dict[str, dict[str, Any]], Field(min_length=1)]
    train: TrainSettings
    cluster: ClusterSettings
    run: RunSettings
    seed: Seed

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.train.batch_size is not None and self.train.batch_size < 2 * self.cluster.workers:
            raise ValueError("train.batch_size is global, and must give each of cluster.workers two rows")
        for name, tower in self.towers.items():
            self.towers[name] = _checked_tower(name, tower)
        return self


class PredictSettings(Section):
    model: Text
    input: Text
    output: Text
    keep: list[Text]
    delimiter: Delimiter | None
    overwrite: bool
    cluster: ClusterSettings


SettingsT = TypeVar("SettingsT", bound=Section)


def validate(kind: type[SettingsT], values: Any, prefix: str = "") -> SettingsT:
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
    key = prefix + ".".join(map(str, problem["loc"]))
    if problem["type"] == "value_error":
        raise UserError(f"{problem['ctx']['error']}.")
    if problem["type"] == "extra_forbidden":
        raise UserError(f"There is no setting {key}.{did_you_mean(str(problem['loc'][-1]), kind.model_fields)}")
    if problem["type"] == "missing":
        raise UserError(f"{key} must be set.")
    if problem["type"] == "string_pattern_mismatch":
        problem["msg"] = "Input should be one character"
    raise UserError(f"{key}={problem['input']} is not valid: {problem['msg'].replace('Input', 'it')}.")


def _checked_tower(name: str, values: dict[str, Any]) -> dict[str, Any]:
    """A tower's settings are its constructor's arguments."""
    # Deferred, so that data tasks do not import torch.
    from pipeline.models.tower import tower_class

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
        if key not in ("self", "fields")
    }
    checked = validate(create_model(name, __base__=Section, **fields), arguments, f"towers.{name}.")
    return {"_target_": target, **checked.model_dump(mode="json")}
