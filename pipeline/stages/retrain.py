"""One scheduled day. Whatever stops it, the same command goes on from there; the pointer moves last."""

import time
from contextlib import closing, suppress
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from pipeline.daily import built_in_log
from pipeline.daily.days import day_name, day_number
from pipeline.daily.plan import RetrainPlan
from pipeline.daily.registry import Pointer, PointerMoved, Record, Registry
from pipeline.dataset import synthetic
from pipeline.errors import Rejected, UserError
from pipeline.run.folder import MARKER
from pipeline.run.terminal import Terminal
from pipeline.settings.daily import RetrainSettings
from pipeline.stages.candidate import Candidate
from pipeline.storage import locate, names_in, read_json, remove

# What a run that never finished has left is kept this long, for it to resume from.
ABANDONED_SECONDS = 7 * 86_400


def retrain(settings: RetrainSettings, writes_report: bool = True) -> None:
    registry, terminal = Registry.open(locate(settings.registry), may_be_new=True), Terminal()
    if settings.data.is_synthetic:
        # Leaving the data out may be an oversight.
        if registry.records() and not (registry.folder / built_in_log.FOLDER).exists():
            raise UserError(f"{registry.folder} holds models of your own files, and data.train names none.")
        terminal.say(synthetic.NOTICE)
        registry.create()
        settings = built_in_log.with_built_in_log(settings, registry.folder)
    day = day_number(settings.date or datetime.now(ZoneInfo(settings.data.time_zone or "UTC")).date() - timedelta(1))
    try:
        # Again only if another job moves the pointer meanwhile, which makes the gate's verdict stale.
        while not (outcome := _attempt(settings, registry, day, writes_report)):
            terminal.say("The live version has changed meanwhile.")
    except Rejected:
        _tidy(registry, settings.keep_versions)
        raise
    _tidy(registry, settings.keep_versions)
    terminal.say(outcome)


def _attempt(settings: RetrainSettings, registry: Registry, day: int, writes_report: bool) -> str | None:
    pointer = registry.pointer()
    live = registry.record(pointer.live) if pointer.live else None
    plan = RetrainPlan.make(settings, registry, day, live)
    earlier = [record for record in registry.records(day_name(day)) if record.date == day_name(day)]
    for record in reversed(earlier):
        # Only a request for a new start, with other files or settings, reopens a day that was promoted.
        if record.name in pointer.ever_live and (not settings.from_scratch or record.request == plan.request):
            return f"This day is already finished, as {record.name}. The live version is {pointer.live}."
    if earlier and live and plan.live is None and not settings.from_scratch:
        # Nor is a day that was turned down reopened by later days going live.
        return _promote(registry, earlier[-1], pointer)
    if not registry.has_record(plan.name):
        registry.create()
        with closing(Candidate(plan, writes_report)) as candidate:
            candidate.make_version()
    return _promote(registry, registry.record(plan.name), registry.pointer())


def _promote(registry: Registry, record: Record, pointer: Pointer) -> str | None:
    name, decision = record.name, record.decision
    if decision.outcome == "rejected":
        reasons = "; ".join(
            f"its {one.metric} of {one.candidate:.4f} is worse than the live model's {one.live:.4f} "
            f"by more than {one.allowed:.4f}"
            for one in decision.comparisons
            if not one.passes
        )
        reasons = reasons or "its test score is within two standard errors of a constant's"
        live = f"The live version is still {pointer.live}." if pointer.live else "No version is live."
        raise Rejected(f"{name} is rejected: {reasons}. {live}")
    if name in pointer.ever_live:
        return f"{name} was promoted. The live version is {pointer.live}."
    if pointer.live != decision.against:
        if pointer.live and registry.record(pointer.live).date >= record.date:
            raise Rejected(f"{name} is stored, but not promoted: the live version {pointer.live} is no older.")
        return None
    with suppress(PointerMoved):
        registry.promote(name, pointer)
        return f"{name} is promoted, and is now the live version."
    return None


def _tidy(registry: Registry, keep_versions: int) -> None:
    registry.retain(keep_versions)
    for name in names_in(registry.folder / "work"):
        marker, is_stored = registry.work(name) / MARKER, registry.has_record(name)
        if is_stored:
            remove(registry.work(name))
        elif marker.is_file() and time.time() - read_json(marker)["started"] > ABANDONED_SECONDS:
            remove(registry.version(name))
            remove(registry.work(name))
