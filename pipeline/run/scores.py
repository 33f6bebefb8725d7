"""The folder that `predict` writes."""

import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from upath import UPath

from pipeline.errors import UserError
from pipeline.formats.document import StageManifest
from pipeline.formats.parquet import write_parquet
from pipeline.run.lock import LEASES, LOCK, locked
from pipeline.run.stage import MANIFEST, STARTED, Stage
from pipeline.storage import make_folder, move_into, names_in, open_ranges, remove

SCORES, STAGING, LOGS = "scores-", "_partial", "_logs"


class ScoresManifest(StageManifest):
    rows: int


class Scores(Stage[ScoresManifest]):
    def rows_if_done(self, fingerprint: str) -> int | None:
        manifest = self.manifest() if self.is_done(fingerprint) else None
        return manifest.rows if manifest and _count_rows(self.folder) == manifest.rows else None

    @contextmanager
    def held(self) -> Iterator[None]:
        """Someone else's folder is refused before a lock is left in it."""
        if self.folder.is_file():
            raise UserError(f"output={self.folder} is a file; scores go to a folder.")
        own = STAGING, LOGS, STARTED, MANIFEST, LOCK, LEASES, f".{STARTED}.partial", f".{MANIFEST}.partial"
        for path in self.entries():
            if path.name not in own and not (path.name.startswith(SCORES) and self.started_as() is not None):
                raise UserError(f"output holds {path}, which predict did not write. Choose another folder.")
        with ExitStack() as lock:
            try:
                make_folder(self.folder)
                lock.enter_context(locked(self.folder))
            except OSError as error:
                raise UserError(f"Cannot write to output={self.folder}: {error}") from error
            yield

    def require_replaceable(self, fingerprint: str, overwrite: bool) -> None:
        manifest = self.manifest()
        if manifest and manifest.fingerprint != fingerprint and not overwrite:
            raise UserError(f"output={self.folder} holds other scores. Choose another folder, or add overwrite=true.")

    def new_staging(self) -> UPath:
        """So that bad input leaves earlier scores as they were. A killed job's tasks may still write in theirs."""
        remove(self.folder / STAGING)
        return self.folder / STAGING / uuid.uuid4().hex

    def publish(self, staging: UPath, fingerprint: str, rows: int) -> None:
        _require_rows(staging, rows)
        self.start_afresh(fingerprint, sparing=(STAGING, LOGS, LOCK, LEASES))
        move_into(staging, self.folder)
        remove(self.folder / STAGING)
        _require_rows(self.folder, rows)
        self.finish(ScoresManifest(rows=rows))


def write_scores(
    folder: UPath, file: int, start: int, block: int, passthrough: pa.Table, outputs: Mapping[str, NDArray]
) -> None:
    scores = pa.table([*passthrough.columns, *outputs.values()], [*passthrough.column_names, *outputs])
    # In name order, the files follow the input's rows.
    write_parquet(folder / f"{SCORES}{file:08x}-{start:012x}-{block:06x}.parquet", scores)


def _require_rows(folder: UPath, rows: int) -> None:
    if _count_rows(folder) != rows:
        raise UserError(
            f"{folder} does not hold the {rows:,} rows that were scored: something else has changed it. "
            "Run the same command again."
        )


def _count_rows(folder: UPath) -> int | None:
    """None if a file is unreadable, or goes while it is counted."""

    def count(name: str) -> int:
        with open_ranges(folder / name) as stream:
            return pq.read_metadata(stream).num_rows

    try:
        with ThreadPoolExecutor(16) as pool:
            return sum(pool.map(count, (name for name in names_in(folder) if name.startswith(SCORES))))
    except FileNotFoundError, pa.ArrowInvalid:
        return None
