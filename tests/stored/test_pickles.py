"""What users `joblib.dump`: that of earlier releases, and today's."""

import json
import pickle
import pickletools
import re
from pathlib import Path

import joblib
import numpy as np
import polars as pl
import pytest
from sklearn.base import clone

from tabtransformer import load_model
from tests.stored.write_pickles import inputs_of, scores_of

PICKLES = sorted(Path(__file__).parent.glob("*/pickles/*.joblib.xz"))


@pytest.fixture(params=PICKLES, ids=lambda path: f"{path.parts[-3]}-{path.name}")
def stored(request):
    """The object, rows for it, and the scores that it gave when it was pickled."""
    path = request.param
    name, rows = path.name.partition(".")[0], pl.read_parquet(path.parents[1] / "rows.parquet")
    scores = json.loads(path.with_name("scores.json").read_text())[name]
    return joblib.load(path), inputs_of(name, rows), scores


def test_it_gives_the_scores_that_it_gave(stored):
    scorer, rows, expected = stored
    scores = scores_of(scorer, rows).reshape(8, -1)[:, :12]
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_it_can_be_pickled_again_and_then_names_no_inner_class(stored):
    scorer, rows, _ = stored
    content = pickle.dumps(scorer)
    again = pickle.loads(content)
    assert (scores_of(again, rows) == scores_of(scorer, rows)).all()
    assert repr(again) == repr(scorer)
    texts = {text for _, text, _ in pickletools.genops(content) if isinstance(text, str)}
    assert {text for text in texts if re.match(r"(tabtransformer|torch)\b", text)} <= {
        "tabtransformer.finetuning.estimators",
        "tabtransformer.scoring.backbone",
        "tabtransformer.scoring.model",
    }


@pytest.mark.parametrize(
    "folder", sorted({path.parent for path in PICKLES}), ids=lambda f: f.parts[-2]
)
def test_it_is_still_whole(folder, tmp_path):
    rows = pl.read_parquet(folder.with_name("rows.parquet"))
    classifier = joblib.load(folder / "classifier.joblib.xz")
    assert classifier.backbone is classifier.backbone_
    expected = classifier.predict_proba(rows)
    refitted = clone(classifier).fit(rows, ["a", "b"] * 4)
    assert refitted.classes_.tolist() == classifier.classes_.tolist() == ["a", "b"]
    classifier.model_.save(tmp_path)
    assert (load_model(tmp_path).predict_proba(rows) == expected).all()

    old = joblib.load(folder / "backbone.joblib.xz")
    for backbone in (old, pickle.loads(pickle.dumps(old))):
        assert backbone.source == "models:/churn-backbone/1"
        assert backbone.objectives
        assert backbone.transform(rows).columns[0] == "embedding_0"  # it was set to give frames
