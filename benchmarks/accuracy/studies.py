"""What is measured: each study's tables, budgets, draws and methods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from benchmarks.accuracy import text_rivals
from benchmarks.accuracy.draws import Draw
from benchmarks.accuracy.hints import hints_alone, reversed_hints
from benchmarks.accuracy.recipe import Family
from benchmarks.accuracy.selection import chosen_draw, plain_draws, rare_positives
from benchmarks.accuracy.splits import RULES, Split
from tabtransformer.evaluation.metrics import Scores
from tabtransformer.scoring.backbone import Backbone

CORE = ("adult", "bank_marketing", "online_shoppers", "blastchar", "shrutime")
WIDER: tuple[str, ...] = ("htru2", "jasmine", "amazon_employee", "hotel_bookings", "attrition")
WIDER += ("credit_default", "crash_deaths")
SET_ASIDE = ("qsar_bio", "seismicbumps", "sylvine")
OTHERS = ("census_income_kdd", "spambase", "dota2games", "diabetes130", "diamonds")
WITH_TEXT = ("airbnb_nyc", "clothing_reviews", "open_payments", "employee_salaries")
LARGE = ("census_income_kdd", "hotel_bookings", "amazon_employee", "diabetes130")
HINTED_LARGE = ("adult", "credit_default", "crash_deaths", "hotel_bookings")
HINTED = (*HINTED_LARGE, "blastchar", "shrutime", "attrition")
RULE_TABLES = tuple(f"{RULES}{seed}" for seed in range(4))
FEW = ("50", "200", "500")
# The widest tables get a shorter pretraining than the default, which would take an hour.
SHORT_STEPS = 600
SHORTENED = {"jasmine": SHORT_STEPS, "spambase": SHORT_STEPS, "dota2games": 150}
SEMI_SUPERVISED = ("entropy_regularisation", "pseudo_labelling", "denoising_autoencoder")
SUPERVISED = ("mlp", "sparse_mlp", "tabnet", "vib")
ABLATED = ("bank_marketing",)
ABLATIONS: dict[str, dict[str, Any]] = {
    "corruption_15": {"pretrain": {"corruption_rate": 0.15}},
    "corruption_50": {"pretrain": {"corruption_rate": 0.5}},
    "static": {"pretrain": {"corruption": "static"}},
    "shared_head": {"pretrain": {"rtd_head": "shared"}},
    "identifier_added": {"model": {"column_id_added": True}},
    "no_identifier": {"model": {"column_id_width": 0}},
}


@dataclass(frozen=True)
class Method:
    family: Family
    measure: Callable[[Draw], Scores]
    budgets: Sequence[str] = ()  # if fewer than its study's


@dataclass(frozen=True)
class Study:
    name: str
    tables: Sequence[str]
    budgets: Sequence[str]
    draws: int
    methods: dict[str, Method]

    def numbers(self, budget: str) -> range:
        return range(1 if budget == "all" else self.draws)


@lru_cache(maxsize=1)
def default_backbone(split: Split) -> tuple[Backbone, Scores]:
    """Return it with the seconds that `tabtransformer pretrain` took, where that made it."""
    if split.table in SHORTENED:
        return split.pretrain_here("short", pretrain={"steps": SHORTENED[split.table]}), {}
    if split.table in RULE_TABLES:  # they differ only in their labels
        return replace(split, table=RULE_TABLES[0]).pretrain_here("here"), {}
    if split.table in OTHERS:
        return split.pretrain_here("here"), {}
    backbone, seconds = split.pretrain("default")
    return backbone, {"pretrain_seconds": seconds}


@lru_cache(maxsize=1)
def short_backbone(split: Split) -> Backbone:
    split = replace(split, table=RULE_TABLES[0]) if split.table in RULE_TABLES else split
    return split.pretrain_here("short", pretrain={"steps": SHORT_STEPS})


@lru_cache(maxsize=1)
def _untrained(split: Split) -> Backbone:
    return default_backbone(split)[0].untrained(0)


def _pretrained(draw: Draw) -> Scores:
    backbone, timing = default_backbone(draw.split)
    return draw.estimator(backbone) | timing


def _baseline(method: str) -> Method:
    return Method("baseline", lambda draw: draw.baseline(method, default_backbone(draw.split)[0]))


def _variant(name: str, rows: int | None = None, **settings: Any) -> Method:
    """The estimator, on a backbone with other settings than the default."""
    paper = settings.get("recipe") == "paper"

    @lru_cache(maxsize=1)
    def backbone(split: Split) -> Backbone:
        return split.pretrain_here(name, rows, **settings)

    def measure(draw: Draw) -> Scores:
        return draw.estimator(backbone(draw.split), validated=paper)

    return Method("paper" if paper else "default", measure)


@lru_cache(maxsize=1)
def _paper_network(split: Split) -> Backbone:
    return split.pretrain_here("shape", recipe="paper", pretrain={"steps": 1}).untrained(0)


def _paper_objective(name: str) -> Method:
    def measure(draw: Draw) -> Scores:
        backbone = draw.split.pretrain(name, recipe="paper", pretrain={"objective": name})[0]
        return draw.estimator(backbone, validated=True)

    return Method("paper", measure, FEW)


def _paper_baseline(name: str) -> Method:
    budgets = () if name == "mlp" else FEW[1:2] if name in SUPERVISED else FEW
    return Method("paper", lambda d: d.baseline(name, _paper_network(d.split), True), budgets)


DEFAULT = {
    "pretrained": Method("default", _pretrained),
    "untrained": Method("default", lambda draw: draw.estimator(_untrained(draw.split))),
    "linear": _baseline("linear"),
    "catboost": _baseline("catboost"),
}
_SHORT = {"steps": SHORT_STEPS}
CURVES = {
    "steps_0": DEFAULT["untrained"],
    "steps_150": _variant("steps-150", pretrain={"steps": 150}),
    "steps_600": _variant("short", pretrain=_SHORT),
    "steps_3000": DEFAULT["pretrained"],
    "rows_2000": _variant("rows-2000", rows=2000, pretrain=_SHORT),
    "rows_10000": _variant("rows-10000", rows=10_000, pretrain=_SHORT),
}
WIDTHS = {
    "width_16": _variant("width-16", pretrain=_SHORT, model={"width": 16, "heads": 4}),
    "width_32": CURVES["steps_600"],
    "width_64": _variant("width-64", pretrain=_SHORT, model={"width": 64}),
}
BATCHES = {
    "default": DEFAULT["pretrained"],
    "plain_rate": _variant("batch-plain", pretrain={"batch_size": 2048, "steps": 300}),
    "scaled_rate": _variant(
        "batch-scaled", pretrain={"batch_size": 2048, "steps": 300, "learning_rate": 0.015}
    ),
}
PAPER = {
    **{objective: _paper_objective(objective) for objective in ("rtd", "mlm")},
    "untrained": Method("paper", lambda draw: draw.estimator(_paper_network(draw.split), True)),
    **{name: _paper_baseline(name) for name in (*SUPERVISED, *SEMI_SUPERVISED)},
    "lightgbm": Method("baseline", lambda draw: draw.lightgbm(_paper_network(draw.split)), ["all"]),
}
ABLATION = {
    "rtd": _variant("rtd", recipe="paper"),
    **{name: _variant(name, recipe="paper", **own) for name, own in ABLATIONS.items()},
}


def _on(method: Method, **changes: Any) -> Method:
    """The method, on a split with those changes."""
    return replace(
        method, measure=lambda d: method.measure(replace(d, split=replace(d.split, **changes)))
    )


def _inferred(name: str, rows: int | None = None, **settings: Any) -> Method:
    return _on(_variant(name, rows, **settings), text_as="inferred")


_MINILM = {"text_model": "sentence-transformers/all-MiniLM-L6-v2"}
TEXT = {
    "pretrained": _inferred("text"),
    "as_categories": _on(_variant("categories", pretrain=_SHORT), text_as="categorical"),
    "skrub": Method("baseline", text_rivals.skrub),
    "catboost": Method("baseline", text_rivals.catboost),
    "tfidf": Method("baseline", text_rivals.tfidf),
}
TEXT_ROWS = {
    "rows_100": _inferred("text-100", 100, pretrain=_SHORT),
    "rows_400": _inferred("text-400", 400, pretrain=_SHORT),
    "rows_all": _inferred("text-short", pretrain=_SHORT),
    "sentences": _inferred("sentences", pretrain=_SHORT, vocabulary=_MINILM),
}
RANDOM_WORDS = {
    "without": _variant("steps-150", pretrain={"steps": 150}),
    "with": _on(_variant("random-words", pretrain={"steps": 150}), random_words=True),
}


def _chosen(by_margin: bool) -> Method:
    def measure(draw: Draw) -> Scores:
        backbone = default_backbone(draw.split)[0]
        return chosen_draw(draw, backbone, by_margin).estimator(backbone)

    return Method("selection", measure)


SELECTION = {
    "chosen": _chosen(by_margin=False),
    "margin": _chosen(by_margin=True),
    "plain": Method("default", lambda d: plain_draws(d, default_backbone(d.split)[0]), FEW[:1]),
}


def _rare(are_hinted: bool) -> Method:
    def measure(draw: Draw) -> Scores:
        return rare_positives(draw, default_backbone(draw.split)[0], are_hinted)

    return Method("selection", measure)


def _hinted(reverse: int) -> Method:
    """The estimator with the table's hints, of which so many columns' are reversed."""

    def measure(draw: Draw) -> Scores:
        hints = reversed_hints(draw.split.hints, reverse, draw.number)
        return draw.estimator(default_backbone(draw.split)[0], hints=hints)

    return Method("default", measure)


RARE = {"chosen": _rare(are_hinted=False), "hinted": _rare(are_hinted=True)}
HINTS = {
    "alone": Method("default", lambda d: hints_alone(d, default_backbone(d.split)[0]), FEW[:1]),
    "hinted": _hinted(0),
    "one_reversed": _hinted(1),
    "all_reversed": _hinted(5),
}
STUDIES = {
    study.name: study
    for study in (
        Study("set_aside", SET_ASIDE, FEW, 10, DEFAULT),
        Study("wider", WIDER, FEW, 10, DEFAULT),
        Study("core", CORE, (*FEW, "all"), 10, DEFAULT),
        Study("rules", RULE_TABLES, FEW, 10, {m: DEFAULT[m] for m in ("pretrained", "catboost")}),
        Study("hints", HINTED, FEW[:2], 10, HINTS),
        Study("others", OTHERS, FEW, 5, DEFAULT),
        Study("curves", LARGE, FEW[:2], 10, CURVES),
        Study("widths", LARGE[:3], FEW[:2], 10, WIDTHS),
        Study("batches", ("bank_marketing",), FEW[:2], 10, BATCHES),
        Study("text", WITH_TEXT, FEW[:2], 10, TEXT),
        Study("text_rows", WITH_TEXT[:2], FEW[:2], 10, TEXT_ROWS),
        Study("random_words", CORE, FEW[:2], 10, RANDOM_WORDS),
        Study("selection", (*CORE, *WIDER, *SET_ASIDE), FEW[:2], 5, SELECTION),
        Study("selection_others", OTHERS[3:], FEW[:2], 5, {"chosen": SELECTION["chosen"]}),
        Study("selection_rare", HINTED_LARGE, ["200"], 5, RARE),
        Study("paper", CORE, (*FEW, "all"), 3, PAPER),
        Study("ablations", ABLATED, FEW[1:2], 3, ABLATION),
    )
}
