"""What a value means as a time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.data.values import MISSING_KEY, as_text, is_text, is_time, read_numbers
from pipeline.settings.data import EPOCH_UNITS

HOUR, DAY = 3600, 86_400

# Fractions of a second are dropped. BigQuery writes " UTC" for Z.
_ISO = (
    r"^(?P<day>\d{4}-\d\d-\d\d)(?:[T ](?P<hour>\d\d)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?)?"
    r" ?(?:Z|UTC|(?P<sign>[+-])(?P<zone_hours>\d\d):?(?P<zone_minutes>\d\d)?)?)?$"
)
# As spreadsheets save dates. Which number is the day, only the user knows.
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
LOCAL_DATE = (
    rf"^(\d\d?[/.-]\d\d?[/.-](19|20)\d\d|\d\d?/\d\d?/\d\d|(19|20)\d\d/\d\d?/\d\d?"
    rf"|\d\d?[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} \d\d?, \d{{4}})(,? \d\d?:\d\d.*)?$"
)


def read_seconds(values: pa.Array, time_format: str | None) -> NDArray[np.int64]:
    """Since 1970 in UTC, or the missing key. A time without a zone counts as UTC.

    Typed times and ISO 8601 are always understood. Without a pattern, so is YYYYMMDD.
    """
    if is_time(values.type):
        stamps = values if pa.types.is_timestamp(values.type) else values.cast(pa.timestamp("ms"))
        ticks = _integers(stamps)
        return np.where(ticks == MISSING_KEY, ticks, ticks // EPOCH_UNITS[stamps.type.unit])
    text = values if is_text(values.type) else as_text(values)
    whole = pc.replace_substring_regex(text, r"^(\d+)\.0*$", r"\1")
    others = _parse_exactly(whole, "%Y%m%d", r"^(19|20)\d{6}$")
    if time_format in EPOCH_UNITS:
        seconds = read_numbers(values)[0] / EPOCH_UNITS[time_format]
        # Within a year of 1970, or a thousand from it, the unit is wrong. Zero often stands for no time.
        is_plausible = (seconds == 0) | ((np.abs(seconds) > 3e7) & (np.abs(seconds) < 3e10))
        others = np.where(is_plausible, np.floor(np.where(is_plausible, seconds, 0)).astype(np.int64), others)
    elif time_format:
        others = _parse(whole, time_format)
    return np.where(others == MISSING_KEY, read_iso(text), others)


def read_iso(text: pa.Array) -> NDArray[np.int64]:
    parts = pc.extract_regex(text, _ISO)

    def number(name: str) -> NDArray[np.int64]:
        digits = pc.utf8_lpad(pc.struct_field(parts, name), 1, "0")
        return digits.cast(pa.int64()).fill_null(0).to_numpy()

    days = _parse_exactly(pc.struct_field(parts, "day"), "%Y-%m-%d", "")
    clock = number("hour") * HOUR + number("minute") * 60 + number("second")
    is_west = pc.equal(pc.struct_field(parts, "sign"), "-").fill_null(False).to_numpy(zero_copy_only=False)
    zone = np.where(is_west, -1, 1) * (number("zone_hours") * HOUR + number("zone_minutes") * 60)
    return np.where((days == MISSING_KEY) | (clock > DAY), MISSING_KEY, days + clock - zone)


def hours(seconds: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.where(seconds == MISSING_KEY, seconds, seconds // HOUR % 24)


def weekdays(seconds: NDArray[np.int64]) -> NDArray[np.int64]:
    """Monday is 0."""
    return np.where(seconds == MISSING_KEY, seconds, (seconds // DAY + 3) % 7)


def describe_time(seconds: int) -> str:
    return str(np.datetime64(seconds, "s")).replace("T", " ").removesuffix(" 00:00:00")


def _parse(text: pa.Array, pattern: str) -> NDArray[np.int64]:
    return _integers(pc.strptime(text, pattern, "s", error_is_null=True))


def _parse_exactly(text: pa.Array, pattern: str, shape: str) -> NDArray[np.int64]:
    """For dates that end in their day, which strptime would roll over: 30 February into March."""
    stamps = pc.strptime(
        pc.if_else(pc.match_substring_regex(text, shape), text, None), pattern, "s", error_is_null=True
    )
    day = pc.utf8_lpad(pc.day(stamps).cast(pa.string()), 2, "0")
    return _integers(pc.if_else(pc.equal(day, pc.utf8_slice_codeunits(text, -2)), stamps, None))


def _integers(stamps: pa.Array) -> NDArray[np.int64]:
    return stamps.cast(pa.int64()).fill_null(MISSING_KEY).to_numpy()
