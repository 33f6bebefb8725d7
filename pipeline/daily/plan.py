"""What one retrain is to do, judging by the registry and a listing of the log."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from upath import UPath

from pipeline.daily.days import DayFiles, day_name, day_number
from pipeline.daily.registry import Record, Registry
from pipeline.dataset.manifest import BadDay
from pipeline.errors import UserError
from pipeline.readers.listing import Listed
from pipeline.settings.daily import RetrainSettings
from pipeline.settings.fingerprints import effective, effective_tower
from pipeline.settings.section import Effect
from pipeline.storage import fingerprint


@dataclass(frozen=True)
class RetrainPlan:
    settings: RetrainSettings
    registry: Registry
    day: int
    # None on the first day, and for a backfill, whose rows the live model may have trained on.
    live: Record | None
    # Why the towers start afresh, if they do.
    from_scratch: str | None
    # Days that are known to be bad, with the reason and, unless that holds for any files, their version.
    bad_days: dict[str, BadDay]

    @classmethod
    def make(cls, settings: RetrainSettings, registry: Registry, day: int, live: Record | None) -> RetrainPlan:
        reason = None
        if live is None:
            reason = "there is no live version"
        elif live.date > day_name(day):
            live, reason = None, "the live version is newer"
        elif settings.from_scratch or live.date == day_name(day):
            reason = "from_scratch=true"
        elif live.lineage != lineage(settings):
            reason = "the settings of the features or towers have changed"
        else:
            reason = registry.lost_optimizers(live.name)
        bad_days = _bad_days(registry, live, day_name(day - settings.window + 1)) if live else {}
        bad_days.pop(day_name(day), None)
        return cls(settings, registry, day, live, reason, bad_days)

    @property
    def base(self) -> Record | None:
        """The version that the towers start from."""
        return None if self.from_scratch else self.live

    @property
    def window(self) -> range:
        """For a warm start, no further back than the base remembers what it has seen."""
        first = self.day - self.settings.window + 1
        return range(max(first, day_number(self.base.days.first)) if self.base else first, self.day + 1)

    @property
    def base_day(self) -> int | None:
        return day_number(self.base.date) if self.base else None

    @cached_property
    def rival(self) -> Record | None:
        """The version to compare with: the live one or, if that has learned this day, the one that it replaced."""
        found = self._earlier()
        return found if found and self.is_comparable(found) else None

    def is_comparable(self, record: Record) -> bool:
        """Whether it predicts the same kind of thing. A lone label may have been renamed."""
        old, new = (
            [(one.objective, len(own) > 1 and one.column) for one in own]
            for own in (record.labels, self.settings.data.labels)
        )
        return old == new

    def _earlier(self) -> Record | None:
        if self.live is None or self.live.date < day_name(self.day):
            return self.live
        earlier = map(self.registry.record, reversed(self.registry.pointer().stack))
        found = next((record for record in earlier if record.date < day_name(self.day)), None)
        return found if found and self.registry.has_model(found.name) else None

    def files(self, partition: int | None) -> dict[UPath, Listed]:
        """Of the base's own day, only those that were added after it was trained.

        If any was rewritten, none: rows that the past rates have counted would be trained with their own labels.
        """
        files = self.listing.files.get(partition, {})
        if self.base is None or partition is None or partition != self.base_day:
            return files
        versions, known = self.listing.file_versions(partition), set(self.base.days.newest_files or ())
        if not (known and known <= set(versions.values())):
            return {}
        return {path: entry for path, entry in files.items() if versions[path] not in known}

    @cached_property
    def listing(self) -> DayFiles:
        data, listing = self.settings.data, DayFiles.find(self.settings.data, self._unseen)
        if self.day not in listing.files and None not in listing.files:
            raise UserError(
                f"data.train={data.train} has no files for {day_name(self.day)}, "
                f"in a folder such as {data.date}={day_name(self.day)}."
            )
        return listing

    @cached_property
    def skipped(self) -> dict[int, BadDay]:
        """The bad days whose files have not been replaced since."""
        known = {day: self.bad_days[day_name(day)] for day in self._unseen if day_name(day) in self.bad_days}
        return {day: bad for day, bad in known.items() if bad.files in (None, self.listing.version(day))}

    @property
    def days(self) -> list[int]:
        """Those to read."""
        return [day for day in self._unseen if day not in self.skipped and (day != self.base_day or self.files(day))]

    @cached_property
    def data_fingerprint(self) -> str:
        return fingerprint(self._inputs, self.live and self.live.name, bool(self.base))

    @cached_property
    def request(self) -> str:
        """Of the settings and files, whichever version is live."""
        settings = self.settings
        sections = {"train": effective(settings.train), "gate": effective(settings.gate), "towers": _towers(settings)}
        return fingerprint(self._inputs, sections | {"seed": settings.seed})

    @property
    def name(self) -> str:
        """The same command on the same inputs has the same name, and so resumes."""
        return f"{day_name(self.day)}-{fingerprint(self.data_fingerprint, self.request)[:8]}"

    @property
    def _inputs(self) -> list[Any]:
        settings, versions = self.settings, {day: self.listing.version(day) for day in self._unseen}
        return [
            effective(settings.data, Effect.FINDS_FILES),
            settings.data.columns,
            effective(settings.checks),
            settings.gate.enabled,
            versions,
        ]

    @property
    def _unseen(self) -> list[int]:
        seen = set(map(day_number, self.base.days.seen)) - {self.base_day} if self.base else set()
        return [day for day in self.window if day not in seen]


def _bad_days(registry: Registry, live: Record, since: str) -> dict[str, BadDay]:
    """Those that failed a check, and the new days of any model that was rejected or rolled back."""
    bad_days, ever_live = dict(live.days.bad), registry.pointer().ever_live
    for record in registry.records(since):
        if record.name in ever_live:
            reason = "its model was rolled back" if record.date > live.date else None
        else:
            # With other settings, they are the likelier cause.
            is_rejected = record.decision.outcome == "rejected" and record.lineage == live.lineage
            reason = "the gate rejected a model that trained on it" if is_rejected else None
        for day, files in record.days.read.items():
            if reason and day not in live.days.seen:
                bad_days[day] = BadDay(reason, files)
    return bad_days


def lineage(settings: RetrainSettings) -> str:
    """Versions of one lineage have features and weights that fit each other."""
    return fingerprint(effective(settings.data, Effect.FINDS_FILES, Effect.KEEPS_FEATURES), _towers(settings))


def _towers(settings: RetrainSettings) -> dict[str, Any]:
    return {name: effective_tower(tower) for name, tower in settings.towers.items()}
