import random

import pyarrow as pa
import pytest

from pipeline.features.inputs import INT64_TEXT
from pipeline.readers import spelling, times, values, vectors

PATTERNS = [
    *(values.INTEGER, values.EXPONENT, values.NUMBER, values.DAMAGED_NUMBER, INT64_TEXT),
    *(spelling._HAS_VARIANTS, times.SERIAL_DATE, times.LOCAL_DATE, vectors.VECTOR_TEXT),
]
WHOLE = ["42", "-7.0", "1.5E7", "inf", "45000.5", "2026-03-07 14:00:05", "3/7/2026", "[0.1, 0.2, 0.3, 0.4]", "1,5"]
PIECES = ["", "\n", "\v", " ", "0", ".", "e", "$", "\N{ARABIC-INDIC DIGIT ONE}", "\N{LATIN SMALL LETTER DOTLESS I}"]


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_few_values_match_as_they_do_among_many(pattern):
    """Python matches the few, and Arrow the many. A difference would give one id two keys."""
    draws, cells = random.Random(0), [None]
    for whole in WHOLE * 200:
        place = draws.randrange(len(whole) + 1)
        cells.append(whole[:place] + draws.choice(PIECES) + whole[place + draws.randrange(2) :])
    many = values.matching(pa.array(cells), pattern).tolist()
    assert any(many)
    assert many == [values.matching(pa.array([cell], pa.string()), pattern).item() for cell in cells]


def test_python_never_backtracks_through_a_long_cell(monkeypatch):
    monkeypatch.setattr(values, "_python_search", lambda _: pytest.fail)
    assert values.matching(pa.array(["1" * 100_000 + "x", "12"]), values.NUMBER).tolist() == [False, True]
