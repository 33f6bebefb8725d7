"""`fit` and its stages: which of them need to run, and what they tell the user."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from upath import UPath

from pipeline.dataset import synthetic
from pipeline.dataset.preparation import StagedData, stage_data
from pipeline.dataset.sources import Sources
from pipeline.errors import Damaged, UserError
from pipeline.models.ops.products import wants_bf16
from pipeline.report import summary
from pipeline.report.findings import write_report
from pipeline.run import tracking
from pipeline.run.folder import Run
from pipeline.run.lock import locked
from pipeline.run.repair import discard
from pipeline.run.terminal import Terminal, shown
from pipeline.runtime.cluster import Cluster
from pipeline.runtime.groups import TowerJob
from pipeline.runtime.placement import require_gpus
from pipeline.serving.manifest import ModelManifest
from pipeline.settings.fingerprints import effective, effective_tower
from pipeline.settings.fit import FitSettings
from pipeline.settings.section import Effect
from pipeline.stages.combine import combine, trained_towers
from pipeline.storage import fingerprint, locate, remove, scratch_folder, write_json
from pipeline.training.kernels import require_matching_torch, require_supported_cards
from pipeline.training.recipe import Recipe
from pipeline.training.sizing import count_parameters

MOST_REPAIRS = 5
# Seconds of imports, which need not wait for the towers.
AFTER_TRAINING = ("pipeline.stages.evaluate", "pipeline.report.page")


class Fit:
    def __init__(self, job: str, settings: FitSettings, keeps_ray: bool = False) -> None:
        self.job, self.settings, self.terminal = job, settings, Terminal()
        self.run = Run(locate(settings.run.dir or self._default_folder()), settings.run.overwrite)
        self._new_cluster = partial(Cluster, settings.cluster, self.run.folder / "logs", keeps_ray=keeps_ray)
        self.cluster = self._new_cluster()
        self._lock: ExitStack | None = None
        tracking.require_mlflow(settings.mlflow)

    def _default_folder(self) -> str:
        return f"runs/{self._planned()['combiner'][:10]}"

    def close(self) -> None:
        with self._lock or nullcontext():
            self.cluster.close()

    def repairing(self, stages: Callable[[], None]) -> None:
        """Runs them again after each damaged file that the run can do without."""
        for _ in range(MOST_REPAIRS):
            try:
                return stages()
            except Damaged as damage:
                self.claim()
                if not (outcome := discard(self.run, damage, self._is_as_planned)):
                    raise
                self.terminal.say(f"{damage.finding}, so {outcome}.")
            # It may have been released by now.
            self.cluster.close()
            self.cluster = self._new_cluster()
        return stages()

    def _is_as_planned(self) -> bool:
        return self.run.combiner.started_as() == self._planned()["combiner"]

    def fit(self) -> None:
        self._claim_if_begun()
        self.run.protect_model(self._planned())
        if self.run.has_model_from(self._planned()):
            self.terminal.say("This run is already finished.")
            self._publish_results()
            return
        self._say_if_lost(self.run.lost_model_file())
        self._require_hardware()
        self.prepare()
        self.train()
        self.cluster.release()
        self.combine()
        self.evaluate()

    def prepare(self) -> None:
        stage, planned = self.run.prepared, self._data_fingerprint
        is_synthetic = self.settings.data.is_synthetic
        if is_synthetic:
            self.terminal.say(synthetic.NOTICE)
        if not stage.is_done(planned):
            self.claim()
            self._protect_prepared_files()
            self.run.protect_model({"data": planned})
            self.run.protect_comparison(planned)
            self._say_if_lost(stage.lost_file())
            self.terminal.say(f"Preparing the data in {shown(self.run.folder)} ...")
            if self.job != "prepare":
                self._start_workers()
            with scratch_folder(self.run.folder / ".prepare.partial") as scratch:
                staged = self._stage_data(scratch)
                self._begin({"data": planned})
                self.run.drop_comparison(planned)
                stage.start_afresh(planned)
                stage.finish(
                    staged.write(stage.folder, self.cluster.map).model_copy(update={"is_synthetic": is_synthetic})
                )
        summary.show_data(self.terminal, stage.finished())

    def _start_workers(self) -> None:
        if not self.cluster.is_joined:
            self.cluster.connect()
            from pipeline.runtime.trainers import start_early

            start_early(self.settings.cluster)

    def _stage_data(self, scratch: UPath) -> StagedData:
        data = self.settings.data
        if data.is_synthetic:
            remove(self.run.synthetic)
            synthetic.write_log(self.run.synthetic, data, self.cluster.map)
            data = synthetic.reading(self.run.synthetic, data)
        return stage_data(self._sources or Sources.find(data), data, scratch, self.cluster.map)

    def train(self) -> None:
        self._claim_if_begun()
        prepared = self.run.prepared.whole()
        planned = tower_fingerprints(self.settings, prepared.fingerprint)
        wanted = [
            TowerJob(
                name,
                Recipe(self.settings, name, prepared),
                self.run.tower(name),
                planned[name],
                self.run.tensorboard / name,
            )
            for name in self.settings.towers
        ]
        self._train(wanted)

    def _train(self, wanted: list[TowerJob]) -> None:
        pending = []
        for training in wanted:
            if training.stage.is_done(training.fingerprint):
                self.terminal.say(f"{training.name} is already trained.")
            else:
                self._say_if_lost(training.stage.lost_file())
                count_parameters(training.name, training.recipe)
                pending.append(training)
        if pending:
            self._require_hardware()
            self._begin(_by_part({training.name: training.fingerprint for training in pending}))
            self.cluster.connect(for_tasks=False)
            from pipeline.stages.train import train_towers

            following = () if self.job == "train" else AFTER_TRAINING
            train_towers(self.run, pending, self.settings, self.terminal, self.cluster.is_joined, following)

    def combine(self) -> None:
        self._claim_if_begun()
        towers = trained_towers(self.run, self.settings.towers)
        if not self.run.combiner.is_done(fingerprint(towers)):
            self._begin({"combiner": fingerprint(towers)})
            combine(self.run, towers, fingerprint(towers))
        summary.show_combiner(self.terminal, self.run.combiner.finished().combiner, self.run.prepared.finished().task)

    def evaluate(self) -> None:
        from pipeline.stages.evaluate import write_model

        self._claim_if_begun()
        combined = self.run.combiner.finished().towers
        if trained_towers(self.run, combined) != combined:
            raise UserError("A tower was trained again after the combiner was fitted. Run `afnplus combine` first.")
        parts = _made_from(self.run.prepared.finished().fingerprint, combined)
        if not self.run.has_model_from(parts):
            self._begin(parts)
            write_model(self.run, parts)
        self._publish_results()

    def _publish_results(self) -> None:
        manifest = ModelManifest.of(self.run.model)
        write_json(self.run.metrics, manifest.metrics)
        self._report(manifest)

    def _report(self, manifest: ModelManifest) -> None:
        if not (self.run.findings.exists() and self.run.report.exists()):
            self._write_report()
        summary.show_results(self.terminal, self.run, manifest)
        tracking.log_to_mlflow(self.settings, self.run, manifest, self.terminal, {})

    def _write_report(self, gate: dict[str, Any] | None = None) -> None:
        """The model is whole without it."""
        try:
            write_report(self.run, gate, self.terminal.say)
        except Exception as error:
            self.terminal.say(f"WARNING: the report was not written: {type(error).__name__}: {error}")

    def _begin(self, planned: dict[str, str]) -> None:
        self.claim()
        self.run.protect_model(planned)
        self.run.save_config(self.job, self.settings)

    def claim(self) -> None:
        """From here to `close`, no other job writes in the run folder."""
        if self._lock is None:
            self.run.claim()
            lock = ExitStack()
            lock.enter_context(locked(self.run.folder))
            self._lock = lock

    def _claim_if_begun(self) -> None:
        """Before anything is judged by what the folder holds. A new one is claimed once there is work to do."""
        if self.run.exists:
            self.claim()

    def _say_if_lost(self, lost: str | None) -> None:
        if lost:
            self.terminal.say(f"{lost}, so it is made again.")

    def _protect_prepared_files(self) -> None:
        """The built-in log is what a command gets by leaving its data out, which may be an oversight."""
        prepared = self.run.prepared.manifest()
        if prepared and not prepared.is_synthetic and self.settings.data.is_synthetic:
            raise UserError(
                f"{self.run.folder} was prepared from files, and this command names none, which means the "
                "built-in log. Repeat the data settings, or choose another run.dir."
            )

    def _require_hardware(self) -> None:
        """For embedded Ray, what is missing is known before it starts."""
        if self.cluster.is_embedded:
            require_matching_torch()
            require_gpus(self.settings.cluster, torch.cuda.device_count())
            wants_bf16(self.settings.train.precision, torch.device("cuda" if self.settings.cluster.gpus else "cpu"))
        if self.settings.cluster.gpus and self.cluster.is_embedded:
            require_supported_cards()
        elif self.settings.cluster.gpus:
            self.claim()
            self.cluster.connect()
            from pipeline.runtime.nodes import require_supported_gpus

            require_supported_gpus()

    @cached_property
    def _sources(self) -> Sources | None:
        return None if self.settings.data.is_synthetic else Sources.find(self.settings.data)

    @cached_property
    def _data_fingerprint(self) -> str:
        return fingerprint(
            effective(self.settings.data, Effect.FINDS_FILES), self._sources and self._sources.versions()
        )

    def _planned(self) -> dict[str, str]:
        return _made_from(self._data_fingerprint, tower_fingerprints(self.settings, self._data_fingerprint))


def tower_fingerprints(settings: FitSettings, data: str) -> dict[str, str]:
    shared = data, effective(settings.train), settings.seed
    return {name: fingerprint(shared, effective_tower(tower)) for name, tower in settings.towers.items()}


def _by_part(towers: dict[str, str]) -> dict[str, str]:
    return {f"tower {name}": value for name, value in towers.items()}


def _made_from(data: str, towers: dict[str, str]) -> dict[str, str]:
    """The fingerprint of each part of a model."""
    return {"data": data, **_by_part(towers), "combiner": fingerprint(towers)}
