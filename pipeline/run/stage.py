"""A folder of results that knows what it was made from."""

from collections.abc import Collection
from dataclasses import dataclass

from upath import UPath

from pipeline.errors import Damaged, UserError
from pipeline.formats.document import StageManifest
from pipeline.storage import read_json, remove, write_json

# The underscore makes Parquet readers pass over them.
STARTED, MANIFEST = "_started.json", "_manifest.json"


@dataclass(frozen=True)
class Stage[Manifest: StageManifest]:
    folder: UPath
    kind: type[Manifest]
    # That writes it.
    job: str

    def manifest(self) -> Manifest | None:
        """None until the stage has finished."""
        return self.kind.read(self.folder / MANIFEST) if (self.folder / MANIFEST).exists() else None

    def finished(self) -> Manifest:
        if (manifest := self.manifest()) is None:
            raise UserError(f"{self.folder} is missing or unfinished. Run `afnplus {self.job}` on this run.dir first.")
        return manifest

    def whole(self) -> Manifest:
        """As `finished`, and with every file that it wrote."""
        manifest = self.finished()
        if lost := manifest.lost_file(self.folder):
            raise UserError(f"{lost}. Run `afnplus {self.job}` on this run.dir again, with the same settings.")
        return manifest

    def lost_file(self) -> str | None:
        manifest = self.manifest()
        return manifest.lost_file(self.folder) if manifest else None

    def started_as(self) -> str | None:
        """The fingerprint of the inputs and settings that the folder's content comes from."""
        if not (path := self.folder / STARTED).exists():
            return None
        try:
            return read_json(path)["fingerprint"]
        except (KeyError, TypeError) as error:
            raise Damaged(path) from error

    def entries(self) -> list[UPath]:
        return list(self.folder.iterdir()) if self.folder.exists() else []

    def is_done(self, fingerprint: str) -> bool:
        manifest = self.manifest()
        return manifest is not None and manifest.fingerprint == fingerprint and not manifest.lost_file(self.folder)

    def start_afresh(self, fingerprint: str, sparing: Collection[str] = ()) -> None:
        # The manifest goes first, so that a half-deleted folder never passes for a finished one.
        for path in (self.folder / MANIFEST, self.folder / STARTED, *self.entries()):
            if path.name not in sparing:
                remove(path)
        write_json(self.folder / STARTED, {"fingerprint": fingerprint})

    def finish(self, manifest: Manifest, transient: tuple[str, ...] = ()) -> None:
        listed = manifest.listing(self.folder, transient)
        listed.model_copy(update={"fingerprint": self.started_as()}).write(self.folder / MANIFEST)
