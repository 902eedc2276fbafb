"""The web runtime's loader, on files that the safetensors library wrote."""

import json

import ml_dtypes
import numpy as np
from safetensors.numpy import save

ROW = "op row(at: i32, table: float[V, 64]) -> (y: float[64]) { y[e] = table[at, e] }"


def test_every_type_arrives_whatever_the_chunks(script, tmp_path):
    numbers = np.arange(1, 8)
    names = {
        "f32": "float32",
        "f16": "float16",
        "bf16": ml_dtypes.bfloat16,
        "i32": "int32",
        "i8": "int8",
        "u8": "uint8",
    }
    given = {name: numbers.astype(dtype) for name, dtype in names.items()}
    given |= {"bool": numbers > 3, "f32 empty": np.zeros((0, 2), np.float32), "i32 words": np.uint32([[2**32 - 1]])}
    wide = np.int64([-(2**40), 5, 2**40])
    (tmp_path / "all.safetensors").write_bytes(save(given | {"i32 wide": wide}, {"größe": "1"}))
    body = """const bytes = new Uint8Array(await (await fetch(folder + "all.safetensors")).arrayBuffer());
        const trickle = new ReadableStream({ start(stream) {
            for (let at = 0; at < bytes.length; at += 5) stream.enqueue(bytes.slice(at, at + 5));
            stream.close();
        } });
        const { tensors, metadata } = await loadSafetensors(device, new Response(trickle));
        const found = {};
        for (const [name, tensor] of Object.entries(tensors)) {
            found[name] = [tensor.dtype, tensor.shape, [...new Uint8Array((await tensor.read()).data.buffer)]];
        }
        return [metadata, found];"""
    given["i32 wide"] = np.int32([-(2**31), 5, 2**31 - 1])
    wanted = {name: [name.split()[0], list(array.shape), list(array.tobytes())] for name, array in given.items()}
    assert script(ROW, body) == [{"größe": "1"}, wanted]


def test_a_table_above_the_largest_buffer_streams_in_with_progress(script, tmp_path):
    table = np.arange(10_000 * 64, dtype=np.float32).reshape(-1, 64)
    size = (tmp_path / "big.safetensors").write_bytes(save({"table": table}))
    body = """lowerLimits({ maxBufferSize: 1 << 19, maxStorageBufferBindingSize: 1 << 19 });
        const [url, reports, stop] = [folder + "big.safetensors", [], new AbortController()];
        const { tensors } = await loadSafetensors(device, url, { onProgress: (report) => reports.push(report) });
        const rows = [];
        for (const at of [0, 4096, 9999]) rows.push(await values((await ops.row.run({ at, ...tensors })).y));
        const options = { signal: stop.signal, onProgress: () => stop.abort() };
        return [reports, rows, await fault(() => loadSafetensors(device, url, options))];"""
    reports, rows, aborted = script(ROW, body)
    header = size - table.nbytes
    assert reports == [{"loaded": at, "total": size} for at in (header, header + 2**20, header + 2**21, size)]
    assert rows == table[[0, 4096, 9999]].tolist()
    assert aborted.startswith("AbortError")


def test_a_bad_file_is_named_with_its_fault(script, tmp_path, url_of):
    def with_header(header, data=b""):
        text = header if isinstance(header, bytes) else json.dumps(header).encode()
        return len(text).to_bytes(8, "little") + text + data

    whole = save({"w": np.ones(100, np.float32)})
    entry = {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}
    faults = {
        whole[:-1]: f"is truncated: it ends within 'w', after {len(whole) - 1} of {len(whole)} bytes",
        whole[:20]: "is truncated: it ends within its header, after 20 bytes",
        b"": "is truncated or is not safetensors: it has only 0 bytes",
        b"<!doctype html>": 'is not safetensors: it starts with "<!doctype"',
        whole + b"!": f"is not safetensors: it goes on after its {len(whole)} bytes",
        with_header(b"{oops"): "is not safetensors: its header is not JSON",
        with_header({"w": 3}): "is not safetensors: 'w' lacks a dtype, a shape or data_offsets",
        with_header({"w": entry | {"shape": [2]}}): "is not safetensors: 'w' has 4 bytes for F32[2]",
        with_header({"v": entry, "w": entry}): "is not safetensors: 'w' starts at 0, not at 4",
        save(
            {"w": np.ones(1)}
        ): "has 'w' of type F64; convert it to one of F32, F16, BF16, I64, I32, U32, I8, U8, BOOL",
    }
    for number, contents in enumerate(faults):
        (tmp_path / f"{number}.bin").write_bytes(contents)
    body = f"""const sources = Array.from(Array({len(faults) + 1}).keys(), (number) => `${{folder}}${{number}}.bin`);
        sources.push(new File(["nothing of the kind"], "chosen.txt"));
        return Promise.all(sources.map((source) => fault(() => loadSafetensors(device, source))));"""
    *found, missing, chosen = script(ROW, body)
    assert found == [f"{url_of(tmp_path)}{number}.bin {fault}" for number, fault in enumerate(faults.values())]
    assert missing == f"cannot load {url_of(tmp_path)}{len(faults)}.bin: 404"
    assert chosen.startswith("chosen.txt is not safetensors")
