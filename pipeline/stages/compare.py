"""Training several towers over seeds on one prepared data set. A folder's table holds every trial made in it."""

import time
from collections import Counter
from collections.abc import Mapping
from functools import partial
from statistics import median

from pipeline.dataset.manifest import Prepared
from pipeline.errors import UserError
from pipeline.evaluation.combiner import Combiner
from pipeline.objectives.task import Task
from pipeline.report import comparison
from pipeline.run.folder import Trained
from pipeline.run.stage import Stage
from pipeline.run.terminal import shown
from pipeline.runtime.groups import TowerJob
from pipeline.settings.compare import CompareSettings
from pipeline.settings.fingerprints import effective, effective_tower
from pipeline.settings.fit import ENSEMBLE
from pipeline.stages.combine import blend
from pipeline.stages.evaluate import measure
from pipeline.stages.fit import Fit, tower_fingerprints
from pipeline.storage import fingerprint, names_in, write_json
from pipeline.training.progress import Progress
from pipeline.training.recipe import Recipe
from pipeline.training.sizing import count_parameters


class Comparison(Fit):
    settings: CompareSettings

    def _default_folder(self) -> str:
        return f"runs/compare-{self._data_fingerprint[:10]}"

    def compare(self) -> None:
        """On what the run folder has been prepared with."""
        self._claim_if_begun()
        prepared, settings = self.run.prepared.whole(), self.settings
        seeds = range(settings.seed, settings.seed + settings.seeds)
        jobs = {(name, seed): self._training(name, seed, prepared) for seed in seeds for name in settings.towers}
        try:
            self._train(list(jobs.values()))
        except UserError:
            # One model that diverges or does not fit hides no other's results.
            self._tabulate(jobs)
            raise
        self._tabulate(jobs)

    def _tabulate(self, jobs: Mapping[tuple[str, int], TowerJob]) -> None:
        self.cluster.close()
        for seed in dict.fromkeys(seed for _, seed in jobs):
            for names in [*([name] for name in self.settings.towers), *self.settings.wanted_blends]:
                parts = {name: jobs[name, seed] for name in names}
                if all(part.stage.is_done(part.fingerprint) for part in parts.values()):
                    self._record(parts, seed)
        if names_in(self.run.comparison / "trials"):
            self._publish(self.run.prepared.finished().task)

    def _training(self, name: str, seed: int, prepared: Prepared) -> TowerJob:
        settings = self.settings.model_copy(update={"seed": seed})
        made_from = tower_fingerprints(settings, prepared.fingerprint)[name]
        folder = f"{name}-seed{seed}-{made_from[:8]}"
        stage, recipe = (
            Stage(self.run.comparison / "towers" / folder, Trained, "compare"),
            Recipe(settings, name, prepared, finds_importance=False),
        )
        return TowerJob(
            f"{name} seed {seed}", recipe, stage, made_from, self.run.tensorboard / folder, is_exported=False
        )

    def _record(self, jobs: Mapping[str, TowerJob], seed: int) -> None:
        """One tower's own results, or those of several towers' blend."""
        model = "+".join(jobs)
        path = self.run.comparison / "trials" / f"{fingerprint(model, [one.fingerprint for one in jobs.values()])}.json"
        if path.exists():
            return
        folders = {name: training.stage.folder for name, training in jobs.items()}
        combiner = blend(self.run, folders) if len(folders) > 1 else Combiner({model: 1.0}, 0.0)
        epochs = [Progress.read(folder).finished for folder in folders.values()]
        sections = {f"towers.{name}": effective_tower(self.settings.towers[name]) for name in jobs}
        sections["train"] = effective(self.settings.train)
        trial = comparison.Trial(
            time=time.time(),
            model=model,
            seed=seed,
            settings={
                f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()
            },
            metrics=measure(self.run, folders, combiner)[ENSEMBLE],
            epochs=list(map(len, epochs)),
            parameters=sum((Counter(count_parameters(name, one.recipe)) for name, one in jobs.items()), Counter()),
            # A blend's rows pass through each of its towers.
            rows_per_second=1 / sum(1 / median(epoch.rows_per_second for epoch in own) for own in epochs),
        )
        trial.write(path)

    def _publish(self, task: Task) -> None:
        # Deferred, since importing the plotting library takes a second.
        from pipeline.report import charts

        folder = self.run.comparison
        trials = [comparison.Trial.read(folder / "trials" / name) for name in names_in(folder / "trials")]
        rows = comparison.summarise(sorted(trials, key=lambda trial: trial.time), task)
        write_json(folder / "table.json", rows)
        (folder / "chart.svg").write_bytes(charts.svg(partial(charts.comparison, titles=task.shown(2)), rows).encode())
        self.terminal.table(comparison.header(task), (comparison.cells(row, task) for row in rows))
        self.terminal.say(f"table  {shown(folder / 'table.json')}")
        self.terminal.say(f"chart  {shown(folder / 'chart.svg')}")
