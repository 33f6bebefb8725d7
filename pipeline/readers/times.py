"""What a value means as a time."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.readers import zones
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.spelling import is_rounded
from pipeline.readers.values import MISSING_KEY, as_text, is_text, is_time, matching, read_numbers, without_exponents
from pipeline.settings.data import EPOCH_UNITS, SERIAL_DAYS

HOUR, DAY = 3600, 86_400

# Fractions of a second are dropped. BigQuery and Trino write a zone's name; Java and Go add it to the offset.
_ISO = (
    r"^(?P<day>\d{4}-\d\d-\d\d)(?:[T ](?P<hour>\d\d)(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)?)?"
    rf" ?(?:(?P<offset>Z|{zones.OFFSET})(?:\[{zones.NAME}\]| [A-Z]{{3,5}})?|(?P<name>{zones.NAME}))?)?$"
)
# A spreadsheet's days, from March 1900, before which they are one out, to the end of 9999.
_SERIAL_RANGE, _SERIAL_1970 = range(61, 2_958_466), 25_569
SERIAL_DATE = r"^[2-6]\d{4}(\.\d*)?$"
# Of strptime's patterns.
_DIGITS = {"%Y": 4, "%j": 3} | dict.fromkeys(["%y", "%m", "%d", "%e", "%H", "%I", "%M", "%S"], 2)
_SHAPES = {
    **dict.fromkeys(["%a", "%A", "%b", "%B", "%h"], "[A-Za-z]+"),
    **dict.fromkeys(["%R", "%T", "%X"], r"\d[\d:]+"),
    "%p": "[AaPp][Mm]",
    "%z": r"(?:Z|[+-]\d[\d:]*)",
    "%Z": rf"(?:{zones.OFFSET}|{zones.NAME})?",
}
# As spreadsheets save dates. Which number is the day, only the user knows.
_MONTH = "(?i:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
LOCAL_DATE = (
    rf"^(\d\d?[/.-]\d\d?[/.-](19|20)\d\d|\d\d?/\d\d?/\d\d|(19|20)\d\d/\d\d?/\d\d?"
    rf"|\d\d?[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} \d\d?, \d{{4}})(,? \d\d?:\d\d.*)?$"
)


class Times(NamedTuple):
    # Since 1970 on the clocks of `time_zone`, or else in UTC; or the missing key.
    seconds: NDArray[np.int64]
    # Which have no zone, and count as UTC for want of `time_zone`; and which have another zone than UTC.
    is_naive: NDArray[np.bool_]
    is_local: NDArray[np.bool_]
    # Which are missing only because their zone's name stands for several zones.
    is_ambiguous: NDArray[np.bool_]

    @classmethod
    def in_utc(cls, seconds: NDArray[np.int64]) -> Times:
        return cls(seconds, *np.zeros((3, len(seconds)), bool))

    def otherwise(self, others: Times) -> Times:
        is_read = (self.seconds != MISSING_KEY) | self.is_ambiguous
        return Times(*(np.where(is_read, own, other) for own, other in zip(self, others, strict=True)))


def read_times(values: pa.Array, form: CellFormat) -> Times:
    """Typed times and ISO 8601 are always understood. Without a pattern, so is YYYYMMDD."""
    return _on_the_clock(_read(values, form), form.time_zone)


def read_iso(text: pa.Array, form: CellFormat) -> Times:
    return _on_the_clock(_read_iso(text, form), form.time_zone)


def _read(values: pa.Array, form: CellFormat) -> Times:
    if is_time(values.type):
        stamps = values if pa.types.is_timestamp(values.type) else values.cast(pa.timestamp("ms"))
        ticks = _integers(stamps)
        seconds = np.where(ticks == MISSING_KEY, ticks, ticks // EPOCH_UNITS[stamps.type.unit])
        if stamps.type.tz is None:
            return _naive(seconds)
        return Times.in_utc(seconds)._replace(is_local=(seconds != MISSING_KEY) & (not zones.is_utc(stamps.type.tz)))
    text = values if is_text(values.type) else as_text(values)
    whole = pc.replace_substring_regex(without_exponents(text), r"^(\d+)\.0*$", r"\1")
    if form.is_canonical and pa.types.is_floating(values.type):
        # float32 has 20260307 as the 8th.
        whole = pc.if_else(is_rounded(values), None, whole)
    if form.time_format and "%" in form.time_format:
        return _read_pattern(whole, form.time_format, form).otherwise(_read_iso(text, form))
    times = _naive(_parse_exactly(whole, "%Y%m%d", r"^(19|20)\d{6}$"))
    if form.time_format in EPOCH_UNITS:
        numbers = read_numbers(values)[0] / EPOCH_UNITS[form.time_format]
        times = Times.in_utc(_where(is_plausible_epoch(numbers), numbers)).otherwise(times)
    elif form.time_format == SERIAL_DAYS:
        days = read_numbers(values)[0]
        seconds = _where((days >= _SERIAL_RANGE.start) & (days < _SERIAL_RANGE.stop), (days - _SERIAL_1970) * DAY + 0.5)
        times = _naive(seconds).otherwise(times)
    return times.otherwise(_read_iso(text, form))


def is_plausible_epoch(seconds: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Within a year of 1970, or a thousand from it, the unit is wrong. Zero often stands for no time."""
    return (seconds == 0) | ((np.abs(seconds) > 3e7) & (np.abs(seconds) < 3e10))


def _read_iso(text: pa.Array, form: CellFormat) -> Times:
    parts = pc.extract_regex(text, _ISO)

    def number(name: str) -> NDArray[np.int64]:
        digits = pc.utf8_lpad(pc.struct_field(parts, name), 1, "0")
        return digits.cast(pa.int64()).fill_null(0).to_numpy()

    days = _parse_exactly(pc.struct_field(parts, "day"), "%Y-%m-%d", "")
    clock = number("hour") * HOUR + number("minute") * 60 + number("second")
    seconds = np.where((days == MISSING_KEY) | (clock > DAY), MISSING_KEY, days + clock)
    zone = pc.binary_join_element_wise(pc.struct_field(parts, "offset"), pc.struct_field(parts, "name"), "")
    return _zoned(seconds, zone, form)


def _read_pattern(text: pa.Array, pattern: str, form: CellFormat) -> Times:
    steps = re.findall("%?.", pattern)
    if form.is_canonical and steps[0] != "%Y" and all(step in _DIGITS for step in steps):
        # As a number, 01072026 has lost its first digit.
        text = pc.replace_substring_regex(text, rf"^(\d{{{sum(_DIGITS[step] for step in steps) - 1}}})$", r"0\1")
    # Arrow reads past a zone's name, and does not say which offset it has applied.
    marks = [index for index, step in enumerate(steps) if step == "%z" or (step == "%Z" and form.is_canonical)]
    if not marks:
        return (Times.in_utc if re.search(r"%s|[^%]Z$|UTC|GMT", pattern) else _naive)(_parse(text, pattern))
    mark = steps.index("%z" if "%z" in steps else "%Z")
    before, after = ("".join(map(_shape, part)) for part in (steps[:mark], steps[mark + 1 :]))
    parts = pc.extract_regex(text, rf"^(?P<before>{before})(?P<zone>{_shape(steps[mark])})(?P<after>{after})$")
    if "%z" in steps:
        seconds, is_utc = _parse(text, pattern), matching(pc.struct_field(parts, "zone"), "^[Z+:0-]+$")
        return Times.in_utc(seconds)._replace(is_local=(seconds != MISSING_KEY) & ~is_utc)
    rest = pc.binary_join_element_wise(pc.struct_field(parts, "before"), pc.struct_field(parts, "after"), "")
    return _zoned(_parse(rest, pattern.replace("%Z", "", 1)), pc.struct_field(parts, "zone"), form)


def _shape(step: str) -> str:
    """A regular expression for one step of a pattern, close enough to find the zone among them."""
    if step in _DIGITS:
        return rf"\s*\d{{1,{_DIGITS[step]}}}"
    return _SHAPES.get(step, ".+?") if step.startswith("%") else r"\s*" if step.isspace() else re.escape(step)


def _naive(seconds: NDArray[np.int64]) -> Times:
    return Times.in_utc(seconds.copy())._replace(is_naive=seconds != MISSING_KEY)


def _on_the_clock(times: Times, zone: str | None) -> Times:
    if zone is None:
        return times
    seconds, is_instant = times.seconds.copy(), (times.seconds != MISSING_KEY) & ~times.is_naive
    seconds[is_instant] = zones.to_clock(seconds[is_instant], zone)
    return Times.in_utc(seconds)._replace(is_ambiguous=times.is_ambiguous)


def _zoned(clock: NDArray[np.int64], names: pa.Array, form: CellFormat) -> Times:
    encoded = pc.if_else(clock != MISSING_KEY, names, "").fill_null("").dictionary_encode()
    times, codes = _naive(clock), encoded.indices.to_numpy()
    order = codes.argsort(kind="stable")
    groups = np.split(order, np.bincount(codes).cumsum()[:-1])
    for zone, rows in zip(encoded.dictionary.to_pylist(), groups, strict=False):
        if zone:
            seconds = zones.to_utc(clock[rows], zone, form.time_zone)
            times.seconds[rows] = MISSING_KEY if seconds is None else seconds
            times.is_naive[rows], times.is_local[rows] = False, seconds is not None and not zones.is_utc(zone)
            times.is_ambiguous[rows] = zones.is_ambiguous(zone, form.time_zone)
    return times


def _where(is_read: NDArray[np.bool_], seconds: NDArray[np.float64]) -> NDArray[np.int64]:
    return np.where(is_read, np.floor(np.where(is_read, seconds, 0)).astype(np.int64), MISSING_KEY)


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
