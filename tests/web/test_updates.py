"""`inout` arguments in Chromium."""

import json

UPDATES = """
op append(k: f32[D], at: i32, inout cache: f32[S, D]) -> () { cache[at, d] = k[d] }
op advance(inout at: i32) -> (before: i32) {
    before = at
    at = at + 1
}
op mark(at: i32[B], inout codes: i8[N]) -> () { codes[at[b]] = -1 - b }
"""


def test_run_writes_typed_arrays_and_keeps_neighbours(script, tmp_path):
    body = """const whole = Int8Array.of(1, 2, 3, 4, 5, 6, 7, 8, 9);
        const codes = { data: whole.subarray(1, 8), shape: [7] };
        const none = await ops.mark.run({ at: i32([5, -1, 0, 7], 4), codes });
        const at = i32([4]);
        const { before } = await ops.advance.run({ at });
        return [none, [...whole], await values(before), await values(at)];"""
    assert script(UPDATES, body) == [{}, [1, -3, 3, 4, 5, 6, -1, 8, 9], [4], [5]]
    assert json.loads((tmp_path / "mark.json").read_text())["version"] == 3


def test_replays_fill_a_cache_on_the_device(script):
    body = """const given = [f32([0, 0], 2), i32([1]), f32(Array(8).fill(9), 4, 2)];
        const [k, at, cache] = given.map((tensor) => upload(device, tensor));
        const step = record(device, () => {
            ops.append.dispatch({ k, at, cache });
            ops.advance.dispatch({ at });
        });
        for (const value of [1, 2]) {
            k.write(value);
            step.replay();
        }
        await ops.append.run({ k: f32([5, 6], 2), at: 0, cache });
        return values(cache);"""
    assert script(UPDATES, body) == [5, 6, 1, 1, 2, 2, 9, 9]


def test_what_cannot_be_written_is_refused_first(script):
    body = """const host = f32([1, 2, 3, 4], 2, 2);
        const held = upload(device, host);
        const faults = [
            () => ops.append.run({ k: { data: host.data.subarray(2), shape: [2] }, at: 0, cache: host }),
            () => ops.append.dispatch({ k: { buffer: held.buffer, shape: [2] }, at: 1, cache: held }),
            () => ops.append.dispatch({ k: f32([0, 0], 2), at: 0, cache: host }),
            () => ops.advance.run({ at: 1 }),
            () => ops.advance.run({ at: { data: new Uint32Array(1), shape: [] } }),
        ].map(fault);
        return [await Promise.all(faults), await values(host), await values(held)];"""
    faults, host, held = script(UPDATES, body)
    assert host == held == [1, 2, 3, 4]
    assert faults == [
        *["append: argument 'cache' is written in place, but shares memory with 'k'"] * 2,
        "append: argument 'cache' is written in place; upload() it, or use run()",
        "advance: argument 'at' is written in place, so it must be a tensor",
        "advance: argument 'at' is written in place, so it needs an Int32Array",
    ]
