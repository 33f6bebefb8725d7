"""The order of the rows within a group."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation.combiner import Combiner
from pipeline.evaluation.ranking import NDCG, RankingMetrics, fit_blend, paired_gaps
from pipeline.evaluation.truth import Gap, PairedBlocks, TowerBlocks
from pipeline.models.labels import Label
from pipeline.objectives.base import BlendContext, Objective, threshold_and_span
from pipeline.readers.cells import Cells

# A grade's gain is 2 ** grade - 1.
MAX_GRADE = 30


class Ranking(Objective):
    output, loss = "score", "listwise"
    shown = {NDCG: "NDCG@10", "mrr": "MRR", "group_auc": "group AUC"}
    goal, skill, chance = NDCG, "group_auc", 0.5

    def read(self, cells: Cells, has_trials: bool) -> NDArray[np.float64]:
        grades = f"objective=ranking needs grades from 0 to {MAX_GRADE}."
        numbers = cells.labels(grades)
        cells.refuse(numbers == -1, f"holds {{}}; {grades} For -1/1, give objective=binary.")
        cells.refuse(
            (numbers < 0) | (numbers > MAX_GRADE), f"holds {{}}; {grades} For amounts, give objective=regression."
        )
        return numbers

    def fitted(self, values: NDArray, counts: NDArray) -> Label:
        return replace(self.label, **threshold_and_span(values, counts))

    def offset(self, mean: float) -> float:
        return 0.0

    def as_click_rate(self, mean: float) -> float:
        return min(mean / self.label.span[1], 0.5)

    def metrics(self) -> RankingMetrics:
        return RankingMetrics()

    def gaps(self, blocks: PairedBlocks) -> list[Gap]:
        return paired_gaps(blocks)

    def blend(self, towers: Sequence[str], blocks: TowerBlocks, context: BlendContext) -> Combiner:
        return fit_blend(towers, blocks)
