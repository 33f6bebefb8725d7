"""Fitting the combiner on the frozen towers' validation logits."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np
from numpy.typing import NDArray
from upath import UPath

from pipeline.errors import UserError
from pipeline.evaluation.combiner import Combiner, fit_cautious_combiner, fit_combiner
from pipeline.evaluation.metrics import sigmoid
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
    def blocks() -> Iterator[tuple[Mapping[str, NDArray], NDArray, NDArray]]:
        return (scored[:3] for scored in run.tower_logits(towers, "valid"))

    prepared = run.prepared.finished()
    is_large = len(towers) * prepared.rows("valid") > LOGITS_IN_MEMORY
    rows = blocks if is_large else list(blocks()).copy
    if prepared.can_validate and not prepared.catches_up:
        return fit_combiner(list(towers), rows)
    # Towers that have had few clicks to learn from predict too many, and the training rows tell the rate better.
    is_blind = not (prepared.can_validate or prepared.warm_start)
    return fit_cautious_combiner(
        list(towers), rows, sigmoid(np.array(prepared.logit_offset)).item() if is_blind else None
    )


def combine(run: Run, towers: dict[str, str], fingerprint: str) -> None:
    combiner = blend(run, run.tower_folders(towers))
    run.combiner.start_afresh(fingerprint)
    run.combiner.finish(Combined(towers=towers, combiner=combiner))
