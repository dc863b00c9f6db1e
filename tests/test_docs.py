"""The manual's pages against the code. tests/on_ray/test_manual.py runs their examples."""

import doctest
import re

import pytest
import typer

from benchmarks.pages import tables_of
from benchmarks.trust import __main__ as trust
from docs import reference
from tabtransformer.cli import app
from tabtransformer.finetuning import estimators, imputer
from tests.support import ROOT

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("benchmarks/*/*.md")), *MANUAL]


@pytest.mark.parametrize("module", [estimators, imputer])
def test_the_docstrings_examples(module):
    failed, attempted = doctest.testmod(module)
    assert (failed, attempted > 0) == (0, True)


def test_the_architecture_page_has_every_package_and_names_only_files_that_exist():
    page, package = (ROOT / "docs/architecture.md").read_text(), ROOT / "tabtransformer"
    named = set(re.findall(r"`([\w/]+(?:/|\.py))`", page))
    packages = {f"{path.parent.relative_to(package)}/" for path in package.glob("*/**/__init__.py")}
    assert named >= packages | {path.name for path in package.glob("[a-z]*.py")}
    for name in named:
        assert (ROOT / name).exists() or list(package.rglob(name.rstrip("/"))), name


def test_the_configuration_page_is_the_generated_one():
    assert reference.PAGE.read_text() == reference.page(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in anchors, (target, anchor)


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in MANUAL if f"({page.relative_to(ROOT)})" not in readme] == []


def test_the_manual_has_every_command_and_flag():
    pages = "docs/reference/commands.md", "docs/guides/prepare-data.md"  # the CSV flags
    text = "".join((ROOT / page).read_text() for page in pages)
    shown = set(re.findall(r"(?<=\| `)[a-z]+|--[a-z-]+", text))
    for name, command in typer.main.get_command(app).commands.items():
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        if not command.hidden:
            assert {name, *(flag for flag in flags if flag.startswith("--"))} - shown == set()


def test_the_readme_has_the_speed_of_the_performance_page():
    pages = "README.md", "docs/reference/performance.md"
    readme, performance = (tables_of((ROOT / page).read_text()) for page in pages)
    assert readme["speed-up"] == performance["speed-up"]


def test_each_table_of_the_trust_benchmark_has_one_place():
    names = [name for page in trust.PAGES for name in tables_of(page.read_text())]
    assert sorted(names) == sorted(trust.STUDIES)
