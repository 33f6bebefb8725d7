"""The run folder: where each stage keeps its results, and what guards a finished model."""

import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import yaml
from upath import UPath

from pipeline.dataset.logits import Scored, matched_logits
from pipeline.dataset.manifest import Prepared
from pipeline.errors import UserError
from pipeline.evaluation.combiner import Combiner
from pipeline.formats.document import StageManifest
from pipeline.run.stage import Stage
from pipeline.serving.manifest import MANIFEST, ModelManifest
from pipeline.settings.fit import FitSettings
from pipeline.storage import make_folder, remove, write_json

MARKER = ".afnplus-run"
# What stages replace, and so must never belong to anyone else.
OWNED = (
    "synthetic",
    "prepared",
    "towers",
    "combiner",
    "model",
    "metrics.json",
    "report.html",
    "report.json",
    "comparison",
    "config",
)


class Trained(StageManifest):
    # The fingerprint of its data, and its settings. Release 0.2 recorded neither for a comparison's.
    prepared: str = ""
    tower: dict[str, Any] = {}


class Combined(StageManifest):
    # Their fingerprints.
    towers: dict[str, str]
    combiner: Combiner


@dataclass(frozen=True)
class Run:
    folder: UPath
    overwrite: bool

    @property
    def synthetic(self) -> UPath:
        return self.folder / "synthetic"

    @property
    def prepared(self) -> Stage[Prepared]:
        return Stage(self.folder / "prepared", Prepared, "prepare")

    def tower(self, name: str) -> Stage[Trained]:
        return Stage(self.folder / "towers" / name, Trained, "train")

    @property
    def combiner(self) -> Stage[Combined]:
        return Stage(self.folder / "combiner", Combined, "combine")

    @property
    def model(self) -> UPath:
        return self.folder / "model"

    @property
    def tensorboard(self) -> UPath:
        return self.folder / "tensorboard"

    @property
    def metrics(self) -> UPath:
        return self.folder / "metrics.json"

    @property
    def report(self) -> UPath:
        return self.folder / "report.html"

    @property
    def findings(self) -> UPath:
        return self.folder / "report.json"

    @property
    def comparison(self) -> UPath:
        return self.folder / "comparison"

    @property
    def exists(self) -> bool:
        return (self.folder / MARKER).exists()

    def claim(self) -> None:
        try:
            if self.exists:
                return
            for name in OWNED:
                if (self.folder / name).exists():
                    raise UserError(f"run.dir holds {self.folder / name}, which afnplus did not write.")
            write_json(self.folder / MARKER, {"started": time.time()})
        except OSError as error:
            raise UserError(f"Cannot write to run.dir={self.folder}: {error}") from error

    def save_config(self, job: str, settings: FitSettings) -> None:
        path = self.folder / "config" / f"{job}.yaml"
        make_folder(path.parent)
        path.write_bytes(
            yaml.safe_dump(settings.model_dump(by_alias=True), allow_unicode=True, sort_keys=False).encode()
        )

    def model_manifest(self) -> ModelManifest | None:
        return ModelManifest.of(self.model) if (self.model / MANIFEST).exists() else None

    def has_model_from(self, parts: Mapping[str, str]) -> bool:
        manifest = self.model_manifest()
        return manifest is not None and manifest.made_from == parts and not self.lost_model_file()

    def lost_model_file(self) -> str | None:
        manifest = self.model_manifest()
        return manifest.lost_file(self.model) if manifest else None

    def protect_model(self, planned: Mapping[str, str]) -> None:
        """Refuses work, given as fingerprints by part, that the finished model was not made from."""
        manifest = self.model_manifest()
        if manifest is None or self.overwrite:
            return
        for part, fingerprint in planned.items():
            if manifest.made_from.get(part, fingerprint) != fingerprint:
                raise UserError(
                    f"{self.folder} holds a finished model, and the inputs or settings of its {part} have "
                    "changed. Choose another run.dir, or replace it with run.overwrite=true."
                )

    def protect_comparison(self, data: str) -> None:
        """Refuses to prepare other data than the trials were made on."""
        if self.comparison.exists() and self.prepared.started_as() != data and not self.overwrite:
            raise UserError(
                f"{self.folder} holds a comparison on other data, or with other data settings. "
                "Choose another run.dir, or replace it with run.overwrite=true."
            )

    def drop_comparison(self, data: str) -> None:
        if self.prepared.started_as() != data:
            remove(self.comparison)

    def tower_logits(self, towers: Mapping[str, UPath], split: str) -> Iterator[Scored]:
        """`towers` has their folders by name."""
        return matched_logits(self.prepared.folder, towers, split, self.prepared.finished().shards[split])

    def tower_folders(self, names: Iterable[str]) -> dict[str, UPath]:
        return {name: self.tower(name).folder for name in names}
