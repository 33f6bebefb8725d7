"""AFN training at the Criteo shape: `afnplus train` against DeepCTR-Torch, in turns on the same rows.

Each side's rate is that of a whole epoch after a warm-up, without validation or start-up.
"""

import argparse
import io
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from itertools import pairwise
from multiprocessing import get_context
from statistics import median
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch

from benchmarks.common import describe_machine, run_job
from pipeline.data.rows import Rows
from pipeline.data.shards import Piece, read_piece
from pipeline.models.products import has_bf16, product
from pipeline.stages.run import Run
from pipeline.storage import locate, remove
from pipeline.training.progress import Progress

PEER, CEILING = "DeepCTR-Torch", "fp32 ceiling"
FIELDS, DIM, NEURONS, HIDDEN, BATCH = 39, 10, 1500, [400, 400, 400], 4096


def our_rate(run: Run, precision: str) -> float:
    tower = run.tower("afn").folder
    remove(tower)
    run_job(
        "train",
        f"run.dir={run.folder}",
        "towers=[afn]",
        f"towers.afn.embedding_dim={DIM}",
        f"towers.afn.log_neurons={NEURONS}",
        f"towers.afn.hidden={HIDDEN}",
        "towers.afn.dropout=0",
        f"train.batch_size={BATCH}",
        f"train.precision={precision}",
        "train.epochs=2",
    )
    return Progress.read(tower).finished[-1].rows_per_second


def peer_rate(run: Run) -> float:
    # On import it starts a thread that asks PyPI for its latest version.
    with patch("threading.Thread.start"):
        from deepctr_torch.inputs import SparseFeat
        from deepctr_torch.models import AFN

    pieces = [Piece("train", shard.name, 0, shard.rows) for shard in run.shards()["train"]]
    rows = Rows.concatenate([read_piece(run.prepared.folder, piece) for piece in pieces])
    # Its logarithmic layer ignores numeric fields, so it gets all 39 as categorical ones.
    sizes = run.finished(run.prepared, "prepare")["table_sizes"]
    columns = [SparseFeat(f"field{index}", size, DIM) for index, size in enumerate(sizes)]
    model = AFN([], columns, ltl_hidden_size=NEURONS, afn_dnn_hidden_units=HIDDEN)
    model.compile("adam", "binary_crossentropy")

    def rate(part: Rows) -> float:
        started = time.perf_counter()
        with redirect_stdout(io.StringIO()):
            model.fit(list(part.ids.T), part.label.astype("float32"), batch_size=BATCH, verbose=0)
        return len(part) / (time.perf_counter() - started)

    rate(rows[: 2 * BATCH])
    return rate(rows)


def ceiling_rate() -> float:
    """If a step were nothing but its fp32 matrix products, all as fast as a large square one."""
    widths = [NEURONS * DIM, *HIDDEN]
    multiply_adds = 3 * (FIELDS * NEURONS * DIM + sum(a * b for a, b in pairwise(widths)))
    matrix = torch.randn(2048, 2048)
    seconds = min(timeit.repeat(lambda: product(matrix, matrix), number=1, repeat=10))
    return len(matrix) ** 3 / seconds / multiply_adds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12, help="in an epoch")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    precisions = ["fp32", "bf16"] if has_bf16(torch.device("cpu")) else ["fp32"]
    rates: dict[str, list[float]] = {name: [] for name in [PEER, *precisions, CEILING]}
    print(describe_machine())
    with TemporaryDirectory() as folder:
        run = Run(locate(folder), overwrite=False)
        # 80% of the rows train; a little under that fills the last step and starts no other.
        rows = int(arguments.steps * BATCH / 0.8 * 0.99)
        run_job("prepare", f"run.dir={folder}", "data.synthetic.shape=criteo", f"data.synthetic.rows={rows}")
        for _ in range(arguments.rounds):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                rates[PEER].append(process.submit(peer_rate, run).result())
            for precision in precisions:
                rates[precision].append(our_rate(run, precision))
            rates[CEILING].append(ceiling_rate())
    for name, values in rates.items():
        label = f"afnplus {name}" if name in precisions else name
        each = ", ".join(f"{value:,.0f}" for value in values)
        print(f"{label:<14} {median(values):>8,.0f} rows/s  {median(values) / median(rates[PEER]):.2f}x  ({each})")


if __name__ == "__main__":
    main()
