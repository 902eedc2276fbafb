"""Recordings in Chromium."""

import numpy as np

import dragonc

MODEL = """
op embed(token: i32, table: float[V, 4]) -> (x: float[4]) { x[e] = table[token, e] }
op layer(x: float[4], w: float[4], by: f32 = 0.5) -> (y: float[4]) { y[e] = x[3 - e] * w[e] + by }
"""
SET_UP = """
    const token = upload(device, i32([0]));
    const table = upload(device, f32(Array(12).keys(), 3, 4));
    const model = (layers) => {
        let { x } = ops.embed.dispatch({ token, table });
        for (let by = 0; by < layers; by++) {
            const { y } = ops.layer.dispatch({ x, w: f32([1, 2, -1, 1], 4), by });
            x.release();
            x = y;
        }
        return x;
    };
    const counts = {};
    const count = (owner, name) => {
        const original = owner[name].bind(owner);
        counts[name] = 0;
        owner[name] = (...args) => (counts[name]++, original(...args));
    };
"""


def expected(token, layers):
    x = np.float32(np.arange(4) + 4 * token)
    for by in range(layers):
        x = dragonc.parse(MODEL)["layer"](x, np.float32([1, 2, -1, 1]), by)
    return x.tolist()


def test_a_replay_is_one_submission_that_sees_new_contents_and_creates_nothing(script):
    body = """const step = record(device, () => model(5));
        ["createBindGroup", "createBuffer"].forEach((name) => count(device, name));
        count(device.queue, "submit");
        token.write(1);
        step.replay();
        const [once, found] = [{ ...counts }, []];
        for (const value of [2, 0, Int32Array.of(1)]) {
            token.write(value);
            found.push(await values(step.replay()));
        }
        return [once, found];"""
    once, found = script(MODEL, SET_UP + body)
    assert once == {"createBindGroup": 0, "createBuffer": 0, "submit": 1}
    assert found == [expected(token, 5) for token in (2, 0, 1)]


def test_other_calls_and_recordings_share_no_memory_with_a_recording(script):
    body = """token.write(2);
        const first = record(device, () => model(3));
        const x = first.replay();
        const second = record(device, () => ops.layer.dispatch({ x, w: f32([1, 2, -1, 1], 4), by: 3 }).y);
        table.release();
        token.release();
        const nines = () => [4, 4, 4, 4, 4, 4, 12].map((n) => upload(device, f32(Array(n).fill(9), n)));
        const others = nines();
        first.replay();
        first.release();
        others.push(...nines(), ...nines());
        const y = await values(second.replay());
        return [y, (await Promise.all(others.map(values))).flat(), await fault(() => first.replay())];"""
    y, others, fault = script(MODEL, SET_UP + body)
    assert (y, set(others), fault) == (expected(2, 4), {9}, "the recording was released")


def test_an_op_that_a_recording_would_miss_is_refused(script):
    body = """const copy = await import(`${folder}dragonc-runtime.js?another`);
        const elsewhere = [await copy.loadOp(`${folder}embed.json`, device), await load("embed")];
        const given = { token: 0, table: await table.read() };
        return Promise.all(elsewhere.map((op) => fault(() => record(device, () => op.dispatch(given)))));"""
    for fault in script(MODEL, SET_UP + body):
        assert "embed has another device or runtime than record()" in fault


def test_only_dispatches_are_recorded(script):
    body = """const other = record(device, () => {});
        const actions = [
            () => token.read(), () => token.write(1), () => ops.embed.run({ token, table }), () => other.replay(),
            () => record(device, () => {}), async () => {},
        ];
        const faults = [];
        for (const action of actions) faults.push(await fault(() => record(device, action)));
        for (const wrong of [1.5, Float32Array.of(1), [1]]) faults.push(await fault(() => token.write(wrong)));
        return [faults, await values(model(1))];"""
    faults, x = script(MODEL, SET_UP + body)
    assert all("cannot be recorded" in fault for fault in faults[:5])
    assert faults[5:] == [
        "record() takes a function that is not async",
        "write: the value is 1.5, which i32 cannot hold",
        "write: the value has its data in a Float32Array; expected Int32Array or Uint32Array",
        "write: the value must be a number or a typed array",
    ]
    assert x == expected(0, 1)
