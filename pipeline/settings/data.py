"""The settings under `data`."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from itertools import combinations
from typing import Annotated, Literal, Self
from zoneinfo import available_timezones

from pydantic import (
    Field,
    PositiveInt,
    model_validator,
)

from pipeline.models.labels import Label, ObjectiveName
from pipeline.settings.section import Delimiter, Effect, Location, Section, Seed, Share, TableRows, Text

# The lists of columns that overrule the inference. A later one says more about a column than `hashed` does.
FEATURE_ROLES = ("hashed", "categorical", "numeric", "buckets", "lists", "sequences", "timestamps", "vectors")
EPOCH_UNITS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
SERIAL_DAYS = "excel"
MAX_LIST_LENGTH = MAX_GROUP_ROWS = 10_000
MAX_LABELS = 32


@cache
def zone_names() -> frozenset[str]:
    return frozenset(available_timezones() - {"localtime", "Factory"})


def cross_name(columns: Sequence[str]) -> str:
    return "*".join(columns)


def intersection_names(first: str, second: str) -> tuple[str, str]:
    """Of the shared ids, and of their number."""
    return f"{first}&{second}", f"count({first}&{second})"


class SyntheticSettings(Section):
    shape: Literal["small", "criteo"]
    rows: PositiveInt
    days: Annotated[int, Field(ge=0, le=3660)] = 10


class Layout(Section):
    """One way in which a public data set is distributed: each split's file patterns, below `data.root`."""

    train: list[Text]
    valid: list[Text] = Field(default_factory=list)
    test: list[Text] = Field(default_factory=list)


class DataSettings(Section):
    """A new setting gets a default here that keeps the old behaviour. `fingerprints` says why."""

    root: Annotated[Location | None, Effect.FINDS_FILES] = None
    layouts: Annotated[list[Layout], Effect.FINDS_FILES]
    train: Annotated[Location | None, Effect.FINDS_FILES]
    valid: Annotated[Location | None, Effect.FINDS_FILES]
    test: Annotated[Location | None, Effect.FINDS_FILES]
    delimiter: Annotated[Delimiter | None, Effect.KEEPS_FEATURES]
    backslash_escapes: bool = False
    columns: Annotated[list[Text], Effect.FINDS_FILES]
    label: Text | Annotated[list[Text], Field(min_length=1, max_length=MAX_LABELS)] | None
    # The job's `objective`, which FitSettings copies here.
    objective: ObjectiveName | list[ObjectiveName] = "binary"
    trials: Annotated[Text | None, Effect.KEEPS_FEATURES] = None
    weight: Annotated[Text | None, Effect.KEEPS_FEATURES] = None
    group: Annotated[Text | None, Effect.KEEPS_FEATURES] = None
    date: Annotated[Text | None, Effect.KEEPS_FEATURES] = None
    categorical: list[Text]
    hashed: list[Text] = []
    numeric: list[Text]
    buckets: list[Text] = []
    lists: list[Text] = []
    sequences: list[Text] = []
    timestamps: list[Text] = []
    vectors: list[Text] = []
    shared: list[Annotated[list[Text], Field(min_length=2)]] = []
    ignore: list[Text]
    trusted: Annotated[list[Text], Effect.KEEPS_FEATURES] = []
    past_rates: bool = True
    crosses: list[Annotated[list[Text], Field(min_length=2)]] = []
    intersections: list[Annotated[list[Text], Field(min_length=2, max_length=2)]] = []
    split: Annotated[Literal["auto", "time", "group", "random"], Effect.KEEPS_FEATURES] = "auto"
    held_out_share: Annotated[Share, Effect.KEEPS_FEATURES]
    negative_rate: Annotated[float, Field(gt=0, le=1)] = 1
    seed: Annotated[Seed, Effect.KEEPS_FEATURES]
    min_count: Annotated[PositiveInt, Effect.KEEPS_FEATURES]
    max_vocabulary: Annotated[TableRows, Effect.KEEPS_FEATURES]
    hash_above: PositiveInt = 10**7
    hash_rows: TableRows | None = None
    bucket_count: Annotated[int, Field(ge=2, le=1024)] = 32
    list_separator: Text = "|"
    sequence_length: Annotated[int, Field(ge=1, le=MAX_LIST_LENGTH)] = 50
    time_format: Text | None = None
    time_zone: Text | None = None
    paper_neurons: Annotated[PositiveInt, Effect.FINDS_FILES]
    synthetic: SyntheticSettings

    @property
    def is_synthetic(self) -> bool:
        return self.train is None and not self.layouts

    @property
    def label_columns(self) -> list[str]:
        return [self.label] if isinstance(self.label, str) else self.label or []

    @property
    def objectives(self) -> list[ObjectiveName]:
        """One stands for all."""
        given = [self.objective] if isinstance(self.objective, str) else self.objective
        return given * max(len(self.label_columns), 1) if len(given) == 1 else given

    @property
    def labels(self) -> list[Label]:
        """As they are before any row is read."""
        return list(map(Label, self.label_columns, self.objectives, strict=False))

    @property
    def ranks(self) -> bool:
        return "ranking" in self.objectives

    @property
    def has_one_click(self) -> bool:
        """Whether each row is one impression, with one binary label."""
        return self.objectives == ["binary"] and not self.trials

    @property
    def declared(self) -> dict[str, str]:
        """The setting that says what each column is, for those that one names."""
        return {name: role for role in FEATURE_ROLES for name in getattr(self, role)}

    @property
    def targets(self) -> dict[str, str]:
        """The columns that say what a row is, by their settings."""
        labels = {f"label[{place}]" if place else "label": name for place, name in enumerate(self.label_columns)}
        return labels | {role: name for role in ("weight", "trials", "group", "date") if (name := getattr(self, role))}

    @property
    def outcomes(self) -> list[str]:
        """The columns that are never features."""
        return [*self.label_columns, *filter(None, [self.weight, self.trials])]

    @property
    def named_columns(self) -> list[str]:
        crossed = (name for names in (*self.crosses, *self.intersections, *self.shared) for name in names)
        return [*self.columns, *self.targets.values(), *self.declared, *self.ignore, *self.trusted, *crossed]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.is_synthetic and (self.valid or self.test or self.label):
            raise ValueError("data.train must name the training files, or data=NAME a preset")
        if self.layouts and self.root is None:
            raise ValueError("data.root must be set")
        if not self.is_synthetic and self.label is None:
            raise ValueError("data.label must name the label column")
        self._check_objectives()
        if self.split == "group" and self.group is None:
            raise ValueError("data.split=group needs data.group to name the column of the groups")
        if len(set(self.columns)) < len(self.columns):
            raise ValueError(f"data.columns holds {Counter(self.columns).most_common()[0][0]!r} more than once")
        units = [*EPOCH_UNITS, SERIAL_DAYS]
        if self.time_format and self.time_format not in units and "%" not in self.time_format:
            raise ValueError(f"data.time_format is one of {', '.join(units)}, or a pattern such as %Y%m%d%H")
        if self.time_zone and self.time_zone not in zone_names():
            raise ValueError(f"data.time_zone={self.time_zone} is no zone's name, such as UTC or Asia/Tokyo")
        for setting, groups in {"crosses": self.crosses, "intersections": self.intersections}.items():
            for index, names in enumerate(groups):
                if len(set(names)) < len(names) or set(names) in map(set, groups[:index]):
                    raise ValueError(f"data.{setting} has {names}, which repeats a column or an earlier entry")
        for name, times in Counter(name for names in self.shared for name in names).items():
            if times > 1:
                raise ValueError(f"data.shared holds {name!r} more than once")
        roles = {role: getattr(self, role) for role in (*FEATURE_ROLES, "ignore")}
        roles |= {role: [name] for role, name in self.targets.items()}
        for first, second in combinations(roles, 2):
            shared = [name for name in roles[first] if name in roles[second]]
            if shared and not _can_share(first, second):
                raise ValueError(f"{shared[0]!r} is in both data.{first} and data.{second}")
        return self

    def _check_objectives(self) -> None:
        if len(self.objectives) != max(len(self.label_columns), 1):
            raise ValueError(
                f"objective has {len(self.objectives)} entries, and data.label has {len(self.label_columns)}"
            )
        if self.ranks and self.group is None:
            raise ValueError("objective=ranking needs data.group to name the column of the lists to rank")
        if self.ranks and self.split == "random":
            raise ValueError("objective=ranking keeps groups whole, which data.split=random would not")
        if self.trials and set(self.objectives) != {"binary"}:
            raise ValueError("data.trials is for objective=binary. For other objectives, give it as data.weight")
        if self.negative_rate < 1 and not self.has_one_click:
            raise ValueError("data.negative_rate needs one binary label, and no data.trials")


def _can_share(first: str, second: str) -> bool:
    """Whether two settings, in the order that `_check` lists them, may name one column."""
    if second in ("group", "date"):
        return not first.startswith(("label", "vectors"))
    return (first == "hashed" and second in ("categorical", "lists", "sequences")) or (
        first == "ignore" and second in ("weight", "trials")
    )
