"""The types and limits of every setting. Their defaults are in conf/."""

import datetime
import inspect
import re
from collections import Counter
from itertools import combinations
from typing import Annotated, Any, Literal, Self, TypeVar, get_type_hints

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    create_model,
    field_validator,
    model_validator,
)

from pipeline.errors import UserError, did_you_mean, without_credentials

# The combined model's key in metrics.json.
ENSEMBLE = "ensemble"

# The lists of columns that overrule the inference. A later one says more about a column than `hashed` does.
FEATURE_ROLES = ("hashed", "categorical", "numeric", "buckets", "lists", "sequences", "timestamps")
EPOCH_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
MAX_LIST_LENGTH = 10_000
GB = 10**9


def _refuse_credentials(location: str) -> str:
    """Locations are printed, logged and saved."""
    if without_credentials(location) != location:
        raise ValueError(
            f"{without_credentials(location)} holds credentials. Give them in the environment, as "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY for S3, or in fsspec's configuration"
        )
    return location


Text = Annotated[str, Field(min_length=1)]
Location = Annotated[Text, AfterValidator(_refuse_credentials)]
TableRows = Annotated[int, Field(ge=1, lt=2**31 - 1)]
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


class Layout(Section):
    """One way in which a public data set is distributed: each split's file patterns, below `data.root`."""

    train: list[Text]
    valid: list[Text] = Field(default_factory=list)
    test: list[Text] = Field(default_factory=list)


class DataSettings(Section):
    root: Location | None = None
    layouts: list[Layout]
    train: Location | None
    valid: Location | None
    test: Location | None
    delimiter: Delimiter | None
    backslash_escapes: bool
    columns: list[Text]
    label: Text | None
    weight: Text | None
    group: Text | None
    date: Text | None
    categorical: list[Text]
    hashed: list[Text]
    numeric: list[Text]
    buckets: list[Text]
    lists: list[Text]
    sequences: list[Text]
    timestamps: list[Text]
    ignore: list[Text]
    held_out_share: Share
    negative_rate: Annotated[float, Field(gt=0, le=1)]
    seed: Seed
    min_count: PositiveInt
    max_vocabulary: TableRows
    hash_above: PositiveInt
    hash_rows: TableRows | None
    bucket_count: Annotated[int, Field(ge=2, le=1024)]
    list_separator: Text
    sequence_length: Annotated[int, Field(ge=1, le=MAX_LIST_LENGTH)]
    time_format: Text | None
    paper_neurons: PositiveInt
    synthetic: SyntheticSettings

    @property
    def is_synthetic(self) -> bool:
        return self.train is None and not self.layouts

    @property
    def label_column(self) -> str:
        assert self.label is not None
        return self.label

    @property
    def declared(self) -> dict[str, str]:
        """The setting that says what each column is, for those that one names."""
        return {name: role for role in FEATURE_ROLES for name in getattr(self, role)}

    @property
    def targets(self) -> dict[str, str]:
        """The columns that say what a row is, by their settings."""
        return {role: name for role in ("label", "weight", "group", "date") if (name := getattr(self, role))}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.is_synthetic and (self.valid or self.test or self.label):
            raise ValueError("data.train must name the training files, or data=NAME a preset")
        if self.layouts and self.root is None:
            raise ValueError("data.root must be set")
        if not self.is_synthetic and self.label is None:
            raise ValueError("data.label must name the label column")
        if len(set(self.columns)) < len(self.columns):
            raise ValueError(f"data.columns holds {Counter(self.columns).most_common()[0][0]!r} more than once")
        if self.time_format and self.time_format not in EPOCH_UNITS and "%" not in self.time_format:
            raise ValueError(f"data.time_format is one of {', '.join(EPOCH_UNITS)}, or a pattern such as %Y%m%d%H")
        roles = {role: getattr(self, role) for role in (*FEATURE_ROLES, "ignore")}
        roles |= {role: [name] for role, name in self.targets.items()}
        for first, second in combinations(roles, 2):
            shared = [name for name in roles[first] if name in roles[second]]
            if shared and not _can_share(first, second):
                raise ValueError(f"{shared[0]!r} is in both data.{first} and data.{second}")
        return self


def _can_share(first: str, second: str) -> bool:
    """Whether two settings, in the order that `_check` lists them, may name one column."""
    if second in ("group", "date"):
        return first != "label"
    return (first == "hashed" and second in ("categorical", "lists", "sequences")) or (first, second) == (
        "ignore",
        "weight",
    )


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
    restarts: NonNegativeInt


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

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.train.batch_size is not None and self.train.batch_size < 2 * self.cluster.workers:
            raise ValueError("train.batch_size is global, and must give each of cluster.workers two rows")
        for name, tower in self.towers.items():
            self.towers[name] = _checked_tower(name, tower)
        return self


class SchemaSettings(Section):
    tables: dict[Text, TableRows]
    rows: PositiveInt


class NodeSettings(Section):
    workers: PositiveInt
    gpu_memory_gb: PositiveFloat
    memory_gb: PositiveFloat


class PlanSettings(FitSettings):
    # pydantic has a use for the plain name.
    schema_: Annotated[SchemaSettings, Field(alias="schema")]
    node: NodeSettings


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


class PredictSettings(Section):
    model: Location
    input: Location
    output: Location
    keep: list[Text]
    delimiter: Delimiter | None
    backslash_escapes: bool | None
    columns: list[Text]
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
