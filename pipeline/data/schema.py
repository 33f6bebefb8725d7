"""Deciding what each column is, and fitting its encoder."""

import re
from dataclasses import dataclass

import numpy as np

from pipeline.data.encoders import Categorical, Encoder, Numeric
from pipeline.data.profile import ColumnProfile, Profile
from pipeline.data.splits import SPLITS
from pipeline.errors import UserError
from pipeline.settings import DataSettings

# Up to this much text among fractional numbers is taken for damage, and more for a column of ids.
STRAY_SHARE = 0.1


@dataclass(frozen=True)
class SetAside:
    reason: str


def check_labels(profile: Profile, data: DataSettings) -> None:
    if {label for _, label in +profile.labels} >= {-1, 0}:
        raise UserError(f"Label column {data.label_column!r} holds both -1 and 0; it must have two values.")
    for split in SPLITS:
        rows, clicks = profile.rows(split), profile.clicks(split)
        if clicks in (0, rows):
            raise UserError(
                f"The {split} split has {rows:,} rows and {clicks:,} clicks in {data.label_column!r}; "
                "every split needs rows of both classes."
            )


def check_unambiguous(profile: Profile) -> None:
    """Refuses columns that look like numbers gone wrong. As ids they would silently lose their order."""
    for name, column in profile.columns.items():
        if column.non_number is None:
            continue
        is_stray = column.has_fractions and column.non_numbers <= STRAY_SHARE * column.numbers_present
        if is_stray or re.fullmatch(r"[+-]?[\d.]+,\d+", column.non_number):
            raise UserError(
                f"Column {name!r} looks numeric, but holds {column.non_number[:60]!r}. Numbers take a decimal "
                "point and no grouping. Correct such cells, or list the column in data.categorical or data.ignore."
            )


def needing_recount(profile: Profile, data: DataSettings) -> list[str]:
    """Columns that looked numeric in some blocks and turned out to hold text in others."""
    return [
        name
        for name, column in profile.columns.items()
        if not (column.is_fully_counted or _is_numeric(name, column, data))
    ]


def fit_encoder(profile: Profile, data: DataSettings) -> tuple[Encoder, list[tuple[str, str, str]]]:
    """The encoder, and each column's name, kind and description."""
    fitted = [_fit(name, column, profile.rows("train"), data) for name, column in profile.columns.items()]
    encoder = Encoder(
        [field for field in fitted if isinstance(field, Categorical)],
        [field for field in fitted if isinstance(field, Numeric)],
    )
    schema = [(name, *_describe(field)) for name, field in zip(profile.columns, fitted, strict=True)]
    if not encoder.fields:
        reasons = "; ".join(f"{name!r}: {reason}" for name, _, reason in schema)
        raise UserError(f"No column is left to learn from. {reasons}".strip())
    return encoder, schema


def _is_numeric(name: str, column: ColumnProfile, data: DataSettings) -> bool:
    return name in data.numeric or (column.has_fractions and column.non_number is None)


def _fit(name: str, column: ColumnProfile, rows: int, data: DataSettings) -> Categorical | Numeric | SetAside:
    if column.unsupported_type:
        return SetAside(f"type {column.unsupported_type} is not supported")
    if _is_numeric(name, column, data):
        if not column.numbers_present:
            return SetAside("always missing")
        return Numeric.fit(name, column.sample[:, 1], column.numbers_present, rows - column.numbers_present)
    keys, counts = column.counts.most_frequent(data.max_vocabulary)
    is_kept = counts >= data.min_count
    if not is_kept.any():
        return SetAside(f"no value occurs {data.min_count} times")
    if counts[0] == rows:
        return SetAside("constant")
    return Categorical(name, keys[is_kept], np.append(rows - counts[is_kept].sum(), counts[is_kept]))


def _describe(field: Categorical | Numeric | SetAside) -> tuple[str, str]:
    if isinstance(field, SetAside):
        return "set aside", field.reason
    share = field.counts[0] / field.counts.sum()
    if isinstance(field, Numeric):
        return "numeric", f"{share:.1%} missing"
    return "categorical", f"{len(field.keys):,} values, {share:.1%} of rows rare"
