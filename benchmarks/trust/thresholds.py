"""What a threshold's aim gives on rows that it was not chosen on."""

import numpy as np

from benchmarks.accuracy.draws import encoded, examples_of, predictions
from benchmarks.trust.tables import Rows, Tables
from tabtransformer.finetuning.fit import fine_tune
from tabtransformer.labels.splits import BY_ROW

AIM, DRAWS = 0.8, 3


def recall(tables: Tables) -> Rows:
    by_table = []
    for split, methods in tables.binary():
        backbone, positive, found = methods.backbone, methods.target.positive, []
        is_positive = encoded(split, backbone, tables.scored).labels == positive
        for number in range(DRAWS):
            train = examples_of(split, backbone, split.rows(f"labels/200-{number}"))
            aim, folds = {"recall": AIM}, BY_ROW.folds(train.labels, 0)
            model = fine_tune(
                backbone, methods.target, train, methods.settings, 0, threshold=aim, folds=folds
            )
            decided = model.decide(predictions(model, split, backbone, tables.scored))
            found.append((decided[is_positive] == positive).mean())
        by_table.append(found)
    yield "Aim", "Draws of 200 labels", "Mean recall", "Lowest", "Highest"
    figures = (f"{summary(by_table):.2f}" for summary in (np.mean, np.min, np.max))
    yield f"Recall {AIM}", str(np.size(by_table)), *figures
