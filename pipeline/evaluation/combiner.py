"""The blend of frozen towers: logit = sum of weight * tower's logit, plus a bias."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.evaluation.metrics import sigmoid

# One pass over the rows: each tower's logits by name, the labels and the weights, a block at a time.
type LogitBlocks = Callable[[], Iterable[tuple[Mapping[str, NDArray], NDArray, NDArray]]]

# A pull towards the plain mean, worth about one row. It keeps the fit finite and unique
# when towers agree perfectly or separate a small validation set.
PRIOR_STRENGTH = 1.0
# For towers that go on to learn more, or for very few clicks. It lets a weight stray about 0.2 on its own.
CAUTIOUS_STRENGTH = 30.0
MAX_PASSES = 60


@dataclass(frozen=True)
class Combiner:
    # With several labels, each number is a list of one for each.
    weights: dict[str, float | list[float]]
    bias: float | list[float]

    def logits(self, towers: Mapping[str, NDArray]) -> NDArray[np.float64]:
        weighted = [towers[name].astype(np.float64) * weight for name, weight in self.weights.items()]
        return np.sum(weighted, axis=0) + self.bias

    @classmethod
    def joined(cls, parts: Sequence[Combiner]) -> Combiner:
        """Of one for each label."""
        weights: Any = {name: [part.weights[name] for part in parts] for name in parts[0].weights}
        return parts[0] if len(parts) == 1 else cls(weights, np.ravel([part.bias for part in parts]).tolist())

    def of_label(self, place: int) -> tuple[dict[str, float], float]:
        return {name: np.ravel(own)[place] for name, own in self.weights.items()}, np.ravel(self.bias)[place]


def fit_combiner(towers: Sequence[str], blocks: LogitBlocks) -> Combiner:
    return _fit(towers, blocks, np.full(len(towers) + 1, PRIOR_STRENGTH))


def fit_cautious_combiner(towers: Sequence[str], blocks: LogitBlocks, click_rate: float | None = None) -> Combiner:
    """It predicts `click_rate` on average, or else keeps the towers' own number of clicks.

    A bias for what they miss on these rows would count twice once they have learned the rows, or would be noise.
    """
    weights = _fit(towers, blocks, np.append(np.full(len(towers), CAUTIOUS_STRENGTH), 1e-6))

    def blended() -> Iterator[tuple[Mapping[str, NDArray], NDArray, NDArray]]:
        for logits, _, rows in blocks():
            own = np.mean([sigmoid(logits[name]) for name in towers], axis=0)
            yield {"blend": weights.logits(logits)}, own if click_rate is None else np.full_like(own, click_rate), rows

    return replace(weights, bias=np.add(weights.bias, _fit(["blend"], blended, np.array([1e12, 1e-6])).bias).item())


def _fit(towers: Sequence[str], blocks: LogitBlocks, strengths: NDArray) -> Combiner:
    """Minimises logloss by Newton's method, halving any step that overshoots. A label may be a probability."""
    prior = np.append(np.full(len(towers), 1 / len(towers)), 0.0)

    def objective(point: NDArray) -> tuple[float, NDArray, NDArray]:
        gradient, hessian = strengths * (point - prior), np.diag(strengths)
        loss = float(gradient @ (point - prior)) / 2
        for logits, labels, weights in blocks():
            inputs = np.column_stack([*(logits[name] for name in towers), np.ones(len(labels))])
            blended = inputs @ point
            predicted = sigmoid(blended)
            loss += float(weights @ (np.logaddexp(0, blended) - labels * blended))
            gradient += weights * (predicted - labels) @ inputs
            hessian += (inputs.T * (weights * predicted * (1 - predicted))) @ inputs
        return loss, gradient, hessian

    best, best_loss, step = prior, np.inf, np.zeros_like(prior)
    for _ in range(MAX_PASSES):
        loss, gradient, hessian = objective(best + step)
        if loss < best_loss:
            best, best_loss, step = best + step, loss, -np.linalg.solve(hessian, gradient)
        else:
            step = step / 2
        if np.abs(step).max() < 1e-6:
            break
    return Combiner(dict(zip(towers, best[:-1].tolist(), strict=True)), float(best[-1]))
