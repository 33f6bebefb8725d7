"""Every earlier form of every stored document, brought to today's as it is read. No file is rewritten."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from upath import UPath

from pipeline.errors import Damaged, UserError
from pipeline.storage import read_json

type Json = dict[str, Any]


def _unchanged(stored: Json, path: UPath) -> Json:
    """The version rose for what lies beside the document, or for keys that an earlier release would pass over."""
    return stored


def without_log_bound(tower: Json) -> Json:
    """AFN had no `log_bound`."""
    return tower | {"log_bound": None} if tower.get("_target_") == "pipeline.models.afn.AFN" else tower


def _keep_a_models_towers_unbounded(stored: Json, path: UPath) -> Json:
    return stored | {"towers": {name: without_log_bound(tower) for name, tower in stored["towers"].items()}}


def _keep_a_trained_tower_unbounded(stored: Json, path: UPath) -> Json:
    return stored | {"tower": without_log_bound(stored["tower"])} if "tower" in stored else stored


def _list_fields_in_order(stored: Json, path: UPath) -> Json:
    readings = {"categorical": "id", "numeric": "number"}
    fields = [{"kind": kind, "column": name, "reading": readings[kind]} for kind in readings for name in stored[kind]]
    return {"fields": fields, "cell_format": {}}


def _number_the_reading_rules(stored: Json, path: UPath) -> Json:
    form = stored["cell_format"]
    return stored | {"cell_format": {"revision": 2 if form.pop("reads_exponents", False) else 1, **form}}


def _give_each_feature_a_spec(stored: Json, path: UPath) -> Json:
    """Lists came first. Release 0.1 had none, and had not counted missing and unseen cells."""
    described = path.parent / "encoders" / "fields.json"
    features, coverage = [], []
    for number, field in enumerate(migrated("encoders", read_json(described), described)["fields"]):
        kind = "list" if number < stored.get("list_fields", 0) else "number" if field["kind"] == "numeric" else "id"
        rows = stored["table_sizes"][number]
        features.append({"column": field["column"], "kind": kind, "table": {"number": number, "rows": rows}})
        coverage.append({"column": field["column"], "kind": field["kind"], "table_rows": rows})
    return stored | {"features": features, "columns": stored["schema"], "coverage": stored.get("fields", coverage)}


# The steps from version 1 on. A key that a version only adds has a default in its document's class.
MIGRATIONS: dict[str, list[Callable[[Json, UPath], Json]]] = {
    "encoders": [_list_fields_in_order, _number_the_reading_rules, _unchanged],
    "model": [_unchanged, _unchanged, _keep_a_models_towers_unbounded, _unchanged],
    "prepared": [_give_each_feature_a_spec, _unchanged],
    "progress": [_unchanged, _unchanged],
    "checkpoint": [],
    "stage": [_keep_a_trained_tower_unbounded],
    "registry": [],
    "trial": [],
    "backtest": [],
    "inputs": [],
    "onnx": [],
}


def version_of(kind: str) -> int:
    return len(MIGRATIONS[kind]) + 1


def migrated(kind: str, stored: Json, path: UPath) -> Json:
    # Encoders did not carry their version until the third.
    version = stored.get("format_version", 1 + ("fields" in stored) if kind == "encoders" else None)
    if version is None:
        raise Damaged(path)
    if version not in range(1, version_of(kind) + 1):
        raise UserError(
            f"{path} has format version {version}, and this release of afnplus reads up to {version_of(kind)}."
        )
    for step in MIGRATIONS[kind][version - 1 :]:
        stored = step(stored, path)
    return stored


def migrated_shard(shard: pa.Table) -> pa.Table:
    """In version 1 of `prepared`, each id came with its count: in a column, or in a list's items of six bytes."""
    columns = {name: shard[name] for name in shard.column_names if name != "log_counts"}
    for name, column in columns.items():
        if name.startswith("list-") and column.type.value_type == pa.binary(6):
            lists = column.combine_chunks()
            ids = np.frombuffer(lists.values.buffers()[1], "i4, f2", len(lists.values))["f0"]
            columns[name] = pa.ListArray.from_arrays(lists.offsets, ids, pa.list_(pa.field("element", pa.int32())))
    return pa.table(columns)
