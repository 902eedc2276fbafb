import shlex

from tests.support.commands import succeeds
from tests.support.formulas import EXAMPLES, REPOSITORY
from tests.support.manual import blocks


def test_the_scripts_in_the_manual_run(browser, url_of, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    command, *scripts = blocks(REPOSITORY / "docs" / "browser.md")
    succeeds(*shlex.split(command.code)[1:])
    page = browser.new_page()
    page.goto(url_of(tmp_path))
    opening = "async () => { const held = []; console.assert = (holds) => held.push(holds);"
    held = page.evaluate("\n".join([opening, *(script.code for script in scripts), "return held; }"]))
    assert held == [True] * 4
