"""Writing a model as ONNX, once it has scored rows as the model does."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from upath import UPath

from pipeline.daily.registry import model_folder
from pipeline.dataset.targets import Targets
from pipeline.errors import CellError, UserError, remedied_by
from pipeline.evaluation.truth import Truth
from pipeline.objectives.task import Task, TaskMetrics
from pipeline.readers.cell_format import CellFormat
from pipeline.readers.cells import Cells
from pipeline.readers.files import TextFormat, find_files, with_rows
from pipeline.readers.parts import Block, blaming_cells, read_blocks, split_into_parts
from pipeline.run.lock import locked
from pipeline.run.terminal import Terminal, shown
from pipeline.serving.folder import on_this_machine
from pipeline.serving.manifest import MANIFEST, REMEDY, ModelManifest
from pipeline.serving.model import Model
from pipeline.serving.onnx.check import can_be_fed, feeds_of, made_up_rows, run_graph
from pipeline.serving.onnx.model import DESCRIPTION_FILE, GRAPH_FILE, Description, ModelGraph
from pipeline.serving.onnx.tables import DATA_FILE
from pipeline.settings.data import DataSettings
from pipeline.settings.export import ExportSettings
from pipeline.storage import (
    copy_into,
    file_sizes,
    fingerprint,
    is_local,
    locate,
    make_folder,
    move_file,
    read_json,
    remove,
    scratch_folder,
)
from pipeline.temporary import temporary_folder

CHECKED_ROWS = 20_000
# Rounding alone moves a probability by about 1e-6.
TOLERANCE = 1e-4
PARTIAL = ".export.partial"
# The graph comes last, and so vouches for the others.
FILES = DATA_FILE, DESCRIPTION_FILE, GRAPH_FILE


@dataclass(frozen=True)
class Sample:
    source: str
    feeds: dict[str, NDArray]
    # [rows, labels]
    expected: NDArray[np.float64]
    truth: Truth | None = None


def export(settings: ExportSettings, terminal: Terminal | None = None) -> UPath:
    """Gives the graph's path."""
    folder, output, terminal = model_folder(settings.model), locate(settings.output), terminal or Terminal()
    manifest = ModelManifest.of(folder)
    planned = fingerprint(read_json(folder / MANIFEST), settings.onnx.model_dump())
    with _staging(output) as staging, remedied_by(REMEDY), on_this_machine(folder) as local:
        _require_replaceable(output, planned, settings.overwrite)
        terminal.say(f"Exporting {shown(folder)} ...")
        model = Model(local)
        graph = ModelGraph(local, model.encoder, settings.onnx.keys)
        samples = [_sample("made-up rows", graph, model, made_up_rows(graph))]
        try:
            block, targets = _real_rows(settings.input or manifest.sample_file, model, manifest)
        except UserError as error:
            if settings.input:
                raise
            terminal.say(f"There are no real rows to check on, unless `input` names some: {error}")
        else:
            with blaming_cells(block.spans):
                rows = block.read_by(model.encoder.cell_format)[:CHECKED_ROWS]
                samples.append(_sample(block.spans[0].path, graph, model, rows, targets))
        check = _write_checked(graph, staging, samples, settings, terminal)
        Description(
            fingerprint=planned,
            inputs=graph.ports,
            outputs=graph.outputs,
            tables=settings.onnx.tables,
            sizes=file_sizes(UPath(staging)),
            check=check,
        ).write(UPath(staging, DESCRIPTION_FILE))
        _publish(staging, output)
    ports = [
        [name, port.type, "[" + ", ".join(map(str, port.shape)) + "]", port.takes] for name, port in graph.ports.items()
    ]
    terminal.table(("input", "type", "shape", "takes"), ports)
    terminal.say(f"onnx  {shown(output / GRAPH_FILE)}")
    return output / GRAPH_FILE


@contextmanager
def _staging(output: UPath) -> Iterator[Path]:
    """On this machine, where the graph can be run."""
    with ExitStack() as stack:
        try:
            make_folder(output)
            stack.enter_context(locked(output))
        except OSError as error:
            raise UserError(f"Cannot write to output={output}: {error}") from error
        make_folder(partial := stack.enter_context(scratch_folder(output / PARTIAL)))
        yield Path(partial.path if is_local(output) else stack.enter_context(temporary_folder()))


def _require_replaceable(output: UPath, planned: str, overwrite: bool) -> None:
    try:
        is_same = Description.read(output / DESCRIPTION_FILE).fingerprint == planned
    except FileNotFoundError, UserError:
        is_same = False
    for path in (output / name for name in FILES[1:]):
        if path.exists() and not (is_same or overwrite):
            raise UserError(f"{path} is of another model or export. Choose another output, or add overwrite=true.")


def _publish(staging: Path, output: UPath) -> None:
    if not is_local(output):
        copy_into(UPath(staging), output / PARTIAL)
    for name in reversed(FILES):
        remove(output / name)
    for name in (name for name in FILES if (output / PARTIAL / name).exists()):
        move_file(output / PARTIAL / name, output / name)


def _real_rows(location: str | None, model: Model, manifest: ModelManifest) -> tuple[Block, dict[str, str]]:
    """Some of the last file's; and its labels' and weights' columns, if it has them."""
    if location is None:
        raise UserError("The model is from a release that did not record its files.")
    text = TextFormat(**manifest.text_format, trusts_suffix=True, known=model.columns)
    files = with_rows(find_files(location, "input", text))[-1:]
    files[0].require(model.columns, "a feature of the model")
    targets = manifest.targets or dict(zip(["label"], text.labels, strict=False))
    targets = targets if set(targets.values()) <= set(files[0].columns) else {}
    names = list(dict.fromkeys([*model.columns, *targets.values()]))
    blocks = (block for part in split_into_parts(files)[-1:] for block in read_blocks(part, names))
    if not (block := next(blocks, None)):
        raise UserError(f"{files[0].path} has no rows.")
    return block, targets


def _sample(
    source: str, graph: ModelGraph, model: Model, rows: pa.Table, targets: Mapping[str, str] | None = None
) -> Sample:
    rows, truth = rows.filter(can_be_fed(graph, rows)), None
    if targets:
        named: Any = {role: targets.get(role) for role in ("weight", "trials", "group", "date")}
        labels = [name for role, name in targets.items() if role.startswith("label")]
        data = DataSettings.model_construct(
            label=labels, objective=[one.objective for one in model.task.labels], **named
        )
        # Rows to score need not have their labels yet.
        with suppress(CellError):
            truth = Targets.read(
                {name: Cells.read(name, rows[name], CellFormat()) for name in targets.values()}, data
            ).truth
    return Sample(source, feeds_of(graph, rows), np.column_stack(list(model.outputs(rows).values())), truth)


def _write_checked(
    graph: ModelGraph, folder: Path, samples: list[Sample], settings: ExportSettings, terminal: Terminal
) -> dict[str, Any]:
    """With exact tables first, since rounded ones would hide a fault."""
    graph.write(folder, "fp32")
    task = ModelManifest.of(graph.folder).task
    exact_bytes, sample = sum(file_sizes(UPath(folder)).values()), samples[-1]
    for one, scores in zip(samples, run_graph(folder / GRAPH_FILE, [one.feeds for one in samples]), strict=True):
        if not (differences := _differences(scores, one.expected, task)).max() <= TOLERANCE:
            raise _mismatch(one, differences)
    check = {"rows": len(scores), "source": sample.source, "largest_difference": differences.max()}
    terminal.say(
        f"On {len(scores):,} rows ({sample.source}), it differs from load_model by {differences.max():.1e} at most."
    )
    if (kind := settings.onnx.tables) == "fp32":
        return check
    graph.write(folder, kind)
    [rounded] = run_graph(folder / GRAPH_FILE, [sample.feeds])
    sizes = exact_bytes, sum(file_sizes(UPath(folder)).values())
    found = {
        name: {
            "bytes": size,
            "largest_difference": _differences(own, sample.expected, task).max(),
            **_metrics(own, sample.truth, task),
        }
        for name, size, own in zip(("fp32", kind), sizes, (scores, rounded), strict=True)
    }
    rows = [
        [
            name,
            f"{own['bytes'] / 1e6:,.2f}",
            f"{own['largest_difference']:.1e}",
            *(f"{own[key]:.5f}" for key in list(own)[2:]),
        ]
        for name, own in found.items()
    ]
    terminal.table(("tables", "MB", "largest difference", *list(found[kind])[2:]), rows)
    return check | {"by_tables": found}


def _differences(outputs: NDArray, expected: NDArray, task: Task) -> NDArray:
    """Of each row. An amount's is in units of its scale, and a large score's is relative."""
    scales = np.array([label.scale for label in task.labels])
    return (np.abs(outputs - expected) / np.maximum(scales, np.abs(expected))).max(axis=1)


def _metrics(outputs: NDArray, truth: Truth | None, task: Task) -> dict[str, float]:
    if truth is None:
        return {}
    bounded, is_binary = outputs.clip(1e-15, 1 - 1e-15), [label.objective == "binary" for label in task.labels]
    scores = np.where(is_binary, np.log(bounded / (1 - bounded)), outputs).reshape(truth.labels.shape)
    result = TaskMetrics(task).add(scores, truth).result()
    return {key: result[key] for key in task.shown(2) if key in result}


def _mismatch(sample: Sample, differences: NDArray) -> UserError:
    row = int(np.nan_to_num(differences, nan=np.inf).argmax())
    cells = str({name: array[row : row + 1].tolist()[0] for name, array in sample.feeds.items()})
    return UserError(
        f"Nothing is exported: on {sample.source}, the graph differs from load_model by {differences[row]:.1e} in "
        f"the row {cells[:1000]}. If an id there has another spelling or type than in training, list its column in "
        "onnx.keys."
    )
