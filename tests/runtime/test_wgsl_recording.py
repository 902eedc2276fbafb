import gc

import numpy as np
import pytest

import dragonc
from dragonc.errors import ArgumentError, TargetError
from dragonc.runtime.wgsl.device import current_device
from dragonc.wgsl import record, to_device

OPS = dragonc.parse("""
op embed(token: i32, table: float[V, E]) -> (x: float[E]) { x[e] = table[token, e] }
op layer(x: float[E], w: float[E, E], by: f32) -> (y: float[E]) { y[o] = x[o] + by * tanh(sum[e](x[e] * w[e, o])) }
op spread(x: float[N], T: const = 3) -> (y: float[N]) {
    y[n] = x[n]
    scan t < T { y[n] = tanh(y[n - 1] + y[n + 1] + t) }
}
op count(x: i32[T], steps: i32) -> (last: i32) {
    last = 0
    scan t < T { last = (last * last + x[t] + steps) % 1009 }
}
""")
TABLE, W = (np.float32(np.random.default_rng(0).normal(size=shape)) for shape in [(7, 12), (12, 12)])


def model(token, table, w, layers=3):
    x = OPS["embed"](token, table)
    for layer in range(layers):
        x = OPS["layer"](x, w, 1 / (1 + layer))
    return OPS["spread"](x)


def test_a_replay_is_one_submission_that_sees_new_contents_and_creates_nothing(monkeypatch):
    device, token = current_device(), to_device(0)
    step = record(lambda: model(token, to_device(TABLE), W))
    for creator in ("create_bind_group", "create_compute_pipeline"):
        monkeypatch.setattr(device._device, creator, None)
    for value in (3, 6, 3):
        token.write(value)
        before = device.submissions
        y = step.replay()
        # Mesa's loop alarm is read by one more.
        assert device.submissions - before == 1 + (step._capture.loop_alarm is not None)
        np.testing.assert_allclose(y.numpy(), model(value, TABLE, W), atol=1e-5)


def test_other_calls_and_recordings_share_no_memory_with_a_recording():
    table = to_device(TABLE)
    first = record(lambda: model(2, table, to_device(W)))
    y = first.replay()
    second = record(lambda: OPS["layer"](y, -W, 2.0))
    table = None
    gc.collect()
    others = [to_device(np.full(shape, 9, np.float32)) for shape in [(7, 12), (12, 12), (12,)] * 4]
    model(5, others[0], others[1])
    first.replay()
    first = y = None
    np.testing.assert_allclose(second.replay(), OPS["layer"](model(2, TABLE, W), -W, 2.0), atol=1e-4)
    assert all((other.numpy() == 9).all() for other in others)


def test_a_recording_reuses_the_memory_of_its_intermediates():
    table, w = to_device(TABLE), to_device(W)
    short, long = (record(lambda layers=layers: model(1, table, w, layers)) for layers in (3, 30))
    assert short._capture.pool.bytes == long._capture.pool.bytes


@pytest.mark.parametrize("action", ["numpy", "write", "record", "replay"])
def test_only_calls_are_recorded(action):
    x, other = to_device(W), record(lambda: None)
    actions = {"numpy": x.numpy, "write": lambda: x.write(0), "record": lambda: record(int), "replay": other.replay}
    with pytest.raises(TargetError, match="cannot be recorded"):
        record(actions[action])
    np.testing.assert_array_equal(OPS["embed"](1, x), W[1])


def test_a_replayed_long_scan_is_right_or_refused():
    x, last = np.arange(100_000, dtype=np.int32), 0
    for value in x.tolist():
        last = (last * last + value) % 1009
    step = record(lambda: OPS["count"](to_device(x), 0))
    try:
        assert step.replay().numpy() == last
    except TargetError as error:
        assert "65,535" in str(error)
        assert "llvmpipe" in current_device().name


def test_write_broadcasts_and_refuses_what_does_not_fit():
    codes, scale = to_device(np.int8([1, 2, 3])), to_device(np.float32(1))
    codes.write(-5)
    scale.write(0.1)
    for wrong, message in ((200, "cannot write 200"), (1.5, "cannot write 1.5"), ([1, 2], "shape"), ("a", "type")):
        with pytest.raises(ArgumentError, match=message):
            codes.write(wrong)
    assert (codes.numpy().tolist(), scale.numpy()) == ([-5] * 3, np.float32(0.1))
