"""How each raw column arrives, and the text of its known ids. Only an exported graph needs them: it cannot hash."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from upath import UPath

from pipeline.features.encoder import Encoder
from pipeline.features.fields import CLOCK, Categorical, Field, Hashed, find
from pipeline.features.past_rates import PastRate
from pipeline.formats.document import Document
from pipeline.formats.parquet import read_parquet
from pipeline.readers import values
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells
from pipeline.readers.times import is_plausible_epoch
from pipeline.settings.data import EPOCH_UNITS

# In an encoders' folder.
INPUTS = "inputs"
DESCRIPTION = "inputs.json"
TEXTS = pa.schema({"text": pa.large_string(), "key": pa.int64()})
MIN_PENDING = 2**20
# Of up to 19 digits, and below 9e18.
INT64_TEXT = r"^(0|-?[1-9]\d{0,17}|-?[1-8]\d{18})(\.0*)?$"


@dataclass(frozen=True)
class Input:
    type: Literal["string", "int64", "double"]
    takes: Literal["value", "key", "unix_seconds"] = "value"
    # The file of its known ids that are not their own keys, if it has any.
    texts: str | None = None


KEY, SECONDS = Input("int64", "key"), Input("int64", "unix_seconds")


class Inputs(Document):
    FORMAT = "inputs"
    columns: dict[str, Input]

    @classmethod
    def of(cls, encoders: UPath) -> Inputs | None:
        """Models before format 5 have none, and nor do those that started warm from one."""
        path = encoders / INPUTS / DESCRIPTION
        return cls.read(path) if path.exists() else None


def read_texts(encoders: UPath, given: Input) -> pa.Table:
    return read_parquet(encoders / INPUTS / given.texts) if given.texts else TEXTS.empty_table()


@dataclass(frozen=True)
class Uses:
    """What a model makes of one raw column."""

    name: str
    form: CellFormat
    readings: set[str]
    # Those of its vocabulary and of its past rates.
    known_keys: Sequence[NDArray[np.int64]]
    # Whether even an id that training never saw needs its own key.
    is_hashed: bool
    # Whether it is in a cross, which may know more of its ids than the column's own does.
    is_crossed: bool

    @classmethod
    def of(cls, encoder: Encoder) -> dict[str, Uses]:
        form, fields = encoder.cell_format, defaultdict[str, list[Field]](list)
        for field in encoder.fields:
            for name in form.raw_columns([field.column]):
                fields[name].append(field)
        return {
            name: cls(
                name,
                form,
                {field.reading if field.column == name else "id" for field in own},
                [field.keys for field in own if field.column == name and isinstance(field, Categorical | PastRate)],
                any(isinstance(field, Hashed) for field in own),
                any(field.column != name and not _is_past_within(field, name, form) for field in own),
            )
            for name, own in fields.items()
        }

    @property
    def is_time(self) -> bool:
        return not self.readings.isdisjoint(CLOCK)

    @property
    def without_texts(self) -> Input:
        """How a graph takes the column if nothing is known of it."""
        return KEY if "id" in self.readings else SECONDS if self.is_time else Input("double")

    def knows(self, keys: NDArray[np.int64]) -> NDArray[np.bool_]:
        return np.any([np.zeros(len(keys), bool), *(find(known, keys)[1] for known in self.known_keys)], axis=0)


def _is_past_within(field: Field, name: str, form: CellFormat) -> bool:
    """Such a cross knows no id of its first column that the column's own past rate does not."""
    return isinstance(field, PastRate) and form.derived[field.column][0] == name


def infer_input(uses: Uses, blocks: Callable[[], Iterable[Cells]], is_typed_as_text: bool) -> Input:
    """A column of text files has the type that a reader of them would give it."""
    if "vector" in uses.readings:
        return Input("double")
    if uses.is_time and not all(map(_are_epochs, blocks())):
        return SECONDS
    types = {"string"} if is_typed_as_text else {_type_of(cells, "id" in uses.readings) for cells in blocks()}
    if "string" in types:
        return KEY if uses.is_hashed else Input("string")
    if uses.is_hashed and any(_are_hashed(cells).any() for cells in blocks()):
        return KEY
    if "double" in types and uses.form.has_items(uses.name):
        return KEY
    return Input("double" if "double" in types else "int64")


def _are_epochs(cells: Cells) -> bool:
    if cells.form.time_format not in EPOCH_UNITS:
        return False
    numbers, is_text = cells.numbers_and_text()
    is_epoch = is_plausible_epoch(numbers / EPOCH_UNITS[cells.form.time_format])
    return bool((is_epoch | (np.isnan(numbers) & ~is_text)).all())


def _type_of(cells: Cells, are_ids: bool) -> str:
    kind = cells.distinct.type
    if pa.types.is_integer(kind):
        return "int64"
    if pa.types.is_floating(kind) or not are_ids:
        return "double"
    if values.is_text(kind) and not _are_hashed(cells, INT64_TEXT).any():
        return "int64"
    return "string"


def _are_hashed(cells: Cells, integer: str = values.INTEGER) -> NDArray[np.bool_]:
    """The distinct values that are not their own keys."""
    if values.is_text(cells.distinct.type):
        return cells.distinct.is_valid().to_numpy(zero_copy_only=False) & ~values.matching(cells.distinct, integer)
    numbers, _ = cells.numbers_and_text()
    return (numbers != cells.keys()) & (cells.keys() != values.MISSING_KEY)


def collect_texts(uses: Uses, given: Input, blocks: Iterable[Cells], earlier: pa.Table, limit: int) -> pa.Table:
    """Every spelling of each id that the model knows. `earlier` are those of the model that it has grown from."""
    if given.takes != "value" or "id" not in uses.readings:
        return TEXTS.empty_table()
    merged, pending = earlier if uses.is_crossed else earlier.filter(uses.knows(earlier["key"].to_numpy())), []
    for cells in blocks:
        is_wanted = cells.keys() != values.MISSING_KEY if given.type == "string" else _are_hashed(cells)
        if not is_wanted.any():
            continue
        is_wanted &= uses.is_crossed or uses.knows(cells.keys())
        spellings = pc.ascii_trim(cells.spellings().filter(is_wanted), " ")
        pending.append(pa.table([spellings, cells.keys()[is_wanted]], schema=TEXTS))
        if sum(map(len, pending)) > max(len(merged), MIN_PENDING):
            merged, pending = _distinct([merged, *pending]), []
    merged = _distinct([merged, *pending])
    if uses.is_crossed and len(merged) > limit:
        merged = merged.filter(uses.knows(merged["key"].to_numpy()) | (np.arange(len(merged)) >= len(merged) - limit))
    return merged


def _distinct(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables).group_by(TEXTS.names, use_threads=False).aggregate([])
