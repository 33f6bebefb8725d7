"""Finding the columns that may say when a row happened, where no setting names one."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.readers import values
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells
from pipeline.readers.times import Times, read_iso, read_times
from pipeline.settings.data import EPOCH_UNITS, DataSettings

# A number passes for a time only under a name with one of these, since an id may be as large.
TIME_WORDS = {"time", "timestamp", "stamp", "date", "datetime", "ts", "dt", "ds", "day", "hour", "at", "epoch"}
# A name of these and time words alone means the row's own time.
EVENT_WORDS = {
    *("event", "log", "logged", "request", "impression", "session", "start", "created", "occurred", "served"),
    *("shown", "view", "viewed", "click", "clicked", "server", "local", "utc", "unix", "s", "ms", "us", "ns"),
}
# These date a user or an item, and a split by them would hold out whole users or items.
OTHER_TIME_NAME = re.compile(
    r"sign ?up|regist|birth|join|upload|publi|release|launch|install|expir|updat|modif|since|creat"
    r"|\b(dob|first|last|start|end|id)\b"
)
# 2001 to 2099, in seconds. No number is in this range in two units.
EPOCHS = 1e9, 4.1e9


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W_A-Za-z]+", name)]


def names_a_time(name: str) -> bool:
    return not TIME_WORDS.isdisjoint(_words(name))


def names_the_rows_time(name: str) -> bool:
    return names_a_time(name) and set(_words(name)) <= TIME_WORDS | EVENT_WORDS


def event_seconds(cells: Cells, data: DataSettings) -> NDArray[np.int64] | None:
    """Of each distinct value, if all are times that may be their rows'."""
    distinct, form, name = cells.distinct, cells.form, cells.name
    is_another = OTHER_TIME_NAME.search(" ".join(_words(name))) and not names_the_rows_time(name)
    if cells.lengths is not None or name in form.vectors or distinct.null_count or not len(distinct) or is_another:
        return None
    read: Callable[[pa.Array, CellFormat], Times] = read_iso
    if values.is_time(distinct.type) or names_a_time(name) or name in data.timestamps:
        [first], _ = values.read_numbers(distinct[:1])
        units = (unit for unit, ticks in EPOCH_UNITS.items() if EPOCHS[0] < first / ticks < EPOCHS[1])
        read, form = read_times, form if form.time_format else replace(form, time_format=next(units, None))
    elif not values.is_text(distinct.type):
        return None
    # The first value rules out nearly every column that is none.
    if read(distinct[:1], form).seconds[0] == values.MISSING_KEY:
        return None
    seconds = read(distinct, form).seconds
    return None if (seconds == values.MISSING_KEY).any() else seconds
