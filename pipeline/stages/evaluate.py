"""Measuring the towers and their blend on held-out rows, and exporting the model."""

from collections.abc import Mapping
from pathlib import Path

from numpy.typing import NDArray
from upath import UPath

from pipeline.dataset.splits import CATCH_UP, HELD_OUT
from pipeline.evaluation.combiner import Combiner
from pipeline.evaluation.group_auc import GroupAuc
from pipeline.evaluation.metrics import Results
from pipeline.evaluation.truth import Truth, of_label
from pipeline.features.encoder import Encoder
from pipeline.features.inputs import INPUTS
from pipeline.models.tower import build_tower
from pipeline.objectives.task import TaskMetrics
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
    task = (prepared := run.prepared.finished()).task
    binary = [place for place, label in enumerate(task.labels) if label.objective == "binary"]
    for split in HELD_OUT:
        is_exported = not prepared.catches_up or (split == "test" and prepared.tests_last)
        with temporary_folder() as folder:
            metrics, grouped = {name: TaskMetrics(task) for name in results}, dict[tuple[str, int], GroupAuc]()
            for logits, truth in run.tower_logits(towers, split):
                for name, values in {**logits, ENSEMBLE: combiner.logits(logits)}.items():
                    metrics[name].add(values, truth)
                    for place in binary if truth.groups is not None else ():
                        if (name, place) not in grouped:
                            grouped[name, place] = GroupAuc(Path(folder, f"{name}-{place}"), prepared.rows(split))
                        _add_groups(grouped[name, place], values, truth, place)
            for name in results:
                results[name][split] = metrics[name].result()
                for place in binary if grouped else ():
                    found = grouped[name, place].result().items()
                    results[name][split] |= {task.prefixes[place] + key: value for key, value in found}
                results[name][split]["of_exported_model"] = is_exported
    return results


def _add_groups(total: GroupAuc, scores: NDArray, truth: Truth, place: int) -> None:
    known, own = truth.of_label(place)
    assert own.groups is not None
    # Rows without a group have nothing to do with each other.
    total.add(
        *(
            array[own.groups != MISSING_KEY]
            for array in (own.groups, of_label(scores, place)[known], own.labels, own.amounts)
        )
    )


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
            build_tower(settings, schema, len(prepared.labels)),
        )
        checkpoints.read_tower(best, tower)
        tables = zip(schema.tables, checkpoints.read_tables(best, tower.table_dims(schema)), strict=True)
        write_tower(staging / "towers" / name, tower, tables)
    manifest = ModelManifest(
        towers=towers,
        combiner=combiner,
        labels=prepared.labels,
        logit_offset=prepared.logit_offset,
        shifts={name: Progress.read(run.tower(name).folder).shift for name in towers},
        targets=prepared.targets,
        text_format=prepared.text_format,
        sample_file=prepared.sample_file,
        metrics=measure(run, run.tower_folders(towers), combiner),
        made_from=made_from,
    )
    for path in (run.metrics, run.findings, run.report, run.model / MANIFEST, run.model):
        remove(path)
    move_into(staging, run.model)
    manifest.listing(run.model).write(run.model / MANIFEST)
