"""Measuring the towers and their blend on held-out rows, and exporting the model."""

from collections.abc import Mapping
from pathlib import Path

from upath import UPath

from pipeline.dataset.splits import CATCH_UP, HELD_OUT
from pipeline.evaluation.combiner import Combiner
from pipeline.evaluation.group_auc import GroupAuc
from pipeline.evaluation.metrics import Metrics, Results
from pipeline.features.encoder import Encoder
from pipeline.features.inputs import INPUTS
from pipeline.models.tower import build_tower
from pipeline.readers.values import MISSING_KEY
from pipeline.run.folder import Run
from pipeline.serving.folder import write_tower
from pipeline.serving.manifest import MANIFEST, ModelManifest
from pipeline.settings.fit import ENSEMBLE
from pipeline.storage import copy_into, move_into, remove
from pipeline.temporary import temporary_folder
from pipeline.training import checkpoints
from pipeline.training.progress import Progress


def measure(run: Run, towers: Mapping[str, UPath], combiner: Combiner) -> Results:
    results: Results = {name: {} for name in [*combiner.weights, ENSEMBLE]}
    prepared = run.prepared.finished()
    for split in HELD_OUT:
        is_exported = not prepared.catches_up or (split == "test" and prepared.tests_last)
        with temporary_folder() as folder:
            rows = prepared.rows(split)
            metrics, grouped = {name: Metrics() for name in results}, dict[str, GroupAuc]()
            for logits, labels, weights, groups in run.tower_logits(towers, split):
                for name, values in {**logits, ENSEMBLE: combiner.logits(logits)}.items():
                    metrics[name].add(values, labels, weights)
                    if groups is not None:
                        # Rows without a group have nothing to do with each other.
                        chosen = (array[groups != MISSING_KEY] for array in (groups, values, labels, weights))
                        grouped.setdefault(name, GroupAuc(Path(folder, name), rows)).add(*chosen)
            for name in results:
                results[name][split] = metrics[name].result() | (grouped[name].result() if grouped else {})
                results[name][split]["of_exported_model"] = is_exported
    return results


def write_model(run: Run, made_from: dict[str, str]) -> None:
    """An earlier model stays whole until the new one is ready to move in."""
    combiner, prepared, staging = (
        run.combiner.finished().combiner,
        run.prepared.finished(),
        run.folder / ".model.partial",
    )
    towers = {name: run.tower(name).finished().tower for name in combiner.weights}
    remove(staging)
    Encoder.load(encoders := run.prepared.folder / prepared.encoders()).save(staging / "encoders")
    copy_into(encoders / INPUTS, staging / "encoders" / INPUTS)
    for name, settings in towers.items():
        progress, schema = Progress.read(run.tower(name).folder), prepared.feature_schema
        best, tower = (
            progress.weights(CATCH_UP if prepared.catches_up else progress.best.number),
            build_tower(settings, schema),
        )
        checkpoints.read_tower(best, tower)
        tables = zip(schema.tables, checkpoints.read_tables(best, tower.table_dims(schema)), strict=True)
        write_tower(staging / "towers" / name, tower, tables)
    manifest = ModelManifest(
        towers=towers,
        combiner=combiner,
        logit_offset=prepared.logit_offset,
        text_format=prepared.text_format,
        sample_file=prepared.sample_file,
        metrics=measure(run, run.tower_folders(towers), combiner),
        made_from=made_from,
    )
    for path in (run.metrics, run.findings, run.report, run.model / MANIFEST, run.model):
        remove(path)
    move_into(staging, run.model)
    manifest.listing(run.model).write(run.model / MANIFEST)
