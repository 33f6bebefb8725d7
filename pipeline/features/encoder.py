"""All the fields of a model: from raw columns to table rows and values, and their stored form."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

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
from pipeline.formats.document import Document
from pipeline.models.schema import Feature, Schema, Table
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells
from pipeline.storage import make_folder

KINDS: dict[str, type[Field]] = {
    kind.kind: kind for kind in (Categorical, Hashed, Bucketed, Numeric, PastRate, PastCount)
}
DESCRIPTION = "fields.json"


@dataclass(frozen=True)
class StoredField:
    kind: str
    column: str
    reading: Reading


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

    def load_fields(self, folder: UPath) -> Iterator[Field]:
        for index, field in enumerate(self.fields):
            arrays = load((folder / f"field-{index}.safetensors").read_bytes())
            yield KINDS[field.kind](field.column, field.reading, **arrays)


class Encoded(NamedTuple):
    # For each list field: its items' table rows, and how many items each row has.
    lists: list[tuple[NDArray[np.int32], NDArray[np.int32]]]
    # [other fields, rows]: table rows.
    ids: NDArray[np.int32]
    # [numeric fields, rows]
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
        return Schema([self._feature(number, field) for number, field in enumerate(self.fields)])

    def _feature(self, number: int, field: Field) -> Feature:
        kind: Literal["id", "number", "list"] = (
            "list" if self.cell_format.has_items(field.column) else field.feature_kind
        )
        feature = Feature(field.column, kind, Table(number, len(field.counts)), isinstance(field, Categorical))
        if not isinstance(field, PastRate):
            return feature
        columns = field.column, *self.cell_format.derived.get(field.column, ())
        return replace(feature, past_of=columns, without_past=field.scaled(np.zeros((1, 2))).item())

    def read(self, table: pa.Table) -> dict[str, Cells]:
        form, shared = self.cell_format, read_together(table, self.columns, self.cell_format)
        columns = {name: shared.get(name) or Cells.read(name, table[name], form) for name in self.columns}
        for name in self.id_columns:
            columns[name].refuse_rounded_ids()
        return with_crosses(columns, form)

    def encode(self, columns: Mapping[str, Cells]) -> Encoded:
        lists, ids, values = [], [], []
        for field in self.fields:
            cells = columns[field.column]
            readings = field.read(cells)
            rows = field.rows(readings).astype(np.int32).take(cells.positions)
            if cells.lengths is None:
                ids.append(rows)
            else:
                lists.append((rows, cells.lengths))
            if field.feature_kind == "number":
                values.append(field.scales(readings).astype(np.float32).take(cells.positions))
        count = len(ids[0] if ids else lists[0][1])
        return Encoded(
            lists,
            np.array(ids, np.int32).reshape(len(ids), count),
            np.array(values, np.float32).reshape(len(values), count),
        )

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
        for index, field in enumerate(self.fields):
            arrays = {key: value for key, value in vars(field).items() if isinstance(value, np.ndarray)}
            (folder / f"field-{index}.safetensors").write_bytes(save(arrays))
            described.append(StoredField(field.kind, field.column, field.reading))
        StoredEncoder(fields=described, cell_format=self.cell_format).write(folder / DESCRIPTION)

    @classmethod
    def load(cls, folder: UPath) -> Encoder:
        stored = StoredEncoder.read(folder / DESCRIPTION)
        return cls(list(stored.load_fields(folder)), stored.cell_format)
