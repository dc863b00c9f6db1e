"""A fit in a user's process depends on none of its global settings, and changes none."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch

from tabtransformer import TabTransformerClassifier, load_model
from tests.support import customers

ROWS = customers(80)
X, y = ROWS.drop("churned"), ROWS["churned"]


def scores(seed=0, head="gp"):
    classifier = TabTransformerClassifier(
        head=head, random_state=seed, pretrain_steps=2, max_epochs=2
    )
    return classifier.fit(X, y, unlabeled=X).predict_proba(X)


@contextmanager
def setting(read, write, value):
    old = read()
    write(value)
    try:
        yield
        assert read() == value
    finally:
        write(old)


@pytest.fixture(scope="module")
def expected():
    return scores()


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: np.errstate(all="raise"),
        lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
        lambda: setting(torch.get_num_threads, torch.set_num_threads, 3),
        lambda: setting(
            torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
        ),
    ],
    ids=range(8),
)
def test_a_setting_changes_no_score(expected, context):
    with context():
        found = scores()
    assert (found == expected).all()


def test_fits_side_by_side_follow_their_seeds():
    jobs = [(seed, head) for seed in range(2) for head in ("gp", "mlp")]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda job: scores(*job), jobs))
    assert np.array_equal(found, [scores(*job) for job in jobs])


def test_the_global_generators_are_left_alone(tmp_path):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()

    before = states()
    TabTransformerClassifier(head="mlp", max_epochs=1).fit(X, y).model_.save(tmp_path)
    load_model(tmp_path).predict(X)
    assert states() == before


def test_every_column_that_is_left_out_gets_a_warning(backbone):
    rows = X.with_columns(same=1, tags=b"x", secret=2)
    with pytest.warns(UserWarning, match=r"'same' \(constant\); 'tags' \(nested or binary.*\)\.$"):
        TabTransformerClassifier(head="linear", ignore=["secret"]).fit(rows, y)
    with pytest.warns(UserWarning, match=r"'secret' \(not in the backbone\)"):
        TabTransformerClassifier(backbone, head="linear").fit(rows, y)


def test_a_word_among_numbers_gets_a_warning():
    rows = pd.DataFrame({"plan": X["plan"], "spend": ["unknown", *map(str, range(79))]})
    with pytest.warns(UserWarning, match="'spend' holds 'unknown', which is no plain number"):
        TabTransformerClassifier(head="linear").fit(rows, y)


def test_roles_take_numbers_as_names_and_labels_keep_their_spaces():
    rows, labels = X.to_pandas().set_axis(range(5), axis=1), " " + y.to_pandas()
    fitted = TabTransformerClassifier(head="linear", categorical=[4], ignore=[0]).fit(rows, labels)
    roles = {feature.name: feature.role for feature in fitted.model_.vocabulary.features}
    assert (roles["4"], "0" in roles) == ("categorical", False)
    assert set(fitted.predict(rows)) == set(labels)
