"""What dragonc asks of each system that it is installed on."""

import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from dragonc.errors import TargetError
from dragonc.runtime import targets
from tests.support.formulas import REPOSITORY

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
GROUPS = [PROJECT["dependencies"], *PROJECT["optional-dependencies"].values()]
REQUIREMENTS = [Requirement(line) for group in GROUPS for line in group if not line.startswith("dragonc[")]


def test_every_requirement_has_a_lower_bound():
    assert [needed.name for needed in REQUIREMENTS if ">=" not in str(needed.specifier)] == []


@pytest.mark.parametrize(
    ("system", "machine", "wanted"),
    [("linux", "x86_64", {"triton", "mlx"}), ("darwin", "arm64", {"mlx"}), ("win32", "AMD64", set())],
)
def test_a_system_is_asked_only_for_what_it_has(system, machine, wanted):
    environment = {"sys_platform": system, "platform_machine": machine}
    names = {needed.name for needed in REQUIREMENTS if not needed.marker or needed.marker.evaluate(environment)}
    assert names & {"triton", "mlx"} == wanted


@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_a_system_without_triton_is_not_told_to_install_it(system, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TargetError, match=r"only for Linux.*'wgsl'") as refusal:
        patch.setattr(targets, "find_spec", lambda package: None)
        patch.setattr(sys, "platform", system)
        targets.require_triton()
    assert "pip install" not in str(refusal.value)
