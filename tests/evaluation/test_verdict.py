from types import SimpleNamespace

import pytest

from tabtransformer.evaluation.report.verdict import contest, verdicts


def result(labels, metric="auc", **values):
    return SimpleNamespace(  # as much of a BudgetResult as a verdict reads
        labels=labels,
        cross_validated=False,
        trials={method: [{metric: v} for v in each] for method, each in values.items()},
        scores={method: {metric: sum(each) / len(each)} for method, each in values.items()},
    )


def test_it_names_the_best_baseline_when_one_wins():
    scores = result(50, pretrained=[0.8, 0.78, 0.82], linear=[0.9, 0.8, 0.85], mlp=[0.81] * 3)
    verdict = contest(scores, "binary")
    assert (verdict.good, verdict.text) == (
        False,
        "At 50 labels a baseline wins: Logistic regression, with AUC 0.8500 against 0.8000, "
        "ahead on 3 of 3 draws.",
    )


@pytest.mark.parametrize(
    ("linear", "leader", "good"),
    [(0.75, "the pretrained model", None), (0.85, "a baseline", False)],
)
def test_nobody_wins_when_the_draws_disagree(linear, leader, good):
    verdict = contest(result(50, pretrained=[0.8, 0.7, 0.9], linear=[linear] * 3), "binary")
    assert verdict.text.startswith(f"At 50 labels {leader} leads on average")
    assert verdict.text.endswith("ahead on 2 of 3 draws.")
    assert verdict.good is good


@pytest.mark.parametrize(("ours", "good"), [(1.0, True), (2.0, None), (3.0, False)])
def test_a_lower_error_is_the_better_one(ours, good):
    scores = result(50, "rmse", pretrained=[ours], linear=[2.0], untrained=[2.0])
    assert contest(scores, "regression").good is good
    assert verdicts([scores], "regression")["Did pretraining pay?"][0].good is good


def test_more_labels_are_priced_per_doubling():
    answers = verdicts([result(50, pretrained=[0.7]), result(200, pretrained=[0.8])], "binary")
    assert list(answers) == ["What would more labels buy?"]
    assert "doubling gained about 0.0500" in answers["What would more labels buy?"][-1].text
