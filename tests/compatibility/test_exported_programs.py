"""Programs that `torch.export.save` wrote still load. Never write the files in exported/ again."""

from pathlib import Path

import torch

import dragonc  # noqa: F401


def test_format_1_loads():
    """It is `affine.vjp("x")(x, 3, 0.5, d_y=d_y)`, added in place to `total`, for `y[t] = gain * x[t] ** 2 * times`."""
    program = torch.export.load(Path(__file__).with_name("exported") / "format_1.pt2").module()
    total = torch.ones(3)
    gradient = program(torch.tensor([1.0, 2, 3]), torch.tensor([1.0, 1, -1]), total)
    assert (gradient.tolist(), total.tolist()) == ([3, 6, -9], [4, 7, -8])
