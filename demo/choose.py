"""Compare chosen labels with random ones, on the demo's table: choose.py, after its `run`.

The labeled file stands for the pool, so that its labels can play the expert.
"""

import numpy as np
import polars as pl
from sklearn.metrics import roc_auc_score

from tabtransformer import TabTransformerClassifier, load_backbone, select_rows

DATA, LABEL = "runs/census/data", "income"
ROUNDS, SHOWN, SEEDS, TEST_ROWS = (20, 30, 40, 50, 75, 100), (50, 100), 3, 3000


def main() -> None:
    backbone = load_backbone("models:/census-backbone@champion")
    pool = pl.read_parquet(f"{DATA}/labeled.parquet")
    test = pl.read_parquet(f"{DATA}/test.parquet").head(TEST_ROWS)

    def auc(rows: pl.DataFrame) -> float:
        if rows[LABEL].n_unique() < 2:
            return 0.5
        chances = TabTransformerClassifier(backbone).fit(rows, rows[LABEL]).predict_proba(test)
        return roc_auc_score(test[LABEL] == "high", chances[:, 0])

    scores: dict[str, list[list[float]]] = {"Random labels": [], "Chosen labels": []}
    for seed in range(SEEDS):
        chosen = pool[:0]
        for end in ROUNDS:
            rows = select_rows(backbone, pool, end - len(chosen), (chosen, chosen[LABEL]), seed)
            chosen = pl.concat([chosen, pool[rows]])
        shuffled = pool.sample(fraction=1, shuffle=True, seed=seed)
        for own, labeled in zip(scores.values(), (shuffled, chosen), strict=True):
            own.append([auc(labeled[:count]) for count in SHOWN])
    print(f"\nAUC on {TEST_ROWS:,} test rows, mean of {SEEDS} seeds")
    print(" " * 14, *(f"{count:4} labels" for count in SHOWN))
    for name, own in scores.items():
        print(f"{name:14}", *(f"{value:11.3f}" for value in np.mean(own, axis=0)))


if __name__ == "__main__":
    main()
