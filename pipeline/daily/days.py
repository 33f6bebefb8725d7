"""A log's days: which files hold each, and which of their rows a retrain takes. A day counts from 1970."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from upath import UPath

from pipeline.dataset.splits import DRAWN, EXCLUDED, TRAIN
from pipeline.dataset.targets import Targets
from pipeline.errors import UserError
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.files import list_location, read_partition
from pipeline.readers.listing import Listed
from pipeline.readers.times import DAY, describe_time, read_times
from pipeline.settings.data import DataSettings
from pipeline.storage import fingerprint


def day_name(day: int) -> str:
    return describe_time(day * DAY)


def day_number(name: object) -> int:
    return int(np.datetime64(str(name), "D").astype(int))


@dataclass(frozen=True)
class DayFiles:
    # By day. A log without date partitions has all its files under None.
    files: dict[int | None, dict[UPath, Listed]]
    # Days whose partitions cannot be listed, with the reason.
    refused: dict[int, str]

    @classmethod
    def find(cls, data: DataSettings, days: Sequence[int]) -> DayFiles:
        """Enters no other day's partition. Only the last day's must be in order."""
        try:
            return cls(list_days(data, days), {})
        except UserError:
            files, refused = list_days(data, days[-1:]), {}
        for day in days[:-1]:
            try:
                files |= list_days(data, [day])
            except UserError as error:
                refused[day] = str(error)
        return cls(files, refused)

    def version(self, day: int) -> str:
        listed = self.files.get(day, self.files.get(None, {}))
        return fingerprint([(str(path), entry.version) for path, entry in listed.items()])

    def file_versions(self, day: int) -> dict[UPath, str]:
        return {path: fingerprint(str(path), entry.version) for path, entry in self.files.get(day, {}).items()}


def list_days(data: DataSettings, days: Collection[int] | None) -> dict[int | None, dict[UPath, Listed]]:
    """The files of those days, or of all."""
    day_of: dict[str, int] = {}
    form = CellFormat(time_format=data.time_format, time_zone=data.time_zone)

    def is_wanted(folder: str) -> bool:
        if folder.startswith(f"{data.date}=") and folder not in day_of:
            [seconds] = read_times(pa.array([read_partition(folder)[1]], pa.string()), form).seconds.tolist()
            day_of[folder] = seconds // DAY
        return folder not in day_of or days is None or day_of[folder] in days

    assert data.train
    grouped: dict[int | None, dict[UPath, Listed]] = {}
    for path, listed in list_location(data.train, is_wanted=is_wanted).items():
        if all(map(is_wanted, path.parent.parts)):
            named = (day_of[folder] for folder in path.parent.parts if folder in day_of)
            grouped.setdefault(next(named, None), {})[path] = listed
    # Beside date partitions, a file such as a README belongs to no day.
    return {day: files for day, files in grouped.items() if day is not None or not day_of}


def days_of(partition: int | None, targets: Targets) -> NDArray[np.int64]:
    """Of the rows of one partition, or of the files in none."""
    assert targets.seconds is not None
    return targets.seconds // DAY if partition is None else np.full(len(targets.seconds), partition)


def day_scope(partition: int | None, training: Sequence[int], drawn: Sequence[int], targets: Targets) -> NDArray:
    """Valid and test are drawn from the days in `drawn`."""
    days = days_of(partition, targets)
    return np.select([np.isin(days, drawn), np.isin(days, training)], [DRAWN, TRAIN], EXCLUDED)
