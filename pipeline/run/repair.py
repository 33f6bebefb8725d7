"""Making a run folder forget what rests on a damaged file, so that the job makes it again."""

from collections.abc import Callable

from upath import UPath

from pipeline.errors import Damaged
from pipeline.run.folder import Run
from pipeline.run.stage import MANIFEST, STARTED
from pipeline.serving import manifest as model
from pipeline.storage import remove
from pipeline.training.progress import Progress


def discard(run: Run, damage: Damaged, is_as_planned: Callable[[], bool]) -> str | None:
    """Says what follows. None if the file is none of the run's to make."""
    match damage.path.removeprefix(f"{run.folder}/").split("/"):
        case ["prepared" | "combiner" as stage, *_]:
            _remove(run.folder / stage, MANIFEST)
            if damage.path.endswith(STARTED):
                _remove(run.folder / stage, STARTED)
            return "the data is to be prepared again" if stage == "prepared" else "the combiner is to be fitted again"
        case [".live", *_]:
            _remove(run.prepared.folder, MANIFEST)
            _remove(run.model, model.MANIFEST)
            return "the data is to be prepared again"
        case ["model", model.MANIFEST] if not (run.overwrite or is_as_planned()):
            # Nothing would be left to keep other settings from replacing the model.
            return None
        case ["model", *_]:
            _remove(run.model, model.MANIFEST)
            return "the model is to be exported again"
        case ["towers", name, *within]:
            return _discard_tower(run.tower(name).folder, within)
        case ["comparison", "towers", name, *within]:
            return _discard_tower(run.comparison / "towers" / name, within)
    return None


def _discard_tower(folder: UPath, within: list[str]) -> str:
    _remove(folder, MANIFEST)
    if within[0] == "checkpoints":
        earlier = Progress.read(folder).at_earlier()
        if earlier.newest and within[1] not in earlier.needed:
            earlier.write()
            return f"{folder.name} goes back to the checkpoint before"
    _remove(folder, STARTED)
    return f"{folder.name} is to be trained again"


def _remove(folder: UPath, *names: str) -> None:
    for name in names:
        remove(folder / name)
