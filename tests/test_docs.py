"""The manual's pages against the code. tests/on_ray/test_manual.py runs their examples."""

import doctest
import re

from docs import reference
from tabtransformer.finetuning import estimators
from tests.support import ROOT


def test_the_docstrings_examples():
    failed, attempted = doctest.testmod(estimators)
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


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            linked = page.parent / target if target else page
            assert linked.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in anchors, (page.name, target, anchor)
