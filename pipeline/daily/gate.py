"""Whether a candidate is no worse than the live model, on rows that both have scored."""

from dataclasses import dataclass
from typing import Literal

from pipeline.evaluation.ranking import NDCG
from pipeline.evaluation.truth import PairedBlocks
from pipeline.objectives.task import Task
from pipeline.settings.daily import GateSettings


@dataclass(frozen=True)
class Comparison:
    metric: str
    candidate: float
    live: float
    # By how much the candidate is worse, and may be.
    worse_by: float
    allowed: float
    passes: bool


@dataclass(frozen=True)
class Decision:
    outcome: Literal["passed", "rejected", "not compared"]
    # The version that was live.
    against: str | None
    comparisons: list[Comparison]
    beats_a_constant: bool = True


def compare(blocks: PairedBlocks, task: Task, gate: GateSettings) -> list[Comparison]:
    """Each tolerance is a fixed part, and a number of standard errors of the paired difference."""
    comparisons = []
    for place, prefix in enumerate(task.prefixes):
        for metric, candidate, live, worse_by, error in task.gaps(blocks, place):
            fixed = {"auc": gate.auc, NDCG: gate.ndcg, "calibration": gate.calibration}
            fixed |= {"logloss": gate.logloss * live, "rmse": gate.rmse * live}
            if metric in fixed:
                allowed = fixed[metric] + gate.standard_errors * error
                comparisons.append(
                    Comparison(prefix + metric, candidate, live, worse_by, allowed, bool(worse_by <= allowed))
                )
    return comparisons
