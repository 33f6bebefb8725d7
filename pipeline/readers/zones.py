"""Between UTC and the clocks of a zone, given its name or offset."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from datetime import UTC, datetime, timedelta
from functools import cache
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from pipeline.settings.data import zone_names

OFFSET = r"(?:UTC|GMT)?[+-]\d\d?(?::?\d\d)?"
NAME = r"[A-Za-z][\w/+-]*"
_UTC = re.compile(r"Z|UT|(Etc/)?(UTC|UCT|GMT|Universal|Zulu)|(UTC|GMT)?[+-]00?(:?00)?")
# Winters and summers in which to look abbreviations up. They are fixed, so that a name keeps its meaning.
_SAMPLES = [datetime(year, month, 15) for year in (2020, 2025) for month in (1, 7)]
# Within those that Python's datetime has.
_YEARS = -60 * 10**9, 250 * 10**9


def is_utc(zone: str) -> bool:
    return bool(_UTC.fullmatch(zone))


def is_ambiguous(zone: str, home: str | None) -> bool:
    """As CST is, in Chicago and in Shanghai. The zone `home` settles its own abbreviations."""
    return len(_offsets(zone, home)) > 1


def to_utc(clock: NDArray[np.int64], zone: str, home: str | None) -> NDArray[np.int64] | None:
    """Both in seconds since 1970. None unless the zone is known. An hour that the clocks repeat is its first."""
    if offsets := _offsets(zone, home):
        return clock - offsets.pop() if len(offsets) == 1 else None
    return from_clock(clock, zone) if zone in zone_names() else None


def from_clock(clock: NDArray[np.int64], zone: str) -> NDArray[np.int64]:
    return clock - _by_quarter_hour(clock, ZoneInfo(zone).utcoffset)


def to_clock(seconds: NDArray[np.int64], zone: str) -> NDArray[np.int64]:
    return seconds + _by_quarter_hour(
        seconds, lambda time: time.replace(tzinfo=UTC).astimezone(ZoneInfo(zone)).utcoffset()
    )


def _by_quarter_hour(seconds: NDArray[np.int64], offset: Callable[[datetime], timedelta | None]) -> NDArray[np.int64]:
    """Clocks change at no other moment. Arrow's own conversion knows no summer time after 2037."""
    starts, places = np.unique(seconds.clip(*_YEARS) // 900 * 900, return_inverse=True)
    return np.array([_seconds(offset(start)) for start in starts.astype("datetime64[s]").tolist()], np.int64)[places]


def _seconds(offset: timedelta | None) -> int:
    return int(offset.total_seconds()) if offset else 0


def _offsets(zone: str, home: str | None) -> set[int]:
    if is_utc(zone):
        return {0}
    if offset := re.fullmatch(r"(?:UTC|GMT)?([+-])(\d\d??):?(\d\d)?", zone):
        seconds = int(offset[2]) * 3600 + int(offset[3] or 0) * 60
        return {-seconds if offset[1] == "-" else seconds}
    if "/" in zone:
        return set()
    at_home = _abbreviations((home,)) if home else {}
    return set(at_home.get(zone) or _abbreviations(zone_names()).get(zone, set()))


@cache
def _abbreviations(zones: Iterable[str]) -> dict[str | None, set[int]]:
    offsets = defaultdict(set)
    for zone in map(ZoneInfo, zones):
        for moment in _SAMPLES:
            offsets[zone.tzname(moment)].add(_seconds(zone.utcoffset(moment)))
    return dict(offsets)
