import gc
import os

import pytest
import torch

import tests  # noqa: F401  (moves the disk cache)

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
# The tensors are small, and pytest's workers already use the cores.
torch.set_num_threads(1)
pytest.register_assert_rewrite("tests.support")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the files in tests/golden/expected")
    parser.addoption("--all-cards", action="store_true", help="compile every standard op for every known GPU")
    parser.addoption("--all-recurrences", action="store_true", help="run every recurrence's case on every target")


def pytest_collection_finish():
    # Planning makes many small objects, and each full collection would walk all of torch's as well.
    gc.freeze()
    gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["interp", "triton", "wgsl"])
def target(request):
    """Every target in turn. One that is not installed fails its tests: none is skipped."""
    return request.param
