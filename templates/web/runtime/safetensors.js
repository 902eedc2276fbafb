// --- Safetensors

// Each type of the format, as it lies on the device. U32 keeps its bits, and I64 saturates.
const FILE_TYPES = {
  F32: "f32",
  F16: "f16",
  BF16: "bf16",
  I64: "i32",
  I32: "i32",
  U32: "i32",
  I8: "i8",
  U8: "u8",
  BOOL: "bool",
};
const LARGEST_HEADER = 100_000_000;
const CHUNK_BYTES = 1 << 20;
// The loader waits for the device after this many, or a fast source would pile up in the browser's staging memory.
const QUEUED_BYTES = 64 << 20;

/** Reads a stream in pieces of the reader's choosing. Its faults name the file. */
class ByteReader {
  position = 0;
  #reader;
  #signal;
  #pending = new Uint8Array();

  constructor(name, stream, signal) {
    this.name = name;
    this.#reader = stream.getReader();
    this.#signal = signal;
  }

  refuse(problem) {
    throw new DragonError(`${this.name} ${problem}`);
  }

  /** Fills `target` as far as the stream goes, and returns the filled part. */
  async fill(target) {
    let done = 0;
    while (done < target.length) {
      this.#signal?.throwIfAborted();
      if (this.#pending.length === 0) {
        const next = await this.#reader.read().catch((error) => {
          this.#signal?.throwIfAborted();
          this.refuse(`is truncated: it broke off after ${this.position} bytes (${error.message})`);
        });
        if (next.done) break;
        this.#pending = next.value;
      }
      const part = this.#pending.subarray(0, target.length - done);
      target.set(part, done);
      this.#pending = this.#pending.subarray(part.length);
      done += part.length;
      this.position += part.length;
    }
    return target.subarray(0, done);
  }

  close() {
    this.#reader.cancel().catch(() => {});
  }
}

async function openSource(source, signal) {
  if (source instanceof Blob) return new ByteReader(source.name ?? "the blob", source.stream(), signal);
  const response = source instanceof Response ? source : await fetched(source, { signal });
  const name = response === source ? response.url || "the response" : `${source}`;
  if (!response.ok) throw new DragonError(`cannot load ${name}: ${response.status}`);
  return new ByteReader(name, response.body ?? new Blob().stream(), signal);
}

async function readHeader(file) {
  const start = await file.fill(new Uint8Array(9));
  if (start.length < 9) file.refuse(`is truncated or is not safetensors: it has only ${start.length} bytes`);
  const length = Number(new DataView(start.buffer).getBigUint64(0, true));
  if (length < 2 || length > LARGEST_HEADER || start[8] !== "{".charCodeAt(0)) {
    file.refuse(`is not safetensors: it starts with ${JSON.stringify(new TextDecoder().decode(start))}`);
  }
  const rest = await file.fill(new Uint8Array(length - 1));
  if (rest.length < length - 1) file.refuse(`is truncated: it ends within its header, after ${file.position} bytes`);
  try {
    return JSON.parse(`{${new TextDecoder().decode(rest)}`);
  } catch {
    file.refuse("is not safetensors: its header is not JSON");
  }
}

/** The header's tensors in the order of their data, which must have no gaps. */
function tensorEntries(file, described) {
  const entries = Object.entries(described).map(([name, entry]) => {
    const { dtype: type, shape, data_offsets: offsets } = entry ?? {};
    if (typeof type !== "string" || !isShape(shape) || !isShape(offsets) || offsets.length !== 2) {
      file.refuse(`is not safetensors: '${name}' lacks a dtype, a shape or data_offsets`);
    }
    if (!Object.hasOwn(FILE_TYPES, type)) {
      file.refuse(`has '${name}' of type ${type}; convert it to one of ${Object.keys(FILE_TYPES).join(", ")}`);
    }
    const bytes = bytesOf(type.toLowerCase(), shape);
    if (offsets[1] - offsets[0] !== bytes) {
      file.refuse(`is not safetensors: '${name}' has ${offsets[1] - offsets[0]} bytes for ${type}${show(shape)}`);
    }
    return { name, type, shape, bytes, start: offsets[0] };
  });
  entries.sort((a, b) => a.start - b.start || a.bytes - b.bytes);
  entries.reduce((end, { name, start, bytes }) => {
    if (start !== end) file.refuse(`is not safetensors: '${name}' starts at ${start}, not at ${end}`);
    return end + bytes;
  }, 0);
  return entries;
}

function narrowed(bytes) {
  const wide = new BigInt64Array(bytes.buffer, 0, bytes.length / 8);
  return Int32Array.from(wide, (value) => Math.max(Math.min(Number(value), 2 ** 31 - 1), -(2 ** 31)));
}

export async function loadSafetensors(device, source, { onProgress, signal } = {}) {
  const [context, file, tensors] = [Context.of(device), await openSource(source, signal), []];
  try {
    const { __metadata__: metadata, ...described } = await readHeader(file);
    const entries = tensorEntries(file, described);
    const total = entries.reduce((sum, { bytes }) => sum + bytes, file.position);
    const chunk = new Uint8Array(CHUNK_BYTES);
    let waitedAt = 0;
    onProgress?.({ loaded: file.position, total });
    for (const { name, type, shape, bytes } of entries) {
      const memory = context.watch(file.name, () => context.pool.acquire(bytesOf(FILE_TYPES[type], shape)));
      tensors.push([name, new DeviceTensor(context, memory, FILE_TYPES[type], shape)]);
      for (let done = 0; done < bytes; done += CHUNK_BYTES) {
        const part = chunk.subarray(0, bytes - done);
        if ((await file.fill(part)).length < part.length) {
          file.refuse(`is truncated: it ends within '${name}', after ${file.position} of ${total} bytes`);
        }
        const [data, offset] = type === "I64" ? [narrowed(part), done / 2] : [part, done];
        context.watch(file.name, () => context.write(memory, data, offset));
        onProgress?.({ loaded: file.position, total });
        if (file.position - waitedAt < QUEUED_BYTES) continue;
        waitedAt = file.position;
        await context.finish();
      }
    }
    if ((await file.fill(chunk)).length > 0) file.refuse(`is not safetensors: it goes on after its ${total} bytes`);
    await context.finish();
    return { tensors: Object.fromEntries(tensors), metadata: metadata ?? {} };
  } catch (error) {
    tensors.forEach(([, tensor]) => tensor.release());
    throw error;
  } finally {
    file.close();
  }
}
