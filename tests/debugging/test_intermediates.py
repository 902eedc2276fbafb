import numpy as np
import pytest
import torch

import dragonc
from dragonc.ir.signature import Definition

OPS = dragonc.parse("""
op twice(x: float[N]) -> (y: float[N]) {
    unused[n] = x[n] - 1
    y[n] = 2 * x[n]
}
op running(x: float[T]) -> (y: float[T], s: f32) {
    a = twice(x)
    b = twice(a)
    s = 1.0
    scan t < T {
        is_large = b[t] > 4
        s = s * 0.5
        s = s + b[t]
        y[t] = s
    }
}
op nested(x: float[T]) -> (y: float[T]) { y, _ = running(x) }
op documents(x: float[E, T], offsets: i32[N + 1]) -> (y: float[E, T]) {
    s[n < N, e < E] = 0.0
    scan t < T by n in offsets reverse {
        s[n, e] = s[n, e] + x[e, t]
        y[e, t] = s[n, e]
    }
}
op append(row: float[E], inout cache: float[S, E]) -> () {
    cache[0, e] = row[e]
    cache[1, e] = cache[0, e] * 2
}
""")
X = np.float32([1, 2, 3])


def listed(values):
    return {name: value.tolist() for name, value in values.items()}


def test_every_assignment_has_a_value(target):
    assert listed(OPS["running"].compile(target).intermediates(None, X)) == {
        "twice#1.unused": [0, 1, 2],
        "twice#1.y": [2, 4, 6],
        "a": [2, 4, 6],
        "twice#2.unused": [1, 3, 5],
        "twice#2.y": [4, 8, 12],
        "b": [4, 8, 12],
        "s#1": 1,
        "is_large": [False, True, True],
        "s#2": [0.5, 2.25, 5.125],
        "s#3": [4.5, 10.25, 17.125],
        "y": [4.5, 10.25, 17.125],
    }


def test_a_name_without_a_number_is_the_last():
    assert listed(OPS["nested"].intermediates(["running.twice.unused", "running.s"], x=X)) == {
        "running.twice.unused": [1, 3, 5],
        "running.s": [4.5, 10.25, 17.125],
    }


def test_values_come_from_the_chosen_target():
    tiny = np.float32([2**-30])
    op = dragonc.parse("op f(x: float[N]) -> (y: float[N]) {\n lost[n] = exp(x[n]) - 1\n y[n] = lost[n]\n}")["f"]
    assert op.intermediates("lost", tiny)["lost"] == tiny
    assert op.compile("wgsl", rewrite=False).intermediates("lost", tiny)["lost"] == 0


def test_segments_are_shown_by_step():
    values = OPS["documents"].intermediates(["s", "y"], np.float32([[1, 2, 3, 4]]), np.int32([0, 2, 3]))
    assert listed(values) == {"s": [[3], [2], [3], [0]], "y": [[3, 2, 3, 0]]}


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_an_inout_argument_is_left_alone(convert, target):
    cache = convert(np.zeros((2, 3), np.float32))
    values = OPS["append"].compile(target).intermediates(None, convert(X), cache)
    assert listed(values) == {"cache#1": [[1, 2, 3], [0, 0, 0]], "cache#2": [[1, 2, 3], [2, 4, 6]]}
    assert not cache.any()


def test_tensors_give_wide_tensors_without_history():
    x = torch.tensor([60000.0], dtype=torch.float16, requires_grad=True)
    y = OPS["twice"].vjp().intermediates("y", x, d_y=x)["y"]
    assert (y.item(), y.dtype, y.requires_grad) == (120000, torch.float32, False)


def test_bad_requests_are_refused():
    with pytest.raises(dragonc.DragonError, match="twice assigns no name 'y#2'; it has unused, y"):
        OPS["twice"].intermediates("y#2", X)
    with pytest.raises(dragonc.DragonError, match="no name is asked for"):
        OPS["twice"].intermediates([], X)
    with pytest.raises(dragonc.DragonError, match="names come first"):
        OPS["twice"].intermediates(X)
    written = OPS["twice"]._runtime.source.definition
    with pytest.raises(dragonc.DragonError, match="without its source text"):
        dragonc.Op(Definition(written.signature, written.program)).intermediates("y", X)
