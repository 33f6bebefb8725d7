"""The raw files of a training run, checked against its settings."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
from upath import UPath

from pipeline.dataset.splits import SPLITS
from pipeline.errors import UserError
from pipeline.readers.arrays import holds_text, is_list, is_supported, item_type, source_type
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.files import RawFile, TextFormat, find_files, inspect_files, list_location, with_rows
from pipeline.readers.listing import Listed
from pipeline.readers.parts import Part, split_into_parts
from pipeline.readers.values import is_time
from pipeline.settings.data import DataSettings, cross_name

CALENDAR_KEYS = ("year", "month", "day")
DATE_PARTITION = "a date partition"
DATE = re.compile(r"\d{4}-\d\d.*|(19|20)\d\d[01]\d[0-3]\d(\d\d)?")


@dataclass(frozen=True)
class Sources:
    # By the split that names them.
    files: dict[str, list[RawFile]]
    # The columns that may become fields, each with its role if a setting or its type gives it one.
    features: dict[str, str | None]
    # Those that cannot, with the reason.
    set_aside: dict[str, str]

    @classmethod
    def find(cls, data: DataSettings) -> Sources:
        """Reads headers only, and refuses what they show to be wrong."""
        text = TextFormat.of(data)
        files = {
            split: find_files(location, f"data.{split}", text)
            if isinstance(location, str)
            else inspect_files(location, text)
            for split, location in _locations(data).items()
        }
        _refuse_overlap(files)
        sources = cls.of(files, data)
        sources.check_crosses(data)
        return sources

    @classmethod
    def of(cls, files: dict[str, list[RawFile]], data: DataSettings, gone: Collection[str] = ()) -> Sources:
        """`gone` are columns that the log once had, which `data.ignore` may therefore name."""
        everything, train = [file for group in files.values() for file in with_rows(group)], with_rows(files["train"])
        for file in everything:
            for role, name in data.targets.items():
                file.require([name], f"data.{role}")
        seen = dict.fromkeys(name for file in train for name in file.columns)
        for name, role in {**data.declared, **dict.fromkeys(data.ignore, "ignore")}.items():
            if name not in seen and not (role == "ignore" and name in gone):
                train[0].require([name], f"data.{role}")

        candidates = [name for name in seen if name not in (*data.outcomes, *data.ignore)]
        types = {name: {file.type_of(name) for file in train} for name in candidates}
        partitions = [file.partitions for file in train]
        reasons = {name: _unusable(name, types[name], partitions, data) for name in candidates}
        features = {name: _role(name, types[name], data) for name in candidates if reasons[name] is None}
        for file in everything:
            file.require(list(features), "a feature in other files; data.ignore leaves one out")
        return cls(files, features, {name: reason for name, reason in reasons.items() if reason})

    @property
    def train(self) -> list[RawFile]:
        return with_rows(self.files["train"])

    @property
    def date_partitions(self) -> list[str]:
        """Those that every file has."""
        files = [file for group in self.files.values() for file in with_rows(group)]
        dates = (name for name, reason in self.set_aside.items() if reason == DATE_PARTITION)
        return [name for name in dates if all(name in file.columns for file in files)]

    @property
    def text_columns(self) -> set[str]:
        typed = {(name, file.type_of(name)) for file in self.train if file.types for name in file.spellings}
        return {name for name, kind in typed if holds_text(kind)}

    def check_crosses(self, data: DataSettings) -> None:
        """For fields that are to be fitted afresh."""
        form = self.cell_format(data)
        for sharing in data.shared:
            self._require_ids(sharing, "data.shared")
        for made, names in form.derived.items():
            setting = "data.crosses" if names in data.crosses and made == cross_name(names) else "data.intersections"
            self._require_ids(names, setting)
            if any(made in file.columns for file in self.train):
                raise UserError(f"{setting} would make a column {made!r}, and the files have one.")
        for names in (names for names in data.crosses if sum(map(form.has_items, names)) > 1):
            raise UserError(f"data.crosses has {names}, and at most one column of a cross may be a list.")

    def _require_ids(self, names: Sequence[str], setting: str) -> None:
        self.train[0].require(list(names), setting)
        for name in names:
            if name not in self.features:
                reason = self.set_aside.get(name, "it is the label, the weight, or in data.ignore")
                raise UserError(f"{setting} names {name!r}, which is no feature: {reason}.")
            if self.features[name] == "vectors":
                raise UserError(
                    f"{setting} names {name!r}, which holds vectors. If they are ids, list it in data.lists."
                )

    def cell_format(self, data: DataSettings) -> CellFormat:
        lists = [name for name, role in self.features.items() if role == "lists"]
        train = self.train
        partitions = [file.partitions for file in train]
        padded = [name for name in self.features if _are_padded(_values(name, partitions))]
        types = {name: source_type({file.type_of(name) for file in train}) for name in self.features}
        lengths = data.sequences, data.sequence_length
        return CellFormat(
            lists,
            *lengths,
            data.list_separator,
            data.time_format,
            data.time_zone,
            padded,
            data.crosses,
            data.intersections,
            {name: kind for name, kind in types.items() if kind},
            vectors=[name for name, role in self.features.items() if role == "vectors"],
            shared=data.shared,
        )

    def versions(self) -> dict[str, list[Any]]:
        return {split: [file_version(file) for file in files] for split, files in self.files.items()}

    def parts(self) -> list[tuple[str, Part]]:
        """Each with the split that names its files."""
        parts, first = list[tuple[str, Part]](), 0
        for split, files in self.files.items():
            parts += [(split, part) for part in split_into_parts(files, first)]
            first += len(files)
        return parts

    def describe(self, split: str) -> str:
        """The files that a split's rows come from."""
        first, *others = self.files.get(split, self.files["train"])
        return f"{first.path} and {len(others):,} more" if others else str(first.path)


def file_version(file: RawFile) -> list[Any]:
    """Changes whenever the file does, or what is said about its columns and quotes."""
    is_named_outside = file.format != "parquet" and not file.has_header_line
    return [
        str(file.path),
        file.listed.version,
        *(file.header if is_named_outside else []),
        *filter(None, [file.dialect.escape_char]),
    ]


def _locations(data: DataSettings) -> dict[str, str | dict[UPath, Listed]]:
    """Each split's setting if it has one, else its files in the preset's layout."""
    given = {split: location for split in SPLITS if (location := getattr(data, split))}
    if data.root is None or not data.layouts:
        return given
    for layout in data.layouts:
        found = {
            split: {path: listed for pattern in patterns for path, listed in list_location(data.root, pattern).items()}
            for split, patterns in layout.model_dump().items()
            if patterns and split not in given
        }
        if all(found.values()):
            return {split: (given | found)[split] for split in SPLITS if split in given | found}
    wanted = (" + ".join([*layout.train, *layout.valid, *layout.test]) for layout in data.layouts)
    raise UserError(f"data.root={data.root} matches no files. It should hold one of: {'; '.join(wanted)}.")


def _role(name: str, types: set[pa.DataType], data: DataSettings) -> str | None:
    declared = data.declared.get(name)
    if declared in (None, "hashed") and any(map(is_list, types)):
        # Lists of fractions are no ids.
        return "vectors" if not declared and any(pa.types.is_floating(item_type(kind)) for kind in types) else "lists"
    return declared or ("timestamps" if any(is_time(item_type(kind)) for kind in types) else None)


def _unusable(
    name: str, types: set[pa.DataType], partitions: Sequence[dict[str, str | None]], data: DataSettings
) -> str | None:
    if name in data.declared:
        return None
    if name == data.date:
        return "dates the rows"
    if name == data.group and data.ranks:
        return "groups the rows"
    if values := _values(name, partitions):
        if name.lower() in CALENDAR_KEYS or all(DATE.fullmatch(value) for value in values if value):
            return DATE_PARTITION
        if len(values) == 1 and all(name in folders for folders in partitions):
            return "constant"
    for kind in sorted(types, key=str):
        if not is_supported(kind):
            return f"type {kind} is not supported"
    return None


def _values(name: str, partitions: Sequence[dict[str, str | None]]) -> set[str | None]:
    return {folders[name] for folders in partitions if name in folders}


def _are_padded(values: set[str | None]) -> bool:
    """Not if that would join two of them, as 007 and 7."""
    digits = [value for value in values if value is not None]
    return (
        bool(digits) and all(map(str.isdigit, digits)) and len({value.lstrip("0") for value in digits}) == len(digits)
    )


def _refuse_overlap(files: dict[str, list[RawFile]]) -> None:
    owners: dict[str, str] = {}
    for split, group in files.items():
        for path in (str(file.path.resolve()) for file in group):
            if owners.setdefault(path, split) != split:
                raise UserError(f"{path} is in both data.{owners[path]} and data.{split}; splits share no rows.")
