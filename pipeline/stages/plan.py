"""Showing how each tower's tables would be sharded on a described cluster."""

import logging
import warnings
from typing import TYPE_CHECKING

import torch

from pipeline.dataset.manifest import Prepared
from pipeline.dataset.shards import Shard
from pipeline.errors import UserError
from pipeline.models.labels import Label
from pipeline.models.schema import Feature, Table
from pipeline.run.folder import Run
from pipeline.run.terminal import Terminal
from pipeline.settings.plan import GB, PlanSettings
from pipeline.training.kernels import load_kernels
from pipeline.training.recipe import Recipe, most_batch_rows
from pipeline.training.sizing import count_parameters

if TYPE_CHECKING:
    from pipeline.training.planning import Plan, TablePlan


def show_plans(settings: PlanSettings, run: Run, terminal: Terminal) -> None:
    prepared = _described(settings) if settings.schema_.tables else run.prepared.finished()
    recipes = {
        name: Recipe(settings, name, prepared, most_batch_rows=most_batch_rows(settings.cluster))
        for name in settings.towers
    }
    sizes = [4 * count_parameters(name, recipe)["tables"] for name, recipe in recipes.items()]
    # All are made before any is shown, so that a refusal stands alone.
    plans = {name: _plan(name, recipe, settings) for name, recipe in recipes.items()}
    schema, workers = prepared.feature_schema, settings.cluster.workers
    terminal.say(f"This is a plan, and nothing was run: {sum(schema.table_rows):,} table rows on {workers} workers.")
    for name, plan in plans.items():
        rows = [
            [schema.features[fields[0]].column, f"{table.rows:,}", *_describe(planned, settings)]
            for (table, fields), planned in zip(schema.tables.items(), plan.tables, strict=True)
        ]
        terminal.table(
            (f"{name} table", "rows", "sharding", "kept in", "workers", "GPU GB a shard", "host GB a shard"), rows
        )
        totals = (
            [str(part.rank), *_gigabytes(part.gpu_memory, part.host_memory)] for part in map(plan.on, range(workers))
        )
        terminal.table((f"{name} worker", "GPU GB", "host GB"), totals)
    storage = _storage(sizes, next(iter(recipes.values())))
    terminal.table(("storage", "GB"), ([use, *_gigabytes(size)] for use, size in storage.items()))
    if len(plans) > 1:
        terminal.say(f"The towers take these workers in turn. Side by side, they need {len(plans) * workers}.")


def _storage(sizes: list[int], recipe: Recipe) -> dict[str, int]:
    """The bytes of the tables' copies. A checkpoint has three: the weights, their average and Adagrad's sums."""
    model = sum(sizes)
    # In training, two checkpoints and the best epoch's weights. Finished, the weights and their sums.
    training, finished = 6 + (recipe.epochs > 1), 2
    at_once = model if recipe.settings.cluster.side_by_side else max(sizes)
    peak = max(training * at_once + finished * (model - at_once), (finished + 1) * model)
    return {
        "the model": model,
        "run.dir, at most": peak,
        "each version in a registry": 2 * model,
        "a retrain beside the earlier versions, at most": max(peak, (finished + 3) * model),
    }


def _described(settings: PlanSettings) -> Prepared:
    """What `prepare` would have recorded."""
    tables = enumerate(settings.schema_.tables.items())
    features = [Feature(column, "id", Table(number, rows)) for number, (column, rows) in tables]
    return Prepared(
        features=features,
        labels=settings.data.labels or [Label()],
        shards={"train": [Shard("all", settings.schema_.rows)]},
    )


def _plan(name: str, recipe: Recipe, settings: PlanSettings) -> Plan:
    # TorchRec has much to say, and no log to say it in.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            return _make_plan(recipe, settings)
    except UserError as error:
        raise UserError(f"{name}: {error}") from error
    finally:
        logging.disable(logging.NOTSET)


def _make_plan(recipe: Recipe, settings: PlanSettings) -> Plan:
    load_kernels()
    from pipeline.training.network import Network
    from pipeline.training.planning import Hardware, make_plan

    cluster, node = settings.cluster, settings.node
    per_node = min(node.workers, cluster.workers)
    gpu_memory = int(node.gpu_memory_gb * GB) if cluster.gpus else None
    hardware = Hardware(cluster.workers, per_node, gpu_memory, int(node.memory_gb * GB / per_node))
    return make_plan(Network(recipe, torch.device("meta"), cluster.workers, uses_bf16=False), recipe, hardware)


def _describe(table: TablePlan, settings: PlanSettings) -> list[str]:
    place = "host, cached on GPU" if table.is_cached else "GPU" if settings.cluster.gpus else "host"
    largest = max(part.gpu_memory for part in table.parts), max(part.host_memory for part in table.parts)
    return [table.sharding, place, _ranks([part.rank for part in table.parts]), *_gigabytes(*largest)]


def _ranks(ranks: list[int]) -> str:
    ordered = sorted(set(ranks))
    is_range = len(ordered) > 2 and ordered[-1] - ordered[0] == len(ordered) - 1
    return f"{ordered[0]}-{ordered[-1]}" if is_range else ",".join(map(str, ordered))


def _gigabytes(*sizes: int) -> list[str]:
    return [f"{size / GB:,.2f}" for size in sizes]
