"""What one retrain is to do, judging by the registry and a listing of the log."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from upath import UPath

from pipeline.data.days import day_name, day_number, list_days
from pipeline.data.raw.listing import Listed
from pipeline.errors import UserError
from pipeline.registry import Record, Registry
from pipeline.settings import RetrainSettings
from pipeline.stages.fit import data_settings
from pipeline.storage import fingerprint

# A change in any other data setting, or in a tower's, gives fields or weights that the live model's do not fit.
FREE_SETTINGS = ("seed", "held_out_share", "group", "weight", "date", "min_count", "max_vocabulary", "delimiter")


@dataclass(frozen=True)
class Assignment:
    settings: RetrainSettings
    registry: Registry
    day: int
    # None on the first day, and for a backfill, whose rows the live model may have trained on.
    live: Record | None
    # Why the towers start afresh, if they do.
    from_scratch: str | None
    # Days that are known to be bad, with the reason and, unless that holds for any files, their version.
    bad_days: dict[str, dict[str, Any]]

    @classmethod
    def make(cls, settings: RetrainSettings, registry: Registry, day: int, live: Record | None) -> "Assignment":
        reason = None
        if live is None:
            reason = "there is no live version"
        elif live["date"] > day_name(day):
            live, reason = None, "the live version is newer"
        elif settings.from_scratch or live["date"] == day_name(day):
            reason = "from_scratch=true"
        elif live["lineage"] != lineage(settings):
            reason = "the settings of the features or towers have changed"
        bad_days = dict(live["days"]["bad"]) if live and settings.checks.enabled else {}
        ever_live = registry.pointer().ever_live
        for date, record in {r["date"]: r for r in registry.records(day_name(day - settings.window + 1))}.items():
            if record["decision"]["outcome"] == "rejected" and record["name"] not in ever_live:
                bad_days[date] = {"reason": "the gate rejected its model"}
        bad_days.pop(day_name(day), None)
        return cls(settings, registry, day, live, reason, bad_days)

    @property
    def base(self) -> Record | None:
        """The version that the towers start from."""
        return None if self.from_scratch else self.live

    @property
    def window(self) -> range:
        return range(self.day - self.settings.window + 1, self.day + 1)

    @property
    def leftover_day(self) -> int | None:
        """The base's own day, whose held-out rows it has not trained on."""
        return day_number(self.base["date"]) if self.base else None

    @cached_property
    def files(self) -> dict[int | None, dict[UPath, Listed]]:
        data, files = self.settings.data, list_days(self.settings.data, self._unseen)
        if self.day not in files and None not in files:
            raise UserError(
                f"data.train={data.train} has no files for {day_name(self.day)}, "
                f"in a folder such as {data.date}={day_name(self.day)}."
            )
        return files

    def version_of(self, day: int) -> str:
        listed = self.files.get(day, self.files.get(None, {}))
        return fingerprint([(str(path), entry.version) for path, entry in listed.items()])

    @cached_property
    def skipped(self) -> dict[int, dict[str, Any]]:
        """The bad days whose files have not been replaced since."""
        known = {day: self.bad_days[day_name(day)] for day in self._unseen if day_name(day) in self.bad_days}
        return {day: bad for day, bad in known.items() if bad.get("files") in (None, self.version_of(day))}

    @property
    def days(self) -> list[int]:
        """Those to read."""
        return [day for day in self._unseen if day not in self.skipped]

    @cached_property
    def data_fingerprint(self) -> str:
        settings = self.settings
        given = data_settings(settings), settings.data.columns, settings.checks.model_dump(), settings.gate.enabled
        versions = {day: self.version_of(day) for day in self.days}
        return fingerprint(given, settings.window, versions, self.live and self.live["name"], bool(self.base))

    @cached_property
    def name(self) -> str:
        """The same command on the same inputs has the same name, and so resumes."""
        training = self.settings.model_dump(include={"towers", "train", "seed", "gate"})
        return f"{day_name(self.day)}-{fingerprint(self.data_fingerprint, training)[:8]}"

    @property
    def _unseen(self) -> list[int]:
        seen = set(map(day_number, self.base["days"]["seen"])) - {self.leftover_day} if self.base else set()
        return [day for day in self.window if day not in seen]


def lineage(settings: RetrainSettings) -> str:
    data = {key: value for key, value in data_settings(settings).items() if key not in FREE_SETTINGS}
    return fingerprint(data, settings.towers)
