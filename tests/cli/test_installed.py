"""dragonc installed outside the checkout, beside only the packages that it declares."""

import os
import resource
import shutil
import subprocess
import sys
from importlib.metadata import distribution, distributions

import pytest
from packaging.requirements import Requirement

from tests.support.formulas import REPOSITORY


def call(*command, **options):
    subprocess.run([*map(str, command)], check=True, stdout=subprocess.DEVNULL, **options)


def link_dependencies(package, site):
    for requirement in map(Requirement, package.requires or ()):
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            needed = distribution(requirement.name)
            for top in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
                if not (site / top).exists():
                    (site / top).symlink_to(needed.locate_file(top))
            link_dependencies(needed, site)


def from_wheel(copy):
    call(sys.executable, "-m", "build", "--no-isolation", copy)
    return next(copy.glob("dist/*.whl"))


def from_git(copy):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-m", "Everything"]):
        call("git", *arguments, cwd=copy)
    return f"git+{copy.as_uri()}"


@pytest.fixture(scope="module", params=[from_wheel, from_git])
def installed(request, tmp_path_factory):
    """Runs the installed command, and gives its outcome and the processor time that it took."""
    copy, site, elsewhere = map(tmp_path_factory.mktemp, ("copy", "site", "elsewhere"))
    for folder in ("dragonc", "grammar", "templates"):
        shutil.copytree(REPOSITORY / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(REPOSITORY / file, copy)
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    call(sys.executable, "-m", "pip", "install", *offline, "--target", site, request.param(copy))
    shutil.rmtree(copy)
    link_dependencies(next(distributions(name="dragonc", path=[str(site)])), site)

    def run(*arguments):
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [sys.executable, "-S", site / "bin" / "dragonc", *arguments]
        environment = os.environ | {"PYTHONPATH": str(site)}
        outcome = subprocess.run(command, cwd=elsewhere, env=environment, capture_output=True, text=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return outcome, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    return run


@pytest.mark.parametrize(("target", "mark"), [("triton", "@triton.jit"), ("wgsl", "@compute")])
def test_compiles_a_standard_op_within_a_second(installed, target, mark):
    # Processor time, and the best of three: other tests are running beside this one.
    runs = [installed("compile", "--op", "relu_lowrank", "--target", target) for _ in range(3)]
    assert mark in runs[0][0].stdout, runs[0][0].stderr
    assert min(seconds for _, seconds in runs) < 1


def test_running_on_triton_says_how_to_install_it(installed):
    outcome, _ = installed("verify", "--op", "decoder_tail", "--target", "triton")
    assert outcome.returncode == 1
    assert "pip install" in outcome.stderr
    assert "Traceback" not in outcome.stderr
