"""Amounts, such as watch time or revenue."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation.combiner import Combiner
from pipeline.evaluation.regression import RegressionMetrics, fit_blend, paired_gaps, predictions
from pipeline.evaluation.truth import Gap, PairedBlocks, TowerBlocks
from pipeline.models.labels import Label
from pipeline.objectives.base import BlendContext, Objective, threshold_and_span
from pipeline.readers.cells import Cells

# The standard errors take a fourth power.
MAX_AMOUNT = 1e30


class Regression(Objective):
    output, loss = "prediction", "squared_error"
    shown = {"rmse": "RMSE", "mae": "MAE", "r2": "R2", "calibration": "calibration"}
    goal, skill, chance = "r2", "correlation", 0

    def read(self, cells: Cells, has_trials: bool) -> NDArray[np.float64]:
        numbers, is_text = cells.numbers_and_text()
        cells.refuse(is_text, "holds {}; objective=regression needs numbers. For yes and no, give objective=binary.")
        cells.refuse(np.abs(numbers) > MAX_AMOUNT, f"holds {{}}; labels lie within {MAX_AMOUNT:g} of zero.")
        return numbers

    def fitted(self, values: NDArray, counts: NDArray) -> Label:
        deviation = np.sqrt(np.average(np.square(values - np.average(values, weights=counts)), weights=counts))
        floor = 0.0 if values[0] >= 0 else None
        return replace(self.label, scale=float(deviation / 2 or 1), floor=floor, **threshold_and_span(values, counts))

    def offset(self, mean: float) -> float:
        return mean

    def as_click_rate(self, mean: float) -> float:
        return 0.5

    def metrics(self) -> RegressionMetrics:
        return RegressionMetrics(self.label)

    def gaps(self, blocks: PairedBlocks) -> list[Gap]:
        return paired_gaps(blocks, self.label)

    def blend(self, towers: Sequence[str], blocks: TowerBlocks, context: BlendContext) -> Combiner:
        return fit_blend(towers, blocks, self.label, context.training_mean, context.training_rows)

    def predictions(self, scores: NDArray) -> NDArray[np.float64]:
        return predictions(scores, self.label)
