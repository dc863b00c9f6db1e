"""Whether the checks of labels catch what they are for, and leave ordinary labels alone."""

import json
from collections import defaultdict

import numpy as np

from benchmarks.accuracy.draws import target_of
from benchmarks.trust.tables import Rows, Tables
from tabtransformer.data.arrays import frame_columns
from tabtransformer.features.encoding import frame_ids
from tabtransformer.features.kinds import ROLES
from tabtransformer.finetuning.base_rate import contradicted_share
from tabtransformer.finetuning.in_memory import vocabulary_of
from tabtransformer.finetuning.label_checks import label_copies
from tabtransformer.labels.held_out import FittedRows
from tabtransformer.labels.target import Examples

DRAWS, COUNTS, RARE, SCORED_ROWS = 10, (50, 200, 500), 0.2, 1000


def refusals(tables: Tables) -> Rows:
    found: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for table in json.loads((tables.source / "tables.json").read_text()):
        split = tables.split(table)
        target, train = target_of(split), split.rows("train")
        names = train.drop(target.name, *split.text_columns).columns
        roles = {role: split.spec[role] for role in ROLES if role in split.spec}
        vocabulary = vocabulary_of(frame_columns(train, names), table, **roles)
        every = Examples(frame_ids(train, vocabulary), target.encode(train[target.name], table)[1])
        others = frame_ids(split.rows(tables.scored)[:SCORED_ROWS], vocabulary)
        for count, seed in ((count, seed) for count in COUNTS for seed in range(DRAWS)):
            order = np.random.RandomState(seed).permutation(len(train))
            drawn, units = every.take(order[:count]), np.arange(count)
            fitted = FittedRows.of(vocabulary, drawn.ids)
            mixed = fitted.repeated_in(vocabulary, np.concatenate([drawn.ids, others]))
            own: dict[str, float] = {
                "Plain samples refused for a copy": bool(label_copies(vocabulary, drawn)),
                "Fitted rows left out of a test file that has them": mixed[:count].mean(),
                "New rows taken for fitted ones": fitted.repeated_in(vocabulary, others).mean(),
            }
            if target.classes:
                is_refused = contradicted_share(vocabulary, drawn, units) is not None
                own["Plain samples refused for their shares"] = is_refused
            if target.task == "binary" and not RARE <= every.labels.mean() <= 1 - RARE:
                halves = [order[every.labels[order] == side][: count // 2] for side in (0, 1)]
                balanced = every.take(np.concatenate(halves))
                if len(balanced.labels) == count:
                    is_refused = contradicted_share(vocabulary, balanced, units) is not None
                    own[f"Balanced labels refused, of a class under {RARE:.0%}"] = is_refused
            for check, value in own.items():
                found[check][count].append(value)
    yield "Check", "Draws", *(f"{count} labels" for count in COUNTS)
    for check, by_count in sorted(found.items()):
        shares = (f"{np.mean(by_count[count]):.1%}" for count in COUNTS)
        yield check, str(len(by_count[COUNTS[0]])), *shares
