"""Training: through `afnplus train`, the rate of a whole epoch after the first, without start-up or validation."""

import logging
import os
import resource
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from benchmarks.common import run_job
from benchmarks.speed import peer
from benchmarks.speed.contest import Contest, apart, seconds_of
from benchmarks.speed.logs import (
    HISTORY,
    criteo_run,
    id_run,
    prepared,
    prepared_rows,
    rows_for,
    settings_of,
    tower_overrides,
)
from benchmarks.steps import CRITEO, UNTUNED, make_afn, make_floor, make_step
from pipeline.models.products import has_bf16
from pipeline.models.tower import build_tower, field_values
from pipeline.settings.plan import GB
from pipeline.stages.run import Run
from pipeline.storage import remove
from pipeline.training.progress import Progress
from pipeline.training.recipe import Recipe

CPU = torch.device("cpu")
BEST = "bf16" if has_bf16(CPU) else "fp32"
BATCH = 4096
TOWERS = ["afn", "dnn", "wide_deep", "deepfm", "dcn", "nfm", "ipnn", "opnn", "afm", "xdeepfm", "fibinet"]
# Enough that all of the second epoch comes through Ray Data.
STREAMED_ROWS = 600_000


def afn(folder: Path) -> Iterator[Contest]:
    run = criteo_run(folder, rows_for(6, CRITEO.batch))
    for precision in dict.fromkeys([BEST, "fp32"]):
        case = f"AFN, Criteo shape, {precision}"
        contest = _against_peer(run, {case: "afn"}, [*tower_overrides(CRITEO), f"train.precision={precision}"])
        others = {
            f"The plain tower alone, compiled, {BEST}": apart(_compiled_cost, case, as_worker=True),
            "Its matrix products alone": apart(_floor_cost, case, as_worker=True),
        }
        yield Contest(contest.ours, {**contest.peers, **(others if precision == BEST else {})})
    yield Contest(apart(_step_memory, False), {"The plain tower": apart(_step_memory, True)}, "GB")


def shapes(folder: Path) -> Iterator[Contest]:
    for shape in UNTUNED:
        run = id_run(folder, rows_for(3 if shape.batch > BATCH else 48, shape.batch), shape.fields)
        yield _against_peer(run, {f"AFN, {shape}": "afn"}, tower_overrides(shape))
    cases = {f"{name.upper()}, 10 fields and up to {HISTORY} items, batch 512": name for name in ("afn", "din")}
    overrides = f"towers.din.pairs=[[C{peer.TARGET + 1},history]]", "train.batch_size=512"
    yield _against_peer(id_run(folder, rows_for(48, 512), 10, has_history=True), cases, overrides)


def towers(folder: Path) -> Iterator[Contest]:
    cases = {f"`{name}`, default sizes": name for name in TOWERS}
    yield _against_peer(criteo_run(folder, rows_for(12, BATCH)), cases, [f"train.batch_size={BATCH}"])


def stream(folder: Path) -> Iterator[Contest]:
    run, case = criteo_run(folder, STREAMED_ROWS), "`dnn` through Ray Data and TorchRec"
    recipe = Recipe.of(settings_of([]), "dnn", prepared(run))
    peers = {
        "Batches in memory, TorchRec's tables": apart(_engine_cost, case, run, recipe, as_worker=True),
        "Batches in memory, a sparse `nn.Embedding`": apart(_plain_cost, case, run, recipe, as_worker=True),
    }
    # With a third epoch, the second also pays for reading ahead.
    yield Contest(partial(_our_costs, run, {case: "dnn"}, ["towers=[dnn]", "train.epochs=3"]), peers)


def _against_peer(run: Run, cases: Mapping[str, str], overrides: Sequence[str]) -> Contest:
    names = list(cases.values())
    own = [one for one in overrides if not one.startswith("towers.") or one.split(".")[1] in names]
    settings = settings_of(given := [f"towers={names}", "train.epochs=2", *own])
    theirs = {case: (name, settings.towers[name]) for case, name in cases.items()}
    peers = {peer.NAME: apart(peer.training_costs, run, theirs, settings.train.batch_size)}
    return Contest(partial(_our_costs, run, cases, given), peers)


def _our_costs(run: Run, cases: Mapping[str, str], overrides: Sequence[str]) -> dict[str, float]:
    remove(run.folder / "towers")
    run_job("train", f"run.dir={run.folder}", "cluster.side_by_side=false", *overrides)
    return {case: 1 / Progress.read(run.tower(name).folder).finished[1].rows_per_second for case, name in cases.items()}


def _compiled_cost(case: str) -> dict[str, float]:
    tower = make_afn(CRITEO, is_plain=True)
    tower.compile()
    return {case: seconds_of(make_step(tower, CRITEO, CPU, BEST == "bf16"), 5) / CRITEO.batch}


def _floor_cost(case: str) -> dict[str, float]:
    step = make_floor(CRITEO, CPU, torch.bfloat16 if BEST == "bf16" else torch.float32)
    return {case: seconds_of(step, 3) / CRITEO.batch}


def _step_memory(is_plain: bool) -> dict[str, float]:
    step = make_step(make_afn(CRITEO, is_plain), CRITEO, CPU, BEST == "bf16")
    before = psutil.Process().memory_info().rss
    step()
    step()
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {f"AFN step's memory, Criteo shape, {BEST}": (peak - before) / GB}


def join_alone() -> None:
    """A process group of one, for our training code outside Ray."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_flush_denormal(True)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def _engine_cost(case: str, run: Run, recipe: Recipe) -> dict[str, float]:
    from pipeline.training.engine import Engine

    join_alone()
    engine, rows = Engine(recipe, CPU), prepared_rows(run)
    batches = [rows[start : start + BATCH] for start in range(0, len(rows) - BATCH, BATCH)]
    list(engine.train(batches[:5], BATCH))
    started = time.perf_counter()
    list(engine.train(batches, BATCH))
    return {case: (time.perf_counter() - started) / (len(batches) * BATCH)}


def _plain_cost(case: str, run: Run, recipe: Recipe) -> dict[str, float]:
    """All fields in one table with sparse Adagrad, and neither L2 nor averaging."""
    rows, tower, sizes = prepared_rows(run), build_tower(recipe.tower, recipe.columns), torch.tensor(recipe.table_sizes)
    table = torch.nn.Embedding(sum(recipe.table_sizes), tower.embedding_dim, sparse=True)
    optimizers = torch.optim.Adam(tower.parameters(), fused=True), torch.optim.Adagrad(table.parameters())
    ids, values = torch.tensor(rows.ids) + sizes.cumsum(0) - sizes, field_values(torch.tensor(rows.values), len(sizes))
    batches = zip(*(part.split(BATCH) for part in (ids, values, torch.tensor(rows.label).float())), strict=True)
    torch.sparse.check_sparse_tensor_invariants.disable()

    def steps() -> None:
        for ids, values, labels in islice(batches, 40):
            with torch.autocast("cpu", torch.bfloat16, enabled=BEST == "bf16"):
                logits = tower(table(ids), values)
            torch.nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()

    # Forty to warm up, and forty to time.
    return {case: seconds_of(steps, 1e-9) / (40 * BATCH)}
