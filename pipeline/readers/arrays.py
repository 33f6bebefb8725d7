"""Arrow's types: which can be read, and their values without the wrappings that change none."""

from collections.abc import Iterable
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.readers.cell_format import SourceType
from pipeline.readers.values import is_string, is_time

_LIST_TYPES = pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
# Arrow has few functions for the types on the left.
WIDER = {pa.float16(): pa.float32(), pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_BYTES = (pa.binary(16), pa.binary(), pa.large_binary())


def is_list(kind: pa.DataType) -> bool:
    return isinstance(_unwrapped(kind), _LIST_TYPES)


def item_type(kind: pa.DataType) -> pa.DataType:
    """Of a list's items, or of any other column's cells."""
    return _unwrapped(_unwrapped(kind).value_type if is_list(kind) else kind)


def is_supported(kind: pa.DataType) -> bool:
    """Whether a column of this type can be a field."""
    item = item_type(kind)
    return is_time(item) or not (pa.types.is_nested(item) or pa.types.is_temporal(item))


def holds_text(kind: pa.DataType) -> bool:
    """Or bytes, alone or in lists."""
    item = WIDER.get(item_type(kind), item_type(kind))
    return is_string(item) or item in _BYTES or isinstance(item, pa.UuidType)


def source_type(kinds: Iterable[pa.DataType]) -> SourceType | None:
    """For a column's types in all the training files."""
    items = [item for item in map(item_type, kinds) if item != pa.null()]
    if any(isinstance(item, pa.UuidType) for item in items):
        return "uuid"
    if any(item in _BYTES for item in items):
        return "bytes"
    if items and all(map(pa.types.is_floating, items)):
        return "float64" if pa.float64() in items else "float32"
    return "decimal" if any(pa.types.is_decimal(item) or pa.types.is_floating(item) for item in items) else None


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array, without dictionaries, runs, views or extensions."""
    if isinstance(column, pa.ChunkedArray):
        kind = column.type
        if column.num_chunks > 1 and not kind.num_fields and _unwrapped(kind) is kind:
            return plain(column.combine_chunks())
        # Chunk by chunk, since Arrow cannot join dictionaries that hold nulls or outgrow their indices.
        chunks = [plain(chunk) for chunk in column.chunks or [pa.nulls(0, kind)]]
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks)
    if isinstance(column, pa.DictionaryArray):
        return plain(column.dictionary).take(column.indices)
    if isinstance(column, pa.RunEndEncodedArray):
        runs = column.run_ends.to_numpy().searchsorted(np.arange(len(column)) + column.offset, "right")
        return plain(column.values).take(runs)
    if isinstance(column, pa.ExtensionArray):
        return plain(column.storage)
    if isinstance(column.type, _LIST_TYPES):
        ends = pc.list_value_length(column).fill_null(0).to_numpy().cumsum(dtype=np.int64)
        return pa.LargeListArray.from_arrays(np.append(0, ends), plain(column.flatten()), mask=column.is_null())
    if pa.types.is_decimal(column.type) and column.type.bit_width < 128:
        return column.cast(pa.decimal128(column.type.precision, column.type.scale))
    return column.cast(WIDER[column.type]) if column.type in WIDER else column


def uuids_as_text(array: pa.Array) -> pa.Array:
    if array.type not in _BYTES:
        return array
    cells = (str(UUID(bytes=cell)).encode() if cell and len(cell) == 16 else cell for cell in array.to_pylist())
    return pa.array(cells, pa.binary())


def _unwrapped(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return _unwrapped(kind.value_type)
    is_wrapping = isinstance(kind, pa.BaseExtensionType) and not isinstance(kind, pa.UuidType)
    return _unwrapped(kind.storage_type) if is_wrapping else kind
