"""The static site: every page is there and can be found, and no link in it is dead."""

import json
import re
import shutil
from html.parser import HTMLParser
from urllib.parse import unquote, urlsplit

import pytest
from click.testing import CliRunner

from tests.notebook_files import LESSONS, ROOT
from tools import build_site


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.ids, self.links = set(), []
        self.text = path.read_text(encoding="utf-8")
        self.feed(self.text)

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        self.ids.add(attrs.get("id"))
        self.links += [urlsplit(attrs[name]) for name in ("href", "src") if attrs.get(name)]


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """A copy of what the site is built from."""
    root = tmp_path / "clone"
    for part in "notebooks", "exercises", "solutions", "docs", "examples", "tools/site":
        shutil.copytree(ROOT / part, root / part)
    for name in "README.md", "CHANGELOG.md", "CONTRIBUTING.md":
        shutil.copy(ROOT / name, root)
    monkeypatch.setattr(build_site, "ROOT", root)
    return root


def test_a_learners_answers_are_not_published(clone):
    mine = clone / "exercises" / "03_online_softmax.ipynb"
    mine.write_text(mine.read_text("utf-8").replace("# YOUR CODE HERE", "my own work"), "utf-8")
    page = build_site.pages()["exercises/03_online_softmax.ipynb"]
    assert "my own work" not in page
    assert "# YOUR CODE HERE" in page


@pytest.mark.slow
def test_a_dead_link_stops_the_build(tmp_path, monkeypatch):
    monkeypatch.setattr(build_site, "pages", lambda: {"index.md": "# Map\n\n[On](nowhere.md)\n"})
    run = CliRunner().invoke(build_site.main, ["--out", tmp_path / "site"])
    assert run.exit_code == 1
    assert "was not changed" in run.output
    assert not (tmp_path / "site").exists()


@pytest.mark.slow
def test_the_site_is_whole(tmp_path):
    run = CliRunner().invoke(build_site.main, ["--out", tmp_path])
    assert run.exit_code == 0, run.output
    site = tmp_path.resolve()
    pages = {path: Page(path) for path in site.rglob("*.html") if path.parent.name != "_static"}

    dead = []
    for path, page in pages.items():
        for link in (link for link in page.links if not link.scheme):
            target = (path.parent / unquote(link.path)).resolve() if link.path else path
            if not target.exists() or (link.fragment and link.fragment not in pages[target].ids):
                dead.append((path.name, link.geturl()))
    assert dead == []

    sidebar = {link.path for link in pages[site / "index.html"].links}
    wanted = [f"notebooks/{lesson}" for lesson in LESSONS]
    wanted += [f"docs/{page.stem}" for page in ROOT.glob("docs/*.md")]
    assert [name for name in wanted if f"{name}.html" not in sidebar] == []
    for lesson in LESSONS:
        assert "_images/" in pages[site / "notebooks" / f"{lesson}.html"].text

    index = json.loads(re.search(r"{.*}", (site / "searchindex.js").read_text("utf-8"))[0])
    found = [index["docnames"][number] for number in index["terms"]["hbm"]]
    assert {"notebooks/02_memory_wall", "docs/glossary"} <= set(found)
