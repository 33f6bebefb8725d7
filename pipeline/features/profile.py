"""What one column holds in the training rows. Nothing here depends on how the rows are cut into blocks."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import UserError
from pipeline.features.fields import CLOCK, hashed_rows
from pipeline.features.histograms import Histogram, LabelCounts, scrambled, to_ordered
from pipeline.readers import times, values
from pipeline.readers.cell_format import Zoning
from pipeline.readers.cells import Cells
from pipeline.readers.parts import Span, blaming_cells
from pipeline.readers.vectors import VECTOR_TEXT
from pipeline.settings.data import DataSettings

NUMBER_BINS = 2**14
SAMPLED_IDS = 2**14
ID_ROLES = ("categorical", "hashed", "lists", "sequences")
DAMAGED_NUMBER = (
    "looks numeric, but holds {}. Numbers take a decimal point, and no grouping or sign of a unit. "
    "Correct such cells, or list the column in data.categorical or data.ignore. "
    "If they are lists of ids, list it in data.lists, and give data.list_separator."
)
LOCAL_DATE = (
    "looks like dates, but holds {}, which is not ISO 8601. List the column in data.timestamps and give "
    "data.time_format, or list it in data.categorical or data.ignore."
)

VECTORS = "looks like vectors in text, such as {}. List the column in data.vectors, data.categorical or data.ignore."
# A row's role is twice its split, plus its label. Training rows are split 0.
VALID = 1
# A column's cells in one block, its rows' roles, and the files that they came from.
type ColumnBlock = tuple[Cells, NDArray[np.int8], Sequence[Span]]


class IdCounts:
    """Non-clicks and clicks for each id or, once there are too many ids, for each row of a hashed table."""

    def __init__(self, data: DataSettings) -> None:
        self._data, self.exact = data, LabelCounts()
        self.hashed: NDArray[np.int64] | None = None

    def add(self, keys: NDArray[np.int64], amounts: NDArray) -> None:
        if self.hashed is not None:
            rows = hashed_rows(keys, len(self.hashed))
            for label in (0, 1):
                np.add.at(self.hashed[:, label], rows, amounts[:, label])
        else:
            self.exact.add(keys, amounts)
            if len(self.exact) > self._data.hash_above:
                self._hash()

    def amounts(self) -> NDArray[np.int64]:
        return self.exact.totals()[1] if self.hashed is None else self.hashed

    def finish(self, must_hash: bool) -> None:
        if self.hashed is None and (len(self.exact.totals()[0]) > self._data.hash_above or must_hash):
            self._hash()

    def _hash(self) -> None:
        data, (keys, amounts) = self._data, self.exact.totals()
        rows = data.hash_rows or min(4 * min(len(keys), data.hash_above), data.max_vocabulary)
        self.exact, self.hashed = LabelCounts(), np.zeros((rows, 2), np.int64)
        self.add(keys, amounts)


@dataclass
class SuspectText:
    """Text that would be misread as ids: how many training cells hold it, and the error for the first in any row."""

    pattern: str
    problem: str
    count: int = 0
    error: UserError | None = None

    def observe(self, cells: Cells, counts: NDArray, spans: Sequence[Span]) -> None:
        is_suspect = values.matching(cells.distinct, self.pattern)
        self.count += int(counts @ is_suspect)
        try:
            with blaming_cells(spans):
                cells.refuse(is_suspect, self.problem)
        except UserError as error:
            self.error = self.error or error


class ColumnProfile:
    """`role` is the setting that says what the column is, if any does."""

    def __init__(self, role: str | None, data: DataSettings) -> None:
        self._role = role
        # Non-clicks and clicks: of all rows, and by each way to read them.
        self.amounts = np.zeros(2, np.int64)
        self.ids, self.numbers = IdCounts(data), Histogram(NUMBER_BINS)
        self.clock = {reading: LabelCounts() for reading in CLOCK}
        # Ids are not counted in a block that looks like fractions or times.
        self.has_all_ids = True
        # The least hashes of the ids in the validation rows.
        self.validation_ids = np.empty(0, np.uint64)
        # Cells of text that is no number, and two of their values.
        self.texts, self.words = 0, set[str]()
        self.damaged, self.dates = (
            SuspectText(values.DAMAGED_NUMBER, DAMAGED_NUMBER),
            SuspectText(times.LOCAL_DATE, LOCAL_DATE),
        )
        self.suspects = self.damaged, self.dates, SuspectText(VECTOR_TEXT, VECTORS)
        # These hold for held-out rows too, which must be encoded in the end.
        self.is_times, self.has_text = True, False
        self.zoning: Zoning | None = None
        # What is wrong with the column if it proves to be one of times, or of ids alone.
        self.errors: dict[Literal["times", "ids"], UserError] = {}

    @classmethod
    def of(cls, blocks: Iterable[ColumnBlock], role: str | None, data: DataSettings) -> ColumnProfile:
        profile = cls(role, data)
        for cells, roles, spans in blocks:
            with blaming_cells(spans):
                profile._observe(cells, roles, spans)
        return profile

    def _observe(self, cells: Cells, roles: NDArray[np.int8], spans: Sequence[Span]) -> None:
        amounts = training_amounts(cells, roles)
        is_seen = (amounts[:, 0] + amounts[:, 1]) > 0
        self.amounts += [np.count_nonzero(roles == label) for label in (0, 1)]
        needs_ids = self._role in ID_ROLES
        with self._noting_errors("ids", spans):
            cells.refuse_rounded_ids()
        if (read := self._times(cells)) is not None:
            self.zoning = self.zoning or ("local" if read.is_local.any() else "naive" if read.is_naive.any() else None)
            with self._noting_errors("times", spans):
                cells.refuse_ambiguous_zones(read)
                cells.refuse_other_zoning(read, self.zoning)
            for reading, counts_by_key in self.clock.items():
                counts_by_key.add(CLOCK[reading](read.seconds[is_seen]), amounts[is_seen])
        if self._role in ("numeric", "buckets"):
            self._observe_numbers(cells.numbers(), amounts, is_seen)
        elif self._role is None:
            numbers, is_text = cells.numbers_and_text()
            is_fractions = self._observe_numbers(numbers, amounts, is_seen)
            if is_text.any():
                self._observe_text(cells, is_text, amounts[:, 0] + amounts[:, 1], spans)
            needs_ids = not is_fractions and (read is None or not is_text.any())
        if needs_ids:
            self.ids.add(cells.keys()[is_seen], amounts.compress(is_seen, axis=0))
            if cells.lengths is None and (is_valid := roles // 2 == VALID).any():
                hashes = scrambled(cells.keys()[np.unique(cells.positions[is_valid])])
                self.validation_ids = np.union1d(self.validation_ids, hashes)[:SAMPLED_IDS]
        self.has_all_ids &= needs_ids

    @contextmanager
    def _noting_errors(self, kind: Literal["times", "ids"], spans: Sequence[Span]) -> Iterator[None]:
        try:
            with blaming_cells(spans):
                yield
        except UserError as error:
            self.errors.setdefault(kind, error)

    def _times(self, cells: Cells) -> times.Times | None:
        """None, from the first cell on that is no time."""
        if self._role == "timestamps":
            return cells.times()
        if not self.is_times:
            return None
        read = times.Times.in_utc(np.full(len(cells.distinct), values.MISSING_KEY))
        if values.is_time(cells.distinct.type):
            read = times.read_times(cells.distinct, cells.form)
        elif values.is_text(cells.distinct.type) and self._role is None:
            read = times.read_iso(cells.distinct, cells.form)
        is_unread = (read.seconds == values.MISSING_KEY) & ~read.is_ambiguous
        self.is_times = bool((is_unread == cells.is_no_time()).all())
        return read if self.is_times else None

    def _observe_numbers(self, numbers: NDArray[np.float64], amounts: NDArray, is_seen: NDArray[np.bool_]) -> bool:
        """Whether some are fractions."""
        is_present = is_seen & ~np.isnan(numbers)
        numbers = numbers[is_present]
        self.numbers.add(to_ordered(numbers), amounts.compress(is_present, axis=0))
        return bool((numbers != np.floor(numbers)).any())

    def _observe_text(self, cells: Cells, is_text: NDArray[np.bool_], counts: NDArray, spans: Sequence[Span]) -> None:
        self.has_text = True
        self.texts += int(counts @ is_text)
        if len(self.words) < 2:
            self.words |= set(cells.distinct.filter(is_text & (counts > 0)).unique()[:2].to_pylist())
        for suspects in self.suspects:
            suspects.observe(cells, counts, spans)


def training_amounts(cells: Cells, roles: NDArray[np.int8]) -> NDArray[np.int64]:
    """Each distinct value's non-clicks and clicks."""
    classes = np.minimum(roles, 2) if cells.lengths is None else np.minimum(roles, 2).repeat(cells.lengths)
    slots = cells.positions.astype(np.intp) * 3 + classes
    return np.bincount(slots, minlength=3 * len(cells.distinct)).reshape(-1, 3)[:, :2]
