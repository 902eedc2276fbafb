"""Callers' own buffers, the device's limits, and its loss."""

import numpy as np
import pytest

DOUBLE = "op double(x: float[N]) -> (y: float[N]) { y[n] = 2 * x[n] }"
NAMES = [f"x{number}" for number in range(12)]
MANY = f"""op total({", ".join(f"{name}: float[N]" for name in NAMES)}) -> (y: float[N]) {{
    y[n] = {" + ".join(f"{name}[n]" for name in NAMES)}
}}"""
TABLE = """
op gather(ids: i32[T], table: float[V, E]) -> (y: float[T, E]) { y[t, e] = table[ids[t], e] }
op project(x: float[T, E], table: float[V, E]) -> (y: float[T, V]) { y[t, v] = sum[e](x[t, e] * table[v, e]) }
"""
STORAGE_ONLY = """const storage = (elements) => {
    const size = 4 * elements.length;
    const buffer = device.createBuffer({ size, usage: GPUBufferUsage.STORAGE, mappedAtCreation: true });
    new Float32Array(buffer.getMappedRange()).set(elements);
    buffer.unmap();
    return buffer;
};"""
SMALL_LIMITS = "lowerLimits({ maxBufferSize: 10000, maxStorageBufferBindingSize: 5000 });"


def test_storage_is_the_only_usage_that_a_kernel_of_many_tensors_needs(script):
    body = f"""const buffer = storage([...Array(1200).keys()]);
        const args = {NAMES}.map((name, number) => [name, {{ buffer, offset: 256 * number, shape: [451] }}]);
        return values((await ops.total.run(Object.fromEntries(args))).y);"""
    assert script(MANY, STORAGE_ONLY + body) == [12 * n + 64 * 66 for n in range(451)]


def test_an_offset_is_honoured_or_refused(script):
    body = """const buffer = storage([...Array(68).keys()]);
        const faults = [{ buffer, offset: 4 }, { buffer, offset: 512 }, { ...f32([1, 2, 3]), offset: 4 }].map(
            (x) => fault(() => ops.double.run({ x: { ...x, shape: [3] } })));
        const { y } = await ops.double.run({ x: { buffer, offset: 256, shape: [3] } });
        return [await values(y), ...(await Promise.all(faults))];"""
    assert script(DOUBLE, STORAGE_ONLY + body) == [
        [128, 130, 132],
        "double: argument 'x' has the offset 4; expected bytes, in a multiple of 256",
        "double: argument 'x' has a buffer of 272 bytes; it needs 528, a multiple of 16",
        "double: argument 'x' has an offset, which only a buffer takes; pass data.subarray()",
    ]


def test_a_lost_device_is_replaced(script):
    body = """const [first, same] = await Promise.all([load("double"), load("double")]);
        first.device.destroy();
        const second = await load("double");
        const x = f32([4], 1);
        const y = await values((await second.run({ x })).y);
        return [first.device === same.device, y, await fault(() => first.run({ x }))];"""
    is_shared, y, fault = script(DOUBLE, body)
    assert (is_shared, y) == (True, [8])
    assert fault.startswith("the device failed or was lost")


def test_f16_numbers_round_as_numpy_does_without_float16array(script):
    numbers = [0.3, -0.0, 2**-25, 3 * 2**-25, 6.1e-5, 1 + 2**-11, 1 + 3 * 2**-11, 2047.9, 65519.0, -65520.0]
    body = f"""const saved = Object.getOwnPropertyDescriptor(globalThis, "Float16Array");
        delete globalThis.Float16Array;
        const half = upload(device, {{ data: new Uint16Array(1), shape: [] }});
        const found = await values((await ops.f.run({{}})).y);
        for (const number of {numbers}) found.push(...(half.write(number), await values(half)));
        Object.defineProperty(globalThis, "Float16Array", saved);
        return found;"""
    with np.errstate(over="ignore"):
        wanted = np.float16([0.7, *numbers]).view(np.uint16).tolist()
    assert script("op f(x: f16[1] = 0.7) -> (y: f16[1]) { y[n] = x[n] }", body) == wanted


@pytest.mark.parametrize("options", [["--dim=T=3"], ["--dim=T=3,V=230,E=20"]], ids=["open", "fixed"])
def test_a_table_above_the_largest_buffer(script, options):
    body = """const host = f32(Array.from(Array(4600).keys(), (n) => n % 251), 230, 20);
        const created = [], createBuffer = device.createBuffer.bind(device);
        device.createBuffer = (descriptor) => (created.push(descriptor.size), createBuffer(descriptor));
        const [held, found] = [upload(device, host), []];
        for (const table of [host, held, { ...held }]) {
            const { y: x } = await ops.gather.run({ ids: i32([229, 51, 102], 3), table });
            found.push([await values(x), await values((await ops.project.run({ x, table })).y)]);
        }
        return [Math.max(...created), await values(held), found];"""
    largest, held, found = script(TABLE, SMALL_LIMITS + body, *options)
    table = np.arange(4600).reshape(230, 20) % 251
    rows = table[[229, 51, 102]]
    assert (largest, held) == (8192, table.ravel().tolist())
    assert found == [[rows.ravel().tolist(), (rows @ table.T).ravel().tolist()]] * 3


def test_what_no_bindings_can_hold_is_refused(script):
    body = """const run = (rows, ids) => fault(() => ops.gather.run({
            ids: i32(Array(ids).fill(0), ids), table: f32(Array(rows * 20).fill(0), rows, 20) }));
        return [await run(500, 1), await run(1, 100)];"""
    many, written = script(TABLE, SMALL_LIMITS + body, "--op=gather")
    assert "needs 12 bindings, and the device has 8; fix its sizes with --dim" in many
    assert "writes 8000 bytes to 'y', more than the device binds at once" in written
