"""Running a function over a list of items, wherever there is a CPU."""

import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from typing import Any

import ray

from pipeline.errors import Unavailable, UserError, unwrapping_user_errors
from pipeline.run.background import in_background

# Tasks that are submitted ahead of the one awaited.
WINDOW = 4096
WATCH_SECONDS = 2


def results[Item, Result](
    items: Iterable[Item], function: Callable[..., Result], shared: tuple, watch: Callable[[], None]
) -> Iterator[Result]:
    """`function(item, *shared)` for each item, in order. A node gets one copy of what is shared.

    Plain tasks, for `prepare`, whose many short ones take half as long again through Ray Data.
    """
    reference, pending = ray.put((function, shared)), deque[ray.ObjectRef]()

    def awaited(task: ray.ObjectRef) -> Result:
        while True:
            try:
                return ray.get(task, timeout=WATCH_SECONDS)
            except ray.exceptions.GetTimeoutError:
                watch()

    try:
        with unwrapping_user_errors():
            for item in items:
                pending.append(_call.remote(item, reference))
                if len(pending) > WINDOW:
                    yield awaited(pending.popleft())
            while pending:
                yield awaited(pending.popleft())
    except Exception as error:
        # So that nothing goes on writing after the error is reported.
        for task in pending:
            ray.cancel(task, force=True)
        ray.wait(
            list(pending),
            num_returns=len(pending),
            timeout=0 if isinstance(error, Unavailable) else 30,
            fetch_local=False,
        )
        raise


def total(items: Sequence[Any], function: Callable[..., int], shared: tuple, watch: Callable[[], None]) -> int:
    """The sum of `function(item, *shared)`, through Ray Data, with a task for each item."""
    import ray.data

    work = ray.data.from_items([{"item": pickle.dumps(item)} for item in items], override_num_blocks=len(items))
    work.context.enable_progress_bars = False

    def call(row: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"count": function(pickle.loads(row["item"]), *shared), "mistake": b""}
        except UserError as error:
            # Ray Data would pass on only the text of its traceback.
            return {"count": 0, "mistake": pickle.dumps(error)}

    def count() -> int:
        counted = 0
        for row in work.map(call).iter_rows():
            if row["mistake"]:
                raise pickle.loads(row["mistake"])
            counted += row["count"]
        return counted

    counting = in_background(count)
    while not wait([counting], WATCH_SECONDS).done:
        watch()
    return counting.result()


@ray.remote
def _call(item: Any, work: Any) -> Any:
    function, shared = work
    return function(item, *shared)
