"""Deciding what a column is, and fitting its fields."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from numpy.typing import NDArray

from pipeline.features import leaks, statistics
from pipeline.features.encoder import Encoder
from pipeline.features.fields import MISSING_ROW, Bucketed, Categorical, Field, Hashed, Numeric, Reading, most_frequent
from pipeline.features.histograms import from_ordered, scrambled
from pipeline.features.profile import ColumnBlock, ColumnProfile, training_amounts
from pipeline.features.vectors import USUAL_LENGTH_SHARE, fit_vector, training_lengths
from pipeline.readers.cell_format import CellFormat, SourceType, Zoning
from pipeline.readers.values import MISSING_KEY
from pipeline.settings.data import DataSettings

# Up to this much text among fractional numbers counts as missing; more makes a column of ids.
STRAY_SHARE = 0.1
# Up to this share of the distinct numbers may be fractions, in a column of whole ones.
STRAY_FRACTIONS = 0.05
# Ids never recur if fewer than this share of the validation rows' are in training, and those rows have enough to tell.
RECURRING_SHARE, ENOUGH_IDS = 0.02, 50
# Unless one id, such as a stand-in for unknown devices, is in this share of the cells.
COMMON_SHARE = 0.05
ID_NAME = re.compile(r"(?i:(^|[\W_])(id|key|code|hash)s?($|[\W_]))|[a-z]I[dD]$")
AMOUNT_NAME = re.compile(
    r"(?i)(^|[\W_])(count|cnt|num|n|duration|secs?|seconds|minutes|days|age|price|amount)($|[\W_])"
)
SET_ASIDE = "set aside"


@dataclass(frozen=True)
class InferredColumn:
    kind: str
    description: str
    fields: Sequence[Field] = ()
    gives_label_away: leaks.Leak = leaks.Leak.NONE
    zoning: Zoning | None = None
    # Whether its long ids all come as floats' text, such as 1.8e+18.
    has_rounded_ids: bool = False
    # Of a column with one id in each row: how many there are, and how much they say about the label.
    ids: int = 0
    signal: float = 0


def fit_column(
    name: str,
    role: str | None,
    blocks: Callable[[], Iterable[ColumnBlock]],
    data: DataSettings,
    is_split_by_time: bool = False,
) -> InferredColumn:
    """`role` is the setting that says what the column is, if any does."""
    if role == "vectors":
        return _vectors(name, blocks, name in data.vectors)
    profile = ColumnProfile.of(blocks(), role, data)
    column = _infer(name, role, profile, blocks, data, is_split_by_time)
    if profile.is_times and "times" in profile.errors:
        raise profile.errors["times"]
    is_rounded = {field.reading for field in column.fields} == {"id"} and "ids" in profile.errors
    if is_rounded and not all(cells.fits_float64() for cells, _, _ in blocks()):
        raise profile.errors["ids"]
    return replace(column, zoning=profile.zoning if profile.is_times else None, has_rounded_ids=is_rounded)


def _infer(
    name: str,
    role: str | None,
    profile: ColumnProfile,
    blocks: Callable[[], Iterable[ColumnBlock]],
    data: DataSettings,
    is_split_by_time: bool,
) -> InferredColumn:
    if role in ("numeric", "buckets"):
        return _numbers(name, profile, "number", data.bucket_count if role == "buckets" else None)
    if role == "timestamps" or (role is None and profile.is_times and profile.has_text):
        return _clock(name, profile, data.time_zone)
    if role:
        return _ids(name, profile, data, role)

    keys, amounts = profile.numbers.totals()
    numbers = from_ordered(keys)
    has_few_words = profile.texts <= STRAY_SHARE * amounts.sum() or len(profile.words) == 1
    has_fractions = np.count_nonzero(numbers != np.floor(numbers)) > STRAY_FRACTIONS * len(numbers)
    # A few numbers among text, such as versions, lose nothing as ids.
    is_numeric = has_fractions and has_few_words and (len(numbers) > statistics.FEW_VALUES or not profile.texts)
    for suspects in profile.suspects:
        if suspects.error and 2 * suspects.count >= profile.texts:
            raise suspects.error
    if is_numeric and profile.damaged.error:
        raise profile.damaged.error
    if is_numeric:
        return _numbers(name, profile, "number or text" if profile.has_text else "number")
    counted = profile if profile.has_all_ids else ColumnProfile.of(blocks(), "categorical", data)
    as_ids = _ids(name, counted, data, None)
    if as_ids.fields and is_split_by_time and _never_recur(counted, blocks()):
        as_ids = InferredColumn(SET_ASIDE, "its ids do not recur in later rows")
    # Whole numbers may be ids or counts. If they may be counts, the towers get both readings.
    if profile.damaged.error or not has_few_words or not _may_be_amounts(name, counted, amounts):
        return as_ids
    as_numbers = _numbers(name, profile, "number or text")
    if not as_ids.fields:
        return as_numbers if statistics.spreads_as_amounts_do(numbers, amounts.sum(axis=1)) else as_ids
    return replace(
        as_ids,
        kind=f"{as_ids.kind} and numeric",
        fields=[*as_ids.fields, *as_numbers.fields],
        gives_label_away=max(as_ids.gives_label_away, as_numbers.gives_label_away),
    )


def _may_be_amounts(name: str, profile: ColumnProfile, amounts: NDArray) -> bool:
    # A whole number is its own key. The histogram would not do, since its bins widen upwards.
    keys, _ = profile.ids.exact.totals()
    numbers = keys[keys != MISSING_KEY].astype(np.float64)
    looks_so = len(numbers) > statistics.FEW_VALUES and (AMOUNT_NAME.search(name) or statistics.is_skewed(numbers))
    return bool(looks_so and len(amounts) and not ID_NAME.search(name)) or statistics.order_matters(amounts)


def _never_recur(profile: ColumnProfile, blocks: Iterable[ColumnBlock]) -> bool:
    later = profile.validation_ids
    if len(later) < ENOUGH_IDS or profile.ids.amounts().sum(axis=1).max() > COMMON_SHARE * profile.amounts.sum():
        return False
    recurs = np.zeros(len(later), bool)
    for cells, roles, _ in blocks:
        recurs |= np.isin(later, scrambled(cells.keys()[training_amounts(cells, roles).any(axis=1)]))
        if recurs.mean() >= RECURRING_SHARE:
            return False
    return True


def fit_shared(names: Sequence[str], blocks: Iterable[ColumnBlock], data: DataSettings) -> InferredColumn:
    """One field for the blocks of all those columns."""
    name = next((name for name in names if name in data.hashed), names[0])
    return _ids(name, ColumnProfile.of(blocks, "categorical", data), data, "categorical")


def with_vocabulary(name: str, role: str | None, own: InferredColumn, shared: InferredColumn) -> InferredColumn:
    if not shared.fields:
        return shared
    kind = str(role).removesuffix("s") if role in ("lists", "sequences") else shared.kind
    fields = [replace(field, column=name) for field in shared.fields]
    return replace(own, kind=kind, description=f"{shared.description}, shared", fields=fields)


def encoder_of(inferred: Mapping[str, InferredColumn], form: CellFormat) -> Encoder:
    zonings = {name: column.zoning for name, column in inferred.items() if column.zoning}
    fields = [field for column in inferred.values() for field in column.fields]
    rounded: dict[str, SourceType] = {name: "float64" for name, column in inferred.items() if column.has_rounded_ids}
    return Encoder.arranged(fields, replace(form, zonings=zonings, source_types={**form.source_types, **rounded}))


def _numbers(name: str, profile: ColumnProfile, reading: Reading, buckets: int | None = None) -> InferredColumn:
    keys, amounts = profile.numbers.totals()
    missing = profile.amounts - amounts.sum(axis=0)
    if len(keys) + missing.any() < 2:
        return InferredColumn(SET_ASIDE, "constant" if len(keys) else "always missing")
    fitted = from_ordered(keys), amounts.sum(axis=1), int(missing.sum())
    field = Bucketed.fit(name, *fitted, buckets) if buckets else Numeric.fit(name, reading, *fitted)
    description = f"{missing.sum() / profile.amounts.sum():.1%} missing"
    if profile.texts:
        description += f", counting {profile.texts:,} cells of text such as {min(profile.words)[:30]!r}"
    if buckets:
        description = f"{len(field.counts) - 1} buckets, {description}"
    return InferredColumn(
        "buckets" if buckets else "numeric", description, [field], leaks.numbers_give_label_away(amounts, missing)
    )


def _vectors(name: str, blocks: Callable[[], Iterable[ColumnBlock]], is_declared: bool) -> InferredColumn:
    if not (lengths := training_lengths(blocks())):
        return InferredColumn(SET_ASIDE, "always missing")
    [(length, count)] = lengths.most_common(1)
    if count < USUAL_LENGTH_SHARE * lengths.total() and not is_declared:
        return InferredColumn(SET_ASIDE, f"lists of fractions, of {min(lengths):,} to {max(lengths):,} items")
    field, gives_label_away = fit_vector(name, length, blocks)
    if not field.factors.any() and not field.counts.all():
        return InferredColumn(SET_ASIDE, "constant")
    description = f"{length:,} numbers, {field.counts[MISSING_ROW] / field.counts.sum():.1%} missing"
    return InferredColumn("vector", description, [field], gives_label_away)


def _clock(name: str, profile: ColumnProfile, zone: str | None) -> InferredColumn:
    varying = {
        reading: counts_by_key.totals()
        for reading, counts_by_key in profile.clock.items()
        if len(counts_by_key.totals()[0]) > 1
    }
    if not varying:
        return InferredColumn(SET_ASIDE, "constant in hour and weekday")
    fields = [
        Categorical(name, cast(Reading, reading), np.append(0, amounts.sum(axis=1)), keys)
        for reading, (keys, amounts) in varying.items()
    ]
    gives_label_away = max(leaks.ids_give_label_away(amounts) for _, amounts in varying.values())
    return InferredColumn("timestamp", f"{' and '.join(varying)}, in {zone or 'UTC'}", fields, gives_label_away)


def _ids(name: str, profile: ColumnProfile, data: DataSettings, role: str | None) -> InferredColumn:
    ids = profile.ids
    ids.finish(must_hash=name in data.hashed)
    (keys, _), amounts = ids.exact.totals(), ids.amounts()
    counts = amounts[:, 0] + amounts[:, 1]
    if role is None and (statistics.is_unique if ids.hashed is None else statistics.is_unique_when_hashed)(counts):
        return InferredColumn(SET_ASIDE, "unique per row")
    if np.count_nonzero(counts) == 1:
        return InferredColumn(SET_ASIDE, "always missing" if MISSING_KEY in keys else "constant")
    field: Field
    if ids.hashed is not None:
        field, kind = Hashed(name, "id", counts), "hashed"
        description = f"{len(counts):,} hashed rows, {np.count_nonzero(counts) / len(counts):.0%} in use"
    else:
        if counts.max() < data.min_count:
            return InferredColumn(SET_ASIDE, f"no value occurs {data.min_count} times")
        vocabulary = most_frequent(counts, data.min_count - 1, data.max_vocabulary)
        rare = counts.sum() - counts[vocabulary].sum()
        field, kind = Categorical(name, "id", np.append(rare, counts[vocabulary]), keys[vocabulary]), "categorical"
        description = f"{len(vocabulary):,} values, {rare / counts.sum():.1%} of cells rare"
    if role in ("lists", "sequences"):
        return InferredColumn(
            role.removesuffix("s"), description, [field], leaks.an_item_gives_label_away(amounts, profile.amounts)
        )
    return InferredColumn(
        kind,
        description,
        [field],
        leaks.ids_give_label_away(amounts),
        ids=int(np.count_nonzero(counts)),
        signal=statistics.signal(amounts),
    )
