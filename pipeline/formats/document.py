"""A typed JSON file that carries its format's version, and a checksum."""

from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict
from upath import UPath

from pipeline.errors import Damaged
from pipeline.formats.migrations import migrated, version_of
from pipeline.storage import checksum, create_json, file_sizes, fingerprint, read_json, write_json

CHECKSUM = "checksum"


class Document(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)
    # Its key in MIGRATIONS.
    FORMAT: ClassVar[str]

    @classmethod
    def read(cls, path: UPath) -> Self:
        stored = read_json(path)
        # Releases up to 0.2 recorded none.
        if not isinstance(stored, dict) or stored.pop(CHECKSUM, None) not in (None, fingerprint(stored)):
            raise Damaged(path)
        try:
            return cls.model_validate(migrated(cls.FORMAT, stored, path))
        except (ValueError, TypeError, KeyError) as error:
            raise Damaged(path) from error

    def write(self, path: UPath) -> None:
        write_json(path, self._stored())

    def create(self, path: UPath) -> None:
        """Raises FileExistsError unless it is the first to."""
        create_json(path, self._stored())

    def _stored(self) -> dict[str, Any]:
        content = {"format_version": version_of(self.FORMAT), **self.model_dump(mode="json")}
        return content | {CHECKSUM: fingerprint(content)}


class Manifest(Document):
    """Written last in a folder, whose files it lists with their sizes. Releases up to 0.2 listed none."""

    files: dict[str, int] = {}
    # Of its safetensors files, and of those that only an export reads. The rest carry their own.
    checksums: dict[str, str] = {}

    def listing(self, folder: UPath, transient: tuple[str, ...] = ()) -> Self:
        """With the folder's files, but for those whose paths start with any of `transient`."""
        files = {name: size for name, size in file_sizes(folder).items() if not name.startswith(transient)}
        unchecked = (name for name in files if name.endswith(".safetensors") or "encoders/inputs/" in name)
        checksums = {name: checksum(folder / name) for name in unchecked}
        return self.model_copy(update={"files": files, "checksums": checksums})

    def require_whole(self, folder: UPath, part: str = "") -> None:
        """Of the files whose paths start with `part`."""
        listed = file_sizes(folder)
        for name, size in ((name, size) for name, size in self.files.items() if name.startswith(part)):
            path = folder / name
            # A listing does not follow links, so what it disputes is looked at again.
            if listed.get(name) != size and not path.is_file():
                raise Damaged(path, "is missing")
            if listed.get(name) != size and (found := path.stat().st_size) != size:
                raise Damaged(path, f"is damaged: it has {found:,} bytes, and was written with {size:,}")
            if name in self.checksums and checksum(path) != self.checksums[name]:
                raise Damaged(path)

    def lost_file(self, folder: UPath) -> str | None:
        """Names a file that is not as it was written, if there is one."""
        try:
            self.require_whole(folder)
        except Damaged as error:
            return error.finding
        return None


class StageManifest(Manifest):
    FORMAT = "stage"

    # Of the inputs and settings.
    fingerprint: str = ""
