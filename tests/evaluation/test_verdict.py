from types import SimpleNamespace

import pytest

from tabtransformer.evaluation.metrics import Difference, Estimate
from tabtransformer.report.verdict import contest, contests, hint_gains, pretraining


def result(error=0.01, positives=100, **leads):
    scores = {method: 0.8 - lead for method, lead in ({"pretrained": 0} | leads).items()}
    return SimpleNamespace(  # as much of a BudgetResult as a verdict reads
        labels=50,
        task="binary",
        single_column="old_score",
        trials={method: [{}] for method in scores},
        independent_rows=positives,
        leads={method: Difference(lead, error, 1000) for method, lead in leads.items()},
        intervals={m: {"auc": Estimate(s, s - 0.03, s + 0.03)} for m, s in scores.items()},
    )


def test_it_names_the_best_baseline_when_one_wins():
    verdict = contest(result(linear=-0.05, mlp=0.1))
    assert (verdict.good, verdict.text) == (
        False,
        "At 50 labels a baseline wins: AUC 0.80 against 0.85 for Logistic regression. The model's "
        "lead is -0.050, with a 90% interval of -0.066 to -0.034.",
    )


def test_a_single_column_that_wins_is_named_and_the_model_without_hints_is_no_rival():
    scores = result(linear=0.05, single_column=-0.05, no_hints=-0.1)
    assert "a baseline wins: AUC 0.80 against 0.85" in contest(scores).text
    assert "for the best single column, 'old_score'." in contest(scores).text
    assert "the hints did harm" in hint_gains([scores])[0].text


@pytest.mark.parametrize(
    ("scores", "words", "good"),
    [
        (result(linear=0.05, mlp=0.1), "the pretrained model wins", True),
        (result(linear=0.015, mlp=0.1), "too few labels to tell", None),
        (result(linear=0.2, positives=6), "too few labels to tell", None),
        (result(linear=-0.2, positives=6), "too few labels to tell", None),
        (result(linear=0.001, error=0.002), "about level", None),
    ],
)
def test_a_winner_needs_a_sure_lead_over_every_baseline(scores, words, good):
    verdict = contest(scores)
    assert (words in verdict.text, verdict.good) == (True, good)


def test_more_budgets_are_more_chances_for_luck():
    narrow = result(linear=0.021)
    assert [each.good for each in contests([narrow])] == [True]
    assert [each.good for each in contests([narrow] * 4)] == [None] * 4


def test_an_open_verdict_says_so_where_the_interval_alone_would_settle_it():
    leads = (0.05, 0.018, 0.01, -0.018)
    verdicts = [contest(result(linear=lead)).text for lead in leads]
    assert ["needs more evidence" in text for text in verdicts] == [False, True, False, True]


def test_pretraining_is_judged_alike_and_is_no_baseline():
    results = [result(untrained=lead) for lead in (0.05, 0.01, -0.05)]
    assert [each.good for each in pretraining(results)] == [True, None, False]
    assert contests(results) == []
