"""Sharded checkpoints. Each worker writes its own shards, and any number of workers can read them.

A tensor goes in pieces with a checksum each, where torch's own format would copy every table whole and check nothing.
This module needs no TorchRec, so that a driver can export a model.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from upath import UPath

from pipeline.errors import Damaged
from pipeline.formats.document import Document
from pipeline.formats.matrices import PIECE_VALUES, Matrix
from pipeline.models.schema import Table
from pipeline.models.tower import Tower
from pipeline.storage import make_folder
from pipeline.training.earlier_checkpoints import EarlierCheckpoint

INDEX = "index.json"


class _Piece(NamedTuple):
    """Some of a tensor's rows and columns. A tensor that is no matrix counts as one row."""

    rank: int
    first_byte: int
    row: int
    column: int
    rows: int
    columns: int
    checksum: str


@dataclass(frozen=True)
class _Stored:
    shape: list[int]
    dtype: str
    pieces: list[_Piece] = field(default_factory=list)


class _Index(Document):
    FORMAT = "checkpoint"

    tensors: dict[str, _Stored]


def table_key(table: Table) -> str:
    return f"embedding_bags.{table.name}.weight"


def gathered(value: Any) -> list[Any]:
    """Every worker's value, by rank."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def save(state: Mapping[str, Any], folder: UPath) -> None:
    """Of a tensor that is not sharded, the first worker that has one writes it."""
    tensors, rank, written = _flat(state), dist.get_rank(), dict[str, _Stored]()
    earlier = {key for keys in gathered(list(tensors))[:rank] for key in keys}
    make_folder(folder)
    with _part(folder, rank).open("wb") as stream:
        for key, tensor in tensors.items():
            if _is_sharded(tensor) or key not in earlier:
                stored = written[key] = _Stored(list(tensor.size()), str(tensor.dtype).removeprefix("torch."))
                for row, column, piece in _pieces(tensor):
                    content = piece.cpu().contiguous().flatten().view(torch.uint8).numpy().data
                    place = rank, stream.tell(), row, column, len(piece), piece.shape[1]
                    stored.pieces.append(_Piece(*place, xxhash.xxh3_64_hexdigest(content)))
                    stream.write(content)
    merged: dict[str, _Stored] = {}
    for key, stored in (item for own in gathered(written) for item in own.items()):
        merged.setdefault(key, _Stored(stored.shape, stored.dtype)).pieces.extend(stored.pieces)
    if rank == 0:
        _Index(tensors=merged).write(folder / INDEX)
    dist.barrier()


class Checkpoint:
    def __init__(self, folder: UPath) -> None:
        self._folder, self._tensors = folder, _Index.read(folder / INDEX).tensors
        # Of each tensor, by its keys joined with dots.
        self.shapes = {key: torch.Size(stored.shape) for key, stored in self._tensors.items()}

    @torch.no_grad()
    def load(self, state: Mapping[str, Any]) -> None:
        """Fills its tensors in place."""
        for key, tensor in _flat(state).items():
            if self.shapes.get(key) != tensor.size():
                raise Damaged(self._folder / INDEX, f"has no {key} of the shape {list(tensor.size())}")
            for row, column, block in _blocks(tensor):
                self._fill(block, key, row, column, self._read)
                # Unless its strides allowed a view.
                if not _is_sharded(tensor) and block.data_ptr() != tensor.data_ptr():
                    tensor.copy_(block.view(tensor.shape))

    def matrix(self, key: str, columns: int) -> Matrix:
        """Without the columns that pad it."""
        (rows, width), pieces = self.shapes[key], self._tensors[key].pieces
        # A shard's pieces need not begin where these blocks do, and each would then be read again for the next block.
        read, step = lru_cache(2 * len({piece.column for piece in pieces}))(self._read), _piece_rows(width)

        def blocks() -> Iterator[NDArray[np.float32]]:
            for row in range(0, rows, step):
                self._fill(block := torch.empty(min(step, rows - row), columns), key, row, 0, read)
                yield block.numpy()

        return Matrix(rows, columns, blocks())

    def _fill(self, block: Tensor, key: str, row: int, column: int, read: Callable[..., Tensor]) -> None:
        dtype = getattr(torch, self._tensors[key].dtype)
        for piece in self._tensors[key].pieces:
            top, bottom = max(row, piece.row), min(row + len(block), piece.row + piece.rows)
            left, right = max(column, piece.column), min(column + block.shape[1], piece.column + piece.columns)
            if top < bottom and left < right:
                values = read(piece, dtype)[top - piece.row :, left - piece.column :]
                block[top - row : bottom - row, left - column : right - column] = values[: bottom - top, : right - left]

    def _read(self, piece: _Piece, dtype: torch.dtype) -> Tensor:
        path, end = _part(self._folder, piece.rank), piece.first_byte + piece.rows * piece.columns * dtype.itemsize
        try:
            content = bytearray(path.fs.cat_file(path.path, start=piece.first_byte, end=end))
        except FileNotFoundError as error:
            raise Damaged(path, "is missing") from error
        if xxhash.xxh3_64_hexdigest(content) != piece.checksum:
            raise Damaged(path)
        return torch.frombuffer(content, dtype=dtype).view(piece.rows, piece.columns)


def open_checkpoint(folder: UPath) -> Checkpoint | EarlierCheckpoint:
    if (folder / INDEX).exists():
        return Checkpoint(folder)
    if (folder / EarlierCheckpoint.INDEX).exists():
        return EarlierCheckpoint(folder)
    raise Damaged(folder / INDEX, "is missing")


def load(state: Mapping[str, Any], folder: UPath) -> None:
    open_checkpoint(folder).load(state)


def read_tower(folder: UPath, tower: Tower) -> None:
    load({"tower": tower.state_dict()}, folder)


def read_tables(folder: UPath, dims: Mapping[Table, int]) -> Iterator[Matrix]:
    checkpoint = open_checkpoint(folder)
    return (checkpoint.matrix(f"tables.{table_key(table)}", dim) for table, dim in dims.items())


def _part(folder: UPath, rank: int) -> UPath:
    return folder / f"part-{rank}.bin"


def _flat(state: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in state.items():
        flat |= _flat(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def _is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "local_shards")


def _blocks(tensor: Any) -> list[tuple[int, int, Tensor]]:
    """This worker's matrices of it, each after its first row and column."""
    if _is_sharded(tensor):
        return [(*shard.metadata.shard_offsets, shard.tensor.detach()) for shard in tensor.local_shards()]
    return [(0, 0, tensor.detach() if tensor.dim() == 2 else tensor.detach().reshape(1, -1))] if tensor.numel() else []


def _pieces(tensor: Any) -> Iterator[tuple[int, int, Tensor]]:
    for row, column, block in _blocks(tensor):
        step = _piece_rows(block.shape[1])
        yield from ((row + start, column, block[start : start + step]) for start in range(0, len(block), step))


def _piece_rows(columns: int) -> int:
    return max(PIECE_VALUES // max(columns, 1), 1)
