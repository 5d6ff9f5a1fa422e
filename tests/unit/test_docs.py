import re
import runpy

import pytest

import deeptrackjax
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "docs" / "write_api.py"))


@pytest.mark.parametrize("name", ["api.md", "settings.md"])
def test_generated_page_is_current(generator, name):
    actual = (ROOT / "docs" / name).read_text(encoding="utf-8")
    assert actual == generator["PAGES"][name](), "run python docs/write_api.py"


def test_public_objects_have_docstrings(generator):
    # Read from the source, since a NamedTuple or dataclass generates a `__doc__` at run time.
    objects = [item for items in generator["list_documented_objects"]().values() for item in items]
    assert {"Estimate", "track"} < {item.name for item in objects}
    assert [item.path for item in objects if not item.docstring] == []


def test_public_names_resolve():
    assert set(dir(deeptrackjax)) == {*deeptrackjax.__all__, "__version__"}
    assert [getattr(deeptrackjax, name).__name__ for name in deeptrackjax.__all__] == deeptrackjax.__all__


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path), f"{target}#{anchor}"
