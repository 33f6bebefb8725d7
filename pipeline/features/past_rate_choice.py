"""Which columns get past rates."""

from collections.abc import Collection, Mapping, Sequence

from pipeline.features.inference import InferredColumn
from pipeline.settings.data import cross_name

# A column of fewer ids has rows enough for its embeddings to learn each one's rate.
MANY_IDS = 64
# For the first label, and for each other.
MAX_COLUMNS, LATER_LABELS_COLUMNS = 8, 3


def choose_rates(
    inferred: Mapping[str, InferredColumn], derived: Collection[str], labels: int
) -> list[tuple[Sequence[str], int]]:
    """Columns, each with the place of a label."""
    chosen = _choose_columns(inferred, derived)
    best = [names for names in chosen if len(names) == 1][:LATER_LABELS_COLUMNS]
    return [*((names, 0) for names in chosen), *((names, place) for place in range(1, labels) for names in best)]


def _choose_columns(inferred: Mapping[str, InferredColumn], derived: Collection[str]) -> list[Sequence[str]]:
    """The columns of many ids that say most about the label; and each of them within the best column of few.

    The second kind tells a user who clicks often from one who is often shown the best place.
    """
    ranked = sorted((name for name, column in inferred.items() if column.ids), key=lambda name: -inferred[name].signal)
    large = [name for name in ranked if inferred[name].ids > MANY_IDS][:MAX_COLUMNS]
    contexts = [name for name in ranked if inferred[name].ids <= MANY_IDS and name not in derived][:1]
    crosses = [[name, context] for name in large if name not in derived for context in contexts]
    return [*([name] for name in large), *(names for names in crosses if cross_name(names) not in inferred)]
