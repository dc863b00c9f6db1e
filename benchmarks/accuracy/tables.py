"""The tables of the README and of docs/reference/accuracy.md, from the results."""

from collections.abc import Sequence
from statistics import mean
from typing import NamedTuple

from benchmarks.accuracy.paired import with_error
from benchmarks.accuracy.results import Results
from benchmarks.accuracy.studies import ABLATIONS, CORE, FEW, HINTED, STUDIES
from benchmarks.pages import ROOT, markdown, with_tables
from tabtransformer.evaluation.comparison import title

PAGES = ROOT / "README.md", ROOT / "docs/reference/accuracy.md"
NOT_RUN = "not run"
FORMATS = {"auc": (100, ".1f"), "log_loss": (1, ".3f"), "rmse": (1, ",.0f")}
GROUPS = {"set_aside": "Three set aside", "core": "Five core", "wider": "Seven wider"}
DEFAULT = ("pretrained", "untrained", "linear", "catboost")
TITLES = {
    "rtd": "RTD",
    "mlm": "MLM",
    "lightgbm": "LightGBM",
    "linear": "Linear",
    "as_categories": "Text as categories",
    "skrub": "skrub",
    "tfidf": "TF-IDF, linear",
    "corruption_15": "`pretrain.corruption_rate=0.15`",
    "corruption_50": "`pretrain.corruption_rate=0.5`",
    "static": "`pretrain.corruption=static`",
    "shared_head": "`pretrain.rtd_head=shared`",
    "identifier_added": "`model.column_id_added=true`",
    "no_identifier": "`model.column_id_width=0`",
}
CHANGES = {  # the study, the method before the change, and the one after it
    "Steps, from 0 to 600": ("curves", "steps_0", "steps_600"),
    "Steps, from 600 to 3,000": ("curves", "steps_600", "steps_3000"),
    "Unlabeled rows, from 2,000 to 10,000": ("curves", "rows_2000", "rows_10000"),
    "Unlabeled rows, from 10,000 to all": ("curves", "rows_10000", "steps_600"),
    "Width, from 16 to 32": ("widths", "width_16", "width_32"),
    "Width, from 32 to 64": ("widths", "width_32", "width_64"),
    "300 steps of 2,048 rows, not the default": ("batches", "default", "plain_rate"),
    "The same at three times the rate": ("batches", "default", "scaled_rate"),
    "Unlabeled texts, from 100 to all": ("text_rows", "rows_100", "rows_all"),
    "The sentence model MiniLM": ("text_rows", "rows_all", "sentences"),
    "A column of random words, at 150 steps": ("random_words", "without", "with"),
}


class Row(NamedTuple):
    """What a row of a table averages."""

    study: str
    tables: Sequence[str] = ()  # if not all of the study's
    metric: str = "auc"
    budgets: Sequence[str] = FEW

    def per_table(self, method: str, budget: str) -> dict[str, float]:
        """Return each table's mean over its draws; nothing unless all are measured."""
        study = STUDIES[self.study]
        if method not in study.methods:
            return {}
        draws = {
            table: Results(study).values(table, budget, method, self.metric)
            for table in self.tables or study.tables
        }
        return {table: mean(own) for table, own in draws.items()} if all(draws.values()) else {}

    def score(self, method: str, budget: str) -> str:
        factor, form = FORMATS[self.metric]
        scores = self.per_table(method, budget)
        return format(factor * mean(scores.values()), form) if scores else NOT_RUN

    def cell(self, method: str) -> str:
        return _by_budget([self.score(method, budget) for budget in self.budgets])

    def leads(self, method: str, rival: str, budget: str) -> dict[str, float]:
        """Return each table's difference, in points of AUC."""
        ours, theirs = self.per_table(method, budget), self.per_table(rival, budget)
        return {table: 100 * (ours[table] - theirs[table]) for table in ours if theirs}


def _by_budget(cells: Sequence[str]) -> str:
    return NOT_RUN if NOT_RUN in cells else " / ".join(cells)


def _title(method: str) -> str:
    return TITLES.get(method) or title(method, "binary")


def _scores(methods: Sequence[str], rows: dict[str, Row]) -> str:
    body = ([name, *map(row.cell, methods)] for name, row in rows.items())
    return markdown(["", *map(_title, methods)], body)


def _headline() -> str:
    rows = []
    groups = {
        "set_aside": "Three public tables that shaped no setting",
        "core": "Five on which it was developed",
    }
    for study, name in groups.items():
        row, chosen = Row(study), Row("selection", STUDIES[study].tables)
        rows += [
            [f"*{name}*", "", "", ""],
            ["**tabtransformer**", *(f"**{row.score('pretrained', b)}**" for b in FEW)],
            ["On labels that `select` chose", *(chosen.score("chosen", b) for b in FEW[:2]), ""],
            ["Without pretraining", *(row.score("untrained", b) for b in FEW)],
            ["Logistic regression", *(row.score("linear", b) for b in FEW)],
            ["CatBoost", *(row.score("catboost", b) for b in FEW)],
        ]
    return markdown(["Labels", *FEW], rows)


def _set_aside() -> str:
    rows = {table: Row("set_aside", [table]) for table in STUDIES["set_aside"].tables}
    rows |= {"**Mean**": Row("set_aside"), "Mean log loss": Row("set_aside", metric="log_loss")}
    return _scores(DEFAULT, rows)


def _other_tables() -> str:
    rows = {
        GROUPS["core"]: Row("core"),
        "Five core, with all labels": Row("core", budgets=["all"]),
        GROUPS["wider"]: Row("wider"),
        **{table: Row("others", [table]) for table in STUDIES["others"].tables[:-1]},
        "diamonds, RMSE": Row("others", ["diamonds"], "rmse"),
    }
    return _scores(DEFAULT, rows)


def _leads() -> str:
    compared = [(study, rival) for study in GROUPS for rival in ("catboost", "linear")]
    rows = []
    for study, rival in (*compared, ("rules", "catboost")):
        leads = {budget: Row(study).leads("pretrained", rival, budget) for budget in FEW}
        if all(leads.values()):
            means = (with_error(list(own.values())) for own in leads.values())
            worst = min((lead, table, b) for b in FEW for table, lead in leads[b].items())
            name = GROUPS.get(study, "Four of rules")
            rows.append([name, _title(rival), *means, "{:+.1f}, {} at {}".format(*worst)])
    return markdown(["Tables", "Lead over", *FEW, "Worst case"], rows)


def _text() -> str:
    *binary, amounts = STUDIES["text"].tables
    rows = {table: Row("text", [table], "auc", FEW[:2]) for table in binary}
    rows[f"{amounts}, RMSE"] = Row("text", [amounts], "rmse", FEW[:2])
    return _scores(list(STUDIES["text"].methods), rows)


def _selection() -> str:
    def cells(name: str, random: Row, study: str = "selection") -> list[str]:
        random = random._replace(budgets=FEW[:2])
        chosen = random._replace(study=study, tables=random.tables or STUDIES[random.study].tables)
        others = chosen.score("plain", FEW[0]), chosen.cell("margin"), chosen.cell("chosen")
        return [name, random.cell("pretrained"), *others]

    study_of = {table: study for study in GROUPS for table in STUDIES[study].tables}
    chosen = Row("selection").per_table("chosen", FEW[0])
    at_random = {t: Row(s, [t]).per_table("pretrained", FEW[0])[t] for t, s in study_of.items()}
    worst = min(chosen, key=lambda table: chosen[table] - at_random[table])
    rows = [
        *(cells(name, Row(study)) for study, name in GROUPS.items()),
        cells(f"{worst}, its worst at 50", Row(study_of[worst], [worst])),
        cells("diabetes130", Row("others", ["diabetes130"]), "selection_others"),
        cells("diamonds, RMSE", Row("others", ["diamonds"], "rmse"), "selection_others"),
    ]
    return markdown(["", "Random", "Plain random", "Margin", "`select`"], rows)


def _selection_rare() -> str:
    def cells(method: str, count: str) -> list[str]:
        found = Row("selection_rare", metric=count).per_table(method, "200")
        values = [*found.values(), mean(found.values())] if found else []
        return [f"{each:.1f}" for each in values] or [NOT_RUN] * (len(names) + 1)

    names = STUDIES["selection_rare"].tables
    rows = [
        ["Expected of random labels", *cells("chosen", "by_chance")],
        ["`select`", *cells("chosen", "found")],
        ["`select` with hints", *cells("hinted", "found")],
    ]
    return markdown(["", *names, "Mean"], rows)


def _hints() -> str:
    def cells(name: str, tables: Sequence[str]) -> list[str]:
        row = Row("hints", tables, budgets=FEW[:2])
        plain = [Row("core" if table in CORE else "wider", [table]) for table in tables]
        without = (
            mean(own for each in plain for own in each.per_table("pretrained", budget).values())
            for budget in row.budgets
        )
        others = map(row.cell, ("hinted", "one_reversed", "all_reversed"))
        shown = _by_budget([f"{100 * each:.1f}" for each in without])
        return [name, row.score("alone", FEW[0]), shown, *others]

    rows = [*(cells(table, [table]) for table in HINTED), cells("**Mean**", HINTED)]
    titles = ["", "Hints alone", "No hints", "With hints", "One of five reversed", "All reversed"]
    return markdown(titles, rows)


def _changes() -> str:
    rows = []
    for name, (study, before, after) in CHANGES.items():
        gains = [Row(study).leads(after, before, budget).values() for budget in FEW[:2]]
        means = _by_budget([f"{mean(own):+.1f}" if own else NOT_RUN for own in gains])
        rows.append([name, str(len(STUDIES[study].tables)), means])
    return markdown(["Change", "Tables", "Mean gain"], rows)


def _paper() -> str:
    paper, rows = STUDIES["paper"], []
    for name, method in paper.methods.items():
        budgets = method.budgets or paper.budgets
        scores = (Row("paper").score(name, b) if b in budgets else "" for b in paper.budgets)
        rows.append([_title(name), *scores])
    return markdown(["Labels", *paper.budgets], rows)


def _ablations() -> str:
    names = {"rtd": "None"} | {name: _title(name) for name in ABLATIONS}
    rows = ([name, Row("ablations").score(method, "200")] for method, name in names.items())
    return markdown(["Change", "AUC"], rows)


def tables() -> dict[str, str]:
    """Return each table by the name that it stands below."""
    return {
        "headline": _headline(),
        "set-aside": _set_aside(),
        "other-tables": _other_tables(),
        "leads": _leads(),
        "text": _text(),
        "hints": _hints(),
        "selection": _selection(),
        "selection-rare": _selection_rare(),
        "changes": _changes(),
        "paper": _paper(),
        "ablations": _ablations(),
    }


def rewrite_pages() -> None:
    measured = tables()
    for page in PAGES:
        page.write_text(with_tables(page.read_text(), measured))
        print(f"Rewrote the tables of {page}")
