"""Models that learn from text, and from columns that their backbone never saw."""

import pickle
import runpy

import numpy as np
import polars as pl
import pytest
import torch
from sklearn.metrics import roc_auc_score

from tabtransformer import TabTransformerClassifier, load_model
from tabtransformer.backbone.objectives import PretrainingModel
from tabtransformer.errors import UserError
from tabtransformer.features.encoding import frame_ids
from tabtransformer.pipeline.config import Pipeline
from tabtransformer.pipeline.pretrain.stage import first_weights
from tabtransformer.pipeline.vocabulary import Growth
from tabtransformer.scoring.backbone import Backbone
from tabtransformer.scoring.export import export
from tests.support import customers, python, remarks, scan_files, vocabulary_of, write_shards

TRAIN, TEST = remarks(60, seed=1), remarks(300, seed=2)


def auc(model, label="angry", rows=TEST):
    return roc_auc_score(rows[label], model.predict_proba(rows)[:, 1])


def test_text_is_pretrained_on_learned_from_and_exported(tmp_path):
    fitted = TabTransformerClassifier(pretrain_steps=20, ignore=["churned"])
    model = fitted.fit(TRAIN, TRAIN["angry"], unlabeled=remarks(500)).model_
    assert auc(model) > 0.98
    assert fitted.backbone_.width == 2 * 32 * (5 + 3)
    export(model, tmp_path)
    scores = runpy.run_path(tmp_path / "score.py")["score"](TEST.to_dicts())
    np.testing.assert_allclose(scores, model.predict_proba(TEST), atol=1e-4)


def test_useless_text_costs_little():
    rows, unlabeled = remarks(100, seed=3).drop("angry"), remarks(500)
    with_text, without = (
        TabTransformerClassifier(pretrain_steps=0, ignore=ignore).fit(
            rows, rows["churned"], None, unlabeled
        )
        for ignore in ([], ["remark"])
    )
    assert auc(with_text, "churned") > auc(without, "churned") - 0.02


@pytest.mark.parametrize("head", ["gp", "linear", "mlp"])
@pytest.mark.parametrize("role", ["text", "categorical", "numeric"])
def test_a_listed_column_that_the_backbone_lacks_goes_to_the_head(backbone, role, head, tmp_path):
    def with_clue(rows):
        noise = pl.Series(np.random.RandomState(0).rand(len(rows)))
        clues = {
            "text": rows["remark"],
            "categorical": rows["angry"].cast(str),
            "numeric": rows["angry"] + noise,
        }
        return rows.drop("remark", "churned").with_columns(clue=clues[role])

    train, test = with_clue(remarks(200, seed=1)), with_clue(TEST)
    settings = {"head": head, "learning_rate": 1e-3, "max_epochs": 30, role: ["clue"]}
    TabTransformerClassifier(backbone, **settings).fit(train, train["angry"]).model_.save(tmp_path)
    assert auc(load_model(tmp_path), rows=test) > 0.9
    is_unchanged = (load_model(tmp_path).backbone.embed(test) == backbone.embed(test)).all()
    assert is_unchanged == (head != "mlp"), "only the mlp head tunes the encoders"


def test_an_unlisted_one_stays_unused(backbone):
    with pytest.warns(UserWarning, match="'remark' .not in the backbone"):
        model = TabTransformerClassifier(backbone).fit(TRAIN, TRAIN["angry"]).model_
    assert "remark" not in model.vocabulary.columns


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_a_grown_network_starts_with_all_that_the_old_one_had(tmp_path, recipe):
    pipeline = Pipeline(name="grown", workdir=str(tmp_path), recipe=recipe)
    old_rows = customers(500).drop("churned", "autopay")
    vocabulary = vocabulary_of(old_rows)

    def network(own):
        return PretrainingModel(own.specs(pipeline.model), pipeline.model, pipeline.pretrain, 5)

    old = network(vocabulary)
    for weight in old.objectives.parameters():
        torch.nn.init.normal_(weight)
    parent = Backbone(vocabulary, old.encoders, recipe, objectives=old.objectives.state_dict())
    renamed = pl.col("plan").replace("team", "family")
    table = scan_files(
        [write_shards(tmp_path / "new", [remarks(400).drop("angry").with_columns(renamed)])]
    )
    grown = Growth(pipeline, table, vocabulary).build(lambda: None)
    assert set(grown.columns) - set(vocabulary.columns) == {"autopay", "churned", "remark"}
    assert grown.features[grown.names.index("plan")].values[4:] == ["family"]
    assert Growth(pipeline, table, grown).build(lambda: None).digest == grown.digest

    new = network(grown)
    new.load_state_dict(first_weights(pipeline, parent, grown))
    rows = remarks(50).with_columns(renamed)
    tokens = [grown.names[at] for at in new.encoders.token_at]
    kept = [tokens.index(vocabulary.names[at]) for at in old.encoders.token_at]
    before, after = (
        model.encoders.token_ids(torch.tensor(frame_ids(rows, own)))
        for model, own in ((old, vocabulary), (new, grown))
    )
    for theirs, ours in zip(old.encoders.each(), new.encoders.each(), strict=True):
        torch.testing.assert_close(
            ours.contextualise(ours.embedding(after)[:, kept]), theirs(before)
        )
    assert torch.equal(new.objectives["rtd"].weight[kept], old.objectives["rtd"].weight)
    if recipe == "default":
        heads = dict(new.objectives["mlm"].heads())
        for token, (weight, _) in old.objectives["mlm"].heads():
            classes = old.objectives["mlm"].token_of.per_column()[token]
            torch.testing.assert_close(heads[kept[token]][0][:, classes], weight[:, classes])


def test_a_sentence_model_knows_new_words_and_travels_with_the_model(minilm, tmp_path):
    rows = remarks(120, seed=4).select("remark", "angry")
    model = TabTransformerClassifier(text_model=minilm).fit(rows, rows["angry"]).model_
    new = {"remark": ["Terrible, faulty, disappointing.", "Excellent, delighted, superb."]}
    chances = model.predict_proba(new)[:, 1]
    assert chances[0] > chances[1] + 0.1
    assert (pickle.loads(pickle.dumps(model)).predict_proba(new)[:, 1] == chances).all()

    model.save(tmp_path / "model")
    code = (
        f"import tabtransformer as t; print(t.load_model(sys.argv[1]).predict_proba({new})[0, 1])"
    )
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty"), "HOME": str(tmp_path)}
    assert float(python(code, tmp_path / "model", env=offline)) == pytest.approx(
        chances[0], abs=1e-3
    )
    with pytest.raises(UserError, match=r"MiniLM.* cannot be exported"):
        export(model, tmp_path)
    next((tmp_path / "model").glob("*.zip")).write_bytes(b"other")
    with pytest.raises(UserError, match="damaged"):
        load_model(tmp_path / "model")


def test_a_folder_that_is_no_sentence_model_is_named(tmp_path):
    with pytest.raises(UserError, match="Cannot load the sentence model"):
        TabTransformerClassifier(text_model=str(tmp_path)).fit(TRAIN, TRAIN["angry"])
