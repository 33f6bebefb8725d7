"""Any label as if it were a click, since features are chosen and counted by clicks."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pipeline.dataset.staging import StagedBlock
from pipeline.evaluation.truth import Truth, of_label
from pipeline.features.histograms import by_label, scrambled
from pipeline.models.labels import Label
from pipeline.settings.data import DataSettings


def classes_of(truth: Truth, labels: Sequence[Label]) -> NDArray[np.int8]:
    """[labels, rows]. A null is no click."""
    return np.array([of_label(truth.labels, place) > label.threshold for place, label in enumerate(labels)], np.int8)


def fingerprints_of(truth: Truth) -> NDArray:
    """The first label if it is 0 or 1, and otherwise one of those by its hash."""
    labels = np.ascontiguousarray(of_label(truth.labels, 0))
    return np.where((labels == 0) | (labels == 1), labels, scrambled(labels.view(np.uint64)) >> 63)


def past_amounts(block: StagedBlock, labels: Sequence[Label], place: int, data: DataSettings) -> NDArray[np.float64]:
    """[rows, 2]: what each adds to its ids' non-clicks and clicks. An amount is a rate within the label's span."""
    (low, high), truth = labels[place].span, block.targets(data.model_copy(update={"date": None})).truth
    return np.nan_to_num(by_label(((of_label(truth.labels, place) - low) / (high - low)).clip(0, 1), truth.trials))
