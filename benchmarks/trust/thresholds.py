"""What a threshold's aim gives on rows that it was not chosen on."""

from functools import partial

import numpy as np

from benchmarks.accuracy.draws import encoded, examples_of, predictions
from benchmarks.trust.tables import Rows, Tables
from tabtransformer.finetuning.threshold import with_threshold
from tabtransformer.labels.splits import Layout

AIM, DRAWS = 0.8, 3


def recall(tables: Tables) -> Rows:
    by_table = []
    for split, methods in tables.binary():
        backbone, positive, found = methods.backbone, methods.target.positive, []
        is_positive = encoded(split, backbone, tables.scored).labels == positive
        for number in range(DRAWS):
            train = examples_of(split, backbone, split.rows(f"labels/200-{number}"))
            folds, refit = Layout().folds(train.labels, 0), partial(methods.fit, "pretrained")
            aim = {"recall": AIM}
            model = with_threshold(methods.model(train), aim, train.ids, train, folds, refit)[0]
            decided = model.decide(predictions(model, split, backbone, tables.scored))
            found.append((decided[is_positive] == positive).mean())
        by_table.append(found)
    yield "Aim", "Draws of 200 labels", "Mean recall", "Lowest", "Highest"
    figures = (f"{summary(by_table):.2f}" for summary in (np.mean, np.min, np.max))
    yield f"Recall {AIM}", str(np.size(by_table)), *figures
