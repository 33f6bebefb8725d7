"""Clicks: as 0 and 1, as rates, or as counts out of some trials."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation.combiner import Combiner, fit_cautious_combiner, fit_combiner
from pipeline.evaluation.metrics import Metrics, paired_gaps, sigmoid
from pipeline.evaluation.truth import Gap, PairedBlocks, TowerBlocks
from pipeline.models.labels import Label
from pipeline.objectives.base import BlendContext, Objective, threshold_and_span
from pipeline.readers.cells import Cells


class Binary(Objective):
    output, loss = "probability", "logloss"
    shown = {"auc": "AUC", "logloss": "logloss", "normalized_entropy": "NE", "calibration": "calibration"}
    goal, skill, chance = "auc", "auc", 0.5

    def read(self, cells: Cells, has_trials: bool) -> NDArray[np.float64]:
        numbers = cells.labels("labels are 0/1, -1/1, true/false, yes/no or rates from 0 to 1.")
        if has_trials:
            cells.refuse(numbers < 0, "holds {}; with data.trials, labels count clicks.")
        else:
            cells.refuse(
                (numbers > 1) | ((numbers < 0) & (numbers != -1)),
                "holds {}; labels are 0/1, -1/1, true/false, yes/no or rates from 0 to 1. For amounts, give "
                "objective=regression; for grades, objective=ranking; for counts of clicks, data.trials.",
            )
        return numbers

    def fitted(self, values: NDArray, counts: NDArray) -> Label:
        if np.isin(values, (0, 1)).all():
            return self.label
        return replace(self.label, threshold=threshold_and_span(values, counts)["threshold"])

    def offset(self, mean: float) -> float:
        return math.log(mean / (1 - mean))

    def metrics(self) -> Metrics:
        return Metrics()

    def gaps(self, blocks: PairedBlocks) -> list[Gap]:
        return paired_gaps(blocks)

    def blend(self, towers: Sequence[str], blocks: TowerBlocks, context: BlendContext) -> Combiner:
        def rows() -> Iterator[tuple[Mapping[str, NDArray], NDArray, NDArray]]:
            return ((logits, truth.labels, truth.amounts) for logits, truth in blocks())

        if context.is_enough and not context.towers_go_on:
            return fit_combiner(towers, rows)
        # Towers that have had few clicks to learn from predict too many, and the training rows tell the rate better.
        is_blind = not (context.is_enough or context.is_warm)
        return fit_cautious_combiner(towers, rows, sigmoid(np.array(context.offset)).item() if is_blind else None)

    def predictions(self, scores: NDArray) -> NDArray[np.float64]:
        return sigmoid(scores)
