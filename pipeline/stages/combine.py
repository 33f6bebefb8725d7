"""Fitting the combiner on the frozen towers' validation logits."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from pipeline.errors import UserError
from pipeline.evaluation.combiner import Combiner
from pipeline.evaluation.truth import Truth, of_label
from pipeline.objectives.base import BlendContext
from pipeline.run.folder import Combined, Run

# More than these are read again for each of the fit's passes.
LOGITS_IN_MEMORY = 2**24


def trained_towers(run: Run, names: Iterable[str]) -> dict[str, str]:
    """The towers' fingerprints. Refuses any that is unfinished, or was trained on other data."""
    prepared, fingerprints = run.prepared.whole(), {}
    for name in names:
        manifest = run.tower(name).whole()
        if manifest.prepared != prepared.fingerprint:
            raise UserError(f"The data was prepared again after {name} was trained. Run `afnplus train` first.")
        fingerprints[name] = manifest.fingerprint
    return fingerprints


def blend(run: Run, towers: Mapping[str, UPath]) -> Combiner:
    prepared, blocks = run.prepared.finished(), partial(run.tower_logits, towers, "valid")
    is_large = len(towers) * len(prepared.labels) * prepared.rows("valid") > LOGITS_IN_MEMORY
    rows, parts = blocks if is_large else list(blocks()).copy, []

    def own_rows(place: int) -> Iterator[tuple[Mapping[str, NDArray], Truth]]:
        for logits, truth in rows():
            known, own = truth.of_label(place)
            yield {name: of_label(scores, place)[known] for name, scores in logits.items()}, own

    for place, objective in enumerate(prepared.task.objectives):
        context = BlendContext(
            prepared.rows("train"),
            prepared.splits["train"].get("means", [0])[place],
            np.ravel(prepared.logit_offset)[place],
            prepared.has_enough_to_validate[place],
            prepared.catches_up,
            prepared.warm_start is not None,
        )
        parts.append(objective.blend(list(towers), partial(own_rows, place), context))
    return Combiner.joined(parts)


def combine(run: Run, towers: dict[str, str], fingerprint: str) -> None:
    combiner = blend(run, run.tower_folders(towers))
    run.combiner.start_afresh(fingerprint)
    run.combiner.finish(Combined(towers=towers, combiner=combiner))
