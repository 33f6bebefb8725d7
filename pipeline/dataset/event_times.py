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
from pipeline.settings.data import EPOCH_UNITS

# A number passes for a time only under such a name, since an id may be as large.
TIME_NAME = re.compile(r"(?i:time|date|stamp|(^|[\W_])(ts|dt|ds|day|hour|at)($|[\W_]))|[a-z](At|Ts)$")
# These date a user or an item, and a split by them would hold out whole users or items.
OTHER_TIME_NAME = re.compile(
    r"(?i)sign.?up|regist|birth|join|upload|publi|release|launch|install|expir|updat|modif|since|.+creat|creation"
    r"|(^|[\W_])(dob|first|last|start|end)($|[\W_])"
)
# 2001 to 2099, in seconds. No number is in this range in two units.
EPOCHS = 1e9, 4.1e9


def event_seconds(cells: Cells) -> NDArray[np.int64] | None:
    """Of each distinct value, if all are times that may be their rows'."""
    distinct, form = cells.distinct, cells.form
    if cells.lengths is not None or distinct.null_count or not len(distinct) or OTHER_TIME_NAME.search(cells.name):
        return None
    read: Callable[[pa.Array, CellFormat], Times] = read_iso
    if values.is_time(distinct.type) or TIME_NAME.search(cells.name):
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
