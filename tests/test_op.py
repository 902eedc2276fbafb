import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dragonc

F = np.float32
OPS = dragonc.parse("""
op cube(x: float[N], gain: f32 = 1.0, bias: float[N] = 2.0) -> (y: float[N]) { y[n] = gain * x[n] ** 3 * bias[n] }
op two(x: float[N]) -> (total: float, count: i32) {
    total = sum[n](x[n])
    count = N
}
op same(x: float[N]) -> (y: float[N]) { y[n] = x[n] }
op shifted(x: i32[N], by: const = 0, self: i32 = 0) -> (y: i32[N]) { y[n] = x[n + by] + self }
op clash(x: float[N], d_y: float[N], grad_x: float[N]) -> (y: float[N]) { y[n] = x[n] * d_y[n] * grad_x[n] }
op spread(x: float[H|1, N], w: float[H]) -> (y: float[H, N]) { y[h, n] = x[h, n] ** 2 * w[h] }
op codes(x: u4[packed N]) -> (y: i32[N], again: u4[packed N]) {
    y[n] = x[n]
    again[n] = x[n]
}
op number(a: f32, b: f16 = 0.1) -> (y: f32) { y = a + b }
""")


def test_one_result_is_bare_and_several_are_a_tuple():
    assert_array_equal(OPS["cube"](F([1, 2])), [2, 16])
    total, count = OPS["two"](F([1, 2]))
    assert (type(total), total.shape, total.dtype, total) == (np.ndarray, (), F, 3)
    assert (count.dtype, count) == (np.int32, 2)


def test_none_leaves_a_parameter_out():
    assert_array_equal(OPS["cube"](F([2]), None, bias=None), [16])


@pytest.mark.parametrize("gain", [3, 3.0, F(3), F([3]), F([[3]]), np.array(3, F)])
def test_a_scalar_is_a_number_or_one_element(gain):
    assert_array_equal(OPS["cube"](F([1]), gain), [6])


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
def test_results_have_the_working_precision(dtype):
    y = OPS["cube"](np.array([1, 2], dtype))
    assert y.dtype == dtype
    assert_array_equal(y.astype(F), [2, 16])


def test_one_float64_argument_widens_every_result():
    y = OPS["cube"](F([1]), np.array(0.1))
    assert (y.dtype, y[0]) == (np.float64, 0.2)
    assert OPS["cube"](np.ones(1), 0.1)[0] == 0.2


def test_numbers_and_defaults_are_rounded_to_their_type(target):
    number = OPS["number"].compile(target)
    assert number(0.0) == number(0.0, 0.1) == F(np.float16(0.1))
    assert number(1e40) == np.inf


def test_int64_saturates(target):
    y = OPS["shifted"].compile(target)(np.int64([2**40, -(2**40), 5]))
    assert_array_equal(y, [2**31 - 1, -(2**31), 5])


def test_a_const_may_be_negative_and_a_parameter_may_be_called_self():
    assert_array_equal(OPS["shifted"](np.int32([1, 2, 3]), by=-1, self=10), [10, 11, 12])


def test_words_may_be_unsigned(target):
    y, again = OPS["codes"].compile(target)(np.uint32([0xF0000021]))
    assert_array_equal(y, [1, 2, 0, 0, 0, 0, 0, 15])
    assert (again.dtype, again.view(np.uint32)[0]) == (np.int32, 0xF0000021)


def test_any_layout_of_an_array_will_do_and_is_not_shared(target):
    x = np.arange(6, dtype=F)
    x.flags.writeable = False
    for view in (x, x[::-1], x[::2], x.astype(">f4"), np.broadcast_to(x[1], 6)):
        y = OPS["same"].compile(target)(view)
        assert_array_equal(y, view)
        assert y.flags.writeable and not np.shares_memory(y, view)


def test_vjp_differentiates_again():
    first = OPS["cube"].vjp(wrt=["x"])
    x, ones = F([1, 2]), F([1, 1])
    assert_allclose(first(x, d_y=ones), 6 * x**2)
    dx, dd_y = first.vjp(wrt=["x", "d_y"])(x, d_y=ones, d_grad_x=ones)
    assert_allclose(dx, 12 * x)
    assert_allclose(dd_y, 6 * x**2)


def test_a_cotangent_left_out_is_zero():
    assert_array_equal(OPS["cube"].vjp(wrt="x")(F([np.inf, 2])), [0, 0])


def test_an_absent_optional_has_a_gradient_at_its_default(target):
    gain, bias = OPS["cube"].vjp(wrt=["gain", "bias"]).compile(target)(F([1, 2]), d_y=F([1, 1]))
    assert (gain.shape, gain) == ((), 18)
    assert_allclose(bias, [1, 8])


def test_a_broadcast_axis_has_one_gradient_entry_to_any_order():
    first = OPS["spread"].vjp(wrt=["x"])
    arguments = {"x": F([[3]]), "w": F([1, 2]), "d_y": F([[1], [1]])}
    assert_array_equal(first(**arguments), [[18]])
    assert_array_equal(first.vjp(wrt=["x"])(**arguments, d_grad_x=F([[1]])), [[6]])
    with pytest.raises(dragonc.DragonError, match="like 'x'"):
        first.vjp(wrt=["x"])(**arguments, d_grad_x=F([[1], [1]]))


def test_taken_names_grow_an_underscore():
    vjp = OPS["clash"].vjp(wrt=["x"])
    assert "d_y_: float[N] = 0.0) -> (grad_x_: float[N])" in repr(vjp)
    assert_array_equal(vjp(F([1]), F([2]), F([3]), d_y_=F([5])), [30])


@pytest.mark.parametrize("wrt, message", [(["z"], "choose from x, gain"), ([], "empty"), (["x", "x"], "twice")])
def test_a_wrong_wrt_is_named(wrt, message):
    with pytest.raises(dragonc.DragonError, match=message):
        OPS["cube"].vjp(wrt=wrt)


def test_unknown_names_list_the_known_ones():
    with pytest.raises(dragonc.DragonError, match="interp, triton, wgsl"):
        OPS["cube"].compile("cuda")
    with pytest.raises(dragonc.DragonError, match="no op 'cub'; it has cube"):
        OPS["cub"]
    with pytest.raises(dragonc.DragonError, match="relu_lowrank"):
        dragonc.ops.relu  # noqa: B018
    assert "cub" not in OPS and not hasattr(dragonc.ops, "relu")


def test_load_reads_a_file(tmp_path):
    (tmp_path / "a.dragon").write_text("op twice(x: f32) -> (y: f32) { y = 2 * x }")
    assert dragonc.load(tmp_path / "a.dragon")["twice"](4) == 8


def test_ops_survive_copying_and_pickling():
    op = dragonc.ops.recurrent_attention.vjp(wrt=["q"])
    q = np.ones((1, 1, 3, 2), F)
    for other in (copy.deepcopy(op), pickle.loads(pickle.dumps(op))):
        assert_array_equal(other(q, q, d_context=q), op(q, q, d_context=q))


def test_threads_share_an_op():
    op = dragonc.parse("op f(x: float[N]) -> (y: float) { y = sum[n](x[n] ** 2) }")["f"].vjp()
    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(lambda n: op(np.ones(n, F), d_y=1.0).sum(), range(40)))
    assert totals == [2 * n for n in range(40)]


def test_without_torch_numpy_works_and_triton_says_what_to_install():
    script = """
import sys
sys.modules["torch"] = sys.modules["triton"] = None
import numpy as np, dragonc
x = np.ones((1, 1, 1, 2), np.float32)
print(dragonc.ops.absmean_scale(x, 2))
try:
    dragonc.ops.absmean_scale.compile("triton")(x)
except dragonc.DragonError as error:
    print(error)
"""
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert output.startswith("1.0\n") and "pip install torch triton" in output
