"""All the fields of a model: from raw columns to table rows and values, and their stored form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from safetensors.numpy import load, save
from upath import UPath

from pipeline.errors import Damaged
from pipeline.features.crosses import with_crosses
from pipeline.features.few_rows import read_together
from pipeline.features.fields import Bucketed, Categorical, Field, Hashed, Numeric, Reading
from pipeline.features.past_rates import PastCount, PastRate
from pipeline.features.vectors import Vector
from pipeline.formats.document import Document
from pipeline.models.schema import Feature, Schema, Table
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells
from pipeline.storage import make_folder

KINDS: dict[str, type[Field]] = {
    kind.kind: kind for kind in (Categorical, Hashed, Bucketed, Numeric, Vector, PastRate, PastCount)
}
DESCRIPTION = "fields.json"


@dataclass(frozen=True)
class StoredField:
    kind: str
    column: str
    reading: Reading
    # The earlier field whose file and table it shares, if it has none of its own.
    shares: int | None = None


class StoredEncoder(Document):
    FORMAT = "encoders"

    fields: list[StoredField]
    cell_format: CellFormat

    @classmethod
    def of(cls, folder: UPath) -> StoredEncoder:
        """Of a model."""
        if not (path := folder / "encoders" / DESCRIPTION).exists():
            raise Damaged(path, "is missing")
        return cls.read(path)

    @property
    def columns(self) -> list[str]:
        return self.cell_format.raw_columns(field.column for field in self.fields)

    def load_field(self, folder: UPath, index: int) -> Field:
        field, arrays = self.fields[index], load((folder / f"field-{index}.safetensors").read_bytes())
        return KINDS[field.kind](field.column, field.reading, **arrays)


class Encoded(NamedTuple):
    # For each list field: its items' table rows, and how many items each row has.
    lists: list[tuple[NDArray[np.int32], NDArray[np.int32]]]
    # [other fields, rows]: table rows.
    ids: NDArray[np.int32]
    # [the schema's values, rows]
    values: NDArray[np.float32]


@dataclass(frozen=True)
class Encoder:
    # In the order that towers see them.
    fields: Sequence[Field]
    cell_format: CellFormat

    @classmethod
    def arranged(cls, fields: Sequence[Field], cell_format: CellFormat) -> Encoder:
        """Lists first and numbers last, which spares the embeddings a copy."""
        ordered = sorted(
            fields, key=lambda field: (not cell_format.has_items(field.column), field.feature_kind == "number")
        )
        return cls(ordered, cell_format)

    @cached_property
    def columns(self) -> list[str]:
        """The raw ones that the fields are made from."""
        return self.cell_format.raw_columns(field.column for field in self.fields)

    @cached_property
    def id_columns(self) -> list[str]:
        """The raw ones that are read as ids, and as nothing else."""
        others = {field.column for field in self.fields if field.reading != "id"}
        return [name for name in self.columns if name not in others]

    @cached_property
    def schema(self) -> Schema:
        owners, features = dict[object, int](), []
        for index, field in enumerate(self.fields):
            vocabulary = tuple(self.cell_format.sharing(field.column)) if shares_ids(field, self.cell_format) else index
            features.append(self._feature(owners.setdefault(vocabulary, index), field))
        return Schema(features)

    def _feature(self, number: int, field: Field) -> Feature:
        form, table = self.cell_format, Table(number, len(field.counts))
        feature = Feature(
            field.column,
            "list" if form.has_items(field.column) else field.feature_kind,
            table,
            isinstance(field, Categorical),
            length=len(field.means) if isinstance(field, Vector) else 0,
            made_of=tuple(form.derived.get(field.column, ())),
        )
        if not isinstance(field, PastRate):
            return feature
        columns = field.column, *feature.made_of
        return replace(feature, past_of=columns, without_past=field.scaled(np.zeros((1, 2))).item())

    def read(self, table: pa.Table, context: pa.Table | None = None) -> dict[str, Cells]:
        """`context` has one row, of the columns that all rows share."""
        columns = self._read(table)
        if context is not None:
            columns |= {
                name: cells.of_rows(np.zeros(len(table), np.intp)) for name, cells in self._read(context).items()
            }
        for name in self.id_columns:
            columns[name].refuse_rounded_ids()
        return with_crosses(columns, self.cell_format)

    def _read(self, table: pa.Table) -> dict[str, Cells]:
        form, given = self.cell_format, set(table.column_names)
        together = read_together(table, names := [name for name in self.columns if name in given], form)
        return {name: together.get(name) or Cells.read(name, table[name], form) for name in names}

    def encode(self, columns: Mapping[str, Cells]) -> Encoded:
        first, lists, ids = columns[self.fields[0].column], [], []
        count = len(first.positions if first.lengths is None else first.lengths)
        values = np.empty((self.schema.value_count, count), np.float32)
        for index, field in enumerate(self.fields):
            cells = columns[field.column]
            readings = field.read(cells)
            rows = field.rows(readings).astype(np.int32).take(cells.positions)
            if cells.lengths is None:
                ids.append(rows)
            else:
                lists.append((rows, cells.lengths))
            if place := self.schema.value_places.get(index):
                values[place] = field.scales(readings).astype(np.float32, copy=False).take(cells.positions, axis=0).T
        return Encoded(lists, np.array(ids, np.int32).reshape(len(ids), count), values)

    def with_new_ids(self, earlier: Encoded, columns: Mapping[str, Cells]) -> Encoded:
        """What the encoder that this one grew from made of the columns, with this one's vocabularies."""
        lists, ids = list(earlier.lists), earlier.ids.copy()
        for index, field in enumerate(self.fields):
            if isinstance(field, Categorical):
                cells = columns[field.column]
                rows = field.rows(field.read(cells)).astype(np.int32).take(cells.positions)
                if cells.lengths is None:
                    ids[self.schema.singles.index(index)] = rows
                else:
                    lists[self.schema.lists.index(index)] = rows, cells.lengths
        return Encoded(lists, ids, earlier.values)

    def save(self, folder: UPath) -> None:
        make_folder(folder)
        described = []
        for index, (field, feature) in enumerate(zip(self.fields, self.schema.features, strict=True)):
            shares = None if feature.table.number == index else feature.table.number
            if shares is None:
                arrays = {key: value for key, value in vars(field).items() if isinstance(value, np.ndarray)}
                (folder / f"field-{index}.safetensors").write_bytes(save(arrays))
            described.append(StoredField(field.kind, field.column, field.reading, shares))
        StoredEncoder(fields=described, cell_format=self.cell_format).write(folder / DESCRIPTION)

    @classmethod
    def load(cls, folder: UPath) -> Encoder:
        stored, fields = StoredEncoder.read(folder / DESCRIPTION), list[Field]()
        for index, field in enumerate(stored.fields):
            if field.shares is None:
                fields.append(stored.load_field(folder, index))
            else:
                fields.append(replace(fields[field.shares], column=field.column))
        return cls(fields, stored.cell_format)


def shares_ids(field: Field, form: CellFormat) -> bool:
    return isinstance(field, Categorical | Hashed) and len(form.sharing(field.column)) > 1
