"""Raw rows, parsed once and kept by column while `prepare` runs.

Fitting then takes one column at a time, which bounds its memory, and encoding takes one block at a time.
"""

import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from upath import UPath

from pipeline.dataset.event_times import event_seconds
from pipeline.dataset.splits import EXCLUDED, TRAIN
from pipeline.dataset.targets import Targets
from pipeline.features.crosses import product
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells
from pipeline.readers.parts import Span
from pipeline.readers.values import is_text
from pipeline.settings.data import DataSettings
from pipeline.storage import make_folder

# A row's number is its file's index above these bits, and its position in the file below.
POSITION_BITS = 40


class Tasks(Protocol):
    def __call__[Result](self, items: Iterable[Any], function: Callable[..., Result], *shared: Any) -> Iterator[Result]:
        """`function(item, *shared)` for each item, in order, wherever there is a CPU."""


@dataclass(frozen=True)
class StagedBlock:
    path: UPath
    # The split that names its files.
    source: str
    spans: list[Span]
    form: CellFormat
    # Each column's place in the file.
    extents: dict[str, tuple[int, int]]
    # The columns that may say when its rows happened.
    times: Sequence[str]
    # The number of each span's first row, which is known once all blocks are staged.
    first_rows: Sequence[int] = ()

    @classmethod
    def write(
        cls, path: UPath, source: str, spans: list[Span], form: CellFormat, columns: Iterable[Cells], data: DataSettings
    ) -> StagedBlock:
        extents, times = {}, []
        make_folder(path.parent)
        with path.open("wb") as stream:
            for cells in columns:
                start = stream.tell()
                stream.write(_serialised(cells))
                extents[cells.name] = start, stream.tell()
                times += [] if event_seconds(cells, data) is None else [cells.name]
        return cls(path, source, spans, form, extents, times)

    def cells(self, name: str) -> Cells:
        start, end = self.extents[name]
        return _restored(name, self.form, self.path.fs.cat_file(self.path.path, start=start, end=end))

    def all_cells(self) -> dict[str, Cells]:
        content = memoryview(self.path.fs.cat_file(self.path.path))
        return {name: _restored(name, self.form, content[start:stop]) for name, (start, stop) in self.extents.items()}

    def targets(self, data: DataSettings) -> Targets:
        return Targets.read({name: self.cells(name) for name in data.targets.values()}, data)

    def row_numbers(self) -> NDArray[np.int64]:
        pairs = zip(self.first_rows, self.spans, strict=True)
        return np.concatenate([np.arange(first, first + span.rows) for first, span in pairs])

    def crossed(self, names: Sequence[str]) -> Cells:
        return product(list(map(self.cells, names))) if len(names) > 1 else self.cells(*names)

    def put(self, name: str, array: NDArray) -> None:
        """Keeps what a pass has found of each row, for later passes."""
        np.save(content := io.BytesIO(), array)
        self.path.with_suffix(f".{name}").write_bytes(content.getvalue())

    def get(self, name: str) -> NDArray:
        return np.load(io.BytesIO(self.path.fs.cat_file(self.path.with_suffix(f".{name}").path)))

    def put_roles(self, splits: NDArray, is_caught_up: NDArray, labels: NDArray) -> None:
        self.put("roles", (2 * np.stack([splits, np.where(is_caught_up, TRAIN, EXCLUDED)]) + labels).astype(np.int8))

    def roles(self, in_catch_up: bool = False) -> NDArray[np.int8]:
        """Twice each row's split, plus its first label's class. In the catch-up, its rows alone are training rows."""
        return self.get("roles")[int(in_catch_up)]


def numbered(blocks: Iterable[StagedBlock]) -> list[StagedBlock]:
    """`blocks` must follow the order of their files' rows."""
    counted, result = Counter[int](), []
    for block in blocks:
        first_rows = []
        for span in block.spans:
            first_rows.append((span.index << POSITION_BITS) + counted[span.index])
            counted[span.index] += span.rows
        result.append(replace(block, first_rows=first_rows))
    return result


def _serialised(cells: Cells) -> pa.Buffer:
    """As one Arrow row, which has a list for each array."""
    arrays = {
        "distinct": cells.distinct,
        "positions": pa.array(cells.positions.astype(np.min_scalar_type(len(cells.distinct)))),
    }
    arrays |= {} if cells.lengths is None else {"lengths": pa.array(cells.lengths)}
    # Up to four passes would hash the text again.
    arrays |= {"keys": pa.array(cells.keys())} if is_text(cells.distinct.type) else {}
    if is_text(cells.distinct.type):
        spellings = cells.spellings()
        if pc.not_equal(pc.binary_length(spellings), pc.binary_length(cells.distinct)).true_count:
            arrays["untrimmed"] = spellings
    batch = pa.record_batch({name: pa.ListArray.from_arrays([0, len(part)], part) for name, part in arrays.items()})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write(batch)
    return sink.getvalue()


def _restored(name: str, form: CellFormat, content: bytes | memoryview) -> Cells:
    batch = pa.ipc.open_stream(content).read_next_batch()
    arrays = {part: batch[part].values for part in batch.column_names}
    distinct, untrimmed = arrays.pop("distinct"), arrays.pop("untrimmed", None)
    numbers = {part: array.to_numpy() for part, array in arrays.items()}
    cells = Cells(name, form, distinct, numbers["positions"], numbers.get("lengths"), untrimmed)
    return cells.with_keys(numbers["keys"]) if "keys" in numbers else cells
