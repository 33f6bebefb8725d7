"""Training: through `afnplus train`, the rate of a whole epoch after the first, without start-up or validation."""

import logging
import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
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
    rows_for,
    settings_of,
    tower_overrides,
)
from benchmarks.steps import CRITEO, UNTUNED, make_afn, make_floor, make_step
from pipeline.models.ops.products import has_bf16, product
from pipeline.run.folder import Run
from pipeline.settings.plan import GB
from pipeline.storage import remove
from pipeline.training.progress import Progress

CPU = torch.device("cpu")
BEST = "bf16" if has_bf16(CPU) else "fp32"
BATCH = 4096
TOWERS = ["afn", "dnn", "wide_deep", "deepfm", "dcn", "nfm", "ipnn", "opnn", "afm", "xdeepfm", "fibinet"]


def describe_products() -> str:
    """Our ratios in training follow this rate, since the peer spends its time elsewhere."""
    square = torch.randn(2048, 2048, dtype=torch.bfloat16 if BEST == "bf16" else torch.float32)
    rate = 2 * len(square) ** 3 / seconds_of(partial(product, square, square))
    return f"Matrix products in {BEST}: {rate / 1e9:.0f} GFLOP/s"


def afn(folder: Path) -> Iterator[Contest]:
    run = criteo_run(folder, rows_for(12, CRITEO.batch))
    for precision in dict.fromkeys([BEST, "fp32"]):
        case = f"AFN, Criteo shape, {precision}"
        contest = _against_peer(run, {case: "afn"}, [*tower_overrides(CRITEO), f"train.precision={precision}"])
        others = {
            f"The plain tower alone, compiled, {BEST}": apart(_compiled_cost, case, as_worker=True),
            "Its matrix products alone": apart(_floor_cost, case, as_worker=True),
        }
        yield Contest(contest.ours, {**contest.peers, **(others if precision == BEST else {})})
        ours, plain = (apart(_step_memory, is_plain, precision) for is_plain in (False, True))
        yield Contest(ours, {"The plain tower": plain}, "GB")


def shapes(folder: Path) -> Iterator[Contest]:
    for shape in UNTUNED:
        run = id_run(folder, rows_for(6 if shape.batch > BATCH else 96, shape.batch), shape.fields)
        yield _against_peer(run, {f"AFN, {shape}": "afn"}, tower_overrides(shape))
    cases = {f"{name.upper()}, 10 fields and up to {HISTORY} items, batch 512": name for name in ("afn", "din")}
    overrides = f"towers.din.pairs=[[C{peer.TARGET + 1},history]]", "train.batch_size=512"
    yield _against_peer(id_run(folder, rows_for(96, 512), 10, has_history=True), cases, overrides)


def towers(folder: Path) -> Iterator[Contest]:
    cases = {f"`{name}`, default sizes": name for name in TOWERS}
    yield _against_peer(criteo_run(folder, rows_for(12, BATCH)), cases, [f"train.batch_size={BATCH}"])


def _against_peer(run: Run, cases: Mapping[str, str], overrides: Sequence[str]) -> Contest:
    names = list(cases.values())
    own = [one for one in overrides if not one.startswith("towers.") or one.split(".")[1] in names]
    settings = settings_of(given := [f"towers={names}", "train.epochs=2", *own])
    theirs = {case: (name, settings.towers[name]) for case, name in cases.items()}
    peers = {peer.NAME: apart(peer.training_costs, run, theirs, settings.train.batch_size)}
    return Contest(partial(our_costs, run, cases, given), peers)


def our_costs(run: Run, cases: Mapping[str, str], overrides: Sequence[str]) -> dict[str, float]:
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


def _step_memory(is_plain: bool, precision: str) -> dict[str, float]:
    step = make_step(make_afn(CRITEO, is_plain), CRITEO, CPU, precision == "bf16")
    before = psutil.Process().memory_info().rss
    step()
    step()
    # Unlike getrusage's peak, this one does not start at the parent's.
    peak = 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return {f"AFN step's memory, Criteo shape, {precision}": (peak - before) / GB}


def join_alone() -> None:
    """A process group of one, for our training code outside Ray."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_flush_denormal(True)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
