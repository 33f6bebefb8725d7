"""Choosing what a log's splits go by, and giving each staged row its split."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pipeline.dataset import copies
from pipeline.dataset.classes import classes_of, fingerprints_of
from pipeline.dataset.event_times import event_seconds, names_the_rows_time
from pipeline.dataset.sources import Sources
from pipeline.dataset.split_counts import SplitCounts, histogram_of
from pipeline.dataset.splits import (
    DRAWN,
    DROPPED,
    HELD_OUT,
    SPLITS,
    TRAIN,
    UNSCORED,
    SplitRule,
    cut_by_time,
    is_thinned,
)
from pipeline.dataset.staging import StagedBlock, Tasks
from pipeline.dataset.targets import Targets
from pipeline.errors import UserError
from pipeline.features.histograms import Histogram, Totals, by_label
from pipeline.models.labels import Label
from pipeline.readers.times import DAY, describe_time
from pipeline.readers.values import MISSING_KEY
from pipeline.settings.data import DataSettings

# From a block's targets to each row's split, or DRAWN where the rule is to deal it.
type Scope = Callable[[Targets], NDArray]


@dataclass(frozen=True)
class Splitter:
    blocks: list[StagedBlock]
    # By the blocks' source.
    scopes: Mapping[str, Scope]
    sources: Sources
    data: DataSettings
    run_tasks: Tasks
    # A retrain's held-out rows may all be of one day, whose times may not do and whose groups must stay whole.
    is_daily: bool = False
    is_one_day: bool = False

    def split(self, labels: list[Label] | None = None) -> tuple[SplitRule, SplitCounts, list[Label]]:
        """By the first rule that leaves every split a label that varies. A warm start brings its own `labels`."""
        problem = None
        for rule in self._rules():
            found = self.run_tasks(self.blocks, _assign, self.scopes, rule, self.data)
            counts = sum(found, SplitCounts.zero(self.data))
            # Groups that last all day, as users do, would leave few rows after the cut to score.
            is_thin = counts.rows[UNSCORED] > counts.rows[1 : len(SPLITS)].sum() and self.data.split != "time"
            if not (problem := counts.problem(self.sources, self.data)) and not is_thin:
                labels = labels or counts.fitted_labels(self.data)
                if labels[0].threshold:
                    list(self.run_tasks(self.blocks, _classify, labels, self.data))
                return rule, counts, labels
        raise UserError(problem)

    def _rules(self) -> Iterator[SplitRule]:
        data, times = self.data, self._times()
        drawn = [0.0 if split in self.sources.files else data.held_out_share for split in HELD_OUT]
        shares, clock = (1 - sum(drawn), *drawn), next(iter(times), None)
        by_row = SplitRule([shares], [], data.seed, data.date or clock)
        if not any(drawn):
            yield replace(by_row, unit="file")
            return
        if data.split in ("auto", "time"):
            cuts = {name: cut for name, found in times.items() if (cut := cut_by_time(*found, shares))}
            for name, cut in list(cuts.items())[:1]:
                rule = SplitRule(*cut, data.seed, by_row.dated_by, name, "group" if data.group else "row")
                yield self._with_whole_groups(rule) if data.group and (self.is_one_day or data.ranks) else rule
            if data.split == "time" or (data.date and not self.is_daily):
                if not cuts:
                    raise self._no_times(times)
                if data.split == "time" or not data.ranks:
                    return
        if data.group and data.split != "random":
            yield replace(by_row, unit="group")
        if data.split != "group" and not data.ranks:
            _, amounts = copies.sampled(self.run_tasks(self.blocks, _sample_rows, self.scopes, data))
            yield (
                replace(by_row, unit="copy")
                if copies.are_copies(amounts) or (data.weight and copies.are_aggregated(amounts))
                else by_row
            )

    def _times(self) -> dict[str, Totals]:
        """The times and counts of the drawn rows, by column: `data.date`, partitions, and the finest of the others."""
        data, partitions = self.data, self.sources.date_partitions
        found = (
            name for first in self.blocks[:1] for name in first.times if all(name in one.times for one in self.blocks)
        )
        names = list(dict.fromkeys([*filter(None, [data.date]), *found]))
        merged = {name: histogram_of() for name in names}
        for histograms in self.run_tasks(self.blocks, _survey, self.scopes, names, data) if names else ():
            for name, histogram in zip(names, histograms, strict=True):
                merged[name].merge(histogram)
        totals = {name: histogram.totals() for name, histogram in merged.items()}
        names = [name for name in names if len(totals[name][0])]
        names.sort(key=lambda name: (name != data.date, name not in partitions, -len(totals[name][0])))
        sure = [name for name in names if name in (data.date, *partitions) or names_the_rows_time(name)]
        return {
            name: (totals[name][0], totals[name][1][:, 0])
            for name in names
            if not sure or name in sure or _are_of_the_same_days(totals[name][0], totals[sure[0]][0])
        }

    def _with_whole_groups(self, rule: SplitRule) -> SplitRule:
        [straddling] = self.run_tasks([self.blocks], _straddling_groups, self.scopes, rule, self.data)
        return replace(rule, straddling=straddling)

    def _no_times(self, times: Mapping[str, Totals]) -> UserError:
        files = self.sources.describe("train")
        for name, (seconds, counts) in times.items():
            return UserError(
                f"Column {name!r} holds {describe_time(int(seconds[counts.argmax()]))} in most or all of {files}, so "
                "the rows cannot be split by time. Give data.split=group"
                + ("." if self.data.ranks else " or data.split=random.")
            )
        return UserError(f"No column of {files} was found to date its rows. Name one in data.date.")


def _are_of_the_same_days(times: NDArray[np.int64], dates: NDArray[np.int64]) -> bool:
    """In any zone. The date of a booked stay, or of an article, is not."""
    return bool(dates[0] - DAY <= times[0] and times[-1] < dates[-1] + 2 * DAY)


def _seconds(block: StagedBlock, name: str, targets: Targets, data: DataSettings) -> NDArray[np.int64]:
    if name == data.date:
        assert targets.seconds is not None
        return targets.seconds
    seconds = event_seconds(cells := block.cells(name), data)
    assert seconds is not None
    return seconds[cells.positions]


def _survey(
    block: StagedBlock, scopes: Mapping[str, Scope], names: Sequence[str], data: DataSettings
) -> list[Histogram]:
    targets = block.targets(data)
    is_drawn = scopes[block.source](targets) == DRAWN
    return [histogram_of(_seconds(block, name, targets, data)[is_drawn]) for name in names]


def _sample_rows(block: StagedBlock, scopes: Mapping[str, Scope], data: DataSettings) -> Totals:
    targets = block.targets(data)
    columns = (cells for name, cells in sorted(block.all_cells().items()) if name not in data.outcomes)
    hashes, is_drawn = copies.row_hashes(columns, len(targets)), scopes[block.source](targets) == DRAWN
    block.put("hashes", hashes)
    return copies.sampled([(hashes[is_drawn], by_label(fingerprints_of(targets.truth)[is_drawn]))])


def _units(block: StagedBlock, rule: SplitRule, data: DataSettings) -> NDArray[np.int64]:
    """Rows of one unit are dealt together."""
    if rule.unit == "copy":
        return block.get("hashes")
    if rule.unit != "group" or data.group is None:
        return block.row_numbers()
    groups = block.cells(data.group).row_keys()
    # Rows without a group have nothing to do with each other.
    return np.where(groups == MISSING_KEY, block.row_numbers() + MISSING_KEY, groups)


def _dealt(block: StagedBlock, targets: Targets, rule: SplitRule, data: DataSettings) -> tuple[NDArray, NDArray]:
    """Each row's unit, and its split if it is drawn."""
    units = _units(block, rule, data)
    return units, rule.assign(units, _seconds(block, rule.cut_by, targets, data) if rule.cut_by else None)


def _straddling_groups(
    blocks: Sequence[StagedBlock], scopes: Mapping[str, Scope], rule: SplitRule, data: DataSettings
) -> list[NDArray[np.int64]]:
    def groups_of(wanted: range) -> Iterator[NDArray[np.int64]]:
        for block in blocks:
            targets = block.targets(data)
            if (is_drawn := scopes[block.source](targets) == DRAWN).any():
                groups, splits = _dealt(block, targets, rule, data)
                yield np.unique(groups[is_drawn & np.isin(splits, wanted)])

    def begun_before(split: int) -> NDArray[np.int64]:
        own = np.unique(np.concatenate(list(groups_of(range(split, split + 1)))))
        return np.concatenate([earlier[np.isin(earlier, own)] for earlier in groups_of(range(split))])

    return list(map(begun_before, range(1, len(SPLITS))))


def _assign(block: StagedBlock, scopes: Mapping[str, Scope], rule: SplitRule, data: DataSettings) -> SplitCounts:
    """Stores each row's split, and its time, beside the block."""
    targets = block.targets(data)
    labels, fixed = classes_of(targets.truth, data.labels)[0], scopes[block.source](targets)
    units, dealt = _dealt(block, targets, rule, data)
    splits = np.where(fixed == DRAWN, dealt, fixed)
    is_spare = is_thinned(block.row_numbers(), labels, data.seed, data.negative_rate)
    is_caught_up = (fixed == DRAWN) & (splits != TRAIN) & ~is_spare
    splits[is_spare & (splits == TRAIN)] = DROPPED
    block.put_roles(splits, is_caught_up, labels)
    counts = SplitCounts.of(splits, targets.truth, is_caught_up, data)
    if rule.dated_by:
        seconds = _seconds(block, rule.dated_by, targets, data)
        block.put("seconds", seconds)
        block.put("units", units)
        counts.training_times.merge(histogram_of(seconds[splits == TRAIN]))
        shown = seconds if rule.cut_by in (None, rule.dated_by) else _seconds(block, str(rule.cut_by), targets, data)
        counts.note_periods(splits, shown)
    return counts


def _classify(block: StagedBlock, labels: Sequence[Label], data: DataSettings) -> None:
    """Again, now that the training rows have told the first label's threshold."""
    roles, classes = block.get("roles"), classes_of(block.targets(data).truth, labels)
    block.put("roles", roles - roles % 2 + classes[0])
