"""Raw files to encoders and shuffled, sharded Parquet. Two passes: one to fit, one to encode."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
from upath import UPath

from pipeline.data import synthetic, tasks
from pipeline.data.encoders import Encoder
from pipeline.data.files import Part, blaming
from pipeline.data.profile import Profile, profile_block
from pipeline.data.schema import check_labels, fit_encoder, needing_recount
from pipeline.data.shards import Rows
from pipeline.data.sources import Sources
from pipeline.data.splits import HELD_OUT, SPLITS, SplitRule, shuffled_order
from pipeline.data.values import Cells
from pipeline.errors import UserError
from pipeline.settings import DataSettings
from pipeline.stages.stage import Stage
from pipeline.storage import write_parquet

SHARD_BYTES = 2**25

Work = tuple[Part, SplitRule]


def write_synthetic(stage: Stage, data: DataSettings, fingerprint: str) -> DataSettings:
    """Writes the built-in log as raw Parquet, and returns the settings that read it."""
    stage.start_afresh(fingerprint)
    folder = stage.folder

    def write(chunk: int) -> list[None]:
        table = synthetic.generate_chunk(data.synthetic.shape, data.synthetic.rows, data.seed, chunk)
        write_parquet(folder / f"part-{chunk:06d}.parquet", table)
        return [None]

    list(tasks.results(range(synthetic.chunk_count(data.synthetic.rows)), write))
    stage.finish()
    return data.model_copy(update={"train": str(folder), "label": synthetic.LABEL})


def prepare(stage: Stage, sources: Sources, data: DataSettings, fingerprint: str) -> None:
    work = sources.parts(data)
    profile = _profile(work, sources.features, data)
    check_labels(profile, data)
    if mixed := needing_recount(profile, data):
        profile.columns |= _profile(work, mixed, data.model_copy(update={"categorical": mixed})).columns
    encoder, schema = fit_encoder(profile, data)

    stage.start_afresh(fingerprint)
    encoder.save(stage.folder / "encoders")
    # An id, a count and at most one value for each field.
    shard_count = -(-profile.rows("train") * len(encoder.fields) * 10 // SHARD_BYTES)
    encode = partial(_encode, encoder=ray.put(encoder), data=data, folder=stage.folder)
    write = partial(_write_shuffled, seed=data.seed, folder=stage.folder)
    shuffled = tasks.dataset(work, encode).repartition(shard_count, shuffle=True)
    shuffled.map_batches(write, batch_size=None, batch_format="pyarrow").materialize()

    splits = {split: {"rows": profile.rows(split), "clicks": profile.clicks(split)} for split in SPLITS}
    stage.finish(
        schema=schema,
        splits=splits,
        table_sizes=[len(field.counts) for field in encoder.fields],
        shards={split: _list_shards(stage.folder / split, profile.rows(split)) for split in SPLITS},
    )


def _profile(work: Sequence[Work], columns: Sequence[str], data: DataSettings) -> Profile:
    def of_blocks(item: Work) -> Iterator[Profile]:
        part, rule = item
        yield Profile()
        for rows, table in part.blocks([data.label_column, *columns]):
            with blaming(part.file.path):
                yield profile_block(rows, table, rule, data)

    total = Profile()
    for profile in tasks.results(work, of_blocks):
        total.merge(profile)
    return total


def _encode(item: Work, encoder: "ray.ObjectRef[Encoder]", data: DataSettings, folder: UPath) -> Iterator[pa.Table]:
    """Writes the held-out rows, which need no shuffle, and passes the training rows on."""
    (part, rule), fitted = item, ray.get(encoder)
    for rows, table in part.blocks([data.label_column, *fitted.columns]):
        with blaming(part.file.path):
            ids, values = fitted.encode(table)
            labels = Cells(data.label_column, table[data.label_column]).labels().clip(min=0)
        counts = np.column_stack([field.counts[ids[:, index]] for index, field in enumerate(fitted.fields)])
        log_counts = np.log(counts.clip(min=1), dtype=np.float32).astype(np.float16)
        encoded, masks = Rows(rows, labels, ids, log_counts, values), rule.masks(rows)
        for split in HELD_OUT:
            _write_shard(folder / split, encoded[masks[split]])
        if len(training := np.flatnonzero(masks["train"])):
            # Each shard gets a slice of every block, so the slices must be random samples of it.
            yield encoded[training[shuffled_order(rows[training], data.seed)]].to_table()


def _write_shuffled(table: pa.Table, seed: int, folder: UPath) -> pa.Table:
    if len(table):
        rows = Rows.from_table(table)
        _write_shard(folder / "train", rows[shuffled_order(rows.row, seed + 1)])
    return pa.table({"rows": [len(table)]})


def _write_shard(folder: UPath, rows: Rows) -> None:
    # Named by content, so a retried task replaces its own file.
    if len(rows):
        write_parquet(folder / f"part-{rows.row.min():016x}.parquet", rows.to_table())


def _list_shards(folder: UPath, expected_rows: int) -> list[dict[str, str | int]]:
    def count(path: UPath) -> int:
        with path.open("rb") as stream:
            return pq.read_metadata(stream).num_rows

    folder.fs.invalidate_cache()
    paths = sorted(folder.glob("*.parquet"))
    with ThreadPoolExecutor() as pool:
        counts = list(pool.map(count, paths))
    if sum(counts) != expected_rows:
        raise UserError(
            f"{folder} holds {sum(counts):,} rows of the {expected_rows:,} that were read. "
            "The input must not change during a run, and every node must share run.dir."
        )
    return [{"name": path.name, "rows": rows} for path, rows in zip(paths, counts, strict=True)]
