import re
import shlex
import subprocess
from pathlib import Path

import pytest

import dragonc
from dragonc.frontend import standard_definitions
from tests.support.commands import succeeds
from tests.support.formulas import EXAMPLES, REPOSITORY
from tests.support.manual import PAGES, blocks

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_dragon(code):
    """A block that starts with a file's name is saved under it."""
    if named := re.match(r"# (\S+\.dragon)\n", code):
        Path(named[1]).write_text(code)
    dragonc.parse(code)


def run_shell(code):
    for line in code.replace("\\\n", "").splitlines():
        words = shlex.split(line, comments=True)
        if words[:1] == ["dragonc"]:
            succeeds(*words[1:])
        else:
            subprocess.run(line, shell=True, check=True)


@each_page
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    namespace = {"__name__": "manual"}
    for language, code, line in blocks(page):
        if language == "python":
            exec(compile("\n" * line + code, page, "exec"), namespace)
        elif language == "dragon":
            run_dragon(code)
        elif language == "sh":
            run_shell(code)
        else:
            assert language in ("", "text", "json", "js"), f"{page.name}:{line}: nothing runs a {language} block"


@each_page
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_readmes_first_command_compiles(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(EXAMPLES)
    run_shell(re.search(r"dragonc compile .*", PAGES[0].read_text())[0])
    assert "tl.dot" in Path("kernels/causal_attention.py").read_text()


def test_every_standard_op_is_described():
    text = (REPOSITORY / "docs" / "standard-ops.md").read_text()
    assert [name for name in standard_definitions() if f"| `{name}(" not in text] == []
