import re
import shlex
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.commands import succeeds
from tests.support.formulas import REPOSITORY
from tests.support.manual import PAGES, blocks


def test_the_walk_through_the_stages_shows_real_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = blocks(REPOSITORY / "docs" / "architecture.md")
    Path("project.dragon").write_text(next(block.code for block in found if block.language == "dragon"))
    shown = [(a.code, b.code) for a, b in pairwise(found) if (a.language, b.language) == ("sh", "text")]
    assert shown
    for line, excerpt in shown:
        printed = succeeds(*shlex.split(line)[1:]).splitlines()
        assert [text for text in excerpt.splitlines() if text not in printed] == [], line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_paths_into_the_package_exist(page):
    package = REPOSITORY / "dragonc"
    folders = "|".join(["dragonc", *(path.parent.name for path in package.glob("*/__init__.py"))])
    paths = re.findall(rf"`((?:{folders})/[\w/.]*)`", page.read_text())
    assert [path for path in paths if not (package / path.removeprefix("dragonc/")).exists()] == []
