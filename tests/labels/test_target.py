import numpy as np
import pytest

from tabtransformer.data.values import as_series
from tabtransformer.errors import UserError
from tabtransformer.labels.target import Target


@pytest.mark.parametrize(
    ("labels", "positive", "classes", "index"),
    [
        (["b", "a", "b", " b", "", None], None, ["a", "b"], 1),
        (["a"] * 5 + ["b"] * 25, None, ["a", "b"], 0),
        (["a"] * 4800 + ["b"] * 5200, None, ["a", "b"], 1),
        (["Yes"] * 25 + ["no"] * 5, None, ["Yes", "no"], 0),
        ([1] * 25 + [0] * 5, None, [0, 1], 1),
        ([10, 9, 10, 9], None, [9, 10], 1),
        ([True, False, False], "False", [False, True], 0),
        ([0.0, 1.0, 1.0], "1", [0.0, 1.0], 1),
        (list("abc"), None, list("abc"), None),
    ],
)
def test_classes_keep_their_own_values(labels, positive, classes, index):
    target = Target.infer(as_series(labels), "y", positive)
    assert (repr(target.classes), target.positive) == (repr(classes), index)


@pytest.mark.parametrize(
    ("labels", "given", "task"),
    [
        ([0.0, 1.0, float("nan")], None, "binary"),
        (list(range(20)), None, "multiclass"),
        (list(range(21)), None, "regression"),
        (list(range(21)), "multiclass", "multiclass"),
        ([1, 2, 3], "regression", "regression"),
        ([0.5, 1.5], None, "regression"),
        (["0.5", " 1.5", ""], None, "regression"),
    ],
)
def test_the_task_follows_the_values_unless_it_is_given(labels, given, task):
    assert Target.infer(as_series(labels), "y", task=given).task == task


def test_another_file_may_store_the_label_in_another_type():
    target = Target.infer(as_series([0, 1]), "y")
    has_label, numbers = target.encode(as_series([1.0, None, 0.0]), "test")
    assert (has_label.tolist(), numbers.tolist()) == ([True, False, True], [1, 0])
    with pytest.raises(UserError, match="In test, 'y' holds '2'"):
        target.encode(as_series([2]), "test")


@pytest.mark.parametrize(
    ("labels", "positive", "message"),
    [
        (["a", "a", None], None, "only the class 'a'"),
        ([0.5, 0.5, None], None, "at least two different values"),
        ([0.5, 1.5, float("inf")], None, "infinite"),
        ([0.5, 1.5], "0.5", "has no positive class"),
        ([f"c{number}" for number in range(500)], None, "500 distinct values"),
        (["a", "b"], "A", "classes 'a', 'b'"),
    ],
)
def test_unusable_labels(labels, positive, message):
    with pytest.raises(UserError, match=message):
        Target.infer(as_series(labels), "y", positive)


def test_the_warning_of_a_repeated_wild_label_allows_for_copies():
    remark = Target("y", [], None).remark_on(np.r_[np.arange(40.0), 1e6, 1e6], "a.csv")
    assert "Unless they are merged as copies of one row" in remark
