"""The `model/` folder."""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import gettempdir

import torch
from safetensors.torch import load, save
from torch import Tensor
from upath import UPath

from pipeline.errors import Damaged, UserError
from pipeline.formats.matrices import Matrix, open_matrix, write_matrix
from pipeline.models.embedding import STACKED_VALUES
from pipeline.models.schema import Schema, Table
from pipeline.models.tower import Tower, build_tower
from pipeline.serving.manifest import MANIFEST, ModelManifest
from pipeline.storage import copy_into, file_sizes, fingerprint, is_local, make_folder, remove
from pipeline.temporary import clear_abandoned, held

COPIED_BYTES = 2**26
PARTS = "encoders", "towers"


def write_tower(folder: UPath, tower: Tower, tables: Iterable[tuple[Table, Matrix]]) -> None:
    """`folder` is the tower's own."""
    make_folder(folder)
    weights = {key: value.contiguous() for key, value in tower.state_dict().items()}
    (folder / "weights.safetensors").write_bytes(save(weights))
    for table, matrix in tables:
        write_matrix(folder / f"table-{table.number}.safetensors", "weight", matrix)


def read_tower(model: UPath, manifest: ModelManifest, name: str, schema: Schema) -> Tower:
    folder, settings = model / "towers" / name, manifest.towers[name]
    try:
        with torch.random.fork_rng(devices=[]):
            tower = build_tower(settings, schema, len(manifest.labels))
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"The tower in {folder} needs {settings['_target_']}, which does not import: {error}"
        ) from error
    try:
        tower.load_state_dict(load((folder / "weights.safetensors").read_bytes()))
    except RuntimeError as error:
        raise UserError(f"The weights in {folder} do not fit {settings['_target_']} as it is now: {error}") from error
    return tower.eval()


def read_tables(folder: UPath, tables: Iterable[Table]) -> Iterator[Tensor]:
    paths = (folder / f"table-{table.number}.safetensors" for table in tables)
    return (torch.from_numpy(open_matrix(path, STACKED_VALUES)) for path in paths)


@contextmanager
def on_this_machine(folder: UPath) -> Iterator[UPath]:
    """The model's folder, checked against its manifest. A large remote one is copied, once for all processes.

    The copy stays for them until another model is copied. What is mapped by then outlives its files.
    """
    manifest = ModelManifest.of(folder)
    if is_local(folder) or sum(file_sizes(folder).values()) < COPIED_BYTES:
        manifest.require_whole(folder)
        yield folder
        return
    (copies := Path(gettempdir(), f"afnplus.models-{os.getuid()}")).mkdir(0o700, exist_ok=True)
    copy = copies / fingerprint(str(folder), manifest.model_dump(mode="json"))
    with ExitStack() as stack:
        with held(copies, fcntl.LOCK_EX):
            copy.mkdir(exist_ok=True)
            stack.enter_context(held(copy))
            was_there = (copy / MANIFEST).exists()
            if not was_there:
                _copy(folder, copy, manifest)
        # A copy that is damaged, as by a cleaner of old files, says nothing of the model.
        if was_there and manifest.lost_file(UPath(copy)):
            with held(copies, fcntl.LOCK_EX):
                if manifest.lost_file(UPath(copy)):
                    _copy(folder, copy, manifest)
        yield UPath(copy)


def _copy(folder: UPath, copy: Path, manifest: ModelManifest) -> None:
    """Into new files, since other processes may have mapped the old ones."""
    clear_abandoned(copy.parent.iterdir())
    for part in (MANIFEST, *PARTS):
        remove(UPath(copy, part))
    for part in PARTS:
        copy_into(folder / part, UPath(copy, part))
    try:
        manifest.require_whole(UPath(copy))
    except Damaged as error:
        raise Damaged(folder / str(Path(error.path).relative_to(copy)), error.problem) from error
    manifest.write(UPath(copy, MANIFEST))
