"""How a shift is put into words, also for a column kind that drift knows nothing about."""

from dataclasses import dataclass

import numpy as np
import pytest

from tabtransformer.errors import UserError
from tabtransformer.features.drift import Unseen, differences
from tabtransformer.features.kinds.base import Feature
from tabtransformer.features.kinds.categorical import Categorical
from tabtransformer.features.kinds.numeric import Numeric
from tabtransformer.features.vocabulary import Vocabulary


@dataclass(frozen=True)
class Bare(Feature):
    """It defines only what every kind must."""

    role = "bare"
    id_counts = np.array([0, 0, 500, 500])
    encode = spec = None


PLANS = Categorical("x", "", 2, 0, 0, ["basic", "pro"], [500, 500])
MANY = Categorical("x", "", 200, 0, 0, list(map(str, range(200))), [5] * 200)


@pytest.mark.parametrize(
    ("feature", "counts", "words"),
    [
        (PLANS, [0, 0, 490, 510], None),
        (PLANS, [0, 100, 0, 900], "'x' is 'basic' in 0% of them, against 50%"),
        (PLANS, [0, 600, 200, 200], "'x' is rare or unseen in 60% of them, against 0%"),
        (MANY, [400, 0, *[3] * 200], "'x' is missing in 40% of them, against 0%"),
        (
            MANY,
            [0, 0, *[50] * 20, *[0] * 180],
            "'x' is '0' in 5% of them, against 0%, and 90% of them would have to change",
        ),
        (
            Numeric("x", "", 0, [1.0], [500, 500], typical=[0.0, 2.0]),
            [0, 0, 100, 900],
            "'x' tends to be higher: it is over 1 in 90% of them, against 50%, such as 2",
        ),
        (Bare("x", ""), [0, 100, 0, 900], "'x' has one value in 0% of them, against 50%"),
    ],
)
def test_a_shift_is_described(feature, counts, words):
    found = differences(Vocabulary(1000, [feature], {}), np.array(counts), Unseen())
    assert found.get("x") == words


def test_a_kind_with_no_export_is_refused_by_name():
    with pytest.raises(UserError, match="The bare column 'x' cannot be exported"):
        Bare("x", "").exported()
