"""Raw files to encoders and shuffled, sharded Parquet. Two passes: one to fit, one to encode."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import ray
from upath import UPath

from pipeline.data import shuffle, synthetic, tasks
from pipeline.data.encoders import Encoder
from pipeline.data.files import Part, blaming
from pipeline.data.profile import Profile, profile_block
from pipeline.data.schema import check_labels, check_unambiguous, fit_encoder, needing_recount
from pipeline.data.shards import Rows, Shard, write_shard
from pipeline.data.sources import Sources
from pipeline.data.splits import SPLITS, SplitRule
from pipeline.data.values import Cells
from pipeline.errors import UserError
from pipeline.settings import DataSettings
from pipeline.stages.stage import Stage
from pipeline.storage import remove, write_parquet

# Rows times fields: about 30 MB.
SHARD_CELLS = 2**22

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


def prepare(stage: Stage, sources: Sources, data: DataSettings, fingerprint: str) -> dict[str, Any]:
    """Returns what the stage's manifest records. Earlier results stay until the input has passed its checks."""
    work = sources.parts(data)
    profile = _profile(work, sources.features, data)
    check_labels(profile, data)
    check_unambiguous(profile)
    if mixed := needing_recount(profile, data):
        profile.columns |= _profile(work, mixed, data.model_copy(update={"categorical": mixed})).columns
    encoder, schema = fit_encoder(profile, data)

    stage.start_afresh(fingerprint)
    encoder.save(stage.folder / "encoders")
    shards = _write_shards(work, encoder, data, stage.folder)
    if any(sum(shard.rows for shard in shards[split]) != profile.rows(split) for split in SPLITS):
        raise UserError("The input files changed while they were being read.")
    return {
        "schema": schema,
        "splits": {split: {"rows": profile.rows(split), "clicks": profile.clicks(split)} for split in SPLITS},
        "table_sizes": [len(field.counts) for field in encoder.fields],
        "shards": {split: list(map(asdict, shards[split])) for split in SPLITS},
    }


def _profile(work: Sequence[Work], columns: Sequence[str], data: DataSettings) -> Profile:
    def of_blocks(item: Work) -> Iterator[Profile]:
        part, rule = item
        for rows, table in part.blocks([data.label_column, *columns]):
            with blaming(part.file.path):
                yield profile_block(rows, table, rule, data)

    total = Profile()
    for profile in tasks.results(work, of_blocks):
        total.merge(profile)
    return total


def _write_shards(work: Sequence[Work], encoder: Encoder, data: DataSettings, folder: UPath) -> dict[str, list[Shard]]:
    shared, spills = ray.put(encoder), folder / "_spills"

    def encode(item: Work) -> Iterator[tuple[str, Shard]]:
        """Held-out rows need no shuffle, and go straight to their shards."""
        for split, rows in _encoded(*item, ray.get(shared), data.label_column):
            yield (
                split,
                shuffle.spill(spills, rows, data.seed) if split == "train" else write_shard(folder / split, rows),
            )

    def gather(chunks: list[shuffle.Chunk]) -> Iterator[Shard]:
        yield write_shard(folder / "train", shuffle.gather(spills, chunks, data.seed))

    shards: dict[str, list[Shard]] = {split: [] for split in SPLITS}
    for split, shard in tasks.results(work, encode):
        shards[split].append(shard)
    dealt = shuffle.deal(shards["train"], SHARD_CELLS // len(encoder.fields), data.seed)
    shards["train"] = list(tasks.results(dealt, gather))
    remove(spills)
    return shards


def _encoded(part: Part, rule: SplitRule, encoder: Encoder, label: str) -> Iterator[tuple[str, Rows]]:
    for rows, table in part.blocks([label, *encoder.columns]):
        with blaming(part.file.path):
            ids, values = encoder.encode(table)
            labels = Cells(label, table[label]).labels().clip(min=0)
        counts = np.column_stack([field.counts[ids[:, index]] for index, field in enumerate(encoder.fields)])
        log_counts = np.log(counts.clip(min=1), dtype=np.float32).astype(np.float16)
        encoded = Rows(rows, labels, ids, log_counts, values)
        yield from ((split, encoded[mask]) for split, mask in rule.masks(rows).items() if mask.any())
