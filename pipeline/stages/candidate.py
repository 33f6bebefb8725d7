"""A retrain's model: `fit` on its days, the gate, and the version that it becomes."""

import time
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import cached_property

from numpy.typing import NDArray
from upath import UPath

from pipeline.daily import gate
from pipeline.daily.days import day_name
from pipeline.daily.plan import RetrainPlan, lineage
from pipeline.daily.registry import Record
from pipeline.daily.window import Window
from pipeline.dataset.manifest import Prepared
from pipeline.dataset.preparation import StagedData
from pipeline.dataset.splits import CATCH_UP
from pipeline.evaluation.truth import Truth
from pipeline.features.encoder import StoredEncoder
from pipeline.formats.document import StageManifest
from pipeline.models.schema import Schema
from pipeline.models.tower import build_tower
from pipeline.report import summary
from pipeline.run import tracking
from pipeline.run.folder import MARKER
from pipeline.run.lock import locked
from pipeline.run.stage import MANIFEST
from pipeline.serving.manifest import ModelManifest
from pipeline.settings.export import ExportSettings
from pipeline.settings.fit import ENSEMBLE
from pipeline.stages.fit import Fit
from pipeline.storage import copy_into, remove, write_json
from pipeline.training.progress import Progress
from pipeline.training.recipe import Recipe
from pipeline.training.warm_start import store_optimizers

# No tower's name has a space.
LIVE = "the live model"


class Candidate(Fit):
    def __init__(self, plan: RetrainPlan, writes_report: bool = True) -> None:
        self.plan, self._writes_report, settings = plan, writes_report, plan.settings
        folder = settings.run.dir or str(plan.registry.work(plan.name))
        # Finished models are the registry's to keep, so a run.dir of the user's serves day after day.
        run = settings.run.model_copy(update={"dir": folder, "overwrite": True})
        super().__init__("retrain", settings.model_copy(update={"run": run}))
        self._live_folder = self.run.folder / ".live"

    def make_version(self) -> None:
        task = self.plan
        work = task.registry.work(task.name)
        write_json(work / MARKER, {"started": time.time()})
        self.claim()
        # A run.dir of the user's keeps no other run from making the same version.
        with nullcontext() if work == self.run.folder else locked(work):
            if not task.registry.has_record(task.name):
                self.repairing(self._make_version)

    def _make_version(self) -> None:
        task = self.plan
        start = f"warm start from {task.base.name}" if task.base else f"from scratch, since {task.from_scratch}"
        self.terminal.say(f"Version {task.name}: {start}.")
        if task.live:
            # From scratch and without the gate and checks, a damaged model can be replaced.
            needs_weights = task.base or task.settings.gate.enabled or task.settings.checks.enabled
            task.registry.require_whole_model(task.live.name, "" if needs_weights else "encoders/")
        self.fit()
        # So that its log is whole.
        self.cluster.close()
        manifest, prepared = ModelManifest.of(self.run.model), self.run.prepared.finished()
        decision, first = self._decide(manifest, prepared), next(iter(manifest.towers))
        limit = Progress.read(self.run.tower(first).folder).most_batch_rows
        recipe = Recipe(self.settings, first, prepared, most_batch_rows=limit)
        if self._writes_report:
            self._write_report({"version": task.name, **asdict(decision)})
        self._store(manifest, prepared.feature_schema)
        if task.settings.export:
            self._export()
        assert prepared.days
        record = Record(
            name=task.name,
            date=day_name(task.day),
            lineage=lineage(task.settings),
            request=task.request,
            base=task.base.name if task.base else None,
            columns=sorted({*StoredEncoder.of(self.run.model).columns, *task.settings.data.ignore}),
            days=prepared.days,
            splits=prepared.splits,
            epochs={name: len(Progress.read(self.run.tower(name).folder).finished) for name in manifest.towers},
            counted_rows=replace(recipe, split=CATCH_UP).counted_rows,
            batch_rows=recipe.batch_rows,
            labels=manifest.labels,
            metrics=manifest.metrics,
            forward=prepared.forward,
            decision=decision,
        )
        task.registry.commit(record)
        tags = {"version": task.name, "gate": decision.outcome, "mlflow.runName": task.name}
        tracking.log_to_mlflow(self.settings, self.run, manifest, self.terminal, tags)

    def _decide(self, manifest: ModelManifest, prepared: Prepared) -> gate.Decision:
        task, against = self.plan, self.plan.live.name if self.plan.live else None
        if not task.settings.gate.enabled:
            return gate.Decision("not compared", against, [])
        comparisons = gate.compare(self._paired_logits, prepared.task, task.settings.gate) if task.rival else []
        if comparisons:
            summary.show_gate(self.terminal, comparisons)
        # A small day's test rows prove little. To be no worse than a model that the whole day proves is enough.
        results = filter(None, [manifest.metrics[ENSEMBLE]["test"], prepared.forward])
        has_skill = any(map(any, map(prepared.task.beats_a_constant, results)))
        if not (has_skill and all(one.passes for one in comparisons)):
            return gate.Decision("rejected", against, comparisons, has_skill)
        return gate.Decision("passed" if comparisons else "not compared", against, comparisons)

    def _paired_logits(self) -> Iterator[tuple[NDArray, NDArray, Truth]]:
        combiner = self.run.combiner.finished().combiner
        folders = self.run.tower_folders(combiner.weights) | {LIVE: self._live_folder}
        for logits, truth in self.run.tower_logits(folders, "test"):
            yield combiner.logits(logits), logits[LIVE], truth

    def _store(self, manifest: ModelManifest, schema: Schema) -> None:
        version = self.plan.registry.version(self.plan.name)
        remove(version)
        for part in ("model", "config", "logs", "tensorboard"):
            copy_into(self.run.folder / part, version / part)
        for path in (path for path in (self.run.report, self.run.findings) if path.exists()):
            (version / path.name).write_bytes(path.read_bytes())
        for name, settings in manifest.towers.items():
            progress = Progress.read(self.run.tower(name).folder)
            dims = build_tower(settings, schema, len(manifest.labels)).table_dims(schema)
            store_optimizers(progress.state(CATCH_UP), dims, version / "optimizers" / name)
        StageManifest().listing(version / "optimizers").write(version / "optimizers" / MANIFEST)

    def _export(self) -> None:
        # Deferred, since importing the exporter takes seconds.
        from pipeline.stages.export import export

        output, onnx = self.plan.registry.version(self.plan.name) / "onnx", self.plan.settings.onnx
        settings = ExportSettings(model=str(self.run.model), output=str(output), input=None, overwrite=True, onnx=onnx)
        export(settings, self.terminal)

    def _stage_data(self, scratch: UPath) -> StagedData:
        return Window(self.plan, scratch, self._live_folder, self.cluster.map).stage_data()

    def _report(self, manifest: ModelManifest) -> None:
        summary.show_metrics(self.terminal, manifest)

    @cached_property
    def _data_fingerprint(self) -> str:
        return self.plan.data_fingerprint
