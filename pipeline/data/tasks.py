"""Running a function over a list of items as a Ray Data stream, in the list's order."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa
import ray.data
from ray.data import Datasource, ReadTask, TaskPoolStrategy
from ray.data.block import BlockMetadata

from pipeline.errors import unwrapping_user_errors

Item = TypeVar("Item")
Result = TypeVar("Result")

# Background tasks that run at once for one stream.
READERS = 1


class _Items(Datasource):
    def __init__(self, readers: Sequence[Callable[[], Iterable[pa.Table]]]) -> None:
        super().__init__()
        self._readers = readers

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *args: Any, **kwargs: Any) -> list[ReadTask]:
        unknown = BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(reader, unknown) for reader in self._readers]


def blocks(
    items: Sequence[Item], tables: Callable[[Item], Iterable[pa.Table]], background: bool = False
) -> Iterator[pa.Table]:
    """One task per item. Background tasks reserve no CPU, so they run even when workers hold them all."""
    options: dict[str, Any] = {"num_cpus": 0, "compute": TaskPoolStrategy(size=READERS)} if background else {}
    source = _Items([partial(tables, item) for item in items])
    stream = ray.data.read_datasource(source, override_num_blocks=len(items), **options)
    stream.context.enable_progress_bars = False
    stream.context.execution_options.preserve_order = True
    with unwrapping_user_errors():
        # A task that yields nothing still sends a block, with no columns.
        yield from filter(len, stream.iter_batches(batch_size=None, batch_format="pyarrow"))


def results(items: Sequence[Item], function: Callable[[Item], Iterable[Result]]) -> Iterator[Result]:
    """All that `function` yields for each item."""

    def pickled(item: Item) -> Iterator[pa.Table]:
        return (pa.table({"result": [pickle.dumps(result)]}) for result in function(item))

    for block in blocks(items, pickled):
        yield from map(pickle.loads, block["result"].to_pylist())
