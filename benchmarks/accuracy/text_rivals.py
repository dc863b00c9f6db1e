"""What users would otherwise do with a table that has text. Each takes the raw columns."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, QuantileTransformer

from benchmarks.accuracy.draws import Draw, target_of
from benchmarks.accuracy.splits import Split
from tabtransformer.evaluation.metrics import Scores, score


def _features(split: Split, rows: pl.DataFrame) -> pd.DataFrame:
    words = pl.col([*split.spec["categorical"], *split.text_columns]).cast(pl.String).fill_null("")
    return rows.select(words, pl.col(split.spec["numeric"]).cast(pl.Float64)).to_pandas()


def _scores(draw: Draw, estimator: Any, encode: Callable[[str], Any] | None = None) -> Scores:
    """`encode` gives the features of a file, by its name."""
    split, target = draw.split, target_of(draw.split)
    names = f"labels/{draw.budget}-{draw.number}", draw.scored
    train, test = ((encode or (lambda n: _features(split, split.rows(n))))(n) for n in names)
    known, asked = (target.encode(split.rows(name)[target.name], name)[1] for name in names)
    estimator.fit(train, known)
    predict = estimator.predict_proba if target.classes else estimator.predict
    return score(asked, np.asarray(predict(test)))


def skrub(draw: Draw) -> Scores:
    from skrub import tabular_pipeline

    task = "classifier" if target_of(draw.split).classes else "regressor"
    return _scores(draw, tabular_pipeline(task))


def catboost(draw: Draw) -> Scores:
    """Its dictionary keeps words that occur once: its default finds none in some small draws."""
    from catboost import CatBoostClassifier, CatBoostRegressor

    kind = CatBoostClassifier if target_of(draw.split).classes else CatBoostRegressor
    trees = kind(
        iterations=100,
        learning_rate=0.1,
        cat_features=draw.split.spec["categorical"],
        text_features=draw.split.text_columns,
        dictionaries=[{"dictionary_id": "Word", "occurrence_lower_bound": "1"}],
        feature_calcers=["BoW:top_tokens_count=300"],
        thread_count=1,
        verbose=False,
        allow_writing_files=False,
    )
    return _scores(draw, trees)


@lru_cache(maxsize=1)
def _tfidf(split: Split) -> Callable[[str], Any]:
    """It is fitted on the unlabeled rows, as a backbone is."""
    ranks = QuantileTransformer(n_quantiles=500, output_distribution="normal", random_state=0)
    words = {"ngram_range": (1, 2), "sublinear_tf": True, "min_df": 2}
    encoder = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), split.spec["categorical"]),
        (make_pipeline(SimpleImputer(strategy="median"), ranks), split.spec["numeric"]),
        *((TfidfVectorizer(**words), column) for column in split.text_columns),
        sparse_threshold=1,
    ).fit(_features(split, split.rows("train")))
    return lru_cache(maxsize=2)(lambda name: encoder.transform(_features(split, split.rows(name))))


def tfidf(draw: Draw) -> Scores:
    linear = LogisticRegression(max_iter=1000) if target_of(draw.split).classes else Ridge()
    return _scores(draw, linear, _tfidf(draw.split))
